"""Moves values between entries and dense tensors, and sums duplicates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.errors import ShapeError
from jitnet.kernels.creation import full
from jitnet.kernels.dynamic_shapes import argwhere
from jitnet.kernels.indexing import gather_nd
from jitnet.kernels.reductions import any as any_of
from jitnet.kernels.sparse.patterns import Points, clamped, is_first
from jitnet.lang import Scalar, Value


@jl.define
def to_dense(points: Points, values: Value) -> Value:
    """The dense tensor that the entries add up to."""
    zeros = full((*points.shape, *values.shape[1:]), 0, values.dtype)
    return jl.scatter(zeros, values.shape, lambda e, *k: ((*points.at(e), *k), values[e, *k]))


@jl.define
def from_dense(x: Value, sparse_axes: int) -> tuple[Value, Value]:
    """The indices and values of the slices of `x`, below `sparse_axes` axes, that are not zero."""
    indices = argwhere(any_of(x, range(sparse_axes, x.ndim)))
    return indices, gather_nd(x, indices)


@jl.define
def sampled(points: Points, x: Value, dense_shape: Sequence[int]) -> Value:
    """`x` at each entry, after it is broadcast to the sparse axes and then `dense_shape`."""
    shape = (*points.shape, *dense_shape)
    if x.ndim > len(shape) or jl.broadcast_shapes(x.shape, shape) != shape:
        raise ShapeError(
            f"a sparse tensor does not broadcast, and the shape {x.shape} does not fit its {shape}"
        )
    return jl.compute(
        (points.nnz, *dense_shape),
        lambda e, *k: x[jl.broadcast_index((*points.at(e), *k), x.shape, shape)],
    )


@jl.define
def totals(first: Value, values: Value) -> Value:
    """For each entry, the sum of all that have its coordinates."""

    def owner(entry: Scalar) -> Scalar:
        return clamped(first[entry], values.shape[0])

    zeros = full(values.shape, 0, values.dtype)
    sums = jl.scatter(zeros, values.shape, lambda e, *k: ((owner(e), *k), values[e, *k]))
    return jl.compute(values.shape, lambda e, *k: sums[owner(e), *k])


@jl.define
def once(first: Value | None, values: Value, other: Any = 0) -> Value:
    """`values`, with `other` in place of each duplicate after the first."""
    if first is None:
        return values
    filling = jl.cast(other, values.dtype)
    return jl.compute(
        values.shape, lambda e, *k: jl.where(is_first(first, e), values[e, *k], filling)
    )


@jl.define
def taken(values: Value, entries: Value) -> Value:
    """The values of `entries`, with zeros where one is negative."""
    shape = (entries.shape[0], *values.shape[1:])
    return jl.compute(shape, lambda e, *k: jl.load(values, (entries[e], *k)), values.dtype)
