"""Makes the plan of a trace. A large graph that any process has lowered is not lowered again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jitnet.backends.oracle import OracleBackend, as_one_launch
from jitnet.backends.protocol import Backend
from jitnet.compiler.ir.graph import Constant, Node, ancestors
from jitnet.compiler.ir.kernel import Graph
from jitnet.compiler.pipeline import graph_of
from jitnet.compiler.symbolic.shape_env import ShapeGuards
from jitnet.runtime import disk_cache, kernel_cache, plan_cache
from jitnet.runtime.compiled_plan import PlanParts
from jitnet.runtime.graph_digest import digest_of
from jitnet.runtime.plan import Plan
from jitnet.utils import locks

_LEAST_NODES = 64  # a smaller graph is lowered about as fast as it is saved
_MOST_CONSTANT_BYTES = 1 << 22  # larger ones are the user's data, and often differ between runs


def plan_for(
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    guards: ShapeGuards,
    backend: Backend,
    **fields: Any,
) -> Plan:
    """The plan from `inputs` to `outputs`. `fields` are those of its `Graph`."""
    if isinstance(backend, OracleBackend):
        graph, launch = as_one_launch(inputs, outputs)
        return Plan(graph, backend, [launch])
    graph = replace(graph_of(inputs, outputs, guards), **fields)
    if (key := _key(graph, backend)) is None:
        return Plan(graph, backend)
    name = plan_cache.read(key, "index")
    if name and (parts := plan_cache.PlanStore(backend).parts(name)):
        return _LoadedPlan(graph, backend, parts)
    kernel_cache.warm_up(backend)
    return _SavingPlan(graph, backend, key)


def _key(graph: Graph, backend: Backend) -> str | None:
    nodes = ancestors(node for node, _ in graph.outputs) if backend.plan_targets else []
    if len(nodes) < _LEAST_NODES or not plan_cache.is_enabled():
        return None
    if sum(x.array.nbytes for x in nodes if isinstance(x, Constant)) > _MOST_CONSTANT_BYTES:
        return None
    digest = digest_of(graph)
    return None if digest is None else plan_cache.key_of(digest, backend.plan_targets[0])


class _SavingPlan(Plan):
    """Saves itself once it is compiled."""

    def __init__(self, graph: Graph, backend: Backend, key: str) -> None:
        super().__init__(graph, backend)
        self._key = key

    def parts(self) -> PlanParts:
        is_new, parts = self._parts is None, super().parts()
        if is_new and (name := plan_cache.PlanStore(self.backend).save(parts)):
            disk_cache.write(self._key, plan_cache.encoded(name), "index")
        return parts


class _LoadedPlan(Plan):
    """Lowers its graph only if `explain` or a profile asks for the kernels."""

    def __init__(self, graph: Graph, backend: Backend, parts: PlanParts) -> None:
        self.graph, self.backend, self.data = graph, backend, parts.data
        self._parts, self._compiled = parts, None
        self._lowered: Plan | None = None

    @property
    def lowered(self) -> Plan:
        if self._lowered is None:
            with locks.TRACE:
                self._lowered = self._lowered or Plan(self.graph, self.backend)
        return self._lowered

    def __getattr__(self, name: str) -> Any:
        if name not in ("steps", "launches", "kernels"):
            raise AttributeError(name)
        return getattr(self.lowered, name)
