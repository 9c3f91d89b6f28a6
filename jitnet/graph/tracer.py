"""Tracing ONNX nodes: each becomes calls of the op library, and a loop becomes a native one."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

import jitnet.lang as jl
from jitnet.compiler.nodes import Origin
from jitnet.errors import DTypeError, JitnetError, ModelError, ShapeError, TraceError
from jitnet.graph.structure import Graph, Node
from jitnet.graph.support import Converters, given_inputs, is_control
from jitnet.lang.shapes import element, settled
from jitnet.lang.tracing import attributed
from jitnet.lang.values import frozen

_FOREVER = 2**63 - 1


class Irregular(TraceError):
    """A loop's rounds differ in their shapes or their branches, so it cannot be traced once."""


class Tracer:
    """The values of one graph in a trace. A constant enters when it is first read."""

    def __init__(self, converters: Converters, values: MutableMapping[str, Any]) -> None:
        self._converters, self.values = converters, values

    def __getitem__(self, name: str) -> Any:
        value = self.values[name] if name else None
        if isinstance(value, np.ndarray):
            value = self.values[name] = frozen(value)
        return value

    def add(self, node: Node) -> None:
        """Traces `node`. What was fed keeps its value."""
        try:
            if is_control(node):
                results = self._branch(node) if node.op_type == "If" else self._loop(node)
            else:
                results = self._convert(node)
        except JitnetError as error:
            raise type(error)(f"in {node}: {error}") from error.__cause__
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"{node} is malformed: {type(error).__name__}: {error}") from error
        if any(node.outputs[len(results) :]):
            raise ModelError(f"{node} names {len(node.outputs)} outputs, but has {len(results)}")
        for name, result in zip(node.outputs, results, strict=False):
            self.values.setdefault(name, result)

    def _convert(self, node: Node) -> Sequence[Any]:
        converter = self._converters.find(node)
        assert converter is not None
        keywords = dict(node.attributes)
        if "outputs" in converter.parameters:
            keywords["outputs"] = len(node.outputs)
        name = converter.function.__name__ if converter.lenient else node.op_type.lower()
        with attributed(Origin(name, node.label)):
            result = converter.function(*(self[name] for name in given_inputs(node)), **keywords)
        return result if isinstance(result, tuple) else (result,)

    def _graph(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        if len(inputs) != len(graph.inputs):
            raise ModelError(f"its subgraph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        given: Mapping[str, Any] = {name: self[name] for name in graph.captured}
        own = {info.name: value for info, value in zip(graph.inputs, inputs, strict=True)}
        inner = Tracer(self._converters, {**given, **graph.constants, **own})
        for node in graph.nodes:
            inner.add(node)
        return [inner[info.name] for info in graph.outputs]

    def _branch(self, node: Node) -> list[Any]:
        [taken] = jl.known(self[node.inputs[0]])
        return self._graph(node.attributes["then_branch" if taken else "else_branch"], ())

    def _loop(self, node: Node) -> list[Any]:
        count, going, *states = (
            self[name] for name in (*node.inputs, "", "")[: max(len(node.inputs), 2)]
        )
        body: Graph = node.attributes["body"]
        stacks = len(body.outputs) > len(states) + 1
        if not all(isinstance(state, jl.Value) for state in states):
            raise Irregular("a loop that carries a sequence or an optional cannot be traced")
        rounds: Any = _FOREVER
        if count is not None:
            [rounds] = jl.known(count) if stacks else settled(count) or [element(count)]
        if going is not None:
            [first] = jl.known(going) if stacks else settled(going) or [element(going)]
            rounds = jl.where(first, rounds, 0) if isinstance(first, jl.Scalar) else rounds * first

        def step(k: jl.Scalar, state: Sequence[jl.Value]) -> tuple[Any, list[Any], list[Any]]:
            more, *results = self._graph(body, [jl.as_value(k), jl.as_value(True), *state])
            if not all(isinstance(result, jl.Value) for result in results):
                raise Irregular("a round gives a sequence or an optional")
            return more, results[: len(states)], results[len(states) :]

        def stacking(k: jl.Scalar, state: Sequence[jl.Value]) -> tuple[Any, Any]:
            more, following, outputs = step(k, state)
            if going is not None and settled(more) != [True]:
                raise Irregular("the length of its stacked outputs depends on data")
            return following, outputs

        def carrying(k: jl.Scalar, state: Sequence[jl.Value]) -> list[Any]:
            more, following, _ = step(k, state[1:])
            return [jl.as_value(True if going is None else element(more)), *following]

        try:
            if not stacks:
                start = [jl.as_value(True), *states]
                return list(jl.loop(rounds, start, carrying, proceed=lambda state: state[0])[1:])
            if rounds >= 2**31:
                raise Irregular("it stacks outputs for as long as its condition holds")
            final, stacked = jl.unfold(max(rounds, 0), states, stacking)
        except (TraceError, ShapeError, DTypeError) as error:
            raise Irregular(f"the loop cannot be traced as a whole: {error}") from None
        return [*final, *stacked]
