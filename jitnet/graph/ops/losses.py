"""Converters for the loss nodes."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.graph.ops.registry import converts
from jitnet.kernels.activations import log_softmax
from jitnet.kernels.losses import REDUCTIONS, nll_loss
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Value


@converts("NegativeLogLikelihoodLoss", since=12, reduction=REDUCTIONS)
def negative_log_likelihood(
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    return nll_loss(x, target, weight, ignore_index=ignore_index, reduction=reduction)


@converts("SoftmaxCrossEntropyLoss", since=12, reduction=REDUCTIONS)
def softmax_cross_entropy(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Value, Value]:
    logarithms = log_softmax(widened(scores), 1)
    loss = nll_loss(logarithms, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return jl.cast(loss, scores.dtype), jl.cast(logarithms, scores.dtype)
