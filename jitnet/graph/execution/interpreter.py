"""Nodes that run from Python: branches on data, irregular loops, and those on lists or strings."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.backends import cancellation
from jitnet.backends.protocol import Backend
from jitnet.compiler.ir.dtypes import INT64, Array
from jitnet.errors import BoundsError, ModelError, ShapeError
from jitnet.graph.execution import strings
from jitnet.graph.io.tensors import empty_stack
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode, TensorInfo, loop_header
from jitnet.graph.ir.values import ShapeTensor, to_device, to_host
from jitnet.graph.ops.resolver import Converters, error_context


@dataclass(frozen=True)
class Interpreter:
    """Runs one node on what the executor holds."""

    node: OnnxNode
    backend: Backend
    converters: Converters
    call: Callable[[OnnxGraph, Sequence[Any]], list[Any]]
    """Runs one of the node's subgraphs."""

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The node's results."""
        if self.node.kind == "If":
            return self._branch(*inputs)
        if self.node.kind == "Loop":
            return self._loop(*inputs)
        if self.node.kind == "Identity":
            return list(inputs)
        if self.node.kind in _ON_LISTS and isinstance(inputs[0], list):
            return [_ON_LISTS[self.node.kind](self, *inputs)]
        arrays = to_host(list(inputs), self.backend)
        if hosted := self.converters.host_function(self.node):
            results = self._in_python(hosted, arrays)
        else:
            results = strings.run_encoded(self.node, arrays, self._in_kernels)
        return list(to_device(results, self.backend))

    def _in_python(self, function: Callable[..., Any], arrays: Sequence[Any]) -> list[Any]:
        with error_context(self.node):
            result = function(*arrays, **self.node.attributes)
        return list(result) if isinstance(result, tuple) else [result]

    def _in_kernels(self, arrays: Sequence[Any]) -> list[Any]:
        results = self.call(
            strings.single_node_graph(self.node), to_device(list(arrays), self.backend)
        )
        return list(to_host(results, self.backend))

    def _number(self, value: Any, role: str) -> Any:
        array = to_host(value, self.backend)
        if not isinstance(array, np.ndarray) or array.size != 1:
            shape = getattr(array, "shape", "none")
            raise ShapeError(f"the {role} of {self.node} must be one element; its shape is {shape}")
        return array.item()

    def _branch(self, condition: Any) -> list[Any]:
        taken = "then_branch" if self._number(condition, "condition") else "else_branch"
        return self.call(self.node.attributes[taken], ())

    def _loop(self, count: Any = None, condition: Any = None, *states: Any) -> list[Any]:
        body: OnnxGraph = self.node.attributes["body"]
        carried, (counter_shape, condition_shape) = len(states), loop_header(body)
        stacks: list[tuple[TensorInfo, list[Array]]] = [
            (info, []) for info in body.outputs[1 + carried :]
        ]
        true, going = self.backend.write(np.full(condition_shape, True)), condition
        for k in itertools.count() if count is None else range(self._number(count, "count")):
            if condition is not None and not self._number(going, "condition"):
                break
            cancellation.check()
            going, *results = self.call(
                body, [ShapeTensor(INT64, counter_shape, (k,)), true, *states]
            )
            states = tuple(results[:carried])
            for (_, stack), output in zip(stacks, results[carried:], strict=True):
                stack.append(to_host(output, self.backend))
        return [*states, *(to_device(self._stacked(*stack), self.backend) for stack in stacks)]

    def _stacked(self, declared: TensorInfo, outputs: list[Array]) -> Array:
        """The outputs of all rounds, joined."""
        if not outputs:
            return empty_stack(declared)
        if not all(isinstance(output, np.ndarray) for output in outputs):
            raise ModelError(f"{self.node} can stack only tensors, and {declared.name!r} is none")
        if len(shapes := {output.shape for output in outputs}) > 1:
            raise ShapeError(
                f"the rounds of {self.node} give {declared.name!r} in several shapes: {shapes}"
            )
        return np.stack(outputs)

    def _place(self, items: list[Any], position: Any, last: int) -> int:
        """`position` counted from the front. It may be at most `last`, its default."""
        place: int = last if position is None else self._number(position, "position")
        if not -len(items) <= place <= last:
            raise BoundsError(
                f"in {self.node}: position {place} is out of range for a sequence of {len(items)}"
            )
        return place + len(items) if place < 0 else place

    def _length(self, items: list[Any]) -> ShapeTensor:
        return ShapeTensor(INT64, (), (len(items),))

    def _at(self, items: list[Any], position: Any) -> Any:
        return items[self._place(items, position, last=len(items) - 1)]

    def _insert(self, items: list[Any], item: Any, position: Any = None) -> list[Any]:
        place = self._place(items, position, last=len(items))
        return [*items[:place], item, *items[place:]]

    def _erase(self, items: list[Any], position: Any = None) -> list[Any]:
        place = self._place(items, position, last=len(items) - 1)
        return [*items[:place], *items[place + 1 :]]


_ON_LISTS: dict[str, Callable[..., Any]] = {
    "SequenceLength": Interpreter._length,
    "SequenceAt": Interpreter._at,
    "SequenceInsert": Interpreter._insert,
    "SequenceErase": Interpreter._erase,
    "jitnet::Item": Interpreter._at,
}


def only_rearranges(node: OnnxNode) -> bool:
    """Whether `node`, given a sequence, touches none of the elements of its items."""
    return node.kind in _ON_LISTS or node.kind == "Identity"
