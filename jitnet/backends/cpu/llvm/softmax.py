"""Softmax intrinsics for attention. Each lane is a query, and each row of a tile a key."""

from __future__ import annotations

import functools

from jitnet.backends.llvm.exponential import fast_exp
from jitnet.backends.llvm.tiles import Argument, TileType, intrinsic
from jitnet.backends.llvm.vectors import Vector


@intrinsic(lambda acc, scores: acc.type)
def running_max(out: TileType, acc: Argument, scores: Argument) -> list[Vector]:
    """`running_max(acc, scores)`: the maximum of `acc` and all rows, ignoring NaN."""
    rows = scores.broadcast(out._replace(rows=scores.type.rows))
    return [functools.reduce(lambda top, row: (row > top).select(row, top), rows, acc.scalar)]


@intrinsic(lambda acc, weights: acc.type)
def running_sum(_: TileType, acc: Argument, weights: Argument) -> list[Vector]:
    """`running_sum(acc, weights)`: `acc` plus all rows."""
    return [acc.scalar + functools.reduce(Vector.__add__, weights.rows)]


@intrinsic(lambda x: x.type)
def softmax_exp(_: TileType, x: Argument) -> list[Vector]:
    """`softmax_exp(x)`: `exp` of two rows of `x <= 0`, done as one vector to hide latency."""
    first, second = x.rows
    both, lanes = fast_exp(first.concat(second)), first.lanes
    return [both.extract(range(lanes)), both.extract(range(lanes, 2 * lanes))]
