"""Normalization ops: batch, layer, RMS, instance, group, Lp and local response."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels import reductions
from jitnet.kernels.movement import reshape
from jitnet.kernels.reductions import amax, mean
from jitnet.kernels.subgradients import absolute_power, clamp, root
from jitnet.kernels.utils.axes import as_shape, ndrange, replaced
from jitnet.kernels.utils.precision import float_type, widened
from jitnet.kernels.utils.windows import spatial_shape
from jitnet.lang import Scalar, Value

_LONG, _PARTS = 1 << 15, 16


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """Return `(x - mean, mean, variance)` over `axes`, which are kept with size 1.

    This is the corrected two-pass algorithm. A rounded mean can be off by as much as the data's
    spread. The residuals are small and exact, so their mean corrects it, and constant data has
    exactly zero deviation.
    """
    x, axes = widened(x), tuple(axes)
    estimate = jl.stop_gradient(mean(_sample(x, axes), axes, keepdims=True))
    rest = x - estimate
    error = mean(rest, axes, keepdims=True)
    variance = clamp(mean(rest * rest, axes, keepdims=True) - error * error, 0)
    return rest - error, estimate + error, variance


def _sample(x: Value, axes: Sequence[int]) -> Value:
    """A sixteenth of a long reduction, which saves nearly a pass over it.

    The mean of that part lies within four standard deviations of the whole's, whatever the data,
    so the variance around it loses at most four bits.
    """
    length = reductions.count(x, axes)
    is_long = isinstance(length, int) and length >= _LONG
    if not (is_long and (cut := [k for k in axes if x.shape[k] >= _PARTS])):
        return x
    shape = replaced(x.shape, cut[0] % x.ndim, -(-x.shape[cut[0]] // _PARTS))
    return jl.compute(shape, lambda *index: x[index])


@jl.define
def batch_norm(
    x: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    *,
    eps: float = 1e-5,
) -> Value:
    """Normalize each channel by the given statistics or, if they are None, by the batch's."""
    if running_mean is not None and running_var is not None:
        deviation = widened(x) - _per_channel(running_mean, x, "the mean")
        variance = widened(_per_channel(running_var, x, "the variance"))
    elif running_mean is None and running_var is None:
        deviation, _, variance = moments(x, [0, *range(2, x.ndim)])
    else:
        raise ArgumentError("batch_norm needs both a mean and a variance, or neither")
    scale = jl.rsqrt(variance + eps)
    if weight is not None:
        scale = scale * _per_channel(weight, x, "the weight")
    return _scale_channels(deviation * scale, None, bias, like=x)


@jl.define
def standardize_batch(
    x: Value, weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    """Training-mode `batch_norm`: return the output, the batch mean and the biased variance.

    The output is affine in `x` per channel, so its gradient is two reductions and a pointwise pass.
    """
    batch, channels, *plane = x.shape
    wide = widened(x)

    def average(term: Callable[[Scalar, Scalar], Scalar], part: Sequence[int] = ()) -> Value:
        sizes = part or (batch, *plane)

        def process(c: Scalar) -> Scalar:
            total = jl.sum(term(c, wide[n, c, *at]) for n, *at in ndrange(sizes))
            return total / math.prod(sizes)

        return jl.compute(channels, process)

    def median_of_three(c: Scalar) -> Scalar:
        a, b, d = (wide[batch * k // 4, c, *(n * k // 4 for n in plane)] for k in (1, 2, 3))
        return jl.stop_gradient(jl.maximum(jl.minimum(a, b), jl.minimum(jl.maximum(a, b), d)))

    # Shifting by a pivot near the mean avoids cancellation. The first sample's mean will do, or
    # in a small batch that of its first rows. 16-bit data leaves float32 so many spare bits that
    # a typical element does, which takes no kernel of its own.
    parts = max(_PARTS // batch, 1) if isinstance(batch, int) and batch else 1
    first = (1, (plane[0] + parts - 1) // parts, *plane[1:]) if plane else ()
    is_narrow = x.dtype.itemsize == 2 and 0 not in x.shape
    sample = jl.stop_gradient(average(lambda c, v: v, first))
    pivot = median_of_three if is_narrow else sample.__getitem__
    offset = average(lambda c, v: v - pivot(c))
    variance = clamp(average(lambda c, v: (v - pivot(c)) ** 2) - offset * offset, 0)
    center = jl.compute(channels, pivot) + offset
    gain = jl.rsqrt(variance + eps) * (1 if weight is None else weight)
    origin, rest = (center, jl.zeros(channels)) if is_narrow else (sample, offset * gain)
    shift = (0 if bias is None else bias) - rest

    def affine(n: Scalar, c: Scalar, *at: Scalar) -> Scalar:
        return (wide[n, c, *at] - origin[c]) * gain[c] + shift[c]

    return jl.compute(x.shape, affine, float_type(x.dtype)), center, variance


@jl.define
def layer_norm(
    x: Value,
    normalized_shape: int | Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    """Normalize `x` to zero mean and unit variance over its last axes, of `normalized_shape`."""
    deviation, _, variance = moments(x, _last_axes(x, normalized_shape))
    return _scale(deviation * jl.rsqrt(variance + eps), weight, bias, like=x)


@jl.define
def rms_norm(
    x: Value,
    normalized_shape: int | Sequence[int],
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    """Divide `x` by its root mean square over its last axes, of `normalized_shape`.

    As in PyTorch, `eps` defaults to the machine epsilon of the compute dtype.
    """
    wide = widened(x)
    eps = jl.finfo(wide.dtype).eps if eps is None else eps
    square = mean(wide * wide, _last_axes(x, normalized_shape), keepdims=True)
    return _scale(wide * jl.rsqrt(square + eps), weight, None, like=x)


@jl.define
def instance_norm(
    x: Value, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
) -> Value:
    """Normalize each channel of each sample over its spatial axes."""
    deviation, _, variance = moments(x, range(2, 2 + len(spatial_shape(x))))
    return _scale_channels(deviation * jl.rsqrt(variance + eps), weight, bias, like=x)


@jl.define
def group_norm(
    x: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    """Normalize each sample over each of `num_groups` groups of adjacent channels."""
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups != 0:
        raise ShapeError(f"cannot split the channels of shape {x.shape} into {num_groups} groups")
    batch, channels, *spatial = x.shape
    groups = reshape(x, (batch, num_groups, channels // num_groups, *spatial))
    deviation, _, variance = moments(groups, range(2, groups.ndim))
    standard = reshape(deviation * jl.rsqrt(variance + eps), x.shape)
    return _scale_channels(standard, weight, bias, like=x)


@jl.define
def normalize(x: Value, p: float = 2, axis: int = 1, eps: float = 1e-12) -> Value:
    """Divide `x` by its p-norm along `axis`, or by `eps` if that is greater. Zeros stay zeros."""
    if not p > 0:
        raise ArgumentError(f"p must be positive, not {p}")
    wide = widened(x)
    if p == jl.inf:
        norm = amax(abs(wide), axis, keepdims=True)
    else:
        norm = root(reductions.sum(absolute_power(wide, p), axis, keepdims=True), p)
    divisor = clamp(norm, eps)
    return _scale(wide / jl.where(divisor == 0, 1, divisor), None, None, like=x)


@jl.define
def local_response_norm(
    x: Value,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    before: int | None = None,
) -> Value:
    """Divide `x` by `(k + alpha * m) ** beta`, where m is the mean square over `size` channels.

    The window starts `before` channels before the element's own, by default `size // 2`.
    """
    if x.ndim < 2 or size < 1:
        raise ShapeError(f"cannot take windows of {size} channels from shape {x.shape}")
    lead = size // 2 if before is None else before

    def process(n: Scalar, c: Scalar, *at: Scalar) -> Scalar:
        squares = jl.sum(jl.load(x, (n, c + t - lead, *at)) ** 2 for t in jl.range(size))
        return x[n, c, *at] / (k + alpha / size * squares) ** beta

    return jl.compute(x.shape, process)


def _last_axes(x: Value, normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    shape = as_shape(normalized_shape)
    if not 0 < len(shape) <= x.ndim or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"expected a shape that ends in {shape}, but got {x.shape}")
    return tuple(range(x.ndim - len(shape), x.ndim))


def _per_channel(parameter: Value, x: Value, name: str) -> Value:
    """Check a per-channel parameter's shape, and reshape it to broadcast against `x`."""
    if not parameter.ndim or parameter.shape != x.shape[1 : 1 + parameter.ndim]:
        raise ShapeError(
            f"{name} needs one element for each channel of {x.shape}, not shape {parameter.shape}"
        )
    return reshape(parameter, (*parameter.shape, *[1] * (x.ndim - 1 - parameter.ndim)))


def _scale_channels(y: Value, weight: Value | None, bias: Value | None, like: Value) -> Value:
    weight = None if weight is None else _per_channel(weight, y, "the weight")
    bias = None if bias is None else _per_channel(bias, y, "the bias")
    return _scale(y, weight, bias, like)


def _scale(y: Value, weight: Value | None, bias: Value | None, like: Value) -> Value:
    """`y * weight + bias`, in the shape and the float type of the input `like`."""
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    if y.shape != like.shape:
        raise ShapeError(f"the weight and bias must broadcast to {like.shape}, not to {y.shape}")
    return jl.cast(y, float_type(like.dtype))
