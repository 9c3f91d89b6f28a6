"""Batched matrix ops: the determinant, and grouped matrix multiplication."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.errors import ShapeError
from jitnet.kernels.creation import full
from jitnet.kernels.reductions import argmax
from jitnet.kernels.utils.precision import float_type, widened
from jitnet.lang import Scalar, Value


@jl.define
def det(x: Value) -> Value:
    """The determinant of each matrix in the last two axes, by Gaussian elimination.

    It uses complete pivoting, so a pivot is zero only when all that remains is. A singular matrix
    therefore gets correct first and second derivatives too.
    """
    if x.ndim < 2 or x.shape[-2] != x.shape[-1]:
        raise ShapeError(f"a determinant needs square matrices, but the shape is {x.shape}")
    *batch, _, size = x.shape

    def eliminate(state: tuple[Value, Value]) -> tuple[Value, Value]:
        """Eliminate the pivot's row and column, shifting zeros in at the far edges."""
        matrix, product = state
        peak = argmax(abs(matrix), (-2, -1))

        def pivot(*n: Scalar) -> tuple[Scalar, Scalar, Scalar]:
            row, column = divmod(peak[n], size)
            return row, column, jl.load(matrix, (*n, row, column))

        def remaining(*index: Scalar) -> Scalar:
            *n, i, j = index
            row, column, greatest = pivot(*n)
            i, j = jl.where(i < row, i, i + 1), jl.where(j < column, j, j + 1)
            # A zero pivot cannot divide. It scales the remaining matrix instead of `product`.
            factor = jl.load(matrix, (*n, i, column)) / jl.where(greatest == 0, 1, greatest)
            kept = jl.load(matrix, (*n, i, j)) * jl.where(greatest == 0, greatest, 1)
            return kept - factor * jl.load(matrix, (*n, row, j))

        def multiplied(*n: Scalar) -> Scalar:
            row, column, greatest = pivot(*n)
            factor = jl.where(greatest == 0, 1, greatest)
            return product[n] * jl.where((row + column) % 2 == 0, factor, -factor)

        return jl.compute(x.shape, remaining), jl.compute(batch, multiplied)

    # Large pivots come first, and their float32 product could overflow before the small ones.
    product: Value = full(batch, 1, "float64")
    if size != 0:
        last, pivots = jl.loop(size - 1, (widened(x), product), eliminate)
        product = jl.compute(batch, lambda *n: pivots[n] * last[*n, 0, 0])
    return jl.cast(product, float_type(x.dtype))


@jl.define
def grouped_matmul(x: Value, weights: Value, groups: Value, bias: Value | None = None) -> Value:
    """`x[m] @ weights[g] + bias[g]`, for each `g` in row `m` of `groups`: a mixture of experts."""
    ranks = x.ndim, weights.ndim, groups.ndim
    if ranks != (2, 3, 2) or x.shape != (groups.shape[0], weights.shape[1]):
        raise ShapeError(
            "expected rows (count, depth), weights (groups, depth, width) and choices "
            f"(count, chosen), but got {x.shape}, {weights.shape} and {groups.shape}"
        )
    count, depth, width = weights.shape
    if bias is not None and bias.shape != (count, width):
        raise ShapeError(f"the bias must have the shape {(count, width)}, not {bias.shape}")

    def process(m: Scalar, choice: Scalar, j: Scalar) -> Scalar:
        group = groups[m, choice]
        total = jl.sum(x[m, k] * weights[group, k, j] for k in jl.range(depth))
        return total if bias is None else total + bias[group, j]

    return jl.compute((*groups.shape, width), process, x.dtype)
