"""Loss functions."""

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
_MIN_LOG = -100  # clamps the loss of a certain but wrong prediction
_EPSILON = 1e-12  # and this clamps its gradient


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

    `target` holds class indices, or else probabilities in the shape of `input`. `weight` scales
    each class's loss. An index out of range, other than `ignore_index`, raises `IndexError`.
    """
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    axis = _class_axis(input)
    nll = -moveaxis(log_softmax(widened(input), axis), axis, -1)
    (*samples, classes), weight = nll.shape, _class_weights(weight, nll)
    if target.shape != (input.shape if jl.is_float(target.dtype) else tuple(samples)):
        raise ShapeError(
            f"logits {input.shape} need integer classes {tuple(samples)} or float probabilities "
            f"{input.shape}, but the target is {target.dtype} {target.shape}"
        )
    if jl.is_float(target.dtype):
        wanted = widened(moveaxis(target, axis, -1)) * (1 - label_smoothing)
        losses = sum((wanted + label_smoothing / classes) * weight * nll, -1)
        return _reduced(losses, reduction, input)
    losses, counts = _label_losses(nll, target, weight, ignore_index, label_smoothing)
    return _reduced(losses, reduction, input, count=sum(counts))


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
    nll = -moveaxis(widened(input), _class_axis(input), -1)
    if target.shape != nll.shape[:-1]:
        raise ShapeError(
            f"an input {input.shape} needs classes {nll.shape[:-1]}, not {target.shape}"
        )
    losses, counts = _label_losses(nll, target, _class_weights(weight, nll), ignore_index)
    return _reduced(losses, reduction, input, count=sum(counts))


def _class_axis(input: Value) -> int:
    if not input.ndim:
        raise ShapeError("logits need an axis of classes, but these have no axes")
    return min(1, input.ndim - 1)


def _class_weights(weight: Value | None, nll: Value) -> Value:
    classes = nll.shape[-1]
    if weight is not None and weight.shape != (classes,):
        raise ShapeError(f"{classes} classes need weights ({classes},), not {weight.shape}")
    return full(classes, 1, nll.dtype) if weight is None else weight


def _label_losses(
    nll: Value, labels: Value, weight: Value, ignored: int | None, smoothing: float = 0.0
) -> tuple[Value, Value]:
    """Each sample's loss, and its weight in the mean."""
    if not jl.is_integer(labels.dtype):
        raise DTypeError(f"class indices must be integers, but these are {labels.dtype}")
    classes = nll.shape[-1]
    skipped = full(labels.shape, False) if ignored is None else labels == ignored
    # This load bounds-checks the labels, for both the loss and its gradient.
    counts = jl.compute(
        labels.shape, lambda *i: jl.where(skipped[i], 0, weight[labels[i]]), nll.dtype
    )

    def at_label(*i: Scalar) -> Scalar:
        # A masked sum instead of an indexed load makes the gradient pointwise, not a scatter.
        return jl.sum(jl.where(labels[i] == c, nll[*i, c], 0) for c in jl.range(classes))

    losses = counts * jl.compute(labels.shape, at_label)
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * mean(weight * nll, -1)
    return jl.where(skipped, 0, losses), counts


@jl.define
def binary_cross_entropy(
    input: Value, target: Value, weight: Value | None = None, *, reduction: str = "mean"
) -> Value:
    """The negative log-likelihood of `target` under the probabilities `input`."""
    p, y = _paired(input, target)
    return _reduced(_weighted(jl.elementwise(_binary_loss, p, y), weight), reduction, input)


def _binary_loss(p: Scalar, y: Scalar) -> Scalar:
    """For `p` near 0 or 1, the derivatives follow PyTorch, which clamps their denominators."""

    def loss(p: Scalar) -> Scalar:
        yes, no = jl.maximum(jl.log(p), _MIN_LOG), jl.maximum(jl.log1p(-p), _MIN_LOG)
        return (y - 1) * no - y * yes

    at, variance = jl.stop_gradient(p), p * (1 - p)
    gradient = (at - y) / _EPSILON
    curvature = ((at - y) ** 2 + y * (1 - y)) / ((at + _EPSILON) * (1 - at + _EPSILON)) ** 2
    taylor = loss(at) + (p - at) * (gradient + (p - at) * curvature / 2)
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
    """Mean squared error, `(input - target) ** 2`, reduced by `reduction`."""
    x, y = _paired(input, target)
    return _reduced((x - y) ** 2, reduction, input)


@jl.define
def l1_loss(input: Value, target: Value, *, reduction: str = "mean") -> Value:
    """Mean absolute error, `|input - target|`, reduced by `reduction`."""
    x, y = _paired(input, target)
    return _reduced(abs(x - y), reduction, input)


@jl.define
def power_sum(x: Value, p: float) -> Value:
    """The sum of `|x| ** p`, in at least float32."""
    return sum(absolute_power(widened(x), p))


def _paired(input: Value, target: Value) -> tuple[Value, Value]:
    """Both in at least float32. Shapes must match: (n, 1) with (n,) would compare all pairs."""
    if input.shape != target.shape:
        raise ShapeError(f"the target needs the input's shape {input.shape}, not {target.shape}")
    wide = widened(input)
    return wide, jl.cast(target, wide.dtype)


def _weighted(losses: Value, weight: Value | None) -> Value:
    return losses if weight is None else losses * broadcast_to(weight, losses.shape)


def _reduced(losses: Value, reduction: str, input: Value, count: Operand | None = None) -> Value:
    """Apply `reduction`, where a mean divides by `count`, and cast to the float type of `input`."""
    if reduction not in REDUCTIONS:
        raise ArgumentError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    result = losses if reduction == "none" else sum(losses)
    if reduction == "mean":
        result = result / (losses.size if count is None else count)
    return jl.cast(result, float_type(input.dtype))
