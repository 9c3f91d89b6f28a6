"""Ops that make a tensor from sizes and numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.kernels import creation
from jitnet.lang import DType, Value
from jitnet.torch.ops.registry import convert_all, converts


@converts("full")
def full(shape: Sequence[int], value: Any, *, dtype: DType) -> Value:
    return creation.full(shape, jl.cast(value, dtype), dtype)


@converts("arange arange.start arange.start_step")
def arange(*bounds: Any, dtype: DType) -> Value:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return creation.progression(creation.steps_between(start, end, step), start, step, dtype)


convert_all(
    {
        "scalar_tensor": lambda value, *, dtype: full((), value, dtype=dtype),
        "full_like fill.Scalar fill.Tensor": (
            lambda x, value, *, dtype: full(x.shape, value, dtype=dtype)
        ),
        "empty.memory_format empty_strided empty_permuted _efficientzerotensor": (
            lambda shape, *_, dtype: full(shape, 0, dtype=dtype)
        ),
        "new_empty_strided": lambda _, shape, strides, *, dtype: full(shape, 0, dtype=dtype),
        "prims::iota": lambda n, *, start, step, dtype: creation.progression(n, start, step, dtype),
    }
)
