"""Sums a node's partial cotangents. Those of slices are concatenated, so each costs only its own.

x[0], x[1], x[2] are read    ->    dx = concatenate(d0, d1, d2), not pad(d0) + pad(d1) + pad(d2)
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from jitnet.compiler.analysis.attention import strip_casts
from jitnet.compiler.autodiff.merge_scatters import merge_scatters
from jitnet.compiler.ir.expr import Apply, Const, Expr, Load, const
from jitnet.compiler.ir.graph import Compute, Node
from jitnet.compiler.normalize.builder import GraphBuilder, read
from jitnet.compiler.symbolic import build, index, polynomials

_MIN_SLICES = 5


def accumulate(partials: Sequence[Node], graph: GraphBuilder) -> Node:
    """The elementwise sum of `partials`."""
    first, partials = partials[0], merge_scatters(partials, graph)
    if len(partials) < _MIN_SLICES:
        return graph.total(partials)
    slices = (
        (axis, {n: span for n, x in enumerate(partials) if (span := _span(x, axis, size.value))})
        for axis, size in enumerate(first.shape)
        if isinstance(size, Const)
    )
    axis, spans = max(slices, key=lambda pair: len({*pair[1].values()}), default=(0, {}))
    if len({*spans.values()}) < _MIN_SLICES:
        return graph.total(partials)
    ends = sorted({0, *itertools.chain(*spans.values())})
    ranks, covering = {end: n for n, end in enumerate(ends)}, defaultdict(list)
    for number, (start, stop) in spans.items():
        for end in ends[ranks[start] + 1 : ranks[stop] + 1]:
            covering[end].append(partials[number])

    def element(position: Sequence[Expr]) -> Expr:
        zero = const(0, read(first, position).dtype)
        value: Expr = zero
        for end in reversed(ends[1:]):
            terms = [read(x, position) for x in covering[end]] or [zero]
            is_before = index.at_least(const(end - 1), position[axis])
            value = build.apply("where", is_before, build.combine("add", terms), value)
        return value

    others = (x for number, x in enumerate(partials) if number not in spans)
    return graph.total([graph.like(first, element), *others])


def _span(partial: Node, axis: int, length: int) -> tuple[int, int] | None:
    """The range along `axis` outside which `partial` is zero, unless that is the whole axis."""
    if not (isinstance(partial, Compute) and isinstance(load := strip_casts(partial.body), Load)):
        return None
    start, stop = 0, length
    conditions = (x for x in build.conjuncts(load.mask) if isinstance(x, Apply))
    for gap in (x.args[0] for x in conditions if x.op == "nonnegative"):
        match polynomials.linear(gap, partial.axes[axis]):
            case Const(value=1), Const(value=offset):
                start = max(start, -offset)
            case Const(value=-1), Const(value=last):
                stop = min(stop, last + 1)
    return (start, stop) if 0 < stop - start < length else None
