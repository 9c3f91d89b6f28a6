"""Converters for onnxruntime's attention ops, which optimized transformer models contain.

As in onnxruntime, a flag is on only if it is 1. The default of `smooth_softmax` is -1, for off.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError, UnsupportedError
from jitnet.graph.ops.attention import merged_heads, rotary, split_heads
from jitnet.graph.ops.contrib.fused import MICROSOFT
from jitnet.graph.ops.operands import number, single
from jitnet.graph.ops.registry import converts, forwards_to
from jitnet.kernels.attention import attend, attention_scores, attention_weights, masked
from jitnet.kernels.contractions import matmul
from jitnet.kernels.creation import full
from jitnet.kernels.movement import (
    broadcast_to,
    concatenate,
    expand_dims,
    narrow,
    ravel,
    reshape,
    split_sizes,
    stack,
    transpose,
    unstack,
)
from jitnet.kernels.normalization import rms_norm
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Scalar, Value
from jitnet.lang.tracing import current
from jitnet.lang.values import node_of

_MASK_VALUE = -10000.0  # what a padding mask adds to a score by default


@converts("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _MASK_VALUE,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value, Value, Value]:
    q, k, v = _heads(query, key, value, num_heads)
    if bias is not None:
        parts = split_sizes(bias, [num_heads * x.shape[3] for x in (q, k, v)])
        q_bias, k_bias, v_bias = (reshape(part, (num_heads, 1, -1)) for part in parts)
        q = q + q_bias
        if key is None or key.ndim != 4:  # 4-d keys are a cache, which already has the bias
            k, v = k + k_bias, v + v_bias
    if past_key is not None or past_value is not None:
        if past_key is None or past_value is None:
            raise ArgumentError("past_key and past_value go together")
        k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
    scores = attention_scores(q, k, scale or None)
    if attention_bias is not None:
        scores = scores + attention_bias
    if mask is not None:
        scores = jl.where(_unpadded(mask, scores), scores, scores + mask_filter_value)
    seen = scores
    if unidirectional == 1:
        visible = _causal(q.shape[2], k.shape[2], 0 if past_key is None else past_key.shape[2])
        lowest = -jl.finfo(scores.dtype).max
        hidden = lowest if attention_bias is None else widened(attention_bias) + lowest
        seen, scores = masked(scores, visible), jl.where(visible, scores, hidden)
        # onnxruntime hides a key with the lowest float. Minus infinity, which lets a kernel skip
        # tiles, gives the same weights unless a visible key can score as low.
        if attention_bias is not None or (mask is not None and mask_filter_value <= lowest):
            seen = scores
    y = merged_heads(attend(attention_weights(seen), v), like=query)
    return y, k, v, jl.cast(scores, query.dtype)


# `rotary_embedding_dim` changes no result without `do_rotary`.
@converts("Attention", domain=MICROSOFT, do_rotary=(0,), past_present_share_buffer=(0,))
@forwards_to(multi_head_attention)
def attention(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    outputs: int = 1,
    **attributes: Any,
) -> Value | tuple[Value, Value]:
    """Self-attention with its QKV projection. The KV cache is one stacked tensor."""
    projected = matmul(x, weight) if bias is None else matmul(x, weight) + bias
    q, k, v = split_sizes(projected, qkv_hidden_sizes or [weight.shape[-1] // 3] * 3, axis=-1)
    past_key, past_value = (None, None) if past is None else unstack(past)
    inputs = q, k, v, None, mask, attention_bias, past_key, past_value
    y, keys, values, _ = multi_head_attention(*inputs, **attributes)
    return y if outputs == 1 else (y, stack([keys, values]))


def _causal(queries: int, keys: int, past: int) -> Value:
    """onnxruntime's causal mask: query i sees the keys up to `past + i`, and the last sees all."""
    visible = jl.compute((queries, keys), lambda i, j: j - i) - past <= 0
    if keys == past + queries:
        return visible
    return visible | (expand_dims(_arange(queries), 1) == queries - 1)


def _heads(query: Value, key: Value | None, value: Value | None, heads: int) -> list[Value]:
    """Q, K and V as (batch, heads, length, features). A 5-d input packs several of them."""
    found = []
    for x in (x for x in (query, key, value) if x is not None):
        found += unstack(transpose(x, (3, 0, 2, 1, 4))) if x.ndim == 5 else [split_heads(x, heads)]
    if len(found) != 3:
        raise ShapeError(f"expected queries, keys and values, but the inputs hold {len(found)}")
    return found


def _unpadded(mask: Value, scores: Value) -> Value:
    """True for keys that are not padding.

    `mask` flags them, or gives their ends and maybe starts.
    """
    batch, _, _, keys = scores.shape
    if mask.ndim in (2, 3):
        return expand_dims(mask > 0, (1, 2) if mask.ndim == 2 else 1)
    if mask.ndim != 1 or mask.shape[0] not in (batch, 2 * batch, 3 * batch + 2):
        raise ShapeError(f"a mask of shape {mask.shape} does not fit scores of {scores.shape}")
    has_starts = mask.shape[0] == 2 * batch

    def process(n: Scalar, _head: Scalar, _query: Scalar, j: Scalar) -> Scalar:
        return (j < mask[n]) & (j >= (mask[batch + n] if has_starts else 0))

    return jl.compute((batch, 1, 1, keys), process)


@converts(
    "GroupQueryAttention",
    domain=MICROSOFT,
    causal=(0, 1),
    k_quant_type=("NONE",),
    kv_cache_bit_width=(0,),
    qk_output=range(3),
    sliding_window_cache=(0,),
    v_quant_type=("NONE",),
)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_lengths: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Value, ...]:
    """Each sample fills its KV cache to its own length, which may leave the end unused."""
    if k_scale is not None or v_scale is not None:
        raise UnsupportedError("a quantized cache, with k_scale and v_scale, is not supported")
    q, k, v = _grouped_heads(query, key, value, num_heads, kv_num_heads)
    q = _normed(q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    k = _normed(k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    batch, _, length, _ = q.shape
    total = number(total_length)
    ends = _within(reshape(jl.cast(last_positions, "int64"), (batch, 1)) + 1, total)
    fresh = jl.minimum(ends, length) if query_lengths is None else expand_dims(query_lengths, 1)
    starts, appends = ends - fresh, k.shape[2] != 0  # a layer may only read a shared cache
    if do_rotary == 1:
        if position_ids is None:
            positions = starts + _arange(length)
        elif query_lengths is None and total == length:  # prefill reads only the first
            positions = narrow(ravel(position_ids), 0, 0, 1) + _arange(length)
        else:
            positions = _rows_of(position_ids, length)
        q = _rotated(q, cos, sin, positions, rotary_interleaved)
        k = _rotated(k, cos, sin, positions, rotary_interleaved) if appends else k
    kept = starts if appends else ends
    k, v = _cached(past_key, k, kept, total), _cached(past_value, v, kept, total)
    scores = attention_scores(q, narrow(k, 2, 0, total), scale or None)
    scores = softcap * jl.tanh(scores / softcap) if softcap > 0 else scores
    if attention_bias is not None:
        scores = scores + narrow(attention_bias, -1, 0, total)
    seen = _visible(scores, ravel(last_positions), query_lengths, bool(causal), local_window_size)
    sink = full(1, 0, scores.dtype) if head_sink is None and smooth_softmax == 1 else head_sink
    weights = attention_weights(seen) if sink is None else _weights_with_sink(sink, seen)
    y = merged_heads(attend(weights, narrow(v, 2, 0, total)), like=query)
    if not qk_output:
        return y, k, v
    shown = jl.where(seen == -jl.inf, 0, scores) if qk_output == 1 else weights
    return y, k, v, jl.cast(shown, query.dtype)


def _visible(
    scores: Value, last_positions: Value, lengths: Value | None, causal: bool, window: int
) -> Value:
    """`scores` with GroupQueryAttention's masks, as one formula, so that no mask is stored."""

    def process(n: Scalar, h: Scalar, i: Scalar, j: Scalar) -> Scalar:
        end = jl.cast(last_positions[n], "int64") + 1
        own = end - (jl.minimum(end, scores.shape[2]) if lengths is None else lengths[n]) + i
        is_seen = (j < end) & (j <= own) if causal else j < end
        is_seen = is_seen & (j > own - window) if window >= 0 else is_seen
        return jl.where(is_seen, scores[n, h, i, j], -jl.inf)

    return jl.compute(scores.shape, process, scores.dtype)


def _grouped_heads(
    query: Value, key: Value | None, value: Value | None, heads: int, shared: int
) -> list[Value]:
    """Q, K and V as (batch, heads, length, features). Alone, `query` packs all three."""
    if key is None and value is None:
        return split_sizes(split_heads(query, heads + 2 * shared), [heads, shared, shared], 1)
    if key is None or value is None:
        raise ArgumentError("key and value go together, unless both are packed into query")
    if key.shape[:2] not in (query.shape[:2], (query.shape[0], 0)):
        raise ShapeError(f"expected a key for each query of {query.shape}, but got {key.shape}")
    return [split_heads(query, heads), split_heads(key, shared), split_heads(value, shared)]


def _normed(x: Value, weight: Value | None, epsilon: float) -> Value:
    return x if weight is None else rms_norm(x, x.shape[-1], weight, epsilon)


def _arange(length: int) -> Value:
    return jl.compute(length, lambda i: i)


def _rows_of(table: Value, width: int) -> Value:
    """`table` with rows of `width`. onnxruntime reads a wider one with that stride too."""
    if table.ndim != 2 or table.shape[1] < width:
        raise ShapeError(f"expected a matrix with rows of {width}, but got shape {table.shape}")
    if table.shape[1] == width:
        return table
    rows = table.shape[0]
    return reshape(narrow(ravel(table), 0, 0, rows * width), (rows, width))


def _within(lengths: Value, total: int) -> Value:
    """`lengths`, with a run-time check that none exceeds `total`."""
    allowed = _arange(total + 1)
    return jl.compute(lengths.shape, lambda *index: allowed[lengths[index]], lengths.dtype)


def _cached(past: Value | None, new: Value, starts: Value, total: int) -> Value:
    """The updated KV cache: `past` up to each start, `new`, then zeros to at least `total`.

    A Variable with room for `total` is a shared buffer: only `new` is written into it.
    """
    batch, heads, _, features = new.shape
    past = narrow(new, 2, 0, 0) if past is None else past
    if past.ndim != 4 or (*past.shape[:2], past.shape[3]) != (batch, heads, features):
        raise ShapeError(f"a cache of shape {past.shape} cannot take heads of shape {new.shape}")

    def step(n: Scalar, h: Scalar, i: Scalar, d: Scalar) -> tuple[Any, Scalar, Scalar]:
        j = starts[n, 0] + i
        return (n, h, j, d), new[n, h, i, d], (j >= 0) & (j < past.shape[2])

    if node_of(past) in current().buffers and past.shape[2] >= total:
        return jl.scatter(past, new.shape, step, "set")

    def process(n: Scalar, h: Scalar, j: Scalar, d: Scalar) -> Scalar:
        start = starts[n, 0]
        return jl.where(j < start, past[n, h, j, d], jl.load(new, (n, h, j - start, d)))

    return jl.compute((batch, heads, jl.maximum(past.shape[2], total), features), process)


def _weights_with_sink(sink: Value, scores: Value) -> Value:
    """Softmax with an attention sink: one extra score per head, whose weight is discarded."""
    column = broadcast_to(reshape(jl.cast(sink, scores.dtype), (-1, 1, 1)), (*scores.shape[:3], 1))
    return narrow(attention_weights(concatenate([scores, column], 3)), 3, 0, scores.shape[3])


def _rotated(
    x: Value, cos: Value | None, sin: Value | None, positions: Value, interleaved: int
) -> Value:
    if cos is None or sin is None:
        raise ArgumentError("do_rotary needs a cos_cache and a sin_cache")
    settings = {"interleaved": interleaved == 1, "rotary_embedding_dim": 2 * cos.shape[-1]}
    return rotary(x, cos, sin, positions, **settings)


@converts("RotaryEmbedding", domain=MICROSOFT, is_packed_batching=(0,), scale=(1.0,))
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """`position_ids` with fewer than two axes holds only the first position."""
    if position_ids.ndim < 2:
        position_ids = single(position_ids) + _arange(x.shape[-2])
    if x.ndim == 4:
        num_heads = x.shape[1]
    elif not num_heads:
        if rotary_embedding_dim:
            raise ArgumentError("rotary_embedding_dim needs num_heads")
        num_heads = x.shape[2] // (2 * cos.shape[-1])
    if 0 < rotary_embedding_dim < 2 * cos.shape[-1]:
        cos, sin = (_rows_of(table, rotary_embedding_dim // 2) for table in (cos, sin))
    settings = {"interleaved": interleaved == 1, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary(x, cos, sin, position_ids, num_heads=num_heads, **settings)
