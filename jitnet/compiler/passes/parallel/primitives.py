"""Prefix sums and binary searches, from which the parallel algorithms are built."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import ZERO, Apply, Carry, Expr, Fold, FoldResult, Var, const, serials
from jitnet.compiler.ir.graph import Node, Temporary
from jitnet.compiler.normalize.builder import GraphBuilder
from jitnet.compiler.passes.fusion.lower import lower_scan
from jitnet.compiler.passes.launch_builder import LaunchBuilder
from jitnet.compiler.symbolic import build, index, intervals
from jitnet.compiler.symbolic.polynomials import add, product, sub
from jitnet.compiler.symbolic.rewriting import substitute, substitute_where

ROW_BITS = 32
"""The bits of a position within a sorted row."""


def scanned(
    launches: LaunchBuilder,
    axes: Sequence[Expr],
    states: Sequence[Carry],
    initial: Sequence[Expr],
    yields: Sequence[Expr],
) -> list[Node]:
    """The states of a scan along the last of `axes`."""
    parts = (*axes,), len(axes) - 1, (*states,), (*initial,), (*yields,)
    scan = GraphBuilder(None, None).scan(*parts)
    nodes: list[Node] = [Temporary(scan.shape, state.dtype) for state in states]
    launches.add(lower_scan(scan, nodes))
    return nodes


def prefix_sums(launches: LaunchBuilder, axes: Sequence[Expr], count: Expr) -> Node:
    """The inclusive prefix sums of the integer `count` along the last of `axes`."""
    total = Carry(next(serials), INT64)
    return scanned(launches, axes, [total], [const(0)], [Apply("add", (total, count), INT64)])[0]


def count_below(length: Expr, element: Callable[[Expr], Expr], limit: Expr) -> Expr:
    """How many of `length` ascending elements are less than `limit`, by binary search."""
    bits = min(int(intervals.interval(length)[1]).bit_length(), ROW_BITS)
    step, count = Var(next(serials), const(bits)), Carry(next(serials), INT64)
    more = add(count, build.apply("shl", const(1), sub(bits - 1, step)))
    position = Var(next(serials), length)
    is_below = build.apply("lt", element(position), limit)
    grows = substitute_where(is_below, {position: sub(more, 1)}, index.at_least(length, more))
    return FoldResult(
        Fold(step, (count,), (const(0),), (build.apply("where", grows, more, count),)), 0
    )


class Numbering:
    """Numbers the items of all `rows` in turn. Each row has `count` of them."""

    def __init__(self, launches: LaunchBuilder, rows: Sequence[Var], count: Expr) -> None:
        self._rows, self._height = rows, product(row.extent for row in rows)
        row = index.variable(self._height)
        [count] = substitute([index.maximum(count, ZERO)], self._unraveled(row))
        self._ends = prefix_sums(launches, (row,), count)
        self.total = self.start(self._height)

    def _unraveled(self, row: Expr) -> dict[Expr, Expr]:
        position = index.unravel(row, [axis.extent for axis in self._rows])
        return dict(zip(self._rows, position, strict=True))

    def start(self, row: Expr) -> Expr:
        """The number of the first item in the flat `row`."""
        return build.load(self._ends, (sub(row, 1),), index.at_least(row, 1))

    def owner(
        self, launches: LaunchBuilder, slot: Expr, number: Expr
    ) -> tuple[dict[Expr, Expr], Expr]:
        """The row of the item `number`, which is looked up for each `slot`, and its place there."""
        earlier = count_below(self._height, lambda x: build.load(self._ends, (x,)), add(number, 1))
        rows = launches.stored((slot,), index.minimum(earlier, sub(self._height, 1)))
        row = build.load(rows, (slot,))
        return self._unraveled(row), sub(number, self.start(row))
