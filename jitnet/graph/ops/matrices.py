"""Converters for Det and GroupedMatMul."""

from __future__ import annotations

from jitnet.graph.ops.registry import converts
from jitnet.kernels import matrices
from jitnet.kernels.movement import swapaxes
from jitnet.lang import Value

converts("Det", since=11)(matrices.det)


@converts("GroupedMatMul", since=29)
def grouped_matmul(
    x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    weights = swapaxes(weights, -1, -2) if transB else weights
    return matrices.grouped_matmul(x, weights, groups, bias)
