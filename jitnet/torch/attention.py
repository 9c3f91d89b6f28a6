"""`scaled_dot_product_attention` as one node of torch's graph.

A wrapped op saves only its operands, so its backward pass would run the forward pass again. For a
GPU's 16-bit types, attention saves its result and its softmax statistics, as FlashAttention does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import jitnet.lang as jl
from jitnet.eager.jit.dispatch import op
from jitnet.kernels import attention as kernels
from jitnet.kernels.movement import transpose
from jitnet.lang import Value
from jitnet.torch import layouts
from jitnet.torch.memory import random_seed
from jitnet.torch.wrapping import Wrapped


@Wrapped
@op
def sdpa(*operands: Any, order: Sequence[int]) -> Value:
    """Attention, with the axes of its result in the order in which they are stored."""
    return transpose(kernels.scaled_dot_product_attention(*operands), order)


@Wrapped
@op
def sdpa_forward(*operands: Any, order: Sequence[int]) -> tuple[Value, ...]:
    """The same, followed by the statistics."""
    result, *statistics = kernels.attention_forward(*operands)
    return transpose(result, order), *statistics


@Wrapped
@op
def sdpa_backward(saved: Sequence[Value], cotangent: Value, *operands: Any) -> list[Value]:
    """The cotangents of the queries, the keys and the values."""
    result, shift, normalizer = saved
    gradients = kernels.attention_backward(result, shift, normalizer, cotangent, *operands)
    return [jl.cast(dx, x.dtype) for dx, x in zip(gradients, operands, strict=False)]


class _SavingStatistics(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, order: Sequence[int], *operands: Any) -> Any:
        query, key, value, mask, context.is_causal, context.scale, seed, context.p = operands
        stored, *statistics = sdpa_forward.through_custom_op(*operands, order=order)
        context.inverse = layouts.inverse(order)
        context.save_for_backward(query, key, value, mask, seed, stored, *statistics)
        return stored

    @staticmethod
    def backward(context: Any, cotangent: Any) -> Any:
        *tensors, seed, stored, shift, normalizer = context.saved_tensors
        result, cotangent = (x.permute(context.inverse) for x in (stored, cotangent))
        operands = *tensors, context.is_causal, context.scale, seed, context.p
        found = sdpa_backward.through_custom_op((result, shift, normalizer), cotangent, *operands)
        return None, *found, *[None] * (len(operands) - len(found))


def saves_statistics(query: Any, key: Any, value: Any, mask: Any) -> bool:
    """Whether the backward pass will be FlashAttention's. A mask's gradient is left to autodiff."""
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    if not is_trained or torch._C._are_functorch_transforms_active():
        return False
    return query.is_cuda and query.itemsize == 2 and not (mask is not None and mask.requires_grad)


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    order: Sequence[int] | None = None,
) -> Any:
    """`scaled_dot_product_attention`, whose result has its axes in `order`."""
    order = tuple(order or range(max(x.ndim for x in (query, key, value))))
    seed = random_seed(query.device) if dropout_p else None
    operands = query, key, value, attn_mask, is_causal, scale, seed, dropout_p
    if saves_statistics(query, key, value, attn_mask):
        stored = _SavingStatistics.apply(order, *operands)
    else:
        stored = sdpa.through_custom_op(*operands, order=order)
    return stored.permute(layouts.inverse(order))
