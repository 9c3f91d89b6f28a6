"""Converters for the contrib ops that onnxruntime's quantizers emit."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.graph.ops import quantization
from jitnet.graph.ops.contrib.attention import multi_head_attention
from jitnet.graph.ops.contrib.fused import MICROSOFT, embed_layer_normalization
from jitnet.graph.ops.convolution import AUTO_PADS, padding_of
from jitnet.graph.ops.operands import single, single_or
from jitnet.graph.ops.quantization import matmul_integer, spread
from jitnet.graph.ops.recurrent import DIRECTIONS, lstm
from jitnet.graph.ops.registry import converts, forwards_to
from jitnet.kernels.activations import leaky_relu, softmax
from jitnet.kernels.contractions import linear
from jitnet.kernels.creation import full
from jitnet.kernels.indexing import take
from jitnet.kernels.movement import (
    broadcast_to,
    concatenate,
    moveaxis,
    reshape,
    split,
    stack,
    swapaxes,
    transpose,
    unstack,
)
from jitnet.kernels.pooling import avg_pool, sum_pool
from jitnet.kernels.quantization import (
    dequantize,
    quantize,
    quantize_dynamic,
    round_by_blocks,
    unpack,
)
from jitnet.kernels.reductions import mean
from jitnet.kernels.utils.axes import replaced
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Operand, Value
from jitnet.lang.tracing import current

_INT8 = 4  # an `accuracy_level`


def _real(q: Value, scale: Value, zero: Value | None) -> Value:
    return dequantize(q, single(scale), single_or(zero, None))


def _requant(y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return quantize(y, single(scale), single_or(zero, 0), like.dtype)


@converts("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1) -> Value:
    return quantization.quantize_linear(x, scale, zero, axis=axis)


@converts("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1) -> Value:
    return quantization.dequantize_linear(x, scale, zero, axis=axis)


def _binary(formula: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def node(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
    ) -> Value:
        y = formula(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
        return _requant(y, y_scale, y_zero, like=a)

    return node


converts("QLinearAdd", domain=MICROSOFT)(_binary(operator.add))
converts("QLinearMul", domain=MICROSOFT)(_binary(operator.mul))


@converts("QLinearWhere", domain=MICROSOFT)
def qlinear_where(condition: Value, *operands: Value) -> Value:
    return _binary(lambda a, b: jl.where(condition, a, b))(*operands)


@converts("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    parts = [_real(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _requant(concatenate(parts, axis), y_scale, y_zero, like=y_zero)


@converts("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(
    x: Value, scale: Value, zero: Value | None, y_scale: Value, y_zero: Value | None = None
) -> Value:
    return _requant(jl.sigmoid(_real(x, scale, zero)), y_scale, y_zero, like=x)


@converts("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(
    x: Value,
    scale: Value,
    zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    alpha: float = 0.01,
) -> Value:
    return _requant(leaky_relu(_real(x, scale, zero), alpha), y_scale, y_zero, like=x)


@converts("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    x: Value,
    scale: Value,
    zero: Value | None,
    y_scale: Value,
    y_zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    axes = axis if opset >= 13 else tuple(range(jl.normalize_axis(axis, x.ndim), x.ndim))
    return _requant(softmax(_real(x, scale, zero), axes), y_scale, y_zero, like=x)


@converts("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(
    x: Value, scale: Value, zero: Value, y_scale: Value, y_zero: Value, *, channels_last: int = 0
) -> Value:
    spatial = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    y = mean(_real(x, scale, zero), tuple(spatial), keepdims=True)
    return _requant(y, y_scale, y_zero, like=x)


@converts("QLinearAveragePool", domain=MICROSOFT, auto_pad=AUTO_PADS)
def qlinear_average_pool(
    x: Value,
    scale: Value,
    zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    channels = -1 if channels_last else 1
    planes = moveaxis(_real(x, scale, zero), channels, 1)
    window = kernel_shape, strides or 1, padding_of(auto_pad, pads), bool(ceil_mode)
    if count_include_pad:  # unlike AveragePool, this also counts a ceil-mode overhang
        y = sum_pool(planes, *window) / math.prod(kernel_shape)
    else:
        y = avg_pool(planes, *window, count_include_pad=False)
    return _requant(moveaxis(y, 1, channels), y_scale, y_zero, like=x)


@converts("QGemm", domain=MICROSOFT)
def quantized_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    op_a, op_b = transpose(a) if transA else a, transpose(b) if transB else b
    total = matmul_integer(op_a, op_b, a_zero, b_zero)
    total, scale = total if bias is None else total + bias, alpha * a_scale * b_scale
    y = total * (scale if y_scale is None else scale / y_scale)
    return y if y_zero is None else quantize(y, 1, y_zero, y_zero.dtype)


@converts("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = matmul_integer(a, b, a_zero, b_zero) * (widened(a_scale) * b_scale)
    return jl.cast(y if bias is None else y + bias, b_scale.dtype)


@converts("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    x: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = quantize_dynamic(x)
    return matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@converts("QAttention", domain=MICROSOFT, do_rotary=(0,), past_present_share_buffer=(0,))
@forwards_to(multi_head_attention)
def quantized_attention(
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    outputs: int = 1,
    **attributes: Any,
) -> Value | tuple[Value, Value]:
    """Attention whose QKV projection is an integer GEMM. The rest is in floats."""
    if x.ndim != 3 or weight.ndim != 2 or weight.shape[1] % 3:
        raise ShapeError(
            "expected an input (batch, length, features) and weights (features, 3 * hidden), "
            f"but got {x.shape} and {weight.shape}"
        )
    parameters = single(x_scale), weight_scale, single_or(x_zero, None), weight_zero
    q, k, v = split(matmul_integer_to_float(x, weight, *parameters, bias), 3, axis=-1)
    past_key, past_value = (None, None) if past is None else unstack(past)
    inputs = q, k, v, None, mask, None, past_key, past_value
    y, keys, values, _ = multi_head_attention(*inputs, **attributes)
    return y if outputs == 1 else (y, stack([keys, values]))


@converts("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    words_scale: Value,
    positions_scale: Value,
    segments_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    words_zero: Value,
    positions_zero: Value,
    segments_zero: Value | None,
    gamma_zero: Value,
    beta_zero: Value,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, Value]:
    if segments is not None:
        if segments_scale is None or segments_zero is None:
            raise ArgumentError("segment_embedding needs its scale and its zero point")
        segments = _real(segments, segments_scale, segments_zero)
    words = _real(words, words_scale, words_zero)
    positions = _real(positions, positions_scale, positions_zero)
    gamma, beta = _real(gamma, gamma_scale, gamma_zero), _real(beta, beta_scale, beta_zero)
    inputs = ids, segment_ids, words, positions, segments, gamma, beta, mask
    return embed_layer_normalization(*inputs, epsilon=epsilon)[:2]


@converts("DynamicQuantizeLSTM", domain=MICROSOFT, direction=DIRECTIONS)
@forwards_to(lstm, without=["layout"])
def dynamic_quantize_lstm(
    x: Value, w: Value, r: Value, *others: Value, **attributes: Any
) -> tuple[Value, ...]:
    """Only the weights are quantized here: the inputs and the states keep their precision."""
    *optional, w_scale, w_zero, r_scale, r_zero = others

    def weights(q: Value, scale: Value, zero: Value) -> Value:
        each = q.shape[0], -1, 1
        return dequantize(swapaxes(q, 1, 2), reshape(scale, each), reshape(zero, each))

    w, r = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return lstm(x, w, r, *optional, **attributes)


def _leading(x: Value, shape: Sequence[int]) -> Value:
    """The leading `shape` elements of `x`, without the padding of its last byte or block."""
    if x.ndim != len(shape) or any(map(operator.lt, x.shape, shape)):
        raise ShapeError(f"expected at least {tuple(shape)} packed numbers, but got {x.shape}")
    return jl.compute(shape, lambda *index: x[index])


@converts("MatMulNBits", domain=MICROSOFT, bits=(2, 4, 8), weight_prepacked=(0,))
def matmul_n_bits(
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    """The weights are N rows of K values, quantized by blocks or by the given `groups`.

    `accuracy_level` is a lower bound on precision. Level 4 allows int8 activations, which are
    taken where they make this an integer GEMM.
    """
    blocks = -(-K // block_size)
    if packed.size == 0:  # an omitted projection
        expected = N, blocks, block_size * bits // 8
        sizes = zip(packed.shape, expected, strict=True)
        if packed.ndim != 3 or any(size not in (0, wanted) for size, wanted in sizes):
            raise ShapeError(f"an empty B is {expected} with zeros for sizes, not {packed.shape}")
        if x.shape[-1:] != (K,):
            raise ShapeError(f"the last axis of A must be K = {K}, but its shape is {x.shape}")
        shape = (*x.shape[:-1], N)
        return full(shape, 0, x.dtype) if bias is None else broadcast_to(bias, shape)
    q = reshape(unpack(packed, bits), (N, blocks * block_size))

    def for_each_weight(parameter: Value) -> Value:
        rows = reshape(parameter, (N, -1))
        rows = _leading(unpack(rows, bits), (N, blocks)) if rows.dtype == "uint8" else rows
        if groups is not None:
            return take(widened(rows), _leading(groups, (K,)), axis=1)
        return jl.compute((N, K), lambda n, k: rows[n, k // block_size], "float32")

    zero: Operand = 2 ** (bits - 1) if zeros is None else for_each_weight(zeros)
    weights = dequantize(_leading(q, (N, K)), for_each_weight(scales), zero)
    is_affine = groups is None and (zeros is None or zeros.dtype == "uint8")
    fills_blocks = x.shape[-1:] == (K,) and K % block_size == 0
    if accuracy_level == _INT8 and is_affine and fills_blocks and current().has_block_dots:
        return jl.cast(linear(round_by_blocks(x, block_size), weights, bias), x.dtype)
    return linear(x, jl.cast(weights, x.dtype), bias)


@converts("GatherBlockQuantized", domain=MICROSOFT, bits=(2, 4, 8))
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """An index that is out of range gives zeros."""
    packed, axis = data.dtype == "uint8", jl.normalize_axis(quantize_axis, data.ndim)
    q = unpack(data, bits) if packed else data
    block_size = block_size or q.shape[axis]
    blocked = replaced(q.shape, axis, -(-q.shape[axis] // block_size))

    along = jl.normalize_axis(gather_axis, q.ndim)
    wide, length = jl.cast(indices, "int64"), q.shape[along]
    valid = (wide >= -length) & (wide < length)
    indices = jl.where(valid, wide, 0)

    def gathered(parameter: Value) -> Value:
        each = spread(broadcast_to(parameter, blocked), q, axis, block_size)
        return take(each, indices, gather_axis) if each.ndim else each

    zero: Operand = 2 ** (bits - 1) if packed else 0
    if zeros is not None:
        zero = gathered(_leading(unpack(zeros, bits), blocked) if packed else zeros)
    y = dequantize(take(q, indices, gather_axis), widened(gathered(scales)), zero)
    valid = reshape(valid, (*valid.shape, *[1] * (q.ndim - 1 - along)))
    return jl.cast(jl.where(valid, y, 0), scales.dtype)
