"""Running a graph: as few plans as its data-dependent shapes and control flow allow.

A graph starts as one segment. Where tracing finds a node that must read computed values, the
segment is cut there, for good. A node that cannot be traced at all is interpreted, with an
executor of its own for each subgraph.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from jitnet.backends import cancellation
from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.ir.graph import Precision
from jitnet.errors import out_of_memory
from jitnet.graph.analysis import execution_subgraph
from jitnet.graph.execution.interpreter import NodeInterpreter
from jitnet.graph.execution.partition import Partition, Replay, Split
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode
from jitnet.graph.ir.values import to_device, transfer
from jitnet.graph.ops.resolver import Converters, is_control, named_results
from jitnet.runtime.devices import backend_of
from jitnet.runtime.plan import Plan

Plans: TypeAlias = dict[Plan, None]
"""The plans that a run has taken, once each and in order."""

# A cut costs as much as the segment is long. So that many cuts take linear time, a graph that
# is in this many parts already has the rest divided into stretches.
_MANY_PARTS = 64
_STRETCH = 128


@dataclass(frozen=True)
class Settings:
    """How a model is run."""

    device: str
    converters: Converters
    optimize: bool = True
    on_cpu: frozenset[str] = frozenset()
    precision: Precision = None


@dataclass(eq=False)
class _Part:
    """The nodes from `start` to `stop`: a segment, or else one node that is interpreted."""

    start: int
    stop: int
    device: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    spent: tuple[str, ...]
    """The inputs that nothing reads afterwards."""
    segment: Partition | None = None
    bodies: dict[OnnxGraph, Executor] = field(default_factory=dict)


class Executor:
    """Computes the tensors `fetches` of a graph from the tensors `feeds`."""

    def __init__(
        self,
        graph: OnnxGraph,
        feeds: Sequence[str],
        fetches: Sequence[str],
        settings: Settings,
        outer: Mapping[str, Array] | None = None,
    ) -> None:
        self.backend = backend_of(settings.device)
        self._graph, self._settings = graph, settings
        self._feeds, self._fetches = dict.fromkeys(feeds), tuple(fetches)
        visible = {name: outer[name] for name in graph.captured if name in outer} if outer else {}
        visible.update(graph.constants)
        self._constants = {name: visible[name] for name in visible.keys() - self._feeds}
        self._nodes: list[OnnxNode] = []
        for node in execution_subgraph(graph, feeds, fetches).nodes:
            self._add(node)
        # The fetches count as read after the last node, in their order.
        reads = [*(node.reads for node in self._nodes), *([name] for name in fetches)]
        self._last_read = {name: position for position, read in enumerate(reads) for name in read}
        self._parts: dict[int, _Part] = {}
        self._divide()

    def _add(self, node: OnnxNode) -> None:
        renames = node.op_type == "Identity" and not self._settings.converters.is_custom(node)
        if renames and node.inputs[0] in self._constants:  # it stays a constant beyond any cut
            self._constants[node.outputs[0]] = self._constants[node.inputs[0]]
        else:
            self._nodes += self._settings.converters.desugar(node)

    def _divide(self) -> None:
        """Makes the parts that the settings ask for."""

        def group(position: int) -> str | int:
            node = self._nodes[position]
            return position if self._is_opened(node) or not optimize else self._device(node)

        optimize = self._settings.optimize
        for _, run in itertools.groupby(range(len(self._nodes)), group):
            start, *others = run
            self._make(start, start + 1 + len(others), self._is_opened(self._nodes[start]))

    def _is_pinned(self, node: OnnxNode) -> bool:
        constants = (name for name in node.inputs if name in self._constants)
        return not self._settings.on_cpu.isdisjoint((node.name, *node.outputs, *constants))

    def _device(self, node: OnnxNode) -> str:
        return "cpu" if self._settings.on_cpu and self._is_pinned(node) else self._settings.device

    def _is_opened(self, node: OnnxNode) -> bool:
        """Whether the settings keep the nodes inside `node` from being traced as one."""
        if not is_control(node):
            return False
        inside = (name for graph in node.subgraphs for name in (*graph.labels, *graph.captured))
        return not self._settings.optimize or not self._settings.on_cpu.isdisjoint(inside)

    def _make(self, start: int, stop: int, interpreted: bool = False) -> None:
        nodes, last_read = self._nodes[start:stop], self._last_read
        made = {name: None for node in nodes for name in node.outputs if name not in self._feeds}
        read = {name: None for node in nodes for name in node.reads if name not in made}
        inputs = tuple(name for name in read if name not in self._constants)
        wanted = (name for name in made if last_read.get(name, start) >= stop)
        outputs = tuple(sorted(wanted, key=last_read.__getitem__))
        spent = tuple(name for name in inputs if last_read[name] < stop)
        part = _Part(start, stop, self._device(nodes[0]), inputs, outputs, spent)
        if not interpreted:
            declared = [self._graph.info(name) for name in inputs]
            converters, backend = self._settings.converters, backend_of(part.device)
            how = converters, backend, self._settings.precision
            part.segment = Partition(nodes, declared, outputs, self._constants, *how)
        self._parts[start] = part

    def _cut(self, part: _Part, cut: Split) -> None:
        """Replaces `part` by its pieces, last first: another thread must find what follows each."""
        position = part.start + cut.position
        rest = position + 1 if cut.interpreted else position
        length = _STRETCH if len(self._parts) > _MANY_PARTS else len(self._nodes)
        for start in reversed(range(rest, part.stop, length)):
            self._make(start, min(start + length, part.stop))
        if cut.interpreted:
            self._make(position, rest, interpreted=True)
        if position > part.start:
            self._make(part.start, position)

    def run(self, inputs: Sequence[Any], plans: Plans | None = None) -> list[Any]:
        """The fetches, which may share memory with the inputs and the constants."""
        values, position = dict(zip(self._feeds, inputs, strict=True)), 0
        while position < len(self._nodes):
            position = self._advance(self._parts[position], values, plans)
        return [self._value(name, values) for name in self._fetches]

    def plans(self, inputs: Sequence[Any], compiled: bool = False) -> list[Plan]:
        """The plans that `run` would take. All parts but a last segment have to run for that."""
        values, position = dict(zip(self._feeds, inputs, strict=True)), 0
        plans: Plans = {}
        while position < len(self._nodes):
            part = self._parts[position]
            if part.segment is None or part.stop < len(self._nodes):
                position = self._advance(part, values, plans)
                continue
            try:
                return [*plans, *part.segment.plans(self._arguments(part, values), compiled)]
            except Split as cut:
                self._cut(part, cut)
        return list(plans)

    def replay(self, inputs: Sequence[Any]) -> Replay | None:
        """If running `inputs` came down to one plan that made all the fetches, then that plan."""
        part = self._parts.get(0)
        if part is None or part.segment is None or part.segment.backend is not self.backend:
            return None
        if part.stop < len(self._nodes) or part.outputs != self._fetches:
            return None
        values = dict(zip(self._feeds, inputs, strict=True))
        return part.segment.replay(self._arguments(part, values))

    def _advance(self, part: _Part, values: dict[str, Any], plans: Plans | None) -> int:
        """Runs or cuts `part`, and returns the position from which to go on."""
        cancellation.check()
        arguments = self._arguments(part, values)
        try:
            if part.segment is None:
                results: Iterable[Any] = self._interpret(part, arguments, plans)
            else:
                if plans is not None:
                    plans.update(dict.fromkeys(part.segment.plans(arguments)))
                results = part.segment.run(arguments)
        except Split as cut:
            self._cut(part, cut)
            return part.start
        except MemoryError as error:  # a model's numbers size the tables that tracing makes, too
            raise out_of_memory(error) from None
        if part.device != self._settings.device:
            results = transfer(results, backend_of(part.device), self.backend)
        values.update(zip(part.outputs, results, strict=True))
        for name in part.spent:
            del values[name]
        return part.stop

    def _arguments(self, part: _Part, values: Mapping[str, Any]) -> list[Any]:
        arguments = [values[name] for name in part.inputs]
        if part.device != self._settings.device:
            arguments = transfer(arguments, self.backend, backend_of(part.device))
        return arguments

    def _value(self, name: str, values: Mapping[str, Any]) -> Any:
        return values[name] if name in values else to_device(self._constants[name], self.backend)

    def _interpret(self, part: _Part, arguments: list[Any], plans: Plans | None) -> list[Any]:
        node, backend = self._nodes[part.start], backend_of(part.device)
        values = {"": None, **dict(zip(part.inputs, arguments, strict=True))}

        def call(graph: OnnxGraph, inputs: Sequence[Any]) -> list[Any]:
            captured = [name for name in graph.captured if name in values]
            if graph not in part.bodies:
                feeds = [*(info.name for info in graph.inputs), *captured]
                fetches = [info.name for info in graph.outputs]
                settings = replace(self._settings, device=part.device)
                part.bodies[graph] = Executor(graph, feeds, fetches, settings, self._constants)
            return part.bodies[graph].run([*inputs, *(values[name] for name in captured)], plans)

        inputs = [
            values[name] if name in values else to_device(self._constants[name], backend)
            for name in node.inputs
        ]
        interpreter = NodeInterpreter(node, backend, self._settings.converters, call)
        found = named_results(node, interpreter.run(inputs))
        results = dict(zip(node.outputs, found, strict=False))
        return [results[name] for name in part.outputs]
