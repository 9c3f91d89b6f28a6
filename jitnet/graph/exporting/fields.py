"""Scalar expressions as whole tensors: one axis for each index that an expression depends on."""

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
from jitnet.graph.exporting.builder import Builder, Wire
from jitnet.lang.scalars import as_index
from jitnet.lang.values import Value

Axes: TypeAlias = tuple[Expr, ...]
"""The index that runs along each axis. As in a `Compute`, an axis of one element has zero."""


class Field(NamedTuple):
    """An expression's value at every point of `axes`."""

    wire: Wire
    axes: Axes = ()


class Writer(ABC):
    """What each rule of translation works with: the graph so far, and ways to shape its tensors."""

    def __init__(self, graph: Builder) -> None:
        self.graph = graph
        self.wires: ChainMap[Node, Wire] = ChainMap()
        self.fields: ChainMap[Expr, Field] = ChainMap()
        self.bound: ChainMap[Expr, Field] = ChainMap()
        """The counters and states of the loops that are open."""
        self._loops: ChainMap[Node | Expr, list[Wire]] = ChainMap()

    @abstractmethod
    def wire(self, node: Node) -> Wire:
        """The tensor of `node`."""

    @abstractmethod
    def field(self, expr: Expr) -> Field:
        """The tensor of `expr`."""

    def __getitem__(self, value: Value) -> Wire:
        return self.wire(node_of(value))

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Writes a subgraph. What is made within it cannot be seen after it."""
        outer = self.wires, self.fields, self.bound, self._loops
        self.wires, self.fields = self.wires.new_child(), self.fields.new_child()
        self.bound, self._loops = self.bound.new_child(), self._loops.new_child()
        try:
            with self.graph.nested():
                yield
        finally:
            self.wires, self.fields, self.bound, self._loops = outer

    def once(self, loop: Node | Expr, write: Callable[[], list[Wire]]) -> list[Wire]:
        """The results of `loop`, which is written only for the first of them that is read."""
        if loop not in self._loops:
            self._loops[loop] = write()
        return self._loops[loop]

    def axes_of(self, *exprs: Expr) -> tuple[Var, ...]:
        """The indices along which `exprs` vary, oldest first."""
        free = {part for expr in exprs for part in expr.free}
        spans = (self.bound[var].axes if var in self.bound else [var] for var in free)
        return oldest_first(axis for span in spans for axis in span)

    def scalar(self, expr: Expr) -> Wire:
        """An expression that has one value, as a tensor with no axes."""
        return self.spread(self.field(expr), ())

    def vector(self, sizes: Iterable[Any]) -> Wire:
        """Integers, sizes or their expressions, as an int64 vector."""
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

    def reshape(self, x: Wire, shape: Sequence[Expr]) -> Wire:
        """`x` in `shape`. A lone symbolic size is left for the runtime to infer."""
        numbers = [size.value if isinstance(size, Const) else -1 for size in shape]
        if numbers.count(-1) <= 1 and 0 not in numbers:
            return self.graph.node("Reshape", x, self.graph.integers(numbers))
        return self.graph.node("Reshape", x, self.vector(shape), allowzero=1)

    def unsqueeze(self, x: Wire, places: Sequence[int]) -> Wire:
        """`x` with new axes of one element."""
        return self.graph.node("Unsqueeze", x, self.graph.integers(places)) if places else x

    def squeeze(self, x: Wire, places: Sequence[int]) -> Wire:
        """`x` without some axes of one element."""
        return self.graph.node("Squeeze", x, self.graph.integers(places)) if places else x

    def transpose(self, x: Wire, order: Sequence[int]) -> Wire:
        """`x` with its axes in `order`."""
        return x if list(order) == sorted(order) else self.graph.node("Transpose", x, perm=order)

    def arrange(self, field: Field, axes: Axes, *, full_rank: bool = False) -> Wire:
        """The tensor of `field` in a shape that broadcasts over `axes`."""
        wanted = tuple(axis if axis in field.axes else ZERO for axis in axes)
        skipped = 0 if full_rank else len(wanted) - len(field.axes)
        if (ZERO,) * skipped + field.axes == wanted:
            return field.wire
        own = [axis for axis in field.axes if axis is not ZERO]
        order = [own.index(axis) for axis in wanted if axis is not ZERO]
        x = self.transpose(self.squeeze(field.wire, _units(field.axes)), order)
        return self.unsqueeze(x, _units(wanted))

    def align(self, fields: Sequence[Field]) -> tuple[list[Wire], Axes]:
        """Tensors that broadcast together, and their axes: if it can be, those of one of them."""
        every = oldest_first(axis for field in fields for axis in field.axes)
        whole = (field.axes for field in fields if set(field.axes).issuperset(every))
        axes = max(whole, key=len, default=every)
        return [self.arrange(field, axes) for field in fields], axes

    def spread(self, field: Field, axes: Axes) -> Wire:
        """The tensor of `field` with exactly `axes`, repeated along those that it lacks."""
        if all(axis is ZERO or axis in field.axes for axis in axes):
            return self.arrange(field, axes, full_rank=True)
        return self.graph.node("Expand", self.arrange(field, axes), self.vector(extents(axes)))

    def flat(self, expr: Expr, axes: Axes) -> Wire:
        """The values of `expr` over `axes`, in one row."""
        return self.graph.node("Reshape", self.spread(self.field(expr), axes), self.vector([-1]))

    def checked(self, x: Wire, holds: Wire, message: str) -> Wire:
        """`x`, in a graph whose run fails with `message` unless `holds` is true everywhere.

        ONNX has no assertion, but an index out of range is an error: this gathers from a stack
        of one tensor at the number of faults.
        """
        faults = self.graph.node("ReduceSum", (~holds).cast(INT64), keepdims=0)
        return self.graph.results("Gather", [self.unsqueeze(x, [0]), faults], [x.dtype], message)[0]


Rule: TypeAlias = Callable[..., Wire | Sequence[Wire] | None]
"""From a writer and a kernel's arguments by name, to its results; or None, for its formula."""


def are_plain(*settings: Any) -> bool:
    """Whether `settings` are numbers that can be attributes, and neither sizes nor tensors."""
    return all(isinstance(setting, int | float | np.number) for setting in settings)


def node_of(value: Value) -> Node:
    """The node of a recorded operand or result, though the loop that made it may have ended."""
    return value._node


def oldest_first(axes: Iterable[Expr]) -> tuple[Var, ...]:
    """The distinct indices among `axes`, oldest first."""
    return tuple(sorted({v for v in axes if isinstance(v, Var)}, key=lambda v: v.serial))


def extents(axes: Iterable[Expr]) -> tuple[Expr, ...]:
    """The shape that `axes` span."""
    return tuple(map(build.extent, axes))


def _units(axes: Axes) -> list[int]:
    return [place for place, axis in enumerate(axes) if axis is ZERO]
