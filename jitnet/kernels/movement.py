"""Data movement ops. Each is a pure index map, so it costs nothing once fused."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.utils import shapes
from jitnet.kernels.utils.axes import (
    Axes,
    always_equal,
    as_shape,
    integers,
    normalize_axes,
    replaced,
)
from jitnet.kernels.utils.precision import element
from jitnet.lang import Operand, Scalar, Shape, Value


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """Pair up the shortest runs of axes in the two shapes that have equal element counts."""
    old_start = new_start = 0
    for old_end, new_end in itertools.product(range(len(old) + 1), range(len(new) + 1)):
        runs = slice(old_start, old_end), slice(new_start, new_end)
        ahead = old_end >= old_start and new_end >= new_start
        if ahead and always_equal(math.prod(old[runs[0]]), math.prod(new[runs[1]])):
            yield runs
            old_start, new_start = old_end, new_end
    yield slice(old_start, None), slice(new_start, None)


@jl.define
def reshape(x: Value, shape: int | Sequence[int]) -> Value:
    """The same elements in row-major order, in another shape. One size may be -1."""
    new = shapes.resolve_shape(x.shape, shape)

    def process(*index: Scalar) -> Scalar:
        source: list[Scalar] = []
        for old_run, new_run in _matching_runs(x.shape, new):
            source += jl.unravel(jl.ravel(index[new_run], new[new_run]), x.shape[old_run])
        return x[source]

    return jl.compute(new, process)


@jl.define
def ravel(x: Value) -> Value:
    """`x` flattened to one axis."""
    return reshape(x, (x.size,))


@jl.define
def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    """`x` with the axes from `start_dim` to `end_dim`, inclusive, merged into one."""
    return reshape(x, shapes.flattened_shape(x.shape, start_dim, end_dim))


def _with_axes(x: Value, axes: Sequence[int]) -> Value:
    """`x` with only `axes`, in that order. The others are read at index 0."""
    shape, every = [x.shape[k] for k in axes], range(x.ndim)
    return jl.compute(shape, lambda *i: x[[i[axes.index(k)] if k in axes else 0 for k in every]])


@jl.define
def squeeze(x: Value, axis: Axes = None) -> Value:
    """Remove the given axes of size 1, or by default all of them."""
    return _with_axes(x, shapes.surviving_axes(x.shape, axis))


@jl.define
def expand_dims(x: Value, axis: int | Sequence[int]) -> Value:
    """Insert axes of size 1 at the positions `axis` of the result."""
    return reshape(x, shapes.expanded_shape(x.shape, axis))


@jl.define
def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    """`x` with its axes in the order `axes`, which is reversed by default."""
    order = normalize_axes(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"the order {order} must name all {x.ndim} axes of shape {x.shape}")
    return _with_axes(x, order)


@jl.define
def swapaxes(x: Value, axis1: int, axis2: int) -> Value:
    """`x` with two axes exchanged."""
    first, second = jl.normalize_axis(axis1, x.ndim), jl.normalize_axis(axis2, x.ndim)
    return transpose(x, [{first: second, second: first}.get(k, k) for k in range(x.ndim)])


@jl.define
def moveaxis(x: Value, source: int | Sequence[int], destination: int | Sequence[int]) -> Value:
    """Move the axes `source` to the positions `destination`. The others keep their order."""
    sources, targets = normalize_axes(source, x.ndim), normalize_axes(destination, x.ndim)
    if len(sources) != len(targets):
        raise ArgumentError(f"cannot move the axes {source} to the positions {destination}")
    moved = dict(zip(targets, sources, strict=True))
    others = (k for k in range(x.ndim) if k not in sources)
    return transpose(x, [moved[k] if k in moved else next(others) for k in range(x.ndim)])


@jl.define
def broadcast_to(x: Value, shape: int | Sequence[int]) -> Value:
    """Broadcast `x` to `shape`, by numpy's rules."""
    shape = as_shape(shape)
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    fits = (always_equal(own, 1) or own == full or own == 1 for own, full in pairs)
    if x.ndim > len(shape) or not all(fits):
        raise ShapeError(f"cannot broadcast the shape {x.shape} to {shape}")
    return jl.compute(shape, lambda *i: x[jl.broadcast_index(i, x.shape, shape)])


@jl.define
def window(x: Value, starts: Sequence[int], shape: Sequence[int], steps: Sequence[int]) -> Value:
    """The elements `x[starts + index * steps]`, for each index of `shape`."""
    return jl.compute(
        shape, lambda *index: x[[a + i * k for a, i, k in zip(starts, index, steps, strict=True)]]
    )


@jl.define
def strided_slice(x: Value, slices: Sequence[slice]) -> Value:
    """`x[slices]` as in numpy, with one slice for each leading axis."""
    if len(slices) > x.ndim:
        raise ShapeError(f"{len(slices)} slices are too many for the shape {x.shape}")
    parts = itertools.chain(slices, itertools.repeat(slice(None)))
    spans = list(map(jl.resolve_slice, parts, x.shape))
    return window(x, [s.start for s in spans], [s.length for s in spans], [s.step for s in spans])


def _reindexed(x: Value, axis: int, length: int, source: Callable[[Scalar], Scalar]) -> Value:
    """`x` with `length` elements along `axis`, of which element `i` is read at `source(i)`."""
    shape = replaced(x.shape, axis, length)
    return jl.compute(shape, lambda *index: x[replaced(index, axis, source(index[axis]))])


@jl.define
def narrow(x: Value, axis: int, start: int, length: int) -> Value:
    """The `length` elements from `start` on, along one axis."""
    axis = jl.normalize_axis(axis, x.ndim)
    return _reindexed(x, axis, length, lambda i: start + i)


@jl.define
def concatenate(arrays: Sequence[Value], axis: int | None = 0) -> Value:
    """Join `arrays` along an existing axis. With `axis=None`, they are flattened first."""
    if axis is None:
        return concatenate(list(map(ravel, arrays)))
    if not arrays:
        raise ArgumentError("there must be at least one tensor to join")
    first = arrays[0]
    axis = jl.normalize_axis(axis, first.ndim)
    for part in arrays:
        if part.ndim != first.ndim or replaced(part.shape, axis) != replaced(first.shape, axis):
            raise ShapeError(f"cannot join shapes {first.shape} and {part.shape} along axis {axis}")
    edges = list(itertools.accumulate((part.shape[axis] for part in arrays), initial=0))

    def process(*index: Scalar) -> Scalar:
        def read(k: int) -> Scalar:
            return jl.load(arrays[k], replaced(index, axis, index[axis] - edges[k]))

        chosen = read(len(arrays) - 1)
        for k in reversed(range(len(arrays) - 1)):
            chosen = jl.where(index[axis] < edges[k + 1], read(k), chosen)
        return chosen

    return jl.compute(replaced(first.shape, axis, edges[-1]), process)


@jl.define
def stack(arrays: Sequence[Value], axis: int = 0) -> Value:
    """Join `arrays`, which must have equal shapes, along a new axis."""
    for part in arrays:
        if part.ndim != arrays[0].ndim or part.shape != arrays[0].shape:
            raise ShapeError(f"cannot stack the unequal shapes {arrays[0].shape} and {part.shape}")
    return concatenate([expand_dims(part, axis) for part in arrays], axis)


@jl.define
def split_sizes(x: Value, sizes: Sequence[int], axis: int = 0) -> list[Value]:
    """`x` cut into pieces of the given lengths."""
    sizes, length = as_shape(sizes), x.shape[jl.normalize_axis(axis, x.ndim)]
    if sum(sizes) != length:
        raise ShapeError(f"the lengths {sizes} do not add up to the {length} of axis {axis}")
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@jl.define
def split(x: Value, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Value]:
    """`x` cut into a number of equal pieces, or at the given positions."""
    axis = jl.normalize_axis(axis, x.ndim)
    length, cuts = x.shape[axis], integers(indices_or_sections, "indices_or_sections")
    if isinstance(indices_or_sections, Sequence):
        parts = itertools.starmap(slice, itertools.pairwise([None, *cuts, None]))
        return [narrow(x, axis, *jl.resolve_slice(part, length)[:2]) for part in parts]
    if cuts[0] < 1 or length % cuts[0]:
        raise ShapeError(f"axis {axis} of {x.shape} does not split into {cuts[0]} equal pieces")
    return split_sizes(x, [length // cuts[0]] * cuts[0], axis)


@jl.define
def unstack(x: Value, axis: int = 0) -> list[Value]:
    """The slices of `x` along an axis, each without that axis."""
    length = x.shape[jl.normalize_axis(axis, x.ndim)]
    return [squeeze(narrow(x, axis, k, 1), axis) for k in range(length)]


def _mirrored(i: Scalar, size: int, width: int, repeats: int) -> Scalar:
    """Reflect index `i` at both ends, repeating each end element `repeats` times."""
    period = 2 * (size - 1 + repeats)
    if width >= size:  # only padding that reflects twice needs the costly remainder
        i = i % max(period, 1)
    i = jl.maximum(i, -repeats - i)
    return jl.minimum(i, period - repeats - i)


_BORDERS: dict[str, Callable[[Scalar, int, int], Scalar]] = {
    "edge": lambda i, size, width: i,
    "wrap": lambda i, size, width: i % size,
    "reflect": lambda i, size, width: _mirrored(i, size, width, repeats=0),
    "symmetric": lambda i, size, width: _mirrored(i, size, width, repeats=1),
}
_COPIES: dict[str, Callable[[Scalar, int], tuple[Scalar, Scalar]]] = {
    "wrap": lambda i, size: (i + size, i - size),
    "reflect": lambda i, size: (-i, 2 * size - 2 - i),
    "symmetric": lambda i, size: (-1 - i, 2 * size - 1 - i),
}
"""Where the padding before an axis and after it are read, if both are shorter than the axis."""


def pad_widths(pad_width: Any, ndim: int) -> list[tuple[int, ...]]:
    """Normalize any of numpy's forms of `pad_width` to a (before, after) pair for each axis."""
    nested = isinstance(pad_width, Sequence) and all(isinstance(w, Sequence) for w in pad_width)
    rows = [integers(row, "pad_width") for row in (pad_width if nested else [pad_width])]
    if len(rows) not in (1, ndim) or any(len(row) not in (1, 2) for row in rows):
        raise ArgumentError(f"pad_width must be one pair or {ndim} pairs, not {pad_width}")
    return [(row[0], row[-1]) for row in (rows * ndim if len(rows) == 1 else rows)]


@jl.define
def pad(x: Value, pad_width: Any, mode: str = "constant", constant_values: Operand = 0) -> Value:
    """`x` with `(before, after)` more elements on each axis. A negative width crops.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    if mode != "constant" and mode not in _BORDERS:
        raise ArgumentError(f"mode must be constant, {', '.join(_BORDERS)}, not {mode!r}")
    widths = pad_widths(pad_width, x.ndim)
    shape = as_shape([size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)])
    if mode != "constant":
        for axis, (before, after) in enumerate(widths):
            x = _pad_axis(x, axis, before, after, mode)
        return x

    def process(*index: Scalar) -> Scalar:
        source = [i - before for i, (before, _) in zip(index, widths, strict=True)]
        return jl.load(x, source, other=element(constant_values, x.dtype))

    return jl.compute(shape, process)


def _pad_axis(x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    """Crop one axis by its negative widths, then pad what remains according to `mode`."""
    start = max(-before, 0)
    size = x.shape[axis] - start - max(-after, 0)
    if before <= 0 and after <= 0:
        return narrow(x, axis, start, size)
    if size <= 0:
        raise ShapeError(f"the mode {mode!r} cannot pad axis {axis}, which has no elements")

    def source(i: Scalar) -> Scalar:
        folded = _BORDERS[mode](i - before - start, size, max(before, after))
        return start + jl.clip(folded, 0, size - 1)

    def in_pieces(*index: Scalar) -> Scalar:
        i = index[axis] - before
        left, right = _COPIES[mode](i, size)
        left, middle, right = (jl.load(x, replaced(index, axis, at)) for at in (left, i, right))
        return jl.where(i < 0, left, jl.where(i < size, middle, right))

    padded = _reindexed(x, axis, x.shape[axis] + before + after, source)
    if mode not in _COPIES or not jl.is_float(x.dtype) or not min(before, after) >= 0:
        return padded
    if max(before, after) >= size:
        return padded
    # Each piece is affine, so the gradient is a gather, where that of `source` is a scatter.
    return jl.straight_through(padded, jl.compute(padded.shape, in_pieces))


@jl.define
def tile(x: Value, reps: int | Sequence[int]) -> Value:
    """Repeat the whole of `x`, `reps` times along each of its last axes."""
    counts = as_shape(reps)
    x = expand_dims(x, range(len(counts) - x.ndim))
    counts = (1,) * (x.ndim - len(counts)) + counts
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    return jl.compute(shape, lambda *i: x[[i[k] % (size or 1) for k, size in enumerate(x.shape)]])


@jl.define
def repeat(x: Value, repeats: int, axis: int | None = None) -> Value:
    """Repeat each element `repeats` times along `axis`. With no axis, `x` is flattened."""
    if axis is None:
        return repeat(ravel(x), repeats, 0)
    counts, along = as_shape(repeats), jl.normalize_axis(axis, x.ndim)
    if len(counts) != 1:
        raise ArgumentError(f"repeats must be one count for all elements, not {repeats}")
    return _reindexed(x, along, x.shape[along] * counts[0], lambda i: i // (counts[0] or 1))


@jl.define
def flip(x: Value, axis: Axes = None) -> Value:
    """`x` in reverse order along the given axes."""
    axes = normalize_axes(axis, x.ndim)
    return jl.compute(
        x.shape,
        lambda *index: x[[x.shape[k] - 1 - i if k in axes else i for k, i in enumerate(index)]],
    )


@jl.define
def roll(x: Value, shift: int | Sequence[int], axis: Axes = None) -> Value:
    """Shift `x` cyclically along `axis`. With no axis, the flattened elements are shifted."""
    shifts = integers(shift, "shift")
    if axis is None:
        return reshape(roll(ravel(x), sum(shifts), 0), x.shape)
    axes = normalize_axes(axis, x.ndim)
    if len(shifts) not in (1, len(axes)):
        raise ArgumentError(f"the shifts {shifts} do not match the axes {axes}")
    moves = dict(zip(axes, itertools.cycle(shifts)))

    def source(k: int, i: Scalar) -> Scalar:
        return (i - moves[k]) % (x.shape[k] or 1) if k in moves else i

    return jl.compute(x.shape, lambda *index: x[list(itertools.starmap(source, enumerate(index)))])
