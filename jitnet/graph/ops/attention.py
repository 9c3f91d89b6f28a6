"""Converters for Attention, FlexAttention, LinearAttention and RotaryEmbedding."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.graph.ops.normalization import stashed
from jitnet.graph.ops.operands import FLOAT_TYPES
from jitnet.graph.ops.registry import Body, converts
from jitnet.kernels import recurrent
from jitnet.kernels.activations import softmax
from jitnet.kernels.attention import (
    attend,
    attention_scores,
    attention_weights,
    banded,
    masked,
    rotary_embedding,
)
from jitnet.kernels.creation import full
from jitnet.kernels.indexing import take
from jitnet.kernels.movement import concatenate, expand_dims, repeat, reshape, swapaxes, transpose
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Operand, Value

_UPDATE_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}
"""For each update rule, whether it takes a decay and whether it takes a rate (beta)."""


@converts("Attention", since=23, qk_matmul_output_mode=range(4), softmax_precision=FLOAT_TYPES)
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
    q = split_heads(query, q_num_heads)
    k, v = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    offset: Operand = 0
    if past_key is not None or past_value is not None:
        if past_key is None or past_value is None or lengths is not None:
            raise ArgumentError("past_key and past_value go together, without nonpad_kv_seqlen")
        k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
        offset = past_key.shape[2]
    raw = attention_scores(q, k, scale)
    scores = capped = softcap * jl.tanh(raw / softcap) if softcap > 0 else raw
    if mask is not None:
        mask = jl.cast(mask, scores.dtype) if jl.is_integer(mask.dtype) else mask
        scores = masked(scores, _padded_mask(mask, k.shape[2]))
    if lengths is not None:
        lengths = reshape(lengths, (-1, 1, 1, 1))
        scores = masked(scores, jl.compute(k.shape[2], lambda j: j) < lengths)
        offset = lengths - q.shape[2]
    window = left_window_size, 0 if is_causal else right_window_size
    before, after = (None if size < 0 else size for size in window)
    scores = banded(scores, before, after, offset)
    weights = jl.cast(attention_weights(stashed(scores, softmax_precision)), raw.dtype)
    y = merged_heads(jl.cast(attend(weights, v), query.dtype), like=query)
    shown = (raw, capped, scores, weights)[qk_matmul_output_mode]
    return (y, k, v, jl.cast(shown, query.dtype))[:outputs]


@converts("FlexAttention", domain="ai.onnx.preview", softmax_precision=FLOAT_TYPES)
def flex_attention(
    query: Value,
    key: Value,
    value: Value,
    *,
    prob_mod: Body | None = None,
    scale: float | None = None,
    score_mod: Body | None = None,
    softmax_precision: int | None = None,
) -> Value:
    scores = attention_scores(query, key, scale)
    dtype = scores.dtype if softmax_precision is None else FLOAT_TYPES[softmax_precision]

    def modified(x: Value, body: Body | None) -> Value:
        [y] = [x] if body is None else body([jl.cast(x, dtype)])
        if y.shape != x.shape:
            raise ShapeError(f"a modifier must keep the shape {x.shape}, but it gave {y.shape}")
        return stashed(y, softmax_precision)

    weights = modified(softmax(modified(scores, score_mod)), prob_mod)
    return jl.cast(attend(weights, value), query.dtype)


# `chunk_size` is a hint that changes no result.
@converts("LinearAttention", since=27, update_rule=_UPDATE_RULES)
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> tuple[Value, Value, Value]:
    if (decay is not None, beta is not None) != _UPDATE_RULES[update_rule]:
        raise ArgumentError(f"the rule {update_rule!r} takes decay if gated, and beta if delta")
    heads = v_num_heads or kv_num_heads
    if kv_num_heads < 1 or q_num_heads % kv_num_heads or heads % kv_num_heads:
        raise ShapeError(f"{kv_num_heads} key heads must divide {q_num_heads} and {heads} heads")
    q, k = (repeat(_time_major(x, kv_num_heads), heads // kv_num_heads, 2) for x in (query, key))
    v, sharing, width = _time_major(value, heads), q_num_heads // kv_num_heads, k.shape[3]
    state = full((*v.shape[1:3], width, v.shape[3]), 0, v.dtype) if past is None else widened(past)
    decay = None if decay is None else _time_major(decay, heads)
    rate = None if beta is None else _time_major(beta, beta.shape[-1])
    q = reshape(q, (*q.shape[:3], sharing, width))
    y, states, final = recurrent.linear_attention(q, k, v, state, decay, rate)
    y = swapaxes(y * (scale or jl.rsqrt(width)), 0, 1)
    y = reshape(y, (*query.shape[:2], heads * sharing * v.shape[3]))
    kept = query.dtype if past is None else past.dtype
    return jl.cast(y, query.dtype), jl.cast(final, kept), jl.cast(swapaxes(states, 0, 1), kept)


def _time_major(x: Value, heads: int) -> Value:
    """Split packed heads to (steps, batch, heads, features), in at least float32."""
    return transpose(split_heads(widened(x), heads), (2, 0, 1, 3))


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
    heads = split_heads(x, num_heads)
    rotated = rotary_embedding_dim or heads.shape[-1]
    if 2 * cos.shape[-1] != rotated:
        raise ShapeError(f"rotating {rotated} features takes half as many angles, not {cos.shape}")
    if position_ids is not None:
        cos, sin = take(cos, position_ids, axis=0), take(sin, position_ids, axis=0)
    cos, sin = expand_dims(cos, -3), expand_dims(sin, -3)
    return merged_heads(rotary_embedding(heads, cos, sin, interleaved=bool(interleaved)), like=x)


def split_heads(x: Value, heads: int | None) -> Value:
    """Reshape (batch, length, heads * features) to (batch, heads, length, features), if needed."""
    if x.ndim == 4 and (not heads or heads == x.shape[1]):
        return x
    if x.ndim != 3 or not heads or x.shape[2] % heads != 0:
        raise ShapeError(f"cannot find heads in shape {x.shape}, given their number as {heads}")
    return swapaxes(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def merged_heads(y: Value, like: Value) -> Value:
    """The inverse of `split_heads`, if the node's input `like` had packed heads."""
    batch, heads, length, features = y.shape
    return y if like.ndim == 4 else reshape(swapaxes(y, 1, 2), (batch, length, heads * features))


def _padded_mask(mask: Value, keys: int) -> Value:
    """Pad a mask that is shorter than the keys, so that it hides the remaining ones."""
    if not mask.ndim or mask.shape[-1] >= keys:
        return mask
    hidden = False if mask.dtype == bool else -jl.inf
    return jl.compute((*mask.shape[:-1], keys), lambda *index: jl.load(mask, index, other=hidden))
