"""Affine quantization: an integer q stands for the number `(q - zero_point) * scale`.

Scales and zero points broadcast against the tensor, so they may be per tensor, axis or element.
"""

from __future__ import annotations

from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.errors import DTypeError
from jitnet.kernels.precision import widened
from jitnet.kernels.reductions import amax, amin
from jitnet.lang import Operand, Value


@jl.define
def quantize(
    x: Value, scale: Operand, zero_point: Operand = 0, dtype: DTypeLike = "uint8"
) -> Value:
    """The integers nearest to `x / scale`, ties to even, moved by `zero_point` and saturated."""
    dtype = jl.as_dtype(dtype)
    if not jl.is_integer(dtype) or dtype.itemsize > 2:
        raise DTypeError(f"quantize gives integers of 8 or 16 bits, not {dtype}")
    return jl.cast(jl.clip(jl.round(widened(x / scale)) + zero_point, *jl.limits(dtype)), dtype)


def centered(q: Value, zero_point: Operand | None) -> Value:
    """`q - zero_point`, in int32."""
    if not jl.is_integer(q.dtype):
        raise DTypeError(f"a quantized tensor holds integers, not {q.dtype}")
    return jl.cast(q, "int32") - (0 if zero_point is None else zero_point)


@jl.define
def dequantize(q: Value, scale: Operand, zero_point: Operand | None = None) -> Value:
    """The numbers that `q` stands for."""
    return centered(q, zero_point) * scale


@jl.define
def quantize_dynamic(x: Value) -> tuple[Value, Value, Value]:
    """`x` as uint8, and the scale and zero point that just cover its range and zero."""
    low, high = jl.minimum(amin(x), 0), jl.maximum(amax(x), 0)
    scale = jl.where(high == low, 1, (high - low) / 255)
    zero_point = quantize(-low, scale)
    return quantize(x, scale, zero_point), scale, zero_point
