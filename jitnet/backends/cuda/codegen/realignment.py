"""Realignment: covers a vector load that is shifted, strided or masked by lane with aligned ones.

    x[8 * i + lane - 1]    ->    x[8 * i - 1], and the first seven lanes of x[8 * i : 8 * i + 8]

A GPU has no unaligned or masked vector loads, and would otherwise load each lane by itself. An
aligned load may read a few elements more, but never from another sector.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from jitnet.backends.codegen.source import Lanes
from jitnet.backends.cuda.targets import VECTOR
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import Const, Expr, Load, Reduce, Var, const, loads
from jitnet.compiler.symbolic import index, polynomials
from jitnet.compiler.symbolic.polynomials import add, sub
from jitnet.compiler.symbolic.rewriting import substitute

_WIDTHS = 8, 4, 2
_MAX_TAPS = 8


class Chunk(NamedTuple):
    """An aligned load of `width` elements."""

    start: Expr
    width: int
    mask: Expr


def cover(load: Load, lanes: Lanes) -> list[tuple[Chunk, int]] | None:
    """For each lane, its chunk and its place there. None unless that saves loads."""
    by_lane = [substitute(load.args, {lanes.var: const(n)}) for n in range(lanes.width)]
    base = sub(first := by_lane[0][0], polynomials.terms(first).get((), 0))
    distances = [x.value for at, _ in by_lane if isinstance(x := sub(at, base), Const)]
    if len(distances) < lanes.width or not (block := _alignment(load, base)):
        return None
    groups = defaultdict[tuple[int, Expr], list[int]](list)
    for lane, distance in enumerate(distances):
        groups[distance // block, by_lane[lane][1]].append(lane)
    found: dict[int, tuple[Chunk, int]] = {}
    is_strided = max(distances) - min(distances) >= lanes.width  # so other loads share its blocks
    for (_, mask), members in groups.items():
        low, high = (end(distances[lane] for lane in members) for end in (min, max))
        width = block if is_strided else 1 << (low ^ high).bit_length()
        chunk = Chunk(add(base, low - low % width), width, mask)
        found |= {lane: (chunk, distances[lane] % width) for lane in members}
    return [found[lane] for lane in range(lanes.width)] if len(groups) < lanes.width else None


def _alignment(load: Load, base: Expr) -> int | None:
    """The most elements of one load that `base` is a multiple of."""
    widths = (n for n in _WIDTHS if n * load.dtype.itemsize <= VECTOR and load.dtype != BOOL)
    return next((n for n in widths if index.is_multiple(base, n)), None)


def shifting_tap(reduction: Reduce, lanes: Lanes) -> Var | None:
    """A short loop of `reduction` that slides a load along its lanes, and is worth unrolling."""
    for load in (x for x in loads(reduction) if lanes.var in x.free and not lanes.remaining):
        [offset] = load.index
        for tap in (x for x in reduction.over if isinstance(x.extent, Const)):
            [base] = substitute([offset], {tap: const(0), lanes.var: const(0)})
            block = _alignment(load, sub(base, polynomials.terms(base).get((), 0)))
            step = polynomials.stride(offset, tap)
            if block and isinstance(step, Const) and step.value % block:
                return tap if trip_count([tap]) <= _MAX_TAPS else None
    return None
