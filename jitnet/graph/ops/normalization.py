"""Converters for the normalization nodes."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorProto

import jitnet.lang as jl
from jitnet.graph.ops.operands import FLOAT_TYPES
from jitnet.graph.ops.registry import converts
from jitnet.kernels import normalization
from jitnet.kernels.movement import reshape
from jitnet.kernels.normalization import moments
from jitnet.kernels.subgradients import root
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Value


def stashed(x: Value, stash_type: int | None) -> Value:
    """`x` in a type that is at least as precise as its own, float32 and `stash_type`."""
    return jl.cast(x, "float64") if stash_type == TensorProto.DOUBLE else widened(x)


@converts("BatchNormalization", since=7)
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int = 1,
) -> Value | tuple[Value, ...]:
    """Before opset 14, asking for more than one output selects training mode."""
    planes = reshape(x, (x.shape[0], 1)) if x.ndim == 1 else x
    if not training_mode and outputs == 1:
        y = normalization.batch_norm(planes, mean, variance, scale, bias, eps=epsilon)
        return reshape(y, x.shape)
    if not spatial:  # each position then counts as a channel
        planes = reshape(x, (x.shape[0], mean.size))
    scale, bias = (reshape(part, (part.size,)) for part in (scale, bias))
    y, *measured = normalization.standardize_batch(planes, scale, bias, epsilon)
    stats = [reshape(statistic, mean.shape) for statistic in measured]
    pairs = zip((mean, variance), stats, strict=True)
    running = [old * momentum + new * (1 - momentum) for old, new in pairs]
    return (reshape(y, x.shape), *(jl.cast(s, mean.dtype) for s in (*running, *stats)))[:outputs]


@converts("LayerNormalization", since=17, stash_type=FLOAT_TYPES)
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
    outputs: int = 1,
) -> Value | tuple[Value, ...]:
    axis, wide = jl.normalize_axis(axis, x.ndim), stashed(x, stash_type)
    y = jl.cast(normalization.layer_norm(wide, x.shape[axis:], scale, bias, epsilon), x.dtype)
    if outputs == 1:
        return y
    _, mean, variance = moments(wide, range(axis, x.ndim))
    statistics = (jl.cast(s, FLOAT_TYPES[stash_type]) for s in (mean, jl.rsqrt(variance + epsilon)))
    return (y, *statistics)[:outputs]


@converts("RMSNormalization", since=23, stash_type=FLOAT_TYPES)
def rms_normalization(
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> Value:
    shape = x.shape[jl.normalize_axis(axis, x.ndim) :]
    y = normalization.rms_norm(stashed(x, stash_type), shape, scale, epsilon)
    return jl.cast(y, scale.dtype)


@converts("InstanceNormalization", since=6)
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return normalization.instance_norm(x, scale, bias, epsilon)


@converts("GroupNormalization", since=18)
def group_normalization_18(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """The scale and the bias have one element for each group."""

    def spread(parameter: Value) -> Value:
        return jl.compute(x.shape[1], lambda c: parameter[c // (x.shape[1] // num_groups)])

    return normalization.group_norm(x, num_groups, spread(scale), spread(bias), epsilon)


@converts("GroupNormalization", since=21, stash_type=FLOAT_TYPES)
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> Value:
    y = normalization.group_norm(stashed(x, stash_type), num_groups, scale, bias, epsilon)
    return jl.cast(y, x.dtype)


@converts("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    deviation, _, variance = moments(x, axes or range(x.ndim))
    return jl.cast(deviation / (root(variance) + epsilon), x.dtype)


@converts("LpNormalization", p=(1, 2))
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    return normalization.normalize(x, p, axis, eps=0)


@converts("LRN")
def lrn(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    return normalization.local_response_norm(x, size, alpha, beta, bias, before=(size - 1) // 2)
