"""The fallback interpreter: control flow that cannot be traced, sequences and strings."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.backends import cancellation
from jitnet.backends.protocol import Backend
from jitnet.compiler.ir.dtypes import INT64
from jitnet.errors import ModelError, ShapeError
from jitnet.graph.execution import strings
from jitnet.graph.io.tensors import empty_stack
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode, loop_header
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.ir.values import MapSequence, ShapeTensor, has_strings, to_device, to_host
from jitnet.graph.ops import sequences
from jitnet.graph.ops.resolver import Converters, error_context

_STACKED_AT_ONCE = 4  # a concatenation of more pieces compiles a kernel for each
_STACK = OnnxGraph(
    (
        OnnxNode("ConcatFromSequence", ("items",), ("padded",), {"axis": 0, "new_axis": 1}),
        OnnxNode("Slice", ("padded", "zero", "count"), ("stack",)),
    ),
    inputs=(TensorInfo("items"), TensorInfo("count")),
    outputs=(TensorInfo("stack"),),
    constants={"zero": np.zeros(1, INT64)},
)
_CONCAT = OnnxGraph(
    (OnnxNode("ConcatFromSequence", ("items",), ("stack",), {"axis": 0}),),
    inputs=(TensorInfo("items"),),
    outputs=(TensorInfo("stack"),),
)
_ON_LISTS: dict[str, Callable[..., Any]] = {
    "SequenceLength": lambda items: ShapeTensor(INT64, (), (len(items),)),
    "SequenceAt": sequences.sequence_at,
    "SequenceInsert": sequences.sequence_insert,
    "SequenceErase": sequences.sequence_erase,
    "jitnet::Item": sequences.sequence_at,
}


def run_loop(
    body: OnnxGraph,
    inputs: Sequence[Any],
    read: Callable[[Any, str], Any],
    step: Callable[[int, list[Any]], list[Any]],
    stack: Callable[[TensorInfo, list[Any]], Any],
) -> list[Any]:
    """Drives an ONNX Loop from Python, over traced values or run-time ones.

    `read(value, role)` gives a number, `step(k, states)` gives the body's outputs, and `stack`
    joins one scan output.
    """
    count, condition = (*inputs, None, None)[:2]
    going, states, history = condition, list(inputs[2:]), []
    for k in itertools.count() if count is None else range(read(count, "count")):
        if condition is not None and not read(going, "condition"):
            break
        cancellation.check()
        going, *results = step(k, states)
        states = results[: len(states)]
        history.append(results[len(states) :])
    declared = enumerate(body.outputs[1 + len(states) :])
    return [*states, *(stack(info, [outputs[n] for outputs in history]) for n, info in declared)]


@dataclass(frozen=True)
class NodeInterpreter:
    """Runs one ONNX node from Python, on the executor's run-time values."""

    node: OnnxNode
    backend: Backend
    converters: Converters
    call: Callable[[OnnxGraph, Sequence[Any]], list[Any]]
    """Runs one of the node's subgraphs."""

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The node's results."""
        if self.node.kind == "If":
            taken = "then_branch" if self._number(inputs[0], "condition") else "else_branch"
            return self.call(self.node.attributes[taken], ())
        if self.node.kind == "Loop":
            return self._loop(inputs)
        if self.node.kind == "Identity":
            return list(inputs)
        if self.node.kind in _ON_LISTS and isinstance(inputs[0], list):
            return [self._on_list(inputs)]
        arrays = to_host(list(inputs), self.backend)
        if function := self.converters.host_function(self.node):
            results = self._in_python(function, arrays)
        else:
            results = strings.run_encoded(self.node, arrays, self._in_kernels)
        return list(to_device(results, self.backend))

    def _in_python(self, function: Callable[..., Any], arrays: Sequence[Any]) -> list[Any]:
        with error_context(self.node):
            result = function(*arrays, **self.node.attributes)
        return list(result) if isinstance(result, tuple) else [result]

    def _in_kernels(self, arrays: Sequence[Any]) -> list[Any]:
        graph = strings.single_node_graph(self.node)
        results = self.call(graph, to_device(list(arrays), self.backend))
        return list(to_host(results, self.backend))

    def _number(self, value: Any, role: str) -> Any:
        array = to_host(value, self.backend)
        if not isinstance(array, np.ndarray) or array.size != 1:
            shape = getattr(array, "shape", "none")
            raise ShapeError(f"the {role} of {self.node} must be one element; its shape is {shape}")
        return array.item()

    def _loop(self, inputs: Sequence[Any]) -> list[Any]:
        body: OnnxGraph = self.node.attributes["body"]
        counter_shape, condition_shape = loop_header(body)
        true = self.backend.write(np.full(condition_shape, True))

        def step(k: int, states: list[Any]) -> list[Any]:
            return self.call(body, [ShapeTensor(INT64, counter_shape, (k,)), true, *states])

        return run_loop(body, inputs, self._number, step, self._stacked)

    def _stacked(self, declared: TensorInfo, outputs: list[Any]) -> Any:
        """Stacks padded groups, then joins those in pairs, so few kernels serve any trip count."""
        if not outputs:
            return to_device(empty_stack(declared), self.backend)
        if any(x is None or type(x) in (list, MapSequence) for x in outputs):
            raise ModelError(f"{self.node} can stack only tensors, and {declared.name!r} is none")
        if len(shapes := {output.shape for output in outputs}) > 1:
            raise ShapeError(f"{self.node} gives {declared.name!r} in several shapes: {shapes}")
        if has_strings(outputs) or any(type(x) is ShapeTensor for x in outputs):  # on the host
            return to_device(np.stack(to_host(outputs, self.backend)), self.backend)
        blocks = []
        for start in range(0, len(outputs), _STACKED_AT_ONCE):
            group = outputs[start : start + _STACKED_AT_ONCE]
            padded = group + group[:1] * (_STACKED_AT_ONCE - len(group))
            blocks += self.call(_STACK, [padded, ShapeTensor(INT64, (1,), (len(group),))])
        while len(blocks) > 1:
            pairs = [blocks[start : start + 2] for start in range(0, len(blocks), 2)]
            blocks = [self.call(_CONCAT, [pair])[0] if pair[1:] else pair[0] for pair in pairs]
        return blocks[0]

    def _on_list(self, inputs: Sequence[Any]) -> Any:
        """Runs a sequence op. Only its position, the last input, is read back."""
        slot = 2 if self.node.kind == "SequenceInsert" else 1
        position = [x if x is None else self._number(x, "position") for x in inputs[slot:]]
        with error_context(self.node):
            return _ON_LISTS[self.node.kind](*inputs[:slot], *position)


def only_rearranges(node: OnnxNode) -> bool:
    """Whether `node`, given a sequence, only moves its tensors, and reads none of them."""
    return node.kind in _ON_LISTS or node.kind == "Identity"
