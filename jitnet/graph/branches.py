"""Branch specialization: one plan for each way that a model's flags send its large If nodes.

A flag is an input of one integer or boolean, such as a sample rate or `use_cache_branch`. An If
that is too large for a plan splits the graph, and each call then returns to Python to decide it.
Where flags alone decide it, the decision is memoized by their values, and the graph is traced with
that decision as a constant.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from jitnet.graph.analysis import execution_subgraph
from jitnet.graph.caching.runs import run_key
from jitnet.graph.execution.complex_lowering import prepare_run
from jitnet.graph.execution.executor import Settings
from jitnet.graph.execution.prepared import PreparedRun
from jitnet.graph.execution.tracer import MOST_COND_NODES, nested_graphs
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode
from jitnet.graph.ir.interface import TensorInfo
from jitnet.runtime.plan import Plans
from jitnet.utils.lru import LRUCache

_Names: TypeAlias = tuple[str, ...]
_MOST_VARIANTS = 4  # each compiles the nodes outside the branches again, and packs their weights
_MOST_VALUES = 256
_PURE = frozenset(
    {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "And", "Or", "Xor"}
    | {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Gather"}
)
"""The nodes that may lie between a flag and its If."""


class SpecializedRun:
    """A `PreparedRun` that picks a variant of the graph by the values of `flags`."""

    def __init__(
        self,
        graph: OnnxGraph,
        fed: _Names,
        fetched: _Names | None,
        settings: Settings,
        flags: Mapping[OnnxNode, _Names],
    ) -> None:
        self._graph, self._arguments = graph, (fed, fetched, settings)
        self._general, self._ifs = prepare_run(graph, *self._arguments), tuple(flags)
        self._flags = tuple(dict.fromkeys(name for names in flags.values() for name in names))
        conditions = tuple(node.inputs[0] for node in flags)
        self._conditions = prepare_run(graph, self._flags, conditions, settings)
        if plans := settings.plans:
            key = run_key(fed, plans.outputs if fetched is None else fetched)
            plans.record(("branches", key), ([*map(str, self._flags)], conditions), flushes=False)
        self._variants: dict[tuple[bool, ...], PreparedRun] = {}
        self._chosen: LRUCache[Hashable, PreparedRun] = LRUCache(_MOST_VALUES)

    def run(self, inputs: Mapping[str, Any], as_tensors: bool = False) -> dict[str, Any]:
        return self._choose(inputs).run(inputs, as_tensors)

    def plans(self, inputs: Mapping[str, Any], compiled: bool = False) -> Plans:
        return self._choose(inputs).plans(inputs, compiled)

    def trace(self, inputs: Mapping[str, Any]) -> list[Any]:
        return self._general.trace(inputs)

    def _choose(self, inputs: Mapping[str, Any]) -> PreparedRun:
        key: tuple[Any, ...] = ()
        for name in self._flags:
            flag = inputs[name]
            if not isinstance(flag, np.ndarray | np.generic) or flag.size != 1:
                return self._general
            key += flag.dtype, flag.shape, flag.tobytes()
        return self._chosen.lookup(key) or self._chosen.put(key, self._variant(inputs))

    def _variant(self, inputs: Mapping[str, Any]) -> PreparedRun:
        values = self._conditions.run({name: inputs[name] for name in self._flags})
        conditions = [values[node.inputs[0]] for node in self._ifs]
        if any(x.size != 1 for x in conditions):
            return self._general  # which reports that
        taken = tuple(bool(x.item()) for x in conditions)
        if taken not in self._variants and len(self._variants) < _MOST_VARIANTS:
            decided = _decided(self._graph, self._ifs, taken)
            fed, fetched, settings = self._arguments
            variant = prepare_run(decided, fed, fetched, replace(settings, taken=taken))
            self._variants.setdefault(taken, variant)
        return self._variants.get(taken, self._general)


Run: TypeAlias = PreparedRun | SpecializedRun


def specialized_run(
    graph: OnnxGraph, fed: _Names, fetched: _Names | None, settings: Settings
) -> Run:
    """The callable from `fed` to `fetched`, specialized on its flags if it has any."""
    large = [node for node in graph.nodes if _is_large_if(node)]
    if large and settings.optimize and not settings.on_cpu:
        needed = set(execution_subgraph(graph, fed, fetched).nodes).intersection(large)
        flags = {node: _flags_of(node, graph, fed, settings) for node in large if node in needed}
        if decided := {node: names for node, names in flags.items() if names}:
            return SpecializedRun(graph, fed, fetched, settings, decided)
    return prepare_run(graph, fed, fetched, settings)


def _is_large_if(node: OnnxNode) -> bool:
    return node.kind == "If" and sum(len(x.nodes) for x in nested_graphs(node)) > MOST_COND_NODES


def _flags_of(node: OnnxNode, graph: OnnxGraph, fed: _Names, settings: Settings) -> _Names:
    """The flags that decide the If `node`; none if anything else has a part in that."""
    part = execution_subgraph(graph, fed, node.inputs)
    read = {*node.inputs, *(name for inner in part.nodes for name in inner.reads)}
    names = tuple(filter(read.__contains__, fed))
    is_pure = all(x.kind in _PURE and not settings.converters.is_custom(x) for x in part.nodes)
    are_flags = not part.missing_inputs and all(_is_flag(graph.info(name)) for name in names)
    return names if is_pure and are_flags else ()


def _is_flag(info: TensorInfo) -> bool:
    is_discrete = info.dtype is not None and info.dtype.kind in "biu"
    return is_discrete and not info.sequence and info.shape in ((), (1,))


def _decided(graph: OnnxGraph, ifs: Sequence[OnnxNode], taken: Sequence[bool]) -> OnnxGraph:
    """`graph` with a constant for the condition of each of `ifs`."""
    names = {True: "jitnet::true", False: "jitnet::false"}
    constants = {name: np.broadcast_to(value, ()) for value, name in names.items()}
    changed = {x: replace(x, inputs=(names[way],)) for x, way in zip(ifs, taken, strict=True)}
    nodes = tuple(changed.get(node, node) for node in graph.nodes)
    return replace(graph, nodes=nodes, constants={**graph.constants, **constants})
