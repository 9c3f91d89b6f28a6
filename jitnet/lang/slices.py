"""Subscripts with slices, as in `x[i, :]` and `x[i : i + 5]`, resolved to a range on each axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jitnet.compiler.ir.expr import const
from jitnet.compiler.symbolic import index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.errors import ArgumentError, ShapeError
from jitnet.lang.scalars import as_index, from_expr
from jitnet.lang.tracing import trace_error, user_line


class SliceRange(NamedTuple):
    """The positions `start + step * i`, for `i` below `length`."""

    start: int
    length: int
    step: int = 1


def resolve_slice(part: slice, size: int) -> SliceRange:
    """What `part` selects from `size` elements, by Python's rules.

    Bounds are clamped by comparing, not by `jl.minimum`: the guards change only where a slice
    starts to overhang, and the length stays as simple as its bounds.
    """
    step = 1 if part.step is None else part.step
    if step == 0:
        raise ArgumentError("the step of a slice must not be zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        if bound < 0:
            return low if bound < low - size else bound + size
        return min(bound, high)

    start = clamped(part.start, low if step > 0 else high)
    stop = clamped(part.stop, high if step > 0 else low)
    distance = stop - start if step > 0 else start - stop
    if distance <= 0:
        return SliceRange(0, 0)
    return SliceRange(start, (distance - 1) // abs(step) + 1, step)


def has_slices(items: Sequence[Any]) -> bool:
    """Whether a subscript selects an array, and not one element."""
    return any(isinstance(x, slice) or x is None or x is Ellipsis for x in items)


def resolve(items: Sequence[Any], shape: Sequence[int]) -> list[Any]:
    """`items` with a `SliceRange` for each slice, and with the slices that `...` stands for."""
    ellipses = [n for n, x in enumerate(items) if x is Ellipsis]
    missing = len(shape) - sum(x is not None and x is not Ellipsis for x in items)
    if missing < 0 or len(ellipses) > 1:
        raise ShapeError(f"this subscript has too many items for shape {tuple(shape)}{user_line()}")
    at = ellipses[0] if ellipses else len(items)
    items, sizes = [*items[:at], *[slice(None)] * missing, *items[at + 1 :]], iter(shape)
    pairs = ((x, 1 if x is None else next(sizes)) for x in items)
    return [_range(x, size) if isinstance(x, slice) else x for x, size in pairs]


def _range(part: slice, size: int) -> SliceRange:
    """A slice whose bounds depend on an index or on data is a window, and is not clamped."""
    bounds = [as_index(x, "a bound") for x in (part.start, part.stop) if x is not None]
    if all(bound.is_size for bound in bounds):
        return resolve_slice(part, size)
    step = resolve_slice(slice(None, None, part.step), 1).step
    if len(bounds) < 2 or not (span := mul(sub(*bounds[::-1]), 1 if step > 0 else -1)).is_size:
        raise trace_error(
            "the length of a slice cannot depend on an index or on data: reduce over "
            "jl.range(start, stop) instead"
        )
    length = from_expr(index.floordiv(add(span, abs(step) - 1), const(abs(step))))
    return SliceRange(part.start, max(length, 0), step)
