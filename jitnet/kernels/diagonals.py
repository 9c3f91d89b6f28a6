"""Diagonals and triangles of matrices. Diagonal `k` is offset by `k` above the main one."""

from __future__ import annotations

from collections.abc import Callable

import jitnet.lang as jl
from jitnet.errors import ShapeError
from jitnet.kernels.movement import moveaxis
from jitnet.kernels.utils.precision import element
from jitnet.lang import Operand, Scalar, Value


def _triangle(x: Value, k: Operand, keeps: Callable[[Scalar, Scalar], Scalar]) -> Value:
    if x.ndim < 2:
        raise ShapeError(f"a triangle needs at least two axes, but the shape is {x.shape}")
    edge, zero = element(k, jl.as_dtype("int64")), element(0, x.dtype)
    return jl.compute(x.shape, lambda *i: jl.where(keeps(i[-1] - i[-2], edge), x[i], zero))


@jl.define
def tril(x: Value, k: Operand = 0) -> Value:
    """The matrices in the last two axes, with zeros above diagonal `k`."""
    return _triangle(x, k, lambda diagonal, edge: diagonal <= edge)


@jl.define
def triu(x: Value, k: Operand = 0) -> Value:
    """The matrices in the last two axes, with zeros below diagonal `k`."""
    return _triangle(x, k, lambda diagonal, edge: diagonal >= edge)


@jl.define
def diagonal(x: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    """One diagonal of the matrices in two axes, as a new last axis."""
    matrices = moveaxis(x, (axis1, axis2), (-2, -1))
    *batch, rows, columns = matrices.shape
    top, left = max(-offset, 0), max(offset, 0)
    length = max(min(rows - top, columns - left), 0)
    return jl.compute((*batch, length), lambda *i: matrices[*i[:-1], top + i[-1], left + i[-1]])


@jl.define
def diag(x: Value, k: int = 0) -> Value:
    """Diagonal `k` of a matrix; or, given a vector, the matrix with it on diagonal `k`."""
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(f"diag takes a vector or a matrix, but the shape is {x.shape}")
    side, zero = x.shape[0] + abs(k), element(0, x.dtype)
    return jl.compute(
        (side, side), lambda i, j: jl.where(j - i == k, jl.load(x, i if k >= 0 else j), zero)
    )
