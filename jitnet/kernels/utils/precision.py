"""Compute dtypes and result dtypes for ops that take several steps."""

from __future__ import annotations

from typing import Any

import jitnet.lang as jl


def float_type(dtype: jl.DType) -> jl.DType:
    """The type of a fractional result: `dtype` if it is a float, and otherwise float32."""
    return dtype if jl.is_float(dtype) else jl.as_dtype("float32")


def widened(x: jl.Value) -> jl.Value:
    """`x` in float32 or float64, so that an op's intermediates are not rounded to low precision."""
    return x if jl.is_float(x.dtype) and not jl.is_half(x.dtype) else jl.cast(x, "float32")


def element(number: Any, dtype: jl.DType) -> jl.Scalar:
    """Cast a number, a scalar or a 0-d value to a scalar of `dtype`."""
    return jl.cast(number[()] if isinstance(number, jl.Value) else number, dtype)
