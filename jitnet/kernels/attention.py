"""Scaled dot-product attention, its building blocks, and rotary position embedding (RoPE)."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.errors import DTypeError, ShapeError
from jitnet.kernels import random, reductions
from jitnet.kernels.contractions import matmul
from jitnet.kernels.utils.precision import float_type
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
    scores = attention_scores(query, key, scale)
    if attn_mask is not None:
        scores = masked(scores, attn_mask)
    if is_causal:
        scores = banded(scores, after=0)
    weights = attention_weights(scores)
    if dropout_key is not None and dropout_p is not None:
        weights = random.dropout(weights, dropout_key, dropout_p)
    return attend(weights, value)


def attention_scores(query: Value, key: Value, scale: float | None = None) -> Value:
    """`query @ key.T * scale`, in at least float32. `scale` defaults to `1 / sqrt(features)`."""
    if query.ndim < 2 or key.ndim < 2 or query.shape[-1] != key.shape[-1]:
        raise ShapeError(f"queries {query.shape} and keys {key.shape} need equal last axes")
    key = _repeat_heads(key, query)
    batch, features = jl.broadcast_shapes(query.shape[:-2], key.shape[:-2]), query.shape[-1]
    multiplier = jl.rsqrt(jl.maximum(features, 1)) if scale is None else scale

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
    row_max = jl.stop_gradient(reductions.amax(scores, -1, keepdims=True))
    exps = jl.exp(scores - jl.where(row_max == -jl.inf, 0, row_max))
    row_sum = reductions.sum(exps, -1, keepdims=True)
    return exps * (1 / jl.where(row_sum == 0, 1, row_sum))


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
