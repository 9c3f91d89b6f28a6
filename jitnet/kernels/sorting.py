"""Stable sorting and top-k. NaN counts as the greatest value."""

from __future__ import annotations

import math

import jitnet.lang as jl
from jitnet.errors import ArgumentError
from jitnet.kernels.movement import narrow, ravel
from jitnet.kernels.utils.axes import replaced
from jitnet.lang import Scalar, Value

_BLOCKS = 32, 8  # top-k first ranks blocks by their best; the root of length / k sorts least


def _sorted(x: Value, axis: int | None, descending: bool) -> tuple[Value, Value]:
    return jl.sort(ravel(x) if axis is None else x, axis or 0, descending=descending)


@jl.define
def sort(x: Value, axis: int | None = -1, *, descending: bool = False) -> Value:
    """`x` sorted along `axis`. NaN counts as the greatest value."""
    return _sorted(x, axis, descending)[0]


@jl.define
def argsort(x: Value, axis: int | None = -1, *, descending: bool = False) -> Value:
    """The indices that sort `x` along `axis`. The sort is stable."""
    return _sorted(x, axis, descending)[1]


@jl.define
def topk(x: Value, k: int, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The `k` greatest or least elements along `axis`, best first, and their indices."""
    along = jl.normalize_axis(axis, x.ndim)
    length = x.shape[along]
    if not 0 <= k <= length:
        raise ArgumentError(f"k must lie between 0 and the {length} of axis {axis}, but it is {k}")
    if block := next((n for n in _BLOCKS if 0 < n * n // 4 * k <= length), None):
        candidates = _candidates(x, k, along, largest, block)
        ranks = _first(_at(x, along, candidates), k, along, largest)
        positions = _at(candidates, along, ranks)
    else:
        positions = _first(x, k, along, largest)
    return _at(x, along, positions), positions


def _first(x: Value, k: int, axis: int, largest: bool) -> Value:
    return narrow(argsort(x, axis, descending=largest), axis, 0, k)


def _at(x: Value, axis: int, positions: Value) -> Value:
    """A gather with no bounds check."""
    last = x.shape[axis] - 1
    return jl.compute(
        positions.shape, lambda *i: x[replaced(i, axis, jl.clip(positions[i], 0, last))]
    )


def _candidates(x: Value, k: int, axis: int, largest: bool, size: int) -> Value:
    """Ascending indices that include the top `k`: the `k` best blocks, and the remainder."""
    blocks, rest = x.shape[axis] // size, x.shape[axis] % size

    def best(*index: Scalar) -> Scalar:
        def member(n: Scalar) -> Scalar:
            return x[replaced(index, axis, index[axis] * size + n)]

        if largest or not jl.is_float(x.dtype):
            return (jl.max if largest else jl.min)(member(n) for n in jl.range(size))
        least = jl.min(jl.where(jl.isnan(v := member(n)), math.inf, v) for n in jl.range(size))
        return jl.where(jl.all(jl.isnan(member(n)) for n in jl.range(size)), math.nan, least)

    block_best = jl.compute(replaced(x.shape, axis, blocks), best)
    winners = sort(_first(block_best, k, axis, largest), axis)

    def position(*index: Scalar) -> Scalar:
        block = jl.load(winners, replaced(index, axis, index[axis] // size), other=blocks)
        return block * size + index[axis] % size

    return jl.compute(replaced(x.shape, axis, k * size + rest), position)
