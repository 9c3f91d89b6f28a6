"""Multi-head attention, with its input and output projections."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from jitnet.compiler.ir.dtypes import is_float
from jitnet.eager.ops import arrays, nn
from jitnet.eager.ops.attention import scaled_dot_product_attention
from jitnet.eager.ops.convert import as_tensor_like
from jitnet.eager.ops.elementwise import astype, where
from jitnet.eager.ops.sampling import probability
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.nn import functional
from jitnet.nn.linear import Linear
from jitnet.nn.module import Module
from jitnet.nn.parameters import filled, uniform

_MASKED = float("-inf")


class MultiheadAttention(Module):
    """Attention over (length, batch, features), or with `batch_first` (batch, length, features)."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        batch_first: bool = False,
        device: str = "cpu",
        dtype: DTypeLike = float,
    ) -> None:
        if num_heads < 1 or embed_dim % num_heads:
            raise ArgumentError(f"num_heads must divide embed_dim {embed_dim}, not {num_heads}")
        self.embed_dim, self.num_heads, self.batch_first = embed_dim, num_heads, batch_first
        self.dropout = probability(dropout)
        glorot = (embed_dim + 3 * embed_dim) / 6
        self.in_proj_weight = uniform((3 * embed_dim, embed_dim), glorot, device, dtype)
        self.in_proj_bias = filled(3 * embed_dim, 0, device, dtype) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, False, device, dtype)
        self.out_proj.bias = filled(embed_dim, 0, device, dtype) if bias else None

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Any, Any]:
        """Return the output and the attention weights. A boolean mask is true at hidden keys."""
        query, key, value = self._projected(*map(as_tensor_like, (query, key, value)))
        mask = self._mask(query, key, key_padding_mask, attn_mask, is_causal)
        weights, dropout = None, self.dropout if self.training else 0.0
        if need_weights:
            scores = query @ key.mT * (self.embed_dim // self.num_heads) ** -0.5
            weights = nn.softmax(scores if mask is None else scores + mask)
            weights = functional.dropout(weights, dropout)
            context = weights @ value
        else:
            context = scaled_dot_product_attention(query, key, value, mask, dropout)
        context = context.transpose((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))
        result = self.out_proj(arrays.flatten(context, 2))
        if weights is None:
            return result, None
        return result, weights.mean(1) if average_attn_weights else weights

    def _projected(self, query: Any, key: Any, value: Any) -> list[Any]:
        """Project Q, K and V, and split each to (batch, heads, length, features)."""
        width, batch = self.embed_dim, 0 if self.batch_first else 1
        fits = all(x.ndim == 3 and x.shape[2] == width for x in (query, key, value))
        if not fits or key.shape != value.shape or query.shape[batch] != key.shape[batch]:
            axes = "batch, length" if self.batch_first else "length, batch"
            raise ShapeError(
                f"query, key and value must be ({axes}, {width}), with one batch and as many keys "
                f"as values, not {query.shape}, {key.shape} and {value.shape}"
            )
        weights = arrays.split(self.in_proj_weight, 3)
        biases = [None] * 3 if self.in_proj_bias is None else arrays.split(self.in_proj_bias, 3)
        heads, order = (self.num_heads, width // self.num_heads), (batch, 2, 1 - batch, 3)
        parts = map(nn.linear, (query, key, value), weights, biases)
        return [part.reshape(*part.shape[:2], *heads).transpose(order) for part in parts]

    def _mask(self, query: Any, key: Any, padding: Any, pairs: Any, is_causal: bool) -> Any:
        """Combine the masks into one additive mask, or None."""
        (batch, heads, queries, _), keys = query.shape, key.shape[2]
        terms = []
        if padding is not None:
            padding = _additive("key_padding_mask", padding, [(batch, keys)], query)
            terms.append(padding.reshape(batch, 1, 1, keys))
        if pairs is not None:
            shapes = [(queries, keys), (batch * heads, queries, keys)]
            pairs = _additive("attn_mask", pairs, shapes, query)
            terms.append(pairs if pairs.ndim == 2 else pairs.reshape(batch, heads, queries, keys))
        if is_causal:
            everything = arrays.full((queries, keys), _MASKED, query.dtype, device=query.device)
            terms.append(arrays.triu(everything, 1))
        return sum(terms[1:], terms[0]) if terms else None


def _additive(name: str, mask: Any, shapes: list[tuple[int, ...]], like: Any) -> Any:
    mask = as_tensor_like(mask)
    if not any(mask.ndim == len(shape) and mask.shape == shape for shape in shapes):
        raise ShapeError(f"{name} must be {' or '.join(map(str, shapes))}, not {mask.shape}")
    if mask.dtype != bool and not is_float(mask.dtype):
        raise DTypeError(f"{name} must be boolean or float, not {mask.dtype}")
    if mask.dtype == bool:
        mask = where(mask, _MASKED, arrays.zeros((), device=like.device))
    return astype(mask, like.dtype, device=like.device)
