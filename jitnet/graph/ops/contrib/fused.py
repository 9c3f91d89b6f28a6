"""Converters for the fused matmul, activation and normalization ops of onnxruntime's optimizers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.graph.ops.activations import hard_sigmoid, leaky_relu, selu, softplus, thresholded_relu
from jitnet.graph.ops.contractions import gemm
from jitnet.graph.ops.convolution import AUTO_PADS, conv
from jitnet.graph.ops.normalization import layer_normalization, stashed
from jitnet.graph.ops.operands import FLOAT_TYPES
from jitnet.graph.ops.registry import converts, forwards_to
from jitnet.kernels import activations, reductions
from jitnet.kernels.contractions import matmul
from jitnet.kernels.creation import full
from jitnet.kernels.indexing import embedding
from jitnet.kernels.movement import moveaxis, split, swapaxes
from jitnet.kernels.normalization import layer_norm, rms_norm
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Value

MICROSOFT = "com.microsoft"


def _clip(x: Value, alpha: float = -jl.inf, beta: float = jl.inf) -> Value:
    return activations.hardtanh(x, alpha, beta)


_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "": lambda x: x,
    "Celu": activations.celu,
    "Clip": _clip,
    "Elu": activations.elu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": activations.hardswish,
    "LeakyRelu": leaky_relu,
    "Relu": activations.relu,
    "Selu": selu,
    "Sigmoid": activations.sigmoid,
    "Softplus": softplus,
    "Softsign": activations.softsign,
    "Tanh": jl.tanh,
    "ThresholdedRelu": thresholded_relu,
}
"""The activations that may follow a GEMM or a convolution, with their parameters' ONNX names."""


def _activated(x: Value, activation: str, parameters: Mapping[str, float | None]) -> Value:
    """Apply `activation`. As in onnxruntime, parameters that it does not take are ignored."""
    function = _ACTIVATIONS[activation]
    names = inspect.signature(function).parameters
    return function(x, **{k: v for k, v in parameters.items() if k in names and v is not None})


def _added(x: Value, *terms: Value | None) -> Value:
    """`x` plus the terms that are given, in at least float32."""
    total = sum((term for term in terms if term is not None), widened(x))
    if total.ndim != x.ndim or total.shape != x.shape:
        raise ShapeError(f"what is added must broadcast to {x.shape}, but it gives {total.shape}")
    return total


@converts("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, transposed: int, rows_first: int) -> Value:
        x = moveaxis(x, 0, -2) if rows_first else x
        return swapaxes(x, -1, -2) if transposed and x.ndim > 1 else x

    return matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)) * alpha


@converts("FusedGemm", domain=MICROSOFT, activation=_ACTIVATIONS)
@forwards_to(gemm)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(gemm(a, b, c, **attributes), activation, parameters)


@converts("FusedConv", domain=MICROSOFT, activation=_ACTIVATIONS, auto_pad=AUTO_PADS)
@forwards_to(conv)
def fused_conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y = conv(x, w, b, **window)
    second = "gamma" if activation == "Selu" else "beta"
    parameters = dict(zip(("alpha", second), activation_params, strict=False))
    return jl.cast(_activated(_added(y, residual), activation, parameters), x.dtype)


@converts("BiasAdd", domain=MICROSOFT)
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return jl.cast(_added(x, bias, skip), x.dtype)


@converts("Gelu", domain=MICROSOFT)
def gelu(x: Value) -> Value:
    return activations.gelu(x)


@converts("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Value, bias: Value) -> Value:
    return jl.cast(activations.gelu(_added(x, bias)), x.dtype)


@converts("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return jl.cast(activations.gelu(_added(x, bias), "tanh"), x.dtype)


@converts("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.silu(x, alpha=alpha)


@converts("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Value, bias: Value) -> Value:
    signal, gate = split(_added(x, bias), 2, axis=-1)
    return jl.cast(signal * activations.gelu(gate), x.dtype)


# onnxruntime writes these two into the default domain at any opset, though the standard has the
# first only from opset 17 on, and the second not at all.
converts("LayerNormalization", stash_type=FLOAT_TYPES)(layer_normalization)


@converts("SimplifiedLayerNormalization", stash_type=FLOAT_TYPES)
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    axis, wide = jl.normalize_axis(axis, x.ndim), stashed(x, stash_type)
    y = rms_norm(wide, x.shape[axis:], scale, epsilon)
    square = reductions.mean(wide * wide, range(axis, x.ndim), keepdims=True)
    return jl.cast(y, scale.dtype), jl.cast(jl.rsqrt(square + epsilon), FLOAT_TYPES[stash_type])


@converts("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _added(x, skip, bias)
    results = layer_normalization(total, gamma, beta, epsilon=epsilon, outputs=3)
    assert isinstance(results, tuple)
    y, mean, inverse = results
    return jl.cast(y, x.dtype), mean, inverse, jl.cast(total, x.dtype)


@converts("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    """The mean output is zero, since RMS normalization subtracts none."""
    total = _added(x, skip, bias)
    y, inverse = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return y, full(inverse.shape, 0, inverse.dtype), inverse, jl.cast(total, x.dtype)


# `mask_index_type` serves shape inference, and changes no result.
@converts("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    """The second result counts the tokens that `mask` keeps in each row."""
    if ids.ndim != 2:
        raise ShapeError(f"input_ids must have the shape (batch, length), not {ids.shape}")
    if (segment_ids is None) != (segments is None):
        raise ArgumentError("segment_ids and segment_embedding go together")
    batch, length = ids.shape
    indices = jl.compute(length, lambda i: i) if position_ids is None else position_ids
    segment = None if segment_ids is None or segments is None else embedding(segment_ids, segments)
    total = _added(embedding(ids, words), embedding(indices, positions), segment)
    y = layer_norm(total, total.shape[-1], gamma, beta, epsilon)
    kept = full(batch, 0) if mask is None else reductions.sum(mask == 1, axis=1)
    return jl.cast(y, words.dtype), jl.cast(kept, "int32"), jl.cast(total, words.dtype)
