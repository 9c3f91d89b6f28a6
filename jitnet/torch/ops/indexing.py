"""Gathers and scatters. As in torch, only subscripts count a negative index from the end."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.kernels import indexing, movement
from jitnet.kernels.utils.axes import replaced
from jitnet.lang import Scalar, Value
from jitnet.torch import layouts
from jitnet.torch.ops.registry import convert_all, converts

_COMBINE = {
    "add": "add",
    "multiply": "mul",
    "sum": "add",
    "mean": "add",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


def _at_least_1d(x: Value) -> Value:
    return x if x.ndim else movement.reshape(x, (1,))


@converts("embedding")
def embedding(weight: Value, indices: Value, *_: Any) -> Value:
    return jl.compute((*indices.shape, weight.shape[1]), lambda *i: weight[indices[i[:-1]], i[-1]])


@converts("embedding_dense_backward")
def embedding_backward(
    grad: Value, indices: Value, rows: int, padding: int, by_frequency: bool
) -> Value:
    def step(*i: Scalar) -> tuple[Any, ...]:
        update = (indices[i[:-1]], i[-1]), grad[i]
        return update if padding < 0 else (*update, indices[i[:-1]] != padding)

    total = jl.scatter(jl.zeros((rows, grad.shape[-1]), grad.dtype), grad.shape, step)
    if not by_frequency:
        return total
    counts = jl.scatter(jl.zeros((rows, 1)), indices.shape, lambda *i: ((indices[i], 0), 1.0))
    return total / jl.maximum(counts, 1)


@converts("index_select")
def index_select(x: Value, axis: int, indices: Value) -> Value:
    table, indices = _at_least_1d(x), _at_least_1d(indices)
    axis = jl.normalize_axis(axis, table.ndim)
    shape = replaced(table.shape, axis, indices.shape[0])
    result = jl.compute(shape, lambda *i: table[replaced(i, axis, indices[i[axis]])])
    return result if x.ndim else movement.reshape(result, ())


@converts("gather")
def gather(x: Value, axis: int, indices: Value) -> Value:
    x, places = _at_least_1d(x), _at_least_1d(indices)
    axis = jl.normalize_axis(axis, x.ndim)
    result = jl.compute(places.shape, lambda *i: x[replaced(i, axis, places[i])])
    return result if indices.ndim else movement.reshape(result, ())


def _scatter(x: Value, axis: int, indices: Value, source: Any, combine: str) -> Value:
    """`source` may be a number, or larger than `indices`."""
    if indices.size == 0:
        return x
    base, indices = _at_least_1d(x), _at_least_1d(indices)
    axis = jl.normalize_axis(axis, base.ndim)
    is_tensor = isinstance(source, Value)
    updates = (
        _at_least_1d(source) if is_tensor else jl.full(indices.shape, jl.cast(source, x.dtype))
    )

    def step(*i: Scalar) -> tuple[Any, Scalar]:
        return replaced(i, axis, indices[i]), updates[i]

    result = jl.scatter(base, indices.shape, step, combine)
    return result if x.ndim else movement.reshape(result, ())


@converts("scatter_reduce.two")
def scatter_reduce(
    x: Value, axis: int, indices: Value, source: Value, reduce: str, *, include_self: bool
) -> Value:
    if not include_self:
        least, greatest = jl.limits(x.dtype)
        identity = {"prod": 1, "amax": least, "amin": greatest}.get(reduce, 0)
        x = _scatter(x, axis, indices, identity, "set")
    total = _scatter(x, axis, indices, source, _COMBINE[reduce])
    if reduce != "mean":
        return total
    counts = _scatter(jl.full(x.shape, int(include_self), "int32"), axis, indices, 1, "add")
    return total / jl.maximum(counts, 1) if jl.is_float(x.dtype) else total // jl.maximum(counts, 1)


def _has_no_mask(args: dict[str, Any]) -> bool:
    """A boolean subscript gives a shape that depends on data."""
    return all(x is None or x.dtype.itemsize > 1 for x in args["indices"])


def _gathered_axes(x: Value, indices: Sequence[Value | None]) -> tuple[list[int], int, list[Value]]:
    """An order of axes in which the subscripted ones are adjacent, their start, and the indices."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if axes[-1] - axes[0] == len(axes) - 1:
        return list(range(x.ndim)), axes[0], given
    return [*axes, *(axis for axis in range(x.ndim) if axis not in axes)], 0, given


@converts("index.Tensor _unsafe_index.Tensor", _has_no_mask)
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    order, start, given = _gathered_axes(x, indices)
    return indexing.take_points(movement.transpose(x, order), given, start)


def _is_masked_fill(args: dict[str, Any]) -> bool:
    return sum(x is not None for x in args["indices"]) == 1 and args["values"].ndim == 0


@converts("index_put _unsafe_index_put", lambda args: _has_no_mask(args) or _is_masked_fill(args))
def index_put(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    order, start, given = _gathered_axes(x, indices)
    if given[0].dtype in (bool, "uint8"):
        trailing = x.ndim - start - given[0].ndim
        mask = movement.reshape(given[0] != 0, (*given[0].shape, *[1] * trailing))
        return jl.where(mask, jl.cast(x + values if accumulate else values, x.dtype), x)
    base, points = movement.transpose(x, order), jl.broadcast_shapes(*(i.shape for i in given))
    stop, end = start + len(given), start + len(points)
    shape = (*base.shape[:start], *points, *base.shape[stop:])
    updates = movement.reshape(values, values.shape[max(values.ndim - len(shape), 0) :])
    updates = movement.broadcast_to(jl.cast(updates, x.dtype), shape)
    given = [movement.broadcast_to(jl.cast(i, "int64"), points) for i in given]

    def step(*i: Scalar) -> tuple[Any, Scalar]:
        found = zip((part[i[start:end]] for part in given), base.shape[start:stop], strict=True)
        at = (jl.where(place < 0, place + size, place) for place, size in found)
        return (*i[:start], *at, *i[end:]), updates[i]

    result = jl.scatter(base, shape, step, "add" if accumulate else "set")
    return movement.transpose(result, layouts.inverse(order))


convert_all(
    {
        "scatter.src scatter.value": functools.partial(_scatter, combine="set"),
        "take": lambda x, indices: indexing.take(x, indices),
        "scatter_add": functools.partial(_scatter, combine="add"),
        "scatter.reduce scatter.value_reduce": (
            lambda x, axis, indices, source, *, reduce: _scatter(
                x, axis, indices, source, _COMBINE[reduce]
            )
        ),
    }
)
