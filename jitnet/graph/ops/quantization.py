"""Converters for quantization, dequantization, and integer matmul and convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.errors import DTypeError, ShapeError
from jitnet.graph.ops.convolution import AUTO_PADS, conv
from jitnet.graph.ops.operands import ELEMENT_TYPES, FLOAT_TYPES
from jitnet.graph.ops.registry import converts, forwards_to
from jitnet.kernels.contractions import matmul
from jitnet.kernels.gguf import FORMATS, decode_blocks
from jitnet.kernels.movement import reshape
from jitnet.kernels.quantization import centered, dequantize, quantize, quantize_dynamic
from jitnet.kernels.utils.axes import replaced
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Value

_FLOATS = {0: None, **FLOAT_TYPES}  # zero means the scale's type
_GGUF = {f"gguf:{name}": name for name in FORMATS}

converts("DynamicQuantizeLinear", since=11)(quantize_dynamic)


@converts("QuantizeLinear", since=10, output_dtype=(0, *ELEMENT_TYPES), precision=_FLOATS)
def quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    division = _FLOATS[precision] or _float_type(scale)
    x, scale = jl.cast(x, division), jl.cast(spread(scale, x, axis, block_size), division)
    default = "uint8" if zero_point is None else zero_point.dtype.name
    dtype = ELEMENT_TYPES.get(output_dtype, default)
    if zero_point is not None and zero_point.dtype.name != dtype:
        raise DTypeError(f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
    zero = 0 if zero_point is None else spread(zero_point, x, axis, block_size)
    return quantize(x, scale, zero, dtype, saturate=bool(saturate))


@converts("DequantizeLinear", since=10, output_dtype=_FLOATS)
def dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    zero = None if zero_point is None else spread(zero_point, x, axis, block_size)
    y = dequantize(x, widened(spread(scale, x, axis, block_size)), zero)
    return jl.cast(y, _FLOATS[output_dtype] or _float_type(scale))


@converts("DequantizePacked", since=29, format=_GGUF, output_dtype=FLOAT_TYPES)
def dequantize_packed(
    x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Value:
    return jl.cast(decode_blocks(x, _GGUF[format], shape), ELEMENT_TYPES[output_dtype])


@converts("MatMulInteger", since=10)
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return matmul(centered(a, None if a_zero is None else _by_row(a_zero, a)), centered(b, b_zero))


@converts("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    total = matmul_integer(a, b, a_zero, b_zero)
    scale_ratio = widened(_by_row(a_scale, a)) * b_scale / _by_row(y_scale, total)
    return quantize(total * scale_ratio, 1, _by_row(y_zero, total), y_zero.dtype)


@converts("ConvInteger", since=10, auto_pad=AUTO_PADS)
@forwards_to(conv)
def conv_integer(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **window: Any
) -> Value:
    zero = None if x_zero is None else reshape(x_zero, ())
    weights = centered(w, None if w_zero is None else spread(w_zero, w, axis=0))
    return conv(centered(x, zero), weights, **window)


@converts("QLinearConv", since=10, auto_pad=AUTO_PADS)
@forwards_to(conv)
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **window: Any,
) -> Value:
    total = conv_integer(x, w, x_zero, w_zero, **window)
    total = total if bias is None else total + spread(bias, total, axis=1)
    scale_ratio = x_scale * spread(w_scale, total, axis=1) / y_scale
    return quantize(total * scale_ratio, 1, y_zero, y_zero.dtype)


def _float_type(scale: Value) -> jl.DType:
    """The dtype of `scale`, or float32 if that is an integer or an exponent-only type."""
    computes = jl.is_float(scale.dtype) and scale.dtype.itemsize > 1
    return scale.dtype if computes else jl.as_dtype("float32")


def spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Make a per-tensor, per-axis or per-block quantization parameter broadcast against `x`."""
    if parameter.size == 1:
        return reshape(parameter, ())
    axis = jl.normalize_axis(axis, x.ndim)
    length = x.shape[axis]
    shape = replaced(x.shape, axis, -(-length // block_size)) if block_size else (length,)
    if parameter.shape != shape:
        raise ShapeError(
            f"axis {axis} of {x.shape} takes parameters {shape}, not {parameter.shape}"
        )
    if block_size:
        return jl.compute(x.shape, lambda *i: parameter[replaced(i, axis, i[axis] // block_size)])
    return reshape(parameter, (length, *[1] * (x.ndim - 1 - axis)))


def _by_row(parameter: Value, x: Value) -> Value:
    """Treat a vector as one parameter for each row of `x`. Other shapes broadcast as they are."""
    return spread(parameter, x, axis=-2) if parameter.ndim == 1 else parameter
