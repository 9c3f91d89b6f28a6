"""Batch, layer and group normalization. Their gradients use the statistics that were saved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.kernels import normalization, reductions
from jitnet.kernels.movement import reshape
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Value
from jitnet.torch.ops.registry import converts


def _affine(y: Value, weight: Value | None, bias: Value | None) -> Value:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _per_channel(parameter: Any, x: Value) -> Any:
    return None if parameter is None else reshape(parameter, (x.shape[1], *[1] * (x.ndim - 2)))


def _beside_channels(x: Value) -> list[int]:
    return [0, *range(2, x.ndim)]


def _input_gradient(grad: Value, standard: Value, rstd: Value, axes: Sequence[int]) -> Value:
    """The gradient of `x`, given that of `standard = (x - mean) * rstd` over `axes`."""
    offset = reductions.mean(grad, axes, keepdims=True)
    return (grad - offset - standard * reductions.mean(grad * standard, axes, keepdims=True)) * rstd


def _parameter_gradients(grad: Value, standard: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    return reductions.sum(grad * standard, axes), reductions.sum(grad, axes)


@converts("native_layer_norm")
def layer_norm(x: Value, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    deviation, mean, variance = normalization.moments(x, range(x.ndim - len(shape), x.ndim))
    rstd = jl.rsqrt(variance + eps)
    return _affine(deviation * rstd, weight, bias), mean, rstd


@converts("native_layer_norm_backward")
def layer_norm_backward(
    grad: Value, x: Value, shape: Sequence[int], mean: Value, rstd: Value, weight: Any, *_: Any
) -> Any:
    grad, standard, outer = widened(grad), (widened(x) - mean) * rstd, x.ndim - len(shape)
    inner = _input_gradient(_affine(grad, weight, None), standard, rstd, range(outer, x.ndim))
    return inner, *_parameter_gradients(grad, standard, range(outer))


def _grouped(x: Value, groups: int) -> Value:
    return reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


@converts("native_group_norm")
def group_norm(x: Value, weight: Any, bias: Any, *settings: Any) -> Any:
    *_, groups, eps = settings
    deviation, mean, variance = normalization.moments(_grouped(x, groups), range(2, x.ndim + 1))
    rstd = jl.rsqrt(variance + eps)
    y = _affine(reshape(deviation * rstd, x.shape), _per_channel(weight, x), _per_channel(bias, x))
    return y, reshape(mean, mean.shape[:2]), reshape(rstd, mean.shape[:2])


@converts("native_group_norm_backward")
def group_norm_backward(grad: Value, x: Value, mean: Value, rstd: Value, *rest: Any) -> Any:
    weight, *_, groups, _ = rest
    mean, rstd = (reshape(part, (*part.shape, *[1] * (x.ndim - 1))) for part in (mean, rstd))
    grad, standard = widened(grad), (_grouped(widened(x), groups) - mean) * rstd
    weighted = _grouped(_affine(grad, _per_channel(weight, x), None), groups)
    inner = reshape(_input_gradient(weighted, standard, rstd, range(2, x.ndim + 1)), x.shape)
    return inner, *_parameter_gradients(grad, reshape(standard, x.shape), _beside_channels(x))


@converts("_native_batch_norm_legit_no_training")
def batch_norm_inference(x: Value, weight: Any, bias: Any, *rest: Any) -> Any:
    mean, variance, _, eps = rest
    y = normalization.batch_norm(x, mean, variance, weight, bias, eps=eps)
    return y, mean, jl.rsqrt(widened(variance) + eps)


@converts("_native_batch_norm_legit.no_stats", when=lambda args: args["training"])
def batch_norm_without_statistics(x: Value, weight: Any, bias: Any, *settings: Any) -> Any:
    y, mean, variance = normalization.standardize_batch(x, weight, bias, eps := settings[-1])
    return y, mean, jl.rsqrt(variance + eps)


@converts("_native_batch_norm_legit_functional")
def batch_norm(x: Value, weight: Any, bias: Any, *rest: Any) -> Any:
    old_mean, old_variance, training, momentum, eps = rest
    if not training:
        results = batch_norm_inference(x, weight, bias, old_mean, old_variance, momentum, eps)
        return *results, old_mean, old_variance
    y, mean, variance = normalization.standardize_batch(x, weight, bias, eps)
    count = reductions.count(x, _beside_channels(x))
    pairs = (old_mean, mean), (old_variance, variance * count / (count - 1))
    running = (widened(old) * (1 - momentum) + new * momentum for old, new in pairs)
    return y, mean, jl.rsqrt(variance + eps), *running


@converts("native_batch_norm_backward")
def batch_norm_backward(grad: Value, x: Value, weight: Any, *rest: Any) -> Any:
    running_mean, running_variance, mean, rstd, training, eps, _ = rest
    if not training:
        mean, rstd = running_mean, jl.rsqrt(widened(running_variance) + eps)
    grad, axes = widened(grad), _beside_channels(x)
    standard = (widened(x) - _per_channel(mean, x)) * _per_channel(rstd, x)
    slope, offset = _parameter_gradients(grad, standard, axes)
    if training:
        count = reductions.count(x, axes)
        grad = grad - _per_channel(offset / count, x) - standard * _per_channel(slope / count, x)
    return grad * _per_channel(_affine(widened(rstd), weight, None), x), slope, offset
