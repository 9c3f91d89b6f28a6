"""Loss functions."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.kernels.activations import log_softmax, logsigmoid
from jitnet.kernels.creation import full
from jitnet.kernels.movement import broadcast_to, moveaxis
from jitnet.kernels.reductions import amax, mean, sum
from jitnet.kernels.subgradients import absolute_power, clamp, minimum, root
from jitnet.kernels.utils.precision import float_type, widened
from jitnet.lang import Operand, Scalar, Value

REDUCTIONS = ("mean", "sum", "none")
_MIN_LOG = -100  # clamps the loss of a certain but wrong prediction
_EPSILON = 1e-12  # and this clamps its gradient
_LEAST_SQUARE = 1e-12  # is added to a squared norm that divides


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
def smooth_l1_loss(
    input: Value, target: Value, *, reduction: str = "mean", beta: float = 1.0
) -> Value:
    """`|input - target| - beta / 2`, with a parabola in its place for errors below `beta`."""
    if not beta >= 0:
        raise ArgumentError(f"beta must be at least 0, not {beta}")
    x, y = _paired(input, target)
    return _reduced(_huber(x - y, beta) / beta if beta else abs(x - y), reduction, input)


@jl.define
def huber_loss(input: Value, target: Value, reduction: str = "mean", delta: float = 1.0) -> Value:
    """Half the squared error up to an error of `delta`, and its tangent beyond."""
    if not delta > 0:
        raise ArgumentError(f"delta must be positive, not {delta}")
    x, y = _paired(input, target)
    return _reduced(_huber(x - y, delta), reduction, input)


def _huber(error: Value, delta: float) -> Value:
    return jl.where(abs(error) < delta, error * error / 2, delta * (abs(error) - delta / 2))


@jl.define
def kl_div(
    input: Value, target: Value, *, reduction: str = "mean", log_target: bool = False
) -> Value:
    """The Kullback-Leibler terms `target * (log(target) - input)`, for log-probabilities `input`.

    The reduction "batchmean" divides their sum by the size of axis 0, which gives the divergence.
    """
    x, y = _paired(input, target)
    losses = jl.exp(y) * (y - x) if log_target else y * (jl.log(jl.where(y == 0, 1, y)) - x)
    if reduction == "batchmean":
        return _reduced(losses, "mean", input, count=x.shape[0] if x.ndim else 1)
    return _reduced(losses, reduction, input)


@jl.define
def margin_ranking_loss(
    input1: Value, input2: Value, target: Value, margin: float = 0.0, *, reduction: str = "mean"
) -> Value:
    """`max(0, margin - target * (input1 - input2))`: the target is 1 where `input1` should lead."""
    (first, y), (second, _) = _paired(input1, target), _paired(input2, target)
    return _reduced(clamp(margin - y * (first - second), 0), reduction, input1)


@jl.define
def hinge_embedding_loss(
    input: Value, target: Value, margin: float = 1.0, *, reduction: str = "mean"
) -> Value:
    """The distance `input` where the target is 1, and `max(0, margin - input)` where it is -1."""
    x, y = _paired(input, target)
    losses = jl.where(y != -1, x, 0) + jl.where(y != 1, clamp(margin - x, 0), 0)
    return _reduced(losses, reduction, input)


@jl.define
def cosine_embedding_loss(
    input1: Value, input2: Value, target: Value, margin: float = 0.0, *, reduction: str = "mean"
) -> Value:
    """Of two rows' cosine: `1 - cos` for a target of 1, and `max(0, cos - margin)` for -1."""
    a, b = _embeddings(input1, input2)
    squares = [sum(x * x, -1) + _LEAST_SQUARE for x in (a, b)]
    cosine = sum(a * b, -1) / jl.sqrt(squares[0] * squares[1])
    if target.ndim != cosine.ndim:
        raise ShapeError(f"rows {a.shape} need a target {cosine.shape}, not {target.shape}")
    losses = jl.where(target == 1, 1 - cosine, jl.where(target == -1, clamp(cosine - margin, 0), 0))
    return _reduced(losses, reduction, input1)


@jl.define
def triplet_margin_loss(
    anchor: Value,
    positive: Value,
    negative: Value,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Value:
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`, for the p-norm `d` of rows.

    With `swap`, the negative's distance is that from the nearer of the other two.
    """
    if not (margin > 0 and p > 0):
        raise ArgumentError(f"margin and p must be positive, not {margin} and {p}")

    def distance(x: Value, y: Value) -> Value:
        gap = x - y + eps
        return amax(abs(gap), -1) if p == jl.inf else root(sum(absolute_power(gap, p), -1), p)

    centre, near, far = _embeddings(anchor, positive, negative)
    apart = distance(centre, far)
    if swap:
        apart = jl.elementwise(minimum, apart, distance(near, far))
    return _reduced(clamp(margin + distance(centre, near) - apart, 0), reduction, anchor)


def _embeddings(*parts: Value) -> list[Value]:
    """Tensors of one rank with features on their last axis, broadcast and in at least float32."""
    shapes = [x.shape for x in parts]
    if not shapes[0] or any(len(shape) != len(shapes[0]) for shape in shapes):
        raise ShapeError(f"embeddings need equally many axes, and at least one, not {shapes}")
    return [broadcast_to(widened(x), jl.broadcast_shapes(*shapes)) for x in parts]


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
