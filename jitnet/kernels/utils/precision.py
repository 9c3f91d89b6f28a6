"""The types in which ops made of several steps compute, and those that they give back."""

from __future__ import annotations

from typing import Any

import jitnet.lang as jl


def float_type(dtype: jl.DType) -> jl.DType:
    """The type of a fractional result: `dtype` if it is a float, and otherwise float32."""
    return dtype if jl.is_float(dtype) else jl.as_dtype("float32")


def widened(x: jl.Value) -> jl.Value:
    """`x` in float32 or float64, so that the steps of an op do not each round to a half."""
    return x if jl.is_float(x.dtype) and not jl.is_half(x.dtype) else jl.cast(x, "float32")


def element(number: Any, dtype: jl.DType) -> jl.Scalar:
    """A number, a scalar or a value with no axes, as a scalar of the type `dtype`."""
    return jl.cast(number[()] if isinstance(number, jl.Value) else number, dtype)
