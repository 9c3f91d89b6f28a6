"""Losses, penalties and dropout, as functions of tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from jitnet.eager.ops.convert import TENSOR_LIKE_TYPES, as_tensor_like, operation
from jitnet.eager.ops.sampling import key_on
from jitnet.errors import ArgumentError
from jitnet.kernels import losses, random
from jitnet.nn.module import Module

_loss = functools.partial(operation, module="jitnet.nn")

cross_entropy = _loss(losses.cross_entropy)
binary_cross_entropy = _loss(losses.binary_cross_entropy)
binary_cross_entropy_with_logits = _loss(losses.binary_cross_entropy_with_logits)
mse_loss = _loss(losses.mse_loss)
l1_loss = _loss(losses.l1_loss)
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


def probability(p: float) -> float:
    """Validate a dropout probability, and return it as a float."""
    if not 0 <= p <= 1:
        raise ArgumentError(f"a dropout probability must be between 0 and 1, not {p}")
    return float(p)


def dropout(x: Any, p: Any = 0.5, training: bool = True) -> Any:
    """`x` with elements zeroed with probability `p`, and the others scaled by `1 / (1 - p)`.

    `p` is a number or a 0-d tensor. Each call draws a new mask, also under `@jn.jit`.
    """
    x, p = as_tensor_like(x), p if isinstance(p, TENSOR_LIKE_TYPES) else probability(p)
    if not training or (isinstance(p, float) and p == 0):
        return x
    return _dropout(x, key_on(x.device), p)
