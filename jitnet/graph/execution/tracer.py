"""Tracing ONNX nodes: each becomes calls of the op library, and a loop becomes a native one."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.ir.graph import Origin
from jitnet.errors import DTypeError, ShapeError, TraceError, UnsupportedError
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode, given_inputs, loop_header
from jitnet.graph.ops.resolver import Converters, error_context, is_control, named_results
from jitnet.graph.ops.scan import as_loops
from jitnet.kernels.movement import reshape
from jitnet.lang.shapes import element, static_value
from jitnet.lang.tracing import name_scope
from jitnet.lang.values import as_constant

_FOREVER = 2**63 - 1
_MOST_STACKED = 2**31  # a larger count is an exporter's way to say "no limit"


class Irregular(TraceError):
    """A loop's rounds differ in their shapes or their branches, so it cannot be traced once."""


class Tracer:
    """The values of one graph in a trace. A constant enters when it is first read."""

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
        """Traces `node`. What was fed keeps its value."""
        for part in as_loops(node):
            results = named_results(part, self._results(part))
            for name, result in zip(part.outputs, results, strict=False):
                self._values.setdefault(name, result)

    def _results(self, node: OnnxNode) -> Sequence[Any]:
        with error_context(node):
            if not is_control(node):
                return self._convert(node)
            return self._branch(node) if node.op_type == "If" else self._loop(node)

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
        """A graph that a converter calls, which leaves no node to an interpreter."""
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

    def _branch(self, node: OnnxNode) -> list[Any]:
        [taken] = jl.known(_single(self[node.inputs[0]], "condition"))
        return self._graph(node.attributes["then_branch" if taken else "else_branch"], ())

    def _loop(self, node: OnnxNode) -> list[Any]:
        count, going = (self[name] for name in (*node.inputs, "", "")[:2])
        states = [self[name] for name in node.inputs[2:]]
        body: OnnxGraph = node.attributes["body"]
        stacks = len(body.outputs) > len(states) + 1
        if not all(isinstance(state, jl.Value) for state in states):
            raise Irregular("a loop that carries a sequence or an optional cannot be traced")
        rounds = _rounds(count, going, on_host=stacks)
        try:
            repeat = self._stacking if stacks else self._carrying
            return repeat(body, rounds, states, conditional=going is not None)
        except (TraceError, ShapeError, DTypeError) as error:
            raise Irregular(f"the loop cannot be traced as a whole: {error}") from None

    def _round(self, body: OnnxGraph, k: jl.Scalar, states: Sequence[jl.Value]) -> list[jl.Value]:
        """The condition for another round, the next states, and the outputs to stack."""
        header = map(reshape, (jl.as_value(k), jl.as_value(True)), loop_header(body))
        going, *results = self._graph(body, [*header, *states])
        if not all(isinstance(result, jl.Value) for result in results):
            raise Irregular("a round gives a sequence or an optional")
        return [_single(going, "condition"), *results]

    def _carrying(
        self, body: OnnxGraph, rounds: Any, states: list[jl.Value], conditional: bool
    ) -> list[jl.Value]:
        def step(k: jl.Scalar, state: Sequence[jl.Value]) -> list[jl.Value]:
            going, *following = self._round(body, k, state[1:])
            return [jl.as_value(element(going) if conditional else True), *following]

        _, *final = jl.loop(rounds, [jl.as_value(True), *states], step, proceed=lambda s: s[0])
        return list(final)

    def _stacking(
        self, body: OnnxGraph, rounds: int, states: list[jl.Value], conditional: bool
    ) -> list[jl.Value]:
        def step(k: jl.Scalar, state: Sequence[jl.Value]) -> tuple[Any, Any]:
            going, *results = self._round(body, k, state)
            if conditional and static_value(going) != [True]:
                raise Irregular("the length of its stacked outputs depends on data")
            return results[: len(states)], results[len(states) :]

        if rounds >= _MOST_STACKED:
            raise Irregular("it stacks outputs for as long as its condition holds")
        final, stacked = jl.unfold(rounds, states, step)
        return [*final, *stacked]


def _single(x: Any, role: str) -> jl.Value:
    if not isinstance(x, jl.Value) or x.size != 1:
        raise ShapeError(f"the {role} must be one element, but it is {x!r}")
    return x


def _rounds(count: jl.Value | None, going: jl.Value | None, on_host: bool) -> Any:
    """The most rounds that a loop can make. If that is to be a size, it must be `on_host`."""

    def number(x: jl.Value, role: str) -> Any:
        x = _single(x, role)
        [only] = jl.known(x) if on_host else static_value(x) or [element(x)]
        return only

    rounds = _FOREVER if count is None else jl.maximum(number(count, "count"), 0)
    first = True if going is None else number(going, "condition")
    if isinstance(first, jl.Scalar) and not on_host:
        return jl.where(first, rounds, 0)
    return rounds if first else 0
