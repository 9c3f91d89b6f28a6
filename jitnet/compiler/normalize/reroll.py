"""Loop rerolling: turns the terms that a Python loop has unrolled back into one reduction.

    x[i] * w[0] + x[i + 1] * w[1] + x[i + 2] * w[2]    ->    sum(x[i + a] * w[a] for a < 3)

The terms must differ only in the constant offsets of their loads, and those must lie on a grid.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from jitnet.compiler.analysis.loops import bound_by
from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.ir.expr import TRUE, Const, Expr, const, loads
from jitnet.compiler.ir.graph import source_of
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute

_Grid: TypeAlias = list[tuple[int, Array]]
"""For each axis, outermost first: its length, and the step that it adds to every index."""


def rerolled(terms: Sequence[Expr]) -> Expr | None:
    """The sum of `terms` as a reduction, if there is one that has exactly those terms."""
    first, *others = terms = [_with_loops_of(terms[0], term) for term in terms]
    offsets = [_offsets(first, term) for term in terms]
    if not others or None in offsets or not (grid := _grid(np.array(offsets))):
        return None
    over = [index.variable(const(length)) for length, _ in grid]
    shifts = (add(*map(mul, over, map(int, steps))) for steps in np.transpose([x for _, x in grid]))
    is_padded = {load.source for load in loads(*terms) if load.mask is not TRUE}
    done: dict[Expr, Expr] = {}
    for load in loads(first):
        position = tuple(add(i, next(shifts)) for i in load.index)
        mask = build.inside(position, source_of(load).shape) if load.source in is_padded else TRUE
        done[load] = build.load(load.source, position, mask)
    [body] = rewrite([first], enter=lambda expr: expr.reads, done=done)
    points = itertools.product(*(map(const, range(length)) for length, _ in grid))
    unrolled = (substitute([body], dict(zip(over, point, strict=True)))[0] for point in points)
    return build.reduce("add", over, body) if [*unrolled] == terms else None


def _with_loops_of(first: Expr, term: Expr) -> Expr:
    """`term`, with the variables of `first` if both are reductions over equal ranges."""
    old, new = bound_by(term), bound_by(first)
    if [var.extent for var in old] != [var.extent for var in new]:
        return term
    return rebuild(term, substitute(term.args, dict(zip(old, new, strict=True))))


def _offsets(first: Expr, term: Expr) -> list[int] | None:
    """How far each index of `term` lies from that of `first`, if all by constants."""
    found: list[Expr] = []
    for old, new in itertools.zip_longest(loads(first), loads(term)):
        if not (old and new and old.source is new.source):
            return None
        found += map(sub, new.index, old.index)
    numbers = [offset.value for offset in found if isinstance(offset, Const)]
    return numbers if numbers and len(numbers) == len(found) else None


def _grid(offsets: Array) -> _Grid | None:
    """The axes that would give `offsets` in row-major order. Only each one's first run is read."""
    if len(offsets) == 1:
        return []
    step = offsets[1]
    length = next((n for n, x in enumerate(offsets) if (x != n * step).any()), len(offsets))
    outer = None if len(offsets) % length else _grid(offsets[::length])
    return None if outer is None else [*outer, (length, step)]
