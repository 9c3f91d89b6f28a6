"""Loads as data movement: Transpose, Reshape and Slice where they will do, and else Gather.

The source's axes fall into groups that share no index, and each group is read by its flat
position. So an index tensor spans only its own group's indices, and never the whole result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.compiler.ir.expr import TRUE, ZERO, Const, Expr, Load, Var
from jitnet.compiler.ir.graph import source_of
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, product, sub
from jitnet.graph.exporting.builder import Wire
from jitnet.graph.exporting.fields import Axes, Field, Writer, extents


class _Run(NamedTuple):
    """The positions `start + step * k`, where k counts through `axes` in row-major order."""

    start: Expr
    step: int
    axes: Axes

    @property
    def size(self) -> Expr:
        return product(extents(self.axes))


class _Group(NamedTuple):
    """Axes of the source, merged into one of `length` elements that is read at `position`."""

    length: Expr
    position: Expr
    run: _Run | None

    @property
    def is_sliced(self) -> bool:
        return self.run is not None and self.run.size is not self.length


def read(writer: Writer, load: Load) -> Field:
    """The elements that `load` reads."""
    source = source_of(load)
    places = _sharing(writer, load.index)
    order = [place for group in places for place in group]
    groups = [_group(writer, load, group) for group in places]
    x = writer.transpose(writer.wire(source), order)
    shape = tuple(source.shape[place] for place in order)
    if any(group.is_sliced for group in groups):
        x = _sliced(writer, _reshaped(writer, x, shape, [g.length for g in groups]), groups)
        shape = tuple(g.run.size if g.run else g.length for g in groups)
    parts = [extents(g.run.axes) if g.run else (g.length,) for g in groups]
    x = _reshaped(writer, x, shape, [size for part in parts for size in part])
    axes: Axes = ()
    for group in groups:
        if group.run is None:
            positions = writer.field(group.position)
            x = writer.graph.node("Gather", x, positions.wire, axis=len(axes))
            axes += positions.axes
        else:
            axes += group.run.axes
    if load.mask is TRUE:
        return Field(x, axes)
    (x, mask), axes = writer.align([Field(x, axes), writer.field(load.mask)])
    return Field(mask.select(x, 0), axes)


def _sharing(writer: Writer, position: Sequence[Expr]) -> list[list[int]]:
    """The places of `position`, in groups that have no index in common."""
    groups: list[list[int]] = []
    for place, item in enumerate(position):
        own = set(writer.axes_of(item))
        linked = [g for g in groups if own & set(writer.axes_of(*(position[p] for p in g)))]
        merged = sorted([place, *(p for group in linked for p in group)])
        groups = [*(group for group in groups if group not in linked), merged]
    return sorted(groups)


def _group(writer: Writer, load: Load, places: list[int]) -> _Group:
    shape = [source_of(load).shape[place] for place in places]
    items = [load.index[place] for place in places]
    length, position = product(shape), index.offset(items, index.strides(shape))
    if load.mask is TRUE or build.inside(items, shape) is TRUE:
        return _Group(length, position, _run(writer, position))
    clipped = build.apply("minimum", build.apply("maximum", position, ZERO), sub(length, 1))
    return _Group(length, clipped, None)


def _run(writer: Writer, position: Expr) -> _Run | None:
    """`position` as evenly spaced, rising positions, if it is that."""
    strides: dict[Expr | None, Var] = {}
    start = position
    for axis in writer.axes_of(position):
        stride = polynomials.stride(position, axis)
        if stride is None or stride in strides:
            return None
        strides[stride], start = axis, sub(start, mul(stride, axis))
    if start.reads or writer.axes_of(start):
        return None
    if not strides:
        return _Run(start, 1, (ZERO,))
    step = min((stride.value for stride in strides if isinstance(stride, Const)), default=0)
    axes: Axes = ()
    while (inner := strides.pop(mul(step, *extents(axes)), None)) is not None:
        axes = (inner, *axes)
    return _Run(start, step, axes) if step > 0 and not strides else None


def _reshaped(writer: Writer, x: Wire, old: Sequence[Expr], new: Sequence[Expr]) -> Wire:
    return x if tuple(old) == tuple(new) else writer.reshape(x, new)


def _sliced(writer: Writer, x: Wire, groups: Sequence[_Group]) -> Wire:
    runs = {axis: g.run for axis, g in enumerate(groups) if g.run and g.is_sliced}
    starts, steps = [run.start for run in runs.values()], [run.step for run in runs.values()]
    ends = [add(run.start, mul(run.step, run.size)) for run in runs.values()]
    return writer.graph.node("Slice", x, *map(writer.vector, (starts, ends, runs, steps)))
