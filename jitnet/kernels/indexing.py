"""Gathers and scatters: ops whose indices are tensors.

A negative index counts from the end of its axis, and one out of range raises `IndexError`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.errors import DTypeError, ShapeError
from jitnet.kernels.creation import full
from jitnet.kernels.movement import broadcast_to, ravel
from jitnet.kernels.utils.axes import as_shape, normalize_axes, replaced
from jitnet.lang import Operand, Scalar, Value


def wrapped(index: Scalar, size: int) -> Scalar:
    """Check that `index` is an integer, and wrap it if it is negative."""
    if not jl.is_integer(index.dtype):
        raise DTypeError(f"indices must be integers, but these are {index.dtype}")
    wide = jl.cast(index, "int64")
    return wide if index.dtype.kind == "u" else jl.where(wide < 0, wide + size, wide)


@jl.define
def take(x: Value, indices: Value, axis: int | None = None) -> Value:
    """The slices of `x` at `indices` along `axis`. With no axis, `x` is flattened."""
    if axis is None:
        return take(ravel(x), indices, 0)
    return take_points(x, [indices], jl.normalize_axis(axis, x.ndim))


@jl.define
def take_points(x: Value, coordinates: Sequence[Value], axis: int = 0) -> Value:
    """Advanced indexing, `x[:, ..., a, b]`: the broadcast `coordinates` index axes from `axis`."""
    shape = jl.broadcast_shapes(*(part.shape for part in coordinates))
    indexed = slice(axis, axis + len(coordinates))

    def process(*index: Scalar) -> Scalar:
        point, rest = index[axis : axis + len(shape)], index[axis + len(shape) :]
        found = (part[jl.broadcast_index(point, part.shape, shape)] for part in coordinates)
        return x[*index[:axis], *map(wrapped, found, x.shape[indexed]), *rest]

    return jl.compute((*x.shape[:axis], *shape, *x.shape[indexed.stop :]), process)


@jl.define
def embedding(indices: Value, weight: Value) -> Value:
    """The row of `weight` for each index."""
    return take(weight, indices, 0)


def _check_same_rank(x: Value, indices: Value) -> None:
    if indices.ndim != x.ndim:
        raise ShapeError(f"indices of shape {indices.shape} need the {x.ndim} axes of {x.shape}")


@jl.define
def gather(x: Value, axis: int, indices: Value) -> Value:
    """Gather along `axis`, as in PyTorch. For axis 1, `out[i, j] = x[i, indices[i, j]]`."""
    _check_same_rank(x, indices)
    axis = jl.normalize_axis(axis, x.ndim)
    return jl.compute(
        indices.shape, lambda *i: x[replaced(i, axis, wrapped(indices[i], x.shape[axis]))]
    )


@jl.define
def take_along_axis(x: Value, indices: Value, axis: int | None = -1) -> Value:
    """A `gather` in which the other axes of `x` and `indices` broadcast."""
    if axis is None:
        return take_along_axis(ravel(x), indices, 0)
    _check_same_rank(x, indices)
    along = jl.normalize_axis(axis, x.ndim)
    shape = jl.broadcast_shapes(replaced(x.shape, along, 1), replaced(indices.shape, along, 1))
    x, indices = (broadcast_to(v, replaced(shape, along, v.shape[along])) for v in (x, indices))
    return gather(x, along, indices)


def _depth(x: Value, indices: Value, batch_dims: int = 0) -> int:
    """The number of axes of `x` that each row of `indices` addresses."""
    if not 0 <= batch_dims < indices.ndim or indices.shape[-1] > x.ndim - batch_dims:
        raise ShapeError(
            f"the rows of indices of shape {indices.shape} cannot index the shape {x.shape}"
            + (f" after {batch_dims} batch axes" if batch_dims else "")
        )
    return int(indices.shape[-1])


@jl.define
def gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    """The slices of `x` addressed by the rows of `indices`, after `batch_dims` shared axes."""
    depth, rows = _depth(x, indices, batch_dims), indices.shape[:-1]
    if x.shape[:batch_dims] != rows[:batch_dims]:
        raise ShapeError(f"the first {batch_dims} axes of {x.shape} and {indices.shape} differ")

    def process(*index: Scalar) -> Scalar:
        row, rest = index[: len(rows)], index[len(rows) :]
        at = (wrapped(indices[*row, k], x.shape[batch_dims + k]) for k in range(depth))
        return x[*row[:batch_dims], *at, *rest]

    return jl.compute((*rows, *x.shape[batch_dims + depth :]), process)


def _updates(x: Value, updates: Operand, shape: jl.Shape) -> Value:
    """Broadcast `updates` to `shape`. A number takes the dtype of `x`; a tensor keeps its own."""
    return full(shape, updates, None if isinstance(updates, Value) else x.dtype)


@jl.define
def scatter(x: Value, axis: int, indices: Value, updates: Operand, combine: str = "set") -> Value:
    """`x` with `updates` written to the elements that `gather` would read.

    `combine` is "set", "add", "mul", "max" or "min". Updates to one element apply in order.
    """
    _check_same_rank(x, indices)
    axis, values = jl.normalize_axis(axis, x.ndim), _updates(x, updates, indices.shape)

    def step(*i: Scalar) -> tuple[Any, Scalar]:
        return replaced(i, axis, wrapped(indices[i], x.shape[axis])), values[i]

    return jl.scatter(x, indices.shape, step, combine)


@jl.define
def scatter_nd(x: Value, indices: Value, updates: Operand, combine: str = "set") -> Value:
    """`x` with `updates` written where `gather_nd` would read, combined as in `scatter`."""
    depth, rows = _depth(x, indices), indices.shape[:-1]
    values = _updates(x, updates, (*rows, *x.shape[depth:]))

    def step(*index: Scalar) -> tuple[Any, Scalar]:
        row, rest = index[: len(rows)], index[len(rows) :]
        at = (wrapped(indices[*row, k], x.shape[k]) for k in range(depth))
        return (*at, *rest), values[index]

    return jl.scatter(x, values.shape, step, combine)


@jl.define
def overwrite(x: Value, update: Value, starts: Value, axis: int, *, wrap: bool = False) -> Value:
    """Write `update` into `x` along `axis`, at offset `starts[n]` for sample `n` (a KV cache)."""
    axis = jl.normalize_axis(axis, x.ndim)
    fits = update.ndim == x.ndim and replaced(update.shape, axis) == replaced(x.shape, axis)
    if axis == 0 or not fits or starts.shape != x.shape[:1]:
        raise ShapeError(
            f"cannot lay the shape {update.shape} along axis {axis} of {x.shape}, "
            f"from starts of shape {starts.shape}"
        )

    def step(*index: Scalar) -> tuple[Any, Scalar]:
        at = starts[index[0]] + index[axis]
        return replaced(index, axis, at % x.shape[axis] if wrap else at), update[index]

    return jl.scatter(x, update.shape, step, "set")


@jl.define
def reverse_sequence(x: Value, lengths: Value, time_axis: int = 1, batch_axis: int = 0) -> Value:
    """Reverse the first `lengths[n]` time steps of each sample `n`."""
    time, batch = normalize_axes((time_axis, batch_axis), x.ndim)
    if lengths.shape != (x.shape[batch],):
        raise ShapeError(f"expected {x.shape[batch]} lengths, but their shape is {lengths.shape}")

    def process(*index: Scalar) -> Scalar:
        t, length = index[time], lengths[index[batch]]
        return x[replaced(index, time, jl.where(t < length, length - 1 - t, t))]

    return jl.compute(x.shape, process)


@jl.define
def segment_sum(x: Value, segments: Value, count: int) -> Value:
    """Sum the leading slices of `x` by segment id. Slices with a negative id are skipped."""
    if x.shape[: segments.ndim] != segments.shape:
        raise ShapeError(f"segments of shape {segments.shape} do not lead the shape {x.shape}")

    def step(*index: Scalar) -> tuple[Any, Scalar, Scalar]:
        segment = segments[index[: segments.ndim]]
        return (segment, *index[segments.ndim :]), x[index], segment >= 0

    return jl.scatter(full((count, *x.shape[segments.ndim :]), 0, x.dtype), x.shape, step)


@jl.define
def one_hot(indices: Value, num_classes: int, axis: int = -1, dtype: DTypeLike = "int64") -> Value:
    """One-hot encode `indices` along a new axis. An index out of range gives only zeros."""
    axis = jl.normalize_axis(axis, indices.ndim + 1)
    return jl.compute(
        as_shape((*indices.shape[:axis], num_classes, *indices.shape[axis:])),
        lambda *i: wrapped(indices[replaced(i, axis)], num_classes) == i[axis],
        dtype,
    )
