"""Translating a Load: Transpose, Reshape and Slice for affine indices, and otherwise Gather.

The source's axes are split into groups that share no index variable, and each group is read by its
flat offset. So an index tensor spans only its own group's variables, and never the whole result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.compiler.ir.expr import TRUE, ZERO, Const, Expr, Load, Var
from jitnet.compiler.ir.graph import source_of
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, product, sub
from jitnet.graph.exporting.builder import OnnxValue
from jitnet.graph.exporting.context import Axes, Broadcast, Context, extents


class _Slice(NamedTuple):
    """The offsets `start + step * k`, where k counts through `axes` in row-major order."""

    start: Expr
    step: int
    axes: Axes

    @property
    def size(self) -> Expr:
        return product(extents(self.axes))


class _Group(NamedTuple):
    """Axes of the source, merged into one of `length` elements that is read at `offset`."""

    length: Expr
    offset: Expr
    span: _Slice | None

    @property
    def is_sliced(self) -> bool:
        return self.span is not None and self.span.size is not self.length


def translate(ctx: Context, load: Load) -> Broadcast:
    source = source_of(load)
    dims = _group_axes(ctx, load.index)
    order = [dim for group in dims for dim in group]
    groups = [_group(ctx, load, group) for group in dims]
    x = ctx.transpose(ctx.value(source), order)
    shape = tuple(source.shape[dim] for dim in order)
    if any(group.is_sliced for group in groups):
        x = _sliced(ctx, _reshaped(ctx, x, shape, [g.length for g in groups]), groups)
        shape = tuple(g.span.size if g.span else g.length for g in groups)
    parts = [extents(g.span.axes) if g.span else (g.length,) for g in groups]
    x = _reshaped(ctx, x, shape, [size for part in parts for size in part])
    axes: Axes = ()
    for group in groups:
        if group.span is None:
            offsets = ctx.evaluate(group.offset)
            x = ctx.graph.node("Gather", x, offsets.value, axis=len(axes))
            axes += offsets.axes
        else:
            axes += group.span.axes
    if load.mask is TRUE:
        return Broadcast(x, axes)
    (x, mask), axes = ctx.align([Broadcast(x, axes), ctx.evaluate(load.mask)])
    return Broadcast(mask.select(x, 0), axes)


def _group_axes(ctx: Context, indices: Sequence[Expr]) -> list[list[int]]:
    """Partitions the axes of `indices` into groups with no index variable in common."""
    groups: list[list[int]] = []
    for dim, item in enumerate(indices):
        own = set(ctx.axes_of(item))
        linked = [g for g in groups if own & set(ctx.axes_of(*(indices[p] for p in g)))]
        merged = sorted([dim, *(p for group in linked for p in group)])
        groups = [*(group for group in groups if group not in linked), merged]
    return sorted(groups)


def _group(ctx: Context, load: Load, dims: list[int]) -> _Group:
    shape = [source_of(load).shape[dim] for dim in dims]
    items = [load.index[dim] for dim in dims]
    length, offset = product(shape), index.offset(items, index.strides(shape))
    if load.mask is TRUE or build.inside(items, shape) is TRUE:
        return _Group(length, offset, _as_slice(ctx, offset))
    clipped = build.apply("minimum", build.apply("maximum", offset, ZERO), sub(length, 1))
    return _Group(length, clipped, None)


def _as_slice(ctx: Context, offset: Expr) -> _Slice | None:
    """Matches `offset` as a slice with a positive constant step."""
    strides: dict[Expr | None, Var] = {}
    start = offset
    for axis in ctx.axes_of(offset):
        stride = polynomials.stride(offset, axis)
        if stride is None or stride in strides:
            return None
        strides[stride], start = axis, sub(start, mul(stride, axis))
    if start.reads or ctx.axes_of(start):
        return None
    if not strides:
        return _Slice(start, 1, (ZERO,))
    step = min((stride.value for stride in strides if isinstance(stride, Const)), default=0)
    axes: Axes = ()
    while (inner := strides.pop(mul(step, *extents(axes)), None)) is not None:
        axes = (inner, *axes)
    return _Slice(start, step, axes) if step > 0 and not strides else None


def _reshaped(ctx: Context, x: OnnxValue, old: Sequence[Expr], new: Sequence[Expr]) -> OnnxValue:
    return x if tuple(old) == tuple(new) else ctx.reshape(x, new)


def _sliced(ctx: Context, x: OnnxValue, groups: Sequence[_Group]) -> OnnxValue:
    spans = {axis: g.span for axis, g in enumerate(groups) if g.span and g.is_sliced}
    starts, steps = [span.start for span in spans.values()], [span.step for span in spans.values()]
    ends = [add(span.start, mul(span.step, span.size)) for span in spans.values()]
    return ctx.graph.node("Slice", x, *map(ctx.vector, (starts, ends, spans, steps)))
