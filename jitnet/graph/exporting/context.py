"""The state that all translation rules share, and the tensors that scalar expressions become.

A scalar expression becomes an ONNX tensor with one axis for each index variable that it depends on.
So `a[i] * b[j]` is a Mul of tensors of shapes (I, 1) and (J,).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import ZERO, Const, Expr, Var
from jitnet.compiler.ir.graph import Node, static_shape
from jitnet.compiler.symbolic import build
from jitnet.graph.exporting.builder import ExportBuilder, OnnxValue
from jitnet.lang.scalars import as_index
from jitnet.lang.values import Value

Axes: TypeAlias = tuple[Expr, ...]
"""The index variable of each axis. As in a `Compute`, that of an axis of size 1 is ZERO."""


class Broadcast(NamedTuple):
    """A tensor that holds an expression's value at every point of `axes`."""

    value: OnnxValue
    axes: Axes = ()


class Context(ABC):
    """The graph under construction, what has been translated so far, and shape manipulation."""

    def __init__(self, graph: ExportBuilder) -> None:
        self.graph = graph
        self.values: ChainMap[Node, OnnxValue] = ChainMap()
        self.exprs: ChainMap[Expr, Broadcast] = ChainMap()
        self.bound: ChainMap[Expr, Broadcast] = ChainMap()
        """The counters and carries of the open loops."""
        self._loops: ChainMap[Node | Expr, list[OnnxValue]] = ChainMap()

    @abstractmethod
    def value(self, node: Node) -> OnnxValue:
        """Translates a node of the graph IR."""

    @abstractmethod
    def evaluate(self, expr: Expr) -> Broadcast:
        """Translates a scalar expression."""

    def __getitem__(self, value: Value) -> OnnxValue:
        return self.value(node_of(value))

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Opens a subgraph. What is translated within it is forgotten afterwards."""
        outer = self.values, self.exprs, self.bound, self._loops
        self.values, self.exprs = self.values.new_child(), self.exprs.new_child()
        self.bound, self._loops = self.bound.new_child(), self._loops.new_child()
        try:
            with self.graph.nested():
                yield
        finally:
            self.values, self.exprs, self.bound, self._loops = outer

    def once(self, loop: Node | Expr, emit: Callable[[], list[OnnxValue]]) -> list[OnnxValue]:
        """Memoizes `emit`, so that a loop with several results is emitted once."""
        if loop not in self._loops:
            self._loops[loop] = emit()
        return self._loops[loop]

    def axes_of(self, *exprs: Expr) -> tuple[Var, ...]:
        """The index variables along which `exprs` vary, oldest first."""
        free = {part for expr in exprs for part in expr.free}
        spans = (self.bound[var].axes if var in self.bound else [var] for var in free)
        return oldest_first(axis for span in spans for axis in span)

    def scalar(self, expr: Expr) -> OnnxValue:
        """Translates an expression with no index variables to a rank-0 tensor."""
        return self.expand(self.evaluate(expr), ())

    def vector(self, sizes: Iterable[Any]) -> OnnxValue:
        """Translates integers and sizes to an int64 vector."""
        exprs = tuple(size if isinstance(size, Expr) else as_index(size) for size in sizes)
        if (numbers := static_shape(exprs)) is not None:
            return self.graph.integers(numbers)
        items = [
            self.graph.integers([e.value])
            if isinstance(e, Const)
            else self.unsqueeze(self.scalar(e), [0])
            for e in exprs
        ]
        return self.graph.node("Concat", *items, axis=0) if len(items) > 1 else items[0]

    def reshape(self, x: OnnxValue, shape: Sequence[Expr]) -> OnnxValue:
        """Adds a Reshape. A single symbolic size is left for the runtime to infer."""
        numbers = [size.value if isinstance(size, Const) else -1 for size in shape]
        if numbers.count(-1) <= 1 and 0 not in numbers:
            return self.graph.node("Reshape", x, self.graph.integers(numbers))
        return self.graph.node("Reshape", x, self.vector(shape), allowzero=1)

    def unsqueeze(self, x: OnnxValue, axes: Sequence[int]) -> OnnxValue:
        return self.graph.node("Unsqueeze", x, self.graph.integers(axes)) if axes else x

    def squeeze(self, x: OnnxValue, axes: Sequence[int]) -> OnnxValue:
        return self.graph.node("Squeeze", x, self.graph.integers(axes)) if axes else x

    def transpose(self, x: OnnxValue, order: Sequence[int]) -> OnnxValue:
        return x if list(order) == sorted(order) else self.graph.node("Transpose", x, perm=order)

    def arrange(self, tensor: Broadcast, axes: Axes, *, full_rank: bool = False) -> OnnxValue:
        """Transposes and unsqueezes `tensor`, so that it broadcasts over `axes`."""
        wanted = tuple(axis if axis in tensor.axes else ZERO for axis in axes)
        skipped = 0 if full_rank else len(wanted) - len(tensor.axes)
        if (ZERO,) * skipped + tensor.axes == wanted:
            return tensor.value
        own = [axis for axis in tensor.axes if axis is not ZERO]
        order = [own.index(axis) for axis in wanted if axis is not ZERO]
        x = self.transpose(self.squeeze(tensor.value, _unit_axes(tensor.axes)), order)
        return self.unsqueeze(x, _unit_axes(wanted))

    def align(self, tensors: Sequence[Broadcast]) -> tuple[list[OnnxValue], Axes]:
        """Arranges `tensors` to broadcast together, over the axes of one of them if possible."""
        every = oldest_first(axis for tensor in tensors for axis in tensor.axes)
        covering = (tensor.axes for tensor in tensors if set(tensor.axes).issuperset(every))
        axes = max(covering, key=len, default=every)
        return [self.arrange(tensor, axes) for tensor in tensors], axes

    def expand(self, tensor: Broadcast, axes: Axes) -> OnnxValue:
        """Broadcasts `tensor` to exactly `axes`."""
        if all(axis is ZERO or axis in tensor.axes for axis in axes):
            return self.arrange(tensor, axes, full_rank=True)
        return self.graph.node("Expand", self.arrange(tensor, axes), self.vector(extents(axes)))

    def flat(self, expr: Expr, axes: Axes) -> OnnxValue:
        """The values of `expr` over `axes`, flattened."""
        return self.graph.node("Reshape", self.expand(self.evaluate(expr), axes), self.vector([-1]))

    def checked(self, x: OnnxValue, holds: OnnxValue, message: str) -> OnnxValue:
        """Returns `x`, and makes a run fail with `message` unless `holds` is true everywhere.

        ONNX has no assertion, but an index out of range is an error: this gathers from a stack of
        one tensor, at an index that counts the failures.
        """
        failed = self.graph.node("ReduceSum", (~holds).cast(INT64), keepdims=0)
        return self.graph.results("Gather", [self.unsqueeze(x, [0]), failed], [x.dtype], message)[0]


Rule: TypeAlias = Callable[..., OnnxValue | Sequence[OnnxValue] | None]
"""Maps the context and an op's arguments by name to its results; None falls back to its IR."""


def are_static(*settings: Any) -> bool:
    """Whether `settings` are Python or numpy numbers, and so can be attributes."""
    return all(isinstance(setting, int | float | np.number) for setting in settings)


def node_of(value: Value) -> Node:
    """The node of a recorded operand or result, even if the loop that made it has ended."""
    return value._node


def oldest_first(axes: Iterable[Expr]) -> tuple[Var, ...]:
    """The distinct index variables among `axes`, oldest first."""
    return tuple(sorted({v for v in axes if isinstance(v, Var)}, key=lambda v: v.serial))


def extents(axes: Iterable[Expr]) -> tuple[Expr, ...]:
    return tuple(map(build.extent, axes))


def _unit_axes(axes: Axes) -> list[int]:
    return [n for n, axis in enumerate(axes) if axis is ZERO]
