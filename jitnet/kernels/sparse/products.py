"""Sparse times dense (SpMM), the sampled dense product (SDDMM), and their gradients.

Each is the other's gradient. With the transposed pattern at hand, all of them are gathers.
"""

from __future__ import annotations

from typing import Any

import jitnet.lang as jl
from jitnet.kernels.creation import full
from jitnet.kernels.sparse.patterns import Ordering, Pattern, Points, clamped
from jitnet.kernels.utils.axes import ndrange
from jitnet.lang import Scalar, Value


def _product_type(a: Value, b: Value) -> jl.DType:
    return (jl.cast(0, a.dtype) * jl.cast(0, b.dtype)).dtype


def _row_sums(points: Points, rows: Ordering | None, values: Value, x: Value) -> Value:
    """For each row, the sum of its values times the slices of `x` that its columns select."""
    shape, dtype, nnz = (points.shape[0], *x.shape[1:]), _product_type(values, x), values.shape[0]
    if rows is None or rows.starts is None or not nnz:

        def step(entry: Scalar, *rest: Scalar) -> tuple[Any, Scalar]:
            row, column = points.at(entry)
            return (row, *rest), values[entry] * x[column, *rest]

        return jl.scatter(full(shape, 0, dtype), (nnz, *x.shape[1:]), step)

    def process(row: Scalar, *rest: Scalar) -> Scalar:
        slots = jl.range(jl.maximum(rows.starts[row], 0), jl.minimum(rows.starts[row + 1], nnz))
        return jl.sum(
            values[rows.entry(slot)] * x[clamped(rows.columns[slot], x.shape[0]), *rest]
            for slot in slots
        )

    return jl.compute(shape, process, dtype)


def _column_sums(pattern: Pattern, values: Value, x: Value) -> Value:
    return _row_sums(pattern.points.permuted((1, 0)), pattern.transposed, values, x)


@jl.define
def spmm(pattern: Pattern, values: Value, x: Value) -> Value:
    """A sparse matrix times `x`, contracted along the first axis of `x`."""
    return _row_sums(pattern.points, pattern.rows, values, x)


@jl.define
def sddmm(pattern: Pattern, a: Value, b: Value) -> Value:
    """For each entry (i, j) of a matrix, the dot product of `a[i]` and `b[j]`."""

    def process(entry: Scalar) -> Scalar:
        i, j = pattern.points.at(entry)
        return jl.sum(a[i, *k] * b[j, *k] for k in ndrange(a.shape[1:]))

    return jl.compute(pattern.points.nnz, process, _product_type(a, b))


def spmm_gradient(
    grad: Value, out: Value, pattern: Pattern, values: Value, x: Value
) -> tuple[None, Value, Value]:
    """The VJP of `spmm`. The derived one would scatter."""
    return None, sddmm(pattern, grad, x), _column_sums(pattern, values, grad)


def sddmm_gradient(
    grad: Value, out: Value, pattern: Pattern, a: Value, b: Value
) -> tuple[None, Value, Value]:
    """The VJP of `sddmm`."""
    return None, spmm(pattern, grad, b), _column_sums(pattern, grad, a)


@jl.define
def batched_spmm(points: Points, values: Value, x: Value) -> Value:
    """A batch of sparse matrices times `x`, of shape (..., K, N). The batch axes broadcast."""
    own = points.shape[:-2]
    batch = jl.broadcast_shapes(own, x.shape[:-2])
    skip = len(batch) - len(own)
    is_indexed = [k >= skip and own[k - skip] == length for k, length in enumerate(batch)]

    def step(entry: Scalar, *index: Scalar) -> tuple[Any, Scalar]:
        *at, row, column = points.at(entry)
        outer = [at[k - skip] if is_indexed[k] else i for k, i in enumerate(index[:-1])]
        source = jl.broadcast_index(outer, x.shape[:-2], batch)
        return (*outer, row, index[-1]), values[entry] * x[*source, column, index[-1]]

    loops = (1 if indexed else length for indexed, length in zip(is_indexed, batch, strict=True))
    zeros = full((*batch, points.shape[-2], x.shape[-1]), 0, _product_type(values, x))
    return jl.scatter(zeros, (points.nnz, *loops, x.shape[-1]), step)
