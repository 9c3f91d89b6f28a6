"""The decompositions that take the long tail of ATen to the ops that have converters."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch.nn import functional

from jitnet.torch.attention import attention
from jitnet.torch.ops import CONVERTERS

aten = torch.ops.aten
_BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _log_softmax addmv
    batch_norm_backward dist linalg_vector_norm narrow_copy permute_copy unbind_copy view_copy
"""
_NEVER = (aten._scaled_dot_product_flash_attention_for_cpu.default,)
"""Its decomposition returns the weights where the backward op expects their logsumexp."""
_MEAN = 1  # among the reductions of a loss
_KEY_PADDING = 1  # the `mask_type` of a mask of shape (batch, keys)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """A decomposition for each op that has one, and no converter."""
    table = dict(_core_aten_decompositions_post_autograd())
    table |= get_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()])
    table[aten.detach.default] = aten.alias.default  # the partitioner never recomputes a detach
    for loss in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
        table[loss] = functools.partial(_nll_loss_in_float32, table[loss])
    table[aten.nll_loss_backward.default] = _nll_loss_backward
    table[aten._native_multi_head_attention.default] = _multi_head_attention
    table[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    return {op: rule for op, rule in table.items() if op not in CONVERTERS and op not in _NEVER}


def _nll_loss_in_float32(
    decomposition: Callable[..., Any], x: Any, target: Any, weight: Any, *settings: int
) -> tuple[Any, ...]:
    """torch's decomposition rounds the sum before it divides, which overflows in float16."""
    wide = torch.promote_types(x.dtype, torch.float32)
    weight = None if weight is None else weight.to(wide)
    return tuple(y.to(x.dtype) for y in decomposition(x.to(wide), target, weight, *settings))


def _nll_loss_backward(
    grad: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int, total_weight: Any
) -> Any:
    """A comparison with the class, which fuses, where torch's decomposition has a scatter."""
    classes, target = torch.arange(x.shape[-1], device=x.device), target.reshape(*x.shape[:-1], 1)
    slope = -(grad / total_weight if reduction == _MEAN else grad).unsqueeze(-1)
    slope = slope if weight is None else slope * weight
    return torch.where((target == classes) & (target != ignored), slope, 0)


def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    features: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    """The op that `nn.MultiheadAttention` takes in inference. Its mask is true where it hides."""
    if query is key is value:
        projected = functional.linear(query, weight, bias).chunk(3, -1)
    else:
        projected = map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    attended = attention(q, k, v, mask).transpose(1, 2).flatten(2)
    result = functional.linear(attended, out_weight, out_bias)
    if not need_weights:
        return result, query.new_empty(0)
    scores = q @ k.mT / math.sqrt(features // heads)
    weights = (scores if mask is None else scores.where(mask, -math.inf)).softmax(-1)
    return result, weights.mean(1) if average_weights else weights


def _encoder_layer(x: Any, features: int, heads: int, *rest: Any) -> Any:
    """The op that `nn.TransformerEncoderLayer` takes in inference."""
    projections, (gelu, norm_first, eps), masking = rest[:4], rest[4:7], rest[15:]
    norms, first, second = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15]
    mask, mask_type = (*masking, None, None)[:2]

    def attend(x: Any) -> Any:
        settings = mask, False, False, mask_type
        return _multi_head_attention(x, x, x, features, heads, *projections, *settings)[0]  # type: ignore[call-arg]

    def feed_forward(x: Any) -> Any:
        hidden = functional.linear(x, *first)
        return functional.linear(functional.gelu(hidden) if gelu else hidden.relu(), *second)

    for block, affine in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(functional.layer_norm(x, (features,), *affine, eps))
        else:
            x = functional.layer_norm(x + block(x), (features,), *affine, eps)
    return x
