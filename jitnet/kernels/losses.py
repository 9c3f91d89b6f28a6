"""How far predictions are from their targets."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.kernels.activations import log_softmax, logsigmoid
from jitnet.kernels.creation import full
from jitnet.kernels.movement import broadcast_to, moveaxis
from jitnet.kernels.reductions import mean, sum
from jitnet.kernels.subgradients import absolute_power
from jitnet.kernels.utils.precision import float_type, widened
from jitnet.lang import Operand, Scalar, Value

REDUCTIONS = ("mean", "sum", "none")
_LEAST_LOG = -100  # keeps the loss of a prediction that is certain and wrong finite
_EPSILON = 1e-12  # and this keeps its gradient finite


@jl.define
def cross_entropy(
    input: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    """The negative log-likelihood of `target` under logits of shape (batch, classes, ...).

    `target` holds class indices, or else probabilities in the shape of `input`. Each class counts
    as much as its `weight`. An index that is no class, and not `ignore_index`, is an `IndexError`.
    """
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    axis = _class_axis(input)
    surprise = -moveaxis(log_softmax(widened(input), axis), axis, -1)
    (*samples, classes), weight = surprise.shape, _class_weights(weight, surprise)
    if target.shape != (input.shape if jl.is_float(target.dtype) else tuple(samples)):
        raise ShapeError(
            f"logits {input.shape} need integer classes {tuple(samples)} or float probabilities "
            f"{input.shape}, but the target is {target.dtype} {target.shape}"
        )
    if jl.is_float(target.dtype):
        wanted = widened(moveaxis(target, axis, -1)) * (1 - label_smoothing)
        losses = sum((wanted + label_smoothing / classes) * weight * surprise, -1)
        return _reduced(losses, reduction, input)
    losses, shares = _surprise_at_labels(surprise, target, weight, ignore_index, label_smoothing)
    return _reduced(losses, reduction, input, count=sum(shares))


@jl.define
def nll_loss(
    input: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
) -> Value:
    """`cross_entropy` with class indices, where `input` holds log-probabilities already."""
    surprise = -moveaxis(widened(input), _class_axis(input), -1)
    if target.shape != surprise.shape[:-1]:
        raise ShapeError(
            f"an input {input.shape} needs classes {surprise.shape[:-1]}, not {target.shape}"
        )
    losses, shares = _surprise_at_labels(
        surprise, target, _class_weights(weight, surprise), ignore_index
    )
    return _reduced(losses, reduction, input, count=sum(shares))


def _class_axis(input: Value) -> int:
    if not input.ndim:
        raise ShapeError("logits need an axis of classes, but these have no axes")
    return min(1, input.ndim - 1)


def _class_weights(weight: Value | None, surprise: Value) -> Value:
    classes = surprise.shape[-1]
    if weight is not None and weight.shape != (classes,):
        raise ShapeError(f"{classes} classes need weights ({classes},), not {weight.shape}")
    return full(classes, 1, surprise.dtype) if weight is None else weight


def _surprise_at_labels(
    surprise: Value, labels: Value, weight: Value, ignored: int | None, smoothing: float = 0.0
) -> tuple[Value, Value]:
    """The loss of each sample, and the share that it has in their mean."""
    if not jl.is_integer(labels.dtype):
        raise DTypeError(f"class indices must be integers, but these are {labels.dtype}")
    classes = surprise.shape[-1]
    skipped = full(labels.shape, False) if ignored is None else labels == ignored
    # This read is what checks a label's range, for the loss and for its gradient alike.
    shares = jl.compute(
        labels.shape, lambda *i: jl.where(skipped[i], 0, weight[labels[i]]), surprise.dtype
    )

    def at_label(*i: Scalar) -> Scalar:
        # Selecting, where a read would do, makes the gradient a map instead of a scatter.
        return jl.sum(jl.where(labels[i] == c, surprise[*i, c], 0) for c in jl.range(classes))

    losses = shares * jl.compute(labels.shape, at_label)
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * mean(weight * surprise, -1)
    return jl.where(skipped, 0, losses), shares


@jl.define
def binary_cross_entropy(
    input: Value, target: Value, weight: Value | None = None, *, reduction: str = "mean"
) -> Value:
    """The negative log-likelihood of `target` under the probabilities `input`."""
    p, y = _paired(input, target)
    return _reduced(_weighted(jl.elementwise(_binary_loss, p, y), weight), reduction, input)


def _binary_loss(p: Scalar, y: Scalar) -> Scalar:
    """Where `p` is all but certain, its derivatives are PyTorch's, whose divisors are bounded."""

    def loss(p: Scalar) -> Scalar:
        yes, no = jl.maximum(jl.log(p), _LEAST_LOG), jl.maximum(jl.log1p(-p), _LEAST_LOG)
        return (y - 1) * no - y * yes

    at, variance = jl.stop_gradient(p), p * (1 - p)
    slope = (at - y) / _EPSILON
    curvature = ((at - y) ** 2 + y * (1 - y)) / ((at + _EPSILON) * (1 - at + _EPSILON)) ** 2
    taylor = loss(at) + (p - at) * (slope + (p - at) * curvature / 2)
    saturated = (variance >= 0) & (variance < _EPSILON)
    return jl.straight_through(loss(p), jl.where(saturated, taylor, loss(p)))


@jl.define
def binary_cross_entropy_with_logits(
    input: Value,
    target: Value,
    weight: Value | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Value | None = None,
) -> Value:
    """`binary_cross_entropy` of `sigmoid(input)`, accurate where that rounds to zero or to one."""
    x, y = _paired(input, target)
    losses = (y - 1) * logsigmoid(-x) - _weighted(y * logsigmoid(x), pos_weight)
    return _reduced(_weighted(losses, weight), reduction, input)


@jl.define
def mse_loss(input: Value, target: Value, *, reduction: str = "mean") -> Value:
    """The squared difference."""
    x, y = _paired(input, target)
    return _reduced((x - y) ** 2, reduction, input)


@jl.define
def l1_loss(input: Value, target: Value, *, reduction: str = "mean") -> Value:
    """The absolute difference."""
    x, y = _paired(input, target)
    return _reduced(abs(x - y), reduction, input)


@jl.define
def power_sum(x: Value, p: float) -> Value:
    """The sum of `|x| ** p`, in at least float32."""
    return sum(absolute_power(widened(x), p))


def _paired(input: Value, target: Value) -> tuple[Value, Value]:
    """Both as wide floats. They may not broadcast: (n, 1) against (n,) would compare all pairs."""
    if input.shape != target.shape:
        raise ShapeError(f"the target needs the input's shape {input.shape}, not {target.shape}")
    wide = widened(input)
    return wide, jl.cast(target, wide.dtype)


def _weighted(losses: Value, weight: Value | None) -> Value:
    return losses if weight is None else losses * broadcast_to(weight, losses.shape)


def _reduced(losses: Value, reduction: str, input: Value, count: Operand | None = None) -> Value:
    """`losses` as they are, summed, or averaged over `count`; in the float type of `input`."""
    if reduction not in REDUCTIONS:
        raise ArgumentError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    result = losses if reduction == "none" else sum(losses)
    if reduction == "mean":
        result = result / (losses.size if count is None else count)
    return jl.cast(result, float_type(input.dtype))
