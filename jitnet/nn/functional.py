"""Losses, penalties and dropout, as functions of tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from jitnet.eager.ops.convert import TENSOR_LIKE_TYPES, as_tensor_like, operation
from jitnet.eager.ops.sampling import dropout_rate, key_on
from jitnet.errors import ArgumentError
from jitnet.kernels import losses, random
from jitnet.nn.module import Module

_loss = functools.partial(operation, module="jitnet.nn")

cross_entropy = _loss(losses.cross_entropy)
nll_loss = _loss(losses.nll_loss)
binary_cross_entropy = _loss(losses.binary_cross_entropy)
binary_cross_entropy_with_logits = _loss(losses.binary_cross_entropy_with_logits)
mse_loss = _loss(losses.mse_loss)
l1_loss = _loss(losses.l1_loss)
smooth_l1_loss = _loss(losses.smooth_l1_loss)
huber_loss = _loss(losses.huber_loss)
kl_div = _loss(losses.kl_div)
margin_ranking_loss = _loss(losses.margin_ranking_loss)
hinge_embedding_loss = _loss(losses.hinge_embedding_loss)
cosine_embedding_loss = _loss(losses.cosine_embedding_loss)
triplet_margin_loss = _loss(losses.triplet_margin_loss)
power_sum = operation(losses.power_sum)
_dropout = operation(random.dropout)


def _penalty(tensors: Any, p: float) -> Any:
    if isinstance(tensors, Module):
        raise ArgumentError("a penalty takes tensors: pass module.parameters(), not the module")
    tensors = [tensors] if isinstance(tensors, TENSOR_LIKE_TYPES) else tensors
    terms = [power_sum(x, p) for x in tensors]
    if not terms:
        raise ArgumentError("a penalty needs at least one tensor, but got none")
    return sum(terms[1:], terms[0])


def l1_penalty(parameters: Iterable[Any]) -> Any:
    """The sum of the absolute values in a tensor, or in several."""
    return _penalty(parameters, 1)


def l2_penalty(parameters: Iterable[Any]) -> Any:
    """The sum of the squares in a tensor, or in several."""
    return _penalty(parameters, 2)


def dropout(x: Any, p: Any = 0.5, training: bool = True) -> Any:
    """`x` with elements zeroed with probability `p`, and the others scaled by `1 / (1 - p)`.

    `p` is a number or a 0-d tensor. Each call draws a new mask, also under `@jn.jit`.
    """
    x, p = as_tensor_like(x), dropout_rate(p)
    if not training or p is None:
        return x
    return _dropout(x, key_on(x.device), p)
