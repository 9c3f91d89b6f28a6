"""Converters for MatMul, Gemm, Einsum, GroupedMatMul and Det."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.errors import ShapeError
from jitnet.graph.ops.registry import converts
from jitnet.kernels import matrices
from jitnet.kernels.contractions import einsum, matmul
from jitnet.kernels.movement import swapaxes
from jitnet.lang import Value

converts("MatMul")(matmul)
converts("Det", since=11)(matrices.det)


@converts("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if b.ndim != 2:
        raise ShapeError(f"B must be a matrix, but has the shape {b.shape}")
    op_a = swapaxes(a, -1, -2) if transA and a.ndim > 1 else a
    ab = matmul(op_a, swapaxes(b, 0, 1) if transB else b)
    y = ab * _coefficient(alpha, a)
    if c is not None and beta != 0:
        y = y + c * _coefficient(beta, a)
        if y.shape != ab.shape:
            raise ShapeError(f"C of shape {c.shape} does not broadcast to {ab.shape}")
    return jl.cast(y, a.dtype)


def _coefficient(number: float, x: Value) -> float:
    """alpha or beta, as an int where that keeps integer operands exact."""
    return int(number) if jl.is_integer(x.dtype) and number == int(number) >= 0 else number


@converts("Einsum", since=12)
def einstein_sum(*operands: Value, equation: str) -> Value:
    return einsum(equation, *operands)


@converts("GroupedMatMul", since=29)
def grouped_matmul(
    x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    weights = swapaxes(weights, -1, -2) if transB else weights
    return matrices.grouped_matmul(x, weights, groups, bias)
