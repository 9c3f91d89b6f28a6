"""Tracing ONNX nodes into calls of the op library, with If as `Cond` and Loop as `Loop`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.ir.graph import Origin
from jitnet.errors import DTypeError, ShapeError, TraceError, UnsupportedError
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode, given_inputs, loop_header
from jitnet.graph.ops.resolver import Converters, error_context, is_control, named_results
from jitnet.graph.ops.scan import as_loops
from jitnet.kernels.movement import reshape
from jitnet.lang.control import cond
from jitnet.lang.shapes import element, static_value
from jitnet.lang.tracing import current, name_scope
from jitnet.lang.values import as_constant, node_of

_FOREVER = 2**63 - 1
_MOST_STACKED = 2**31  # a larger count is an exporter's way to say "no limit"

# A `Cond` compiles both branches and packs the weights of both, to save a return to Python. An If
# that is larger than this ends the plan instead, and so prepares a branch only when it is taken.
MOST_COND_NODES = 32
_MOST_COND_WEIGHTS = 1 << 20  # elements


class Irregular(TraceError):
    """Control flow cannot be traced into one node, as when a loop's state changes its shape."""


class Tracer:
    """The traced values of one graph, by name. A constant is traced when it is first read."""

    def __init__(
        self, converters: Converters, given: Mapping[str, Any], constants: Mapping[str, Array]
    ) -> None:
        self._converters, self._constants = converters, constants
        self._values = {"": None, **given}

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = as_constant(self._constants[name])
        return self._values[name]

    def add(self, node: OnnxNode) -> None:
        """Traces `node`. An output that was fed keeps the fed value."""
        for part in as_loops(node):
            for name, result in named_results(part, self._results(part)).items():
                self._values.setdefault(name, result)

    def _results(self, node: OnnxNode) -> Sequence[Any]:
        with error_context(node):
            if not is_control(node):
                return self._convert(node)
            return self._if(node) if node.op_type == "If" else self._loop(node)

    def _convert(self, node: OnnxNode) -> Sequence[Any]:
        converter = self._converters.find(node)
        assert converter is not None
        keywords = {
            name: functools.partial(self._body, value) if isinstance(value, OnnxGraph) else value
            for name, value in node.attributes.items()
        }
        if "outputs" in converter.parameters:
            keywords["outputs"] = len(node.outputs)
        with name_scope(Origin(node.op_type.lower(), node.label)):
            result = converter.function(*(self[name] for name in given_inputs(node)), **keywords)
        results = result if isinstance(result, tuple) else (result,)
        if converter.lenient and not all(isinstance(x, jl.Value | list) for x in results):
            raise TraceError(f"its op must return a value or a tuple of them, not {result!r}")
        return results

    def _body(self, graph: OnnxGraph, inputs: Sequence[Any]) -> list[Any]:
        """Traces a subgraph for a converter, which cannot fall back on the interpreter."""
        try:
            return self._graph(graph, inputs)
        except Irregular as error:
            raise UnsupportedError(f"its subgraph must be traced whole, but {error}") from None

    def _graph(self, graph: OnnxGraph, inputs: Sequence[Any]) -> list[Any]:
        given = {name: self[name] for name in graph.captured}
        given.update(zip((info.name for info in graph.inputs), inputs, strict=True))
        inner = type(self)(self._converters, given, graph.constants)
        for node in graph.nodes:
            inner.add(node)
        return [inner[info.name] for info in graph.outputs]

    def _if(self, node: OnnxNode) -> list[Any]:
        """One `Cond` if possible. Otherwise the taken branch, at the price of a graph break."""
        condition = _single(self[node.inputs[0]], "condition")
        branches = node.attributes["then_branch"], node.attributes["else_branch"]
        if static_value(condition) is None and self._suits_cond(node):
            # An If often guards a branch that is invalid for these shapes. If the branch that
            # fails is the one taken, it fails again below.
            with suppress(Exception):
                traced = (functools.partial(self._tensors, branch, ()) for branch in branches)
                return cond(reshape(condition, ()), *traced)
        [taken] = jl.known(condition)
        return self._graph(branches[not taken], ())

    def _suits_cond(self, node: OnnxNode) -> bool:
        reads = [self[name] for name in node.reads]
        if any(isinstance(x, list) for x in reads):  # it would be traced again for each length
            return False
        if current().modes is not None:  # an export has no other way
            return True
        graphs = nested_graphs(node)
        weights = [x.size for x in reads if x is not None and node_of(x).constant]
        weights += [array.size for graph in graphs for array in graph.constants.values()]
        nodes = sum(len(graph.nodes) for graph in graphs)
        return nodes <= MOST_COND_NODES and sum(weights) <= _MOST_COND_WEIGHTS

    def _tensors(self, graph: OnnxGraph, inputs: Sequence[Any]) -> list[jl.Value]:
        results = self._graph(graph, inputs)
        if not all(isinstance(result, jl.Value) for result in results):
            raise Irregular("a subgraph gives a sequence or an optional")
        return results

    def _loop(self, node: OnnxNode) -> list[Any]:
        count, going = (self[name] for name in (*node.inputs, "", "")[:2])
        states = [self[name] for name in node.inputs[2:]]
        body: OnnxGraph = node.attributes["body"]
        stacks = len(body.outputs) > len(states) + 1
        if not all(isinstance(state, jl.Value) for state in states):
            raise Irregular("a loop that carries a sequence or an optional cannot be traced")
        trips = _trip_count(count, going, on_host=stacks)
        try:
            repeat = self._scan_loop if stacks else self._while_loop
            return repeat(body, trips, states, conditional=going is not None)
        except (TraceError, ShapeError, DTypeError) as error:
            raise Irregular(f"the loop cannot be traced as a whole: {error}") from None

    def _step(self, body: OnnxGraph, k: jl.Scalar, states: Sequence[jl.Value]) -> list[jl.Value]:
        """Traces the body: the condition to go on, the next states, and the scan outputs."""
        header = map(reshape, (jl.as_value(k), jl.as_value(True)), loop_header(body))
        going, *results = self._tensors(body, [*header, *states])
        return [_single(going, "condition"), *results]

    def _while_loop(
        self, body: OnnxGraph, trips: Any, states: list[jl.Value], conditional: bool
    ) -> list[jl.Value]:
        def step(k: jl.Scalar, state: Sequence[jl.Value]) -> list[jl.Value]:
            going, *updated = self._step(body, k, state[1:])
            return [jl.as_value(element(going) if conditional else True), *updated]

        _, *final = jl.loop(trips, [jl.as_value(True), *states], step, proceed=lambda s: s[0])
        return list(final)

    def _scan_loop(
        self, body: OnnxGraph, trips: int, states: list[jl.Value], conditional: bool
    ) -> list[jl.Value]:
        def step(k: jl.Scalar, state: Sequence[jl.Value]) -> tuple[Any, Any]:
            going, *results = self._step(body, k, state)
            if conditional and static_value(going) != [True]:
                raise Irregular("the length of its stacked outputs depends on data")
            return results[: len(states)], results[len(states) :]

        if trips >= _MOST_STACKED:
            raise Irregular("it stacks outputs for as long as its condition holds")
        final, stacked = jl.unfold(trips, states, step)
        return [*final, *stacked]


def nested_graphs(node: OnnxNode) -> list[OnnxGraph]:
    """The subgraphs of `node`, at every depth."""
    return [graph for subgraph in node.subgraphs for graph in subgraph.all_graphs()]


def _single(x: Any, role: str) -> jl.Value:
    if not isinstance(x, jl.Value) or x.size != 1:
        raise ShapeError(f"the {role} must be one element, but it is {x!r}")
    return x


def _trip_count(count: jl.Value | None, going: jl.Value | None, on_host: bool) -> Any:
    """A loop's greatest trip count. To serve as a size, it must be read `on_host`."""

    def number(x: jl.Value, role: str) -> Any:
        x = _single(x, role)
        [only] = jl.known(x) if on_host else static_value(x) or [element(x)]
        return only

    trips = _FOREVER if count is None else jl.maximum(number(count, "count"), 0)
    first = True if going is None else number(going, "condition")
    if isinstance(first, jl.Scalar) and not on_host:
        return jl.where(first, trips, 0)
    return trips if first else 0
