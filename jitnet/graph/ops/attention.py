"""Attention and RotaryEmbedding."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.graph.ops.normalization import STASH_TYPES, stashed
from jitnet.graph.ops.registry import converts
from jitnet.kernels.attention import (
    attend,
    attention_scores,
    attention_weights,
    banded,
    masked,
    rotary_embedding,
)
from jitnet.kernels.indexing import take
from jitnet.kernels.movement import concatenate, expand_dims, reshape, swapaxes
from jitnet.lang import Operand, Value


@converts("Attention", since=23, qk_matmul_output_mode=range(4), softmax_precision=STASH_TYPES)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    outputs: int = 1,
) -> tuple[Value, ...]:
    q, k, v = _split(query, q_num_heads), _split(key, kv_num_heads), _split(value, kv_num_heads)
    offset: Operand = 0
    if past_key is not None or past_value is not None:
        if past_key is None or past_value is None or lengths is not None:
            raise ArgumentError("past_key and past_value go together, without nonpad_kv_seqlen")
        k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
        offset = past_key.shape[2]
    raw = attention_scores(q, k, scale)
    scores = capped = softcap * jl.tanh(raw / softcap) if softcap > 0 else raw
    if mask is not None:
        scores = masked(scores, _lengthened(mask, k.shape[2]))
    if lengths is not None:
        lengths = reshape(lengths, (-1, 1, 1, 1))
        scores = masked(scores, jl.compute(k.shape[2], lambda j: j) < lengths)
        offset = lengths - q.shape[2]
    reach = left_window_size, 0 if is_causal else right_window_size
    before, after = (None if size < 0 else size for size in reach)
    scores = banded(scores, before, after, offset)
    weights = jl.cast(attention_weights(stashed(scores, softmax_precision)), raw.dtype)
    y = _merged(jl.cast(attend(weights, v), query.dtype), like=query)
    shown = (raw, capped, scores, weights)[qk_matmul_output_mode]
    return (y, k, v, jl.cast(shown, query.dtype))[:outputs]


@converts("RotaryEmbedding", since=23)
def rotary(
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = _split(x, num_heads)
    rotated = rotary_embedding_dim or heads.shape[-1]
    if 2 * cos.shape[-1] != rotated:
        raise ShapeError(f"rotating {rotated} features takes half as many angles, not {cos.shape}")
    if position_ids is not None:
        cos, sin = take(cos, position_ids, axis=0), take(sin, position_ids, axis=0)
    cos, sin = expand_dims(cos, -3), expand_dims(sin, -3)
    return _merged(rotary_embedding(heads, cos, sin, interleaved=bool(interleaved)), like=x)


def _split(x: Value, heads: int | None) -> Value:
    """`x` as (batch, heads, length, features). With three axes, its heads lie side by side."""
    if x.ndim == 4 and (not heads or heads == x.shape[1]):
        return x
    if x.ndim != 3 or not heads or x.shape[2] % heads != 0:
        raise ShapeError(f"cannot find heads in shape {x.shape}, given their number as {heads}")
    return swapaxes(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def _merged(y: Value, like: Value) -> Value:
    batch, heads, length, features = y.shape
    return y if like.ndim == 4 else reshape(swapaxes(y, 1, 2), (batch, length, heads * features))


def _lengthened(mask: Value, keys: int) -> Value:
    """A mask that stops short hides the remaining keys."""
    if not mask.ndim or mask.shape[-1] >= keys:
        return mask
    hidden = False if mask.dtype == bool else -jl.inf
    return jl.compute((*mask.shape[:-1], keys), lambda *index: jl.load(mask, index, other=hidden))
