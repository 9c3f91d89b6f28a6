"""Scaled dot-product attention, its building blocks, and rotary position embedding (RoPE)."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.errors import DTypeError, ShapeError
from jitnet.kernels import random, reductions
from jitnet.kernels.contractions import matmul
from jitnet.kernels.movement import reshape, swapaxes
from jitnet.kernels.utils.precision import float_type, widened
from jitnet.lang import Operand, Scalar, Value


@jl.define
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    dropout_key: Value | None = None,
    dropout_p: Operand | None = None,
) -> Value:
    """`dropout(softmax(query @ key.T * scale + attn_mask)) @ value`; with no key, no dropout."""
    return attention_forward(
        query, key, value, attn_mask, is_causal, scale, dropout_key, dropout_p
    )[0]


def attention_forward(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    is_causal: bool,
    scale: float | None,
    dropout_key: Value | None,
    dropout_p: Operand | None,
) -> tuple[Value, Value, Value]:
    """Attention, and each row's statistics: a weight is `exp(score - shift) * normalizer`."""
    scores = _masked_scores(query, key, mask, is_causal, scale)
    weights, shift, normalizer = _softmax(scores)
    return attend(_dropped(weights, dropout_key, dropout_p), value), shift, normalizer


def attention_backward(
    result: Value,
    shift: Value,
    normalizer: Value,
    cotangent: Value,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    is_causal: bool,
    scale: float | None,
    dropout_key: Value | None,
    dropout_p: Operand | None,
) -> list[Value]:
    """The VJP of attention for Q, K and V, given what `attention_forward` has returned."""
    delta = reductions.sum(widened(cotangent) * widened(result), -1, keepdims=True)
    exps = jl.exp(_masked_scores(query, key, mask, is_causal, scale) - shift)
    kept = _dropped(jl.full(exps.shape, 1, exps.dtype), dropout_key, dropout_p)
    weights = jl.cast(exps * (normalizer * kept), value.dtype)
    d_weights = attention_scores(cotangent, value, 1.0) * kept
    d_scores = jl.cast(exps * (normalizer * (d_weights - delta)), query.dtype)
    factor = _multiplier(query, scale)
    terms = (
        (query, attention_scores(d_scores, swapaxes(key, -1, -2), factor)),
        (key, attention_scores(swapaxes(d_scores, -1, -2), swapaxes(query, -1, -2), factor)),
        (value, attention_scores(swapaxes(weights, -1, -2), swapaxes(cotangent, -1, -2), 1.0)),
    )
    return [_summed_like(x, term) for x, term in terms]


def _summed_like(x: Value, term: Value) -> Value:
    """`term`, summed over the axes along which `x` is broadcast, and the heads that share it."""
    term = reductions.sum(term, tuple(range(term.ndim - x.ndim)))
    groups = [
        (own, size // own if own != size else 1)
        for own, size in zip(x.shape, term.shape, strict=True)
    ]
    grouped = reshape(term, [size for pair in groups for size in pair])
    return reductions.sum(grouped, tuple(range(1, grouped.ndim, 2)))


def _masked_scores(
    query: Value, key: Value, mask: Value | None, is_causal: bool, scale: float | None
) -> Value:
    scores = attention_scores(query, key, scale)
    if mask is not None:
        scores = masked(scores, mask)
    return banded(scores, after=0) if is_causal else scores


def _dropped(weights: Value, key: Value | None, p: Operand | None) -> Value:
    return weights if key is None or p is None else random.dropout(weights, key, p)


def _multiplier(query: Value, scale: Operand | None) -> Operand:
    return jl.rsqrt(jl.maximum(query.shape[-1], 1)) if scale is None else scale


def attention_scores(query: Value, key: Value, scale: Operand | None = None) -> Value:
    """`query @ key.T * scale`, in at least float32. `scale` defaults to `1 / sqrt(features)`."""
    if query.ndim < 2 or key.ndim < 2 or query.shape[-1] != key.shape[-1]:
        raise ShapeError(f"queries {query.shape} and keys {key.shape} need equal last axes")
    key = _repeat_heads(key, query)
    batch, features = jl.broadcast_shapes(query.shape[:-2], key.shape[:-2]), query.shape[-1]
    multiplier = _multiplier(query, scale)

    def process(*index: Scalar) -> Scalar:
        *outer, i, j = index
        qb, kb = (jl.broadcast_index(outer, x.shape[:-2], batch) for x in (query, key))
        return jl.sum(query[*qb, i, d] * key[*kb, j, d] for d in jl.range(features)) * multiplier

    dtype = "float64" if query.dtype == "float64" else "float32"
    return jl.compute((*batch, query.shape[-2], key.shape[-2]), process, dtype)


def masked(scores: Value, mask: Value) -> Value:
    """`scores` plus a float mask, or with minus infinity where a boolean one is false."""
    if jl.is_integer(mask.dtype):
        raise DTypeError(f"an attention mask is boolean or float, not {mask.dtype}")
    return jl.where(mask, scores, -jl.inf) if mask.dtype == bool else scores + mask


def banded(
    scores: Value, before: int | None = None, after: int | None = None, offset: Operand = 0
) -> Value:
    """Band mask: query i attends to keys from `i + offset - before` to `i + offset + after`."""
    distance = jl.compute(scores.shape[-2:], lambda i, j: j - i) - offset
    if before is not None:
        scores = masked(scores, distance >= -before)
    return scores if after is None else masked(scores, distance <= after)


def attention_weights(scores: Value) -> Value:
    """Softmax over the keys. A fully masked row gives zeros."""
    return _softmax(scores)[0]


def _softmax(scores: Value) -> tuple[Value, Value, Value]:
    row_max = jl.stop_gradient(reductions.amax(scores, -1, keepdims=True))
    shift = jl.where(row_max == -jl.inf, 0, row_max)
    exps = jl.exp(scores - shift)
    row_sum = reductions.sum(exps, -1, keepdims=True)
    normalizer = 1 / jl.where(row_sum == 0, 1, row_sum)
    return exps * normalizer, shift, normalizer


def attend(weights: Value, value: Value) -> Value:
    """`weights @ value`, with the heads of `value` repeated for grouped-query attention."""
    return jl.cast(matmul(weights, _repeat_heads(value, weights)), float_type(value.dtype))


def _repeat_heads(x: Value, query: Value) -> Value:
    """Repeat each key or value head for the query heads that share it (grouped-query attention)."""
    if min(x.ndim, query.ndim) < 3 or x.shape[-3] == query.shape[-3] or query.shape[-3] == 1:
        return x
    heads, own = query.shape[-3], x.shape[-3]
    if own == 0 or heads % own != 0:
        raise ShapeError(f"{heads} query heads cannot share {own} heads of keys and values evenly")
    shape = (*x.shape[:-3], heads, *x.shape[-2:])
    return jl.compute(shape, lambda *i: x[*i[:-3], i[-3] // (heads // own), *i[-2:]])


@jl.define
def rotary_embedding(x: Value, cos: Value, sin: Value, *, interleaved: bool = False) -> Value:
    """Rotary position embedding: rotate feature pairs by the angles on the last axis of `cos`.

    A pair is two neighbours if `interleaved`, and otherwise one from each half. Features beyond
    the pairs pass through. The other axes of `cos` and `sin` broadcast to those of `x`.
    """
    if not x.ndim or not cos.ndim or cos.shape != sin.shape or 2 * cos.shape[-1] > x.shape[-1]:
        raise ShapeError(f"cannot rotate shape {x.shape} by cosines {cos.shape}, sines {sin.shape}")
    pairs, rows = cos.shape[-1], x.shape[:-1]
    if jl.broadcast_shapes(rows, cos.shape[:-1]) != rows:
        raise ShapeError(f"angles of shape {cos.shape} do not broadcast to the rows of {x.shape}")

    def process(*index: Scalar) -> Scalar:
        *row, d = index
        pair, side = divmod(d, 2) if interleaved else divmod(d, pairs)[::-1]
        partner = d + (1 - 2 * side) * (1 if interleaved else pairs)
        angle = (*jl.broadcast_index(row, cos.shape[:-1], rows), pair)
        cross = jl.load(x, (*row, partner)) * jl.load(sin, angle)
        rotated = x[index] * jl.load(cos, angle) + jl.where(side == 0, -cross, cross)
        return jl.where(d < 2 * pairs, rotated, x[index])

    return jl.compute(x.shape, process, x.dtype) if pairs != 0 else x
