"""Runs a graph in as few plans as its data-dependent shapes and control flow allow.

A graph starts as one partition. Where tracing finds a node that must read computed values, the
partition is split for good, so that its start is not traced again for each value. A node that
cannot be traced is interpreted, with an executor of its own for each subgraph.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jitnet.backends import cancellation
from jitnet.backends.protocol import Backend
from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.ir.graph import Precision
from jitnet.eager.jit.compiled import FastPath
from jitnet.eager.jit.specialization import SizeHint
from jitnet.errors import out_of_memory
from jitnet.graph.analysis import execution_subgraph
from jitnet.graph.caching.runs import ModelPlans, SavedExecutor
from jitnet.graph.caching.stages import Label, Layout
from jitnet.graph.execution.interpreter import NodeInterpreter
from jitnet.graph.execution.partition import Partition, Split
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode
from jitnet.graph.ir.values import to_device, transfer
from jitnet.graph.ops.resolver import Converters, is_control, named_results
from jitnet.runtime.devices import backend_of
from jitnet.runtime.plan import Plans

# A split takes time linear in the partition's length. So that many splits are not quadratic, a
# graph that has this many stages already has its remainder divided into chunks.
_MANY_STAGES = 64
_CHUNK = 128


@dataclass(frozen=True)
class Settings:
    """How a model is run."""

    device: str
    converters: Converters
    optimize: bool = True
    on_cpu: frozenset[str] = frozenset()
    precision: Precision = None
    size_hint: SizeHint = None
    plans: ModelPlans | None = None
    """The plan cache, if the graph is the file's own."""
    taken: tuple[bool, ...] = ()
    """The ways of the large If nodes that have been decided in it."""


@dataclass(eq=False)
class _Stage:
    """The nodes from `start` to `stop`: a partition, or else one interpreted node."""

    start: int
    stop: int
    device: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    last_uses: tuple[str, ...]
    """The inputs that nothing reads afterwards."""
    partition: Partition | None = None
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
        saved: SavedExecutor | None = None,
    ) -> None:
        self._saved = saved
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
        self._stages: dict[int, _Stage] = {}
        self.labels = self._labels(is_nested=outer is not None) if saved else {}
        self._divide()
        if saved and (known := [stage.layout for stage in saved.stages()]):
            for layout in known:
                self._make(layout.start, layout.stop, layout.is_interpreted)
            if known[-1].stop < len(self._nodes):
                self._make(known[-1].stop, len(self._nodes))

    def __len__(self) -> int:
        return len(self._nodes)

    def _labels(self, is_nested: bool) -> dict[str, Label]:
        """Desugaring makes up names that differ between processes, so saved stages use places."""
        labels: dict[str, Label] = {
            name: (position, number)
            for position, node in enumerate(self._nodes)
            for number, name in enumerate(node.outputs)
        }
        return labels | {name: n if is_nested else name for n, name in enumerate(self._feeds)}

    def _add(self, node: OnnxNode) -> None:
        renames = node.op_type == "Identity" and not self._settings.converters.is_custom(node)
        if renames and node.inputs[0] in self._constants:  # it stays a constant beyond any split
            self._constants[node.outputs[0]] = self._constants[node.inputs[0]]
        else:
            self._nodes += self._settings.converters.desugar(node)

    def _divide(self) -> None:
        """Make the initial stages: one for each device, or for each node without `optimize`."""

        def group(position: int) -> str | int:
            node = self._nodes[position]
            return position if self._must_interpret(node) or not optimize else self._device(node)

        optimize = self._settings.optimize
        for _, run in itertools.groupby(range(len(self._nodes)), group):
            start, *others = run
            self._make(start, start + 1 + len(others), self._must_interpret(self._nodes[start]))

    def _device(self, node: OnnxNode) -> str:
        constants = (name for name in node.inputs if name in self._constants)
        is_pinned = not self._settings.on_cpu.isdisjoint((node.name, *node.outputs, *constants))
        return "cpu" if is_pinned else self._settings.device

    def _must_interpret(self, node: OnnxNode) -> bool:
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
        last_uses = tuple(name for name in inputs if last_read[name] < stop)
        stage = _Stage(start, stop, self._device(nodes[0]), inputs, outputs, last_uses)
        saved = None
        if self._saved:
            ends = (tuple(map(self.labels.__getitem__, x)) for x in (inputs, outputs, last_uses))
            saved = self._saved.stage(Layout._make((start, stop, *ends, interpreted)))
            if interpreted:
                saved.record()
        if not interpreted:
            declared = [self._graph.info(name) for name in inputs]
            converters, backend = self._settings.converters, backend_of(stage.device)
            how = converters, backend, self._settings.precision, self._settings.size_hint
            stage.partition = Partition(nodes, declared, outputs, self._constants, *how, saved)
        self._stages[start] = stage

    def _split(self, stage: _Stage, split: Split) -> None:
        """Replace `stage` by its pieces, last first, so another thread finds what follows each."""
        position = stage.start + split.position
        rest = position + 1 if split.interpreted else position
        length = _CHUNK if len(self._stages) > _MANY_STAGES else len(self._nodes)
        for start in reversed(range(rest, stage.stop, length)):
            self._make(start, min(start + length, stage.stop))
        if split.interpreted:
            self._make(position, rest, interpreted=True)
        if position > stage.start:
            self._make(stage.start, position)

    def run(self, inputs: Sequence[Any], plans: Plans | None = None) -> list[Any]:
        """The fetches, which may share memory with the inputs and the constants."""
        values, position = dict(zip(self._feeds, inputs, strict=True)), 0
        while position < len(self._nodes):
            position = self._advance(self._stages[position], values, plans)
        return self._values(self._fetches, values, self.backend)

    def plans(self, inputs: Sequence[Any], compiled: bool = False) -> Plans:
        """The plans that `run` would take; or none, if they are to be `compiled` instead.

        All stages but a last partition must run for that.
        """
        values, position = dict(zip(self._feeds, inputs, strict=True)), 0
        plans: Plans = {}
        while position < len(self._nodes):
            stage = self._stages[position]
            is_last = stage.partition is not None and stage.stop == len(self._nodes)
            last = ("compile" if compiled else "lower") if is_last else "run"
            position = self._advance(stage, values, None if compiled else plans, last)
        return plans

    def fast_path(self, inputs: Sequence[Any]) -> FastPath | None:
        """The fast path for `inputs`, if one plan has computed all the fetches from them."""
        stage = self._stages.get(0)
        if stage is None or stage.partition is None or stage.partition.backend is not self.backend:
            return None
        if stage.stop < len(self._nodes) or stage.outputs != self._fetches:
            return None
        positions = [list(self._feeds).index(name) for name in stage.inputs]
        return stage.partition.fast_path([inputs[n] for n in positions], positions)

    def _advance(
        self, stage: _Stage, values: dict[str, Any], plans: Plans | None, last: str = "run"
    ) -> int:
        """Run or split `stage`, and return the position of the next node to run."""
        cancellation.check()
        backend = backend_of(stage.device)
        arguments = transfer([values[name] for name in stage.inputs], self.backend, backend)
        try:
            if stage.partition is None:
                results = self._interpret(stage, arguments, plans)
            else:
                results = stage.partition.run(arguments, plans, last)
        except Split as split:
            self._split(stage, split)
            return stage.start
        except MemoryError as error:  # a model's attributes also size the tables that tracing makes
            raise out_of_memory(error) from None
        if last != "run":
            return stage.stop
        values.update(zip(stage.outputs, transfer(results, backend, self.backend), strict=True))
        for name in stage.last_uses:
            del values[name]
        return stage.stop

    def _values(self, names: Sequence[str], known: dict[str, Any], backend: Backend) -> list[Any]:
        """Look `names` up in `known`, or else among the constants, which go to `backend`."""
        return [known[n] if n in known else to_device(self._constants[n], backend) for n in names]

    def _interpret(self, stage: _Stage, arguments: list[Any], plans: Plans | None) -> list[Any]:
        node, backend = self._nodes[stage.start], backend_of(stage.device)
        values = {"": None, **dict(zip(stage.inputs, arguments, strict=True))}

        def call(graph: OnnxGraph, inputs: Sequence[Any]) -> list[Any]:
            captured = [name for name in graph.captured if name in values]
            if graph not in stage.bodies:
                feeds = [*(info.name for info in graph.inputs), *captured]
                fetches = [info.name for info in graph.outputs]
                settings = replace(self._settings, device=stage.device)
                saved = self._saved_body(stage.start, graph, captured)
                body = Executor(graph, feeds, fetches, settings, self._constants, saved)
                stage.bodies[graph] = body
            return stage.bodies[graph].run([*inputs, *(values[name] for name in captured)], plans)

        inputs = self._values(node.inputs, values, backend)
        interpreter = NodeInterpreter(node, backend, self._settings.converters, call)
        results = named_results(node, interpreter.run(inputs))
        return [results[name] for name in stage.outputs]

    def _saved_body(
        self, position: int, body: OnnxGraph, captured: Sequence[str]
    ) -> SavedExecutor | None:
        if self._saved is None:
            return None
        # The interpreter's own small graphs, such as the one that stacks, differ in their nodes.
        bodies = self._nodes[position].subgraphs
        which = bodies.index(body) if body in bodies else tuple(x.kind for x in body.nodes)
        labels = tuple(map(self.labels.__getitem__, captured))
        return self._saved.plans.executor((self._saved.key, position, which, labels))
