"""Affine quantization, in which `q` represents `(q - zero_point) * scale`.

Scales and zero points broadcast against the tensor, so they may be per tensor, axis or element.
"""

from __future__ import annotations

from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.errors import ArgumentError, DTypeError
from jitnet.kernels.movement import reshape
from jitnet.kernels.reductions import amax, amin
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Operand, Scalar, Value

POWERS_OF_TWO = "float8_e8m0fnu"


@jl.define
def quantize(
    x: Value,
    scale: Operand,
    zero_point: Operand = 0,
    dtype: DTypeLike = "uint8",
    *,
    saturate: bool = True,
) -> Value:
    """`round(x / scale) + zero_point` in `dtype`, with ties to even. Integers always saturate."""
    dtype, steps = jl.as_dtype(dtype), widened(x / scale)
    if jl.is_integer(dtype) and dtype.itemsize <= 2:
        return jl.cast(jl.clip(jl.round(steps) + zero_point, *jl.limits(dtype)), dtype)
    if jl.is_float(dtype) and dtype.itemsize == 1:
        moved = jl.where(zero_point == 0, steps, steps + zero_point)  # which keeps -0.0
        return jl.cast(saturated(moved, dtype) if saturate else moved, dtype)
    raise DTypeError(f"quantize gives integers of up to 16 bits or floats of up to 8, not {dtype}")


def saturated(x: Value, dtype: DTypeLike) -> Value:
    """`x` clamped to the finite range of the float type `dtype`."""
    greatest = jl.finfo(dtype).max
    return jl.clip(widened(x), -greatest, greatest)


@jl.define
def power_of_two(x: Value, rounding: str = "up", saturate: bool = True) -> Value:
    """`|x|` as a float8_e8m0fnu, rounded "up", "down" or to the "nearest" with ties up.

    A value out of the type's range becomes NaN, unless `saturate` is set.
    """
    greatest = jl.finfo(POWERS_OF_TWO).max

    def process(x: Scalar) -> Scalar:
        size = jl.clip(abs(x), 1 / greatest, greatest)
        near = jl.cast(jl.cast(size, POWERS_OF_TWO), x.dtype)
        below = jl.where(near > size, near / 2, near)
        rises = size > below if rounding == "up" else size >= 1.5 * below
        power: Scalar = below if rounding == "down" else jl.where(rises, 2 * below, below)
        return power if saturate else jl.where(size == abs(x), power, jl.nan)

    return jl.cast(jl.elementwise(process, widened(x)), POWERS_OF_TWO)


def centered(q: Value, zero_point: Operand | None) -> Value:
    """`q - zero_point`: in int32, or in float32 if either is a float."""
    if not jl.is_integer(q.dtype) and not (jl.is_float(q.dtype) and q.dtype.itemsize == 1):
        raise DTypeError(f"a quantized tensor holds integers or floats of one byte, not {q.dtype}")
    if _is_byte(q) and isinstance(zero_point, Value) and _is_byte(zero_point):
        return jl.cast(jl.cast(q, "int16") - zero_point, "int32")  # int16 multiplies 2x as fast
    wide = jl.cast(q, "int32" if jl.is_integer(q.dtype) else "float32")
    return wide if zero_point is None else wide - zero_point


def _is_byte(x: Value) -> bool:
    return jl.is_integer(x.dtype) and x.dtype.itemsize == 1


@jl.define
def dequantize(q: Value, scale: Operand, zero_point: Operand | None = None) -> Value:
    """`(q - zero_point) * scale`."""
    return centered(q, zero_point) * scale


@jl.define
def quantize_dynamic(x: Value) -> tuple[Value, Value, Value]:
    """Quantize `x` to uint8 over its own range, extended to zero.

    Returns (q, scale, zero point).
    """
    low, high = jl.minimum(amin(x), 0), jl.maximum(amax(x), 0)
    scale = jl.where(high == low, 1, (high - low) / 255)
    zero_point = quantize(-low, scale)
    return quantize(x, scale, zero_point), scale, zero_point


@jl.define
def round_by_blocks(x: Value, block_size: int) -> Value:
    """`x` as float32, after quantizing each block of its last axis to symmetric int8.

    Its gradient is that of `x` itself.
    """
    blocks = reshape(widened(x), (*x.shape[:-1], x.shape[-1] // block_size, block_size))
    scale = amax(jl.abs(blocks), -1, keepdims=True) / 127
    rounded = dequantize(quantize(blocks, scale, dtype="int8"), scale)
    return reshape(jl.straight_through(rounded, blocks), x.shape)


@jl.define
def unpack(packed: Value, bits: int) -> Value:
    """Unpack the bytes of the last axis into unsigned fields of `bits` bits, low bits first."""
    if packed.dtype != "uint8":
        raise DTypeError(f"packed numbers are held in uint8, not in {packed.dtype}")
    if bits not in (1, 2, 4, 8):
        raise ArgumentError(f"a byte cannot be divided into numbers of {bits} bits")

    def process(*index: Scalar) -> Scalar:
        return (packed[index[:-1]] >> index[-1] * bits) & ((1 << bits) - 1)

    fields = jl.compute((*packed.shape, 8 // bits), process)
    return reshape(fields, (*packed.shape[:-1], packed.shape[-1] * (8 // bits)))
