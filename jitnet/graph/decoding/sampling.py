"""Chooses the next token from its logits, on their device."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

import jitnet.lang as jl
from jitnet.eager.jit.dispatch import builtin
from jitnet.eager.ops import rng
from jitnet.eager.tensors import Tensor, tensor
from jitnet.errors import ArgumentError
from jitnet.kernels import reductions
from jitnet.lang import Value

_BITS = 30  # of a float32 from zero to one


@builtin
@jl.define
def likeliest(logits: Value) -> Value:
    """The id of each row's greatest logit, as a column."""
    return reductions.argmax(logits, 1, keepdims=True)


def _cut(odds: Value, weights: Value, needed: Value) -> Value:
    """`odds`, with zeros below the greatest threshold that keeps `needed` of the `weights`.

    Such floats are ordered as their bits are, so it is found bit by bit, with no sort.
    """
    keys = jl.bitcast(odds, "int32")

    def step(k: jl.Scalar, threshold: Value) -> Value:
        higher = threshold + jl.cast(jl.as_value(1 << (_BITS - 1 - k)), "int32")
        kept = reductions.sum(jl.where(keys >= higher, weights, 0))
        return jl.where(kept >= needed, higher, threshold)

    return jl.where(keys >= jl.loop(_BITS, jl.zeros((), "int32"), step), odds, 0)


def draw(logits: Value, settings: Value, key: Value, top_k: bool, top_p: bool) -> Value:
    """One id for one row of logits. `settings` holds the temperature, top-k and top-p."""
    temperature, k, p = (jl.as_value(settings[n]) for n in range(3))
    wide = jl.cast(logits, "float32")
    odds = jl.exp((wide - reductions.amax(wide)) / temperature)
    if top_k:
        odds = _cut(odds, jl.full(odds.shape, 1.0), k)
    if top_p:
        odds = _cut(odds, odds, p * reductions.sum(odds))

    def speed(row: jl.Scalar, word: jl.Scalar) -> jl.Scalar:
        """The winner of an exponential race has the distribution of the odds."""
        uniform = jl.random(key[0], key[1], word) + 2.0**-25
        return odds[row, word] / -jl.log(jl.minimum(uniform, 1 - 2.0**-24))

    return reductions.argmax(jl.compute(odds.shape, speed), 1, keepdims=True)


_draw = builtin(draw)


def chooser(temperature: Any, top_k: Any, top_p: Any, device: str) -> Callable[[Tensor], Tensor]:
    """A function from logits of shape (1, words) to an id of shape (1, 1)."""
    if not (isinstance(temperature, numbers.Real) and 0 <= float(temperature) < math.inf):
        raise ArgumentError(f"temperature must be a number of at least 0, not {temperature!r}")
    if top_k is not None and not (isinstance(top_k, numbers.Integral) and int(top_k) >= 1):
        raise ArgumentError(f"top_k must be a positive integer or None, not {top_k!r}")
    if top_p is not None and not (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1):
        raise ArgumentError(f"top_p must be above 0 and at most 1, or None, not {top_p!r}")
    if temperature < np.finfo(np.float32).tiny or top_k == 1:
        return likeliest
    settings = tensor([temperature, top_k or 0, top_p or 1], "float32", device)
    cuts, key, draws = (
        (top_k is not None, top_p not in (None, 1)),
        rng.next_key(),
        itertools.count(),
    )
    seed = key.item()
    return lambda logits: _draw(logits, settings, np.array([seed, next(draws)], np.int64), *cuts)
