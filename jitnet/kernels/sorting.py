"""Sorting, and choosing the greatest few. Ties keep their order, and NaN counts as the greatest."""

from __future__ import annotations

import math

import jitnet.lang as jl
from jitnet.errors import ArgumentError
from jitnet.kernels.movement import narrow, ravel
from jitnet.kernels.utils.axes import replaced
from jitnet.lang import Scalar, Value

_BLOCK = 32  # elements, whose best stands for them all in a first round


def _sorted(x: Value, axis: int | None, descending: bool) -> tuple[Value, Value]:
    return jl.sort(ravel(x) if axis is None else x, axis or 0, descending=descending)


@jl.define
def sort(x: Value, axis: int | None = -1, *, descending: bool = False) -> Value:
    """The elements in order along `axis`. NaN counts as the greatest."""
    return _sorted(x, axis, descending)[0]


@jl.define
def argsort(x: Value, axis: int | None = -1, *, descending: bool = False) -> Value:
    """The positions that sort `x` along `axis`. Equal elements keep their order."""
    return _sorted(x, axis, descending)[1]


@jl.define
def topk(x: Value, k: int, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The `k` greatest or least elements along `axis`, best first, and their positions."""
    along = jl.normalize_axis(axis, x.ndim)
    length = x.shape[along]
    if not 0 <= k <= length:
        raise ArgumentError(f"k must lie between 0 and the {length} of axis {axis}, but it is {k}")
    if 0 < 2 * _BLOCK * k <= length:
        contenders = _contenders(x, k, along, largest)
        ranks = _first(_at(x, along, contenders), k, along, largest)
        positions = _at(contenders, along, ranks)
    else:
        positions = _first(x, k, along, largest)
    return _at(x, along, positions), positions


def _first(x: Value, k: int, axis: int, largest: bool) -> Value:
    return narrow(argsort(x, axis, descending=largest), axis, 0, k)


def _at(x: Value, axis: int, positions: Value) -> Value:
    """A gather that needs no check."""
    last = x.shape[axis] - 1
    return jl.compute(
        positions.shape, lambda *i: x[replaced(i, axis, jl.clip(positions[i], 0, last))]
    )


def _contenders(x: Value, k: int, axis: int, largest: bool) -> Value:
    """Ascending positions that include the best `k`: the `k` best blocks, and what fills none."""
    blocks, rest = x.shape[axis] // _BLOCK, x.shape[axis] % _BLOCK

    def best(*index: Scalar) -> Scalar:
        def member(n: Scalar) -> Scalar:
            return x[replaced(index, axis, index[axis] * _BLOCK + n)]

        if largest or not jl.is_float(x.dtype):
            return (jl.max if largest else jl.min)(member(n) for n in jl.range(_BLOCK))
        least = jl.min(jl.where(jl.isnan(v := member(n)), math.inf, v) for n in jl.range(_BLOCK))
        return jl.where(jl.all(jl.isnan(member(n)) for n in jl.range(_BLOCK)), math.nan, least)

    leaders = jl.compute(replaced(x.shape, axis, blocks), best)
    winners = sort(_first(leaders, k, axis, largest), axis)

    def position(*index: Scalar) -> Scalar:
        block = jl.load(winners, replaced(index, axis, index[axis] // _BLOCK), other=blocks)
        return block * _BLOCK + index[axis] % _BLOCK

    return jl.compute(replaced(x.shape, axis, k * _BLOCK + rest), position)
