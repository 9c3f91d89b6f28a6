"""The vocabulary for a softmax down the rows of tiles."""

from __future__ import annotations

import functools

from jitnet.backends.llvm.tiles import Argument, TileType, intrinsic
from jitnet.backends.llvm.transcendental import faded
from jitnet.backends.llvm.vectors import Vector


@intrinsic(lambda peak, scores: peak.type)
def raised(form: TileType, peak: Argument, scores: Argument) -> list[Vector]:
    """`raised(peak, scores)`: the greatest in each lane. NaN is passed over."""
    rows = scores.broadcast(form._replace(rows=scores.type.rows))
    return [functools.reduce(lambda top, row: (row > top).select(row, top), rows, peak.scalar)]


@intrinsic(lambda total, powers: total.type)
def added(_: TileType, total: Argument, powers: Argument) -> list[Vector]:
    """`added(total, powers)`: `total`, with all rows added."""
    return [total.scalar + functools.reduce(Vector.__add__, powers.rows)]


@intrinsic(lambda gaps: gaps.type)
def powers_of(_: TileType, gaps: Argument) -> list[Vector]:
    """`powers_of(gaps)`: `exp` of numbers that are at most zero.

    The tile has two rows. They go through it as one, so that their long chains overlap.
    """
    first, second = gaps.rows
    both, lanes = faded(first.concat(second)), first.lanes
    return [both.extract(range(lanes)), both.extract(range(lanes, 2 * lanes))]
