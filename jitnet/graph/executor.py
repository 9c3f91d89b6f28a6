"""Running a graph: as few plans as its data-dependent shapes and control flow allow.

A graph starts as one segment. Where tracing finds a node that must read computed values, the
segment is cut there, for good. A branch on data, or a loop whose rounds differ, runs here, with
an executor of its own for each subgraph.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitnet.backends import interruption
from jitnet.backends.protocol import Backend
from jitnet.compiler.dtypes import FLOAT32, INT64, Array
from jitnet.errors import ModelError, ShapeError
from jitnet.graph.analysis import execution_subgraph
from jitnet.graph.segments import Counts, Segment, Split
from jitnet.graph.structure import Graph, Node, TensorInfo
from jitnet.graph.support import Converters
from jitnet.lang.tracing import LOCK
from jitnet.runtime.plans import Plan
from jitnet.runtime.registry import backend_of


@dataclass(frozen=True)
class Settings:
    """How a model is run."""

    device: str
    converters: Converters
    optimize: bool = True
    on_cpu: frozenset[str] = frozenset()


@dataclass(eq=False)
class _Control:
    """An If or a Loop that runs from Python."""

    nodes: Sequence[Node]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    backend: Backend
    bodies: dict[Graph, Executor] = field(default_factory=dict)


Part = Segment | _Control


def on_host(value: Any, backend: Backend) -> Any:
    """A value of the executor as numpy arrays, which may be shared."""
    if type(value) is list:
        return [on_host(item, backend) for item in value]
    return (
        value.array() if type(value) is Counts else value if value is None else backend.read(value)
    )


def on_device(value: Any, backend: Backend) -> Any:
    """The inverse of `on_host`."""
    if type(value) is list:
        return [on_device(item, backend) for item in value]
    return value if value is None else backend.write(value)


class Executor:
    """Computes the tensors `fetches` of a graph from the tensors `feeds`."""

    def __init__(
        self,
        graph: Graph,
        feeds: Sequence[str],
        fetches: Sequence[str],
        settings: Settings,
        outer: Mapping[str, Array] | None = None,
    ) -> None:
        self.backend = backend_of(settings.device)
        self._feeds, self._fetches, self._settings = tuple(feeds), tuple(fetches), settings
        visible = {name: outer[name] for name in graph.captured if name in outer} if outer else {}
        self._constants = {
            n: a for n, a in (visible | {**graph.constants}).items() if n not in feeds
        }
        self._dynamic = {
            info.name: [
                axis for axis, size in enumerate(info.shape or ()) if not isinstance(size, int)
            ]
            for info in graph.inputs
        }
        nodes = execution_subgraph(graph, feeds, fetches).nodes
        self._last_read = {name: node for node in nodes for name in node.reads}
        runs = itertools.groupby(
            nodes, lambda node: self._is_pinned(node) if settings.optimize else node
        )
        self._parts: list[Part] = [self._part(list(run)) for _, run in runs]

    def _is_pinned(self, node: Node) -> bool:
        return not self._settings.on_cpu.isdisjoint(
            (node.label, *node.outputs, *self._constant_reads(node))
        )

    def _constant_reads(self, node: Node) -> Collection[str]:
        return [name for name in node.reads if name in self._constants]

    def _part(self, nodes: Sequence[Node], control: bool = False) -> Part:
        own = set(nodes)
        made = {name: None for node in nodes for name in node.outputs if name not in self._feeds}
        read = {name: None for node in nodes for name in node.reads if name not in made}
        inputs = tuple(name for name in read if name not in self._constants)
        outputs = tuple(
            name
            for name in made
            if name in self._fetches or self._last_read.get(name, nodes[0]) not in own
        )
        if control:
            return _Control(nodes, inputs, outputs, self.backend)
        backend = backend_of("cpu") if self._is_pinned(nodes[0]) else self.backend
        converters = self._settings.converters
        return Segment(nodes, inputs, outputs, self._constants, converters, backend, self._dynamic)

    def _split(self, part: Part, split: Split) -> list[Part]:
        """Cuts a segment for every later run, and returns its pieces for this one."""
        start, stop = split.position, split.position + split.on_host
        stretches = part.nodes[:start], part.nodes[start:stop], part.nodes[stop:]
        pieces = [self._part(nodes, control=n == 1) for n, nodes in enumerate(stretches) if nodes]
        with LOCK:
            self._parts = [new for old in self._parts for new in (pieces if old is part else [old])]
        return pieces

    def run(
        self, inputs: Sequence[Any], plans: list[Plan] | None = None, compiled: bool = False
    ) -> list[Any]:
        """The fetches, which may share memory with the inputs and the constants.

        Given `plans`, it collects there the plans that it takes, and does not run the last.
        """
        values = dict(zip(self._feeds, inputs, strict=True))
        pending = self._parts[::-1]
        while pending:
            part = pending.pop()
            try:
                arguments = [values[name] for name in part.inputs]
                if isinstance(part, _Control):
                    results = self._control(part, values, plans)
                elif plans is not None and (
                    plans.extend(part.plans(arguments, compiled)) or not pending
                ):  # type: ignore[func-returns-value]
                    return []
                elif part.backend is self.backend:
                    results = part.run(arguments)
                else:
                    moved = on_device(on_host(arguments, self.backend), part.backend)
                    results = on_device(on_host(part.run(moved), part.backend), self.backend)
            except Split as split:
                pending += self._split(part, split)[::-1]
                continue
            values.update(zip(part.outputs, results, strict=True))
            if pending:
                self._free(part, values)
        return [self._value(name, values) for name in self._fetches]

    def _free(self, part: Part, values: dict[str, Any]) -> None:
        own = set(part.nodes)
        for name in part.inputs:
            if self._last_read[name] in own and name not in self._fetches:
                del values[name]

    def _value(self, name: str, values: Mapping[str, Any]) -> Any:
        return values[name] if name in values else self.backend.write(self._constants[name])

    def _control(
        self, part: _Control, values: Mapping[str, Any], plans: list[Plan] | None
    ) -> list[Any]:
        [node] = part.nodes

        def call(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
            if len(inputs) != len(graph.inputs):
                raise ModelError(f"the subgraph of {node} does not take {len(inputs)} inputs")
            captured = [name for name in graph.captured if name not in self._constants]
            if graph not in part.bodies:
                names = [*(info.name for info in graph.inputs), *captured]
                fetches = [info.name for info in graph.outputs]
                part.bodies[graph] = Executor(
                    graph, names, fetches, self._settings, self._constants
                )
            arguments = [*inputs, *(values[name] for name in captured)]
            if plans is not None:
                part.bodies[graph].run(arguments, found := [])
                plans.extend(plan for plan in found if plan not in plans)
            return part.bodies[graph].run(arguments)

        inputs = [self._value(name, values) if name else None for name in node.inputs]
        if node.op_type == "If":
            taken = self._scalar(inputs[0], node)
            results = call(node.attributes["then_branch" if taken else "else_branch"], ())
        else:
            results = self._loop(node, inputs, call)
        if len(results) < len(node.outputs):
            raise ModelError(f"{node} names {len(node.outputs)} outputs, but has {len(results)}")
        named = dict(zip(node.outputs, results, strict=False))
        return [named[name] for name in part.outputs]

    def _scalar(self, value: Any, node: Node) -> Any:
        array = on_host(value, self.backend)
        if not isinstance(array, np.ndarray) or array.size != 1:
            raise ShapeError(f"the condition and the count of {node} must each be one element")
        return array.item()

    def _loop(self, node: Node, inputs: list[Any], call: Any) -> list[Any]:
        count, condition, *states = inputs + [None] * (2 - len(inputs))
        body: Graph = node.attributes["body"]
        stacks: list[list[Any]] = [[] for _ in body.outputs[1 + len(states) :]]
        going = condition is None or self._scalar(condition, node)
        for round_ in itertools.count() if count is None else range(self._scalar(count, node)):
            if not going:
                break
            interruption.check()
            header = Counts(INT64, (), (round_,)), self.backend.write(np.array(True))
            more, *results = call(body, [*header, *states])
            going, states = condition is None or self._scalar(more, node), results[: len(states)]
            for stack, output in zip(stacks, results[len(states) :], strict=True):
                stack.append(on_host(output, self.backend))
        declared = body.outputs[1 + len(states) :]
        stacked = (_stacked(*pair, node) for pair in zip(stacks, declared, strict=True))
        return [*states, *map(self.backend.write, stacked)]


def _stacked(sequence: list[Array], declared: TensorInfo, node: Node) -> Array:
    """The outputs of a loop's rounds, joined. With no rounds, only the model knows their form."""
    if not sequence:
        shape = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
        return np.empty((0, *shape), declared.dtype or FLOAT32)
    if len(shapes := {array.shape for array in sequence}) > 1:
        raise ShapeError(f"the rounds of {node} give {declared.name!r} in several shapes: {shapes}")
    return np.stack(sequence)
