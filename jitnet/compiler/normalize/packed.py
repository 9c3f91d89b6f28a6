"""Packs ragged rows end to end, so that a gradient stores only the steps that they really take.

    y[r] = fold(f(state, r, k) for k < n[r])
    ->  h[p] = f(h[p - 1] or the initial state, row[p], step[p]);  y[r] = h[start[r] + n[r] - 1]

That is a segmented scan. Rows may overlap in the axis that they index, so their total length has no
useful bound. They are dealt into *bins* of one capacity, and a loop sums the results of the bins.
Rows that do not overlap, as in CSR, fill a single bin.
"""

from __future__ import annotations

from typing import NamedTuple

from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import (
    TRUE,
    ZERO,
    Carry,
    Expr,
    FoldResult,
    Reduce,
    Var,
    const,
    loads,
    serials,
)
from jitnet.compiler.ir.graph import Node, Scope, source_of
from jitnet.compiler.normalize import folds, ragged
from jitnet.compiler.normalize.builder import GraphBuilder, freshen, masked
from jitnet.compiler.normalize.stager import NO_BOUND, Stager
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic import build, index, intervals
from jitnet.compiler.symbolic.polynomials import add, product, sub
from jitnet.compiler.symbolic.rewriting import substitute, substitute_where
from jitnet.compiler.symbolic.shape_env import LONG_SYMBOL, estimate


def surrogate(loop: Reduce | FoldResult, stager: Stager) -> Expr | None:
    """The packed form of a loop over one ragged range; None if it is cheaper to pad that."""
    if isinstance(loop, Reduce) and loop.op == "mul":
        loop = folds.as_fold(loop)
    var = loop.over[0] if isinstance(loop, Reduce) else loop.fold.counter
    bodies = [loop.body] if isinstance(loop, Reduce) else [*loop.fold.yields]
    padded = ragged.pad(var, bodies, stays_inside=stager.is_checked) if var.extent.reads else None
    if padded is None:
        return None
    rows, bound = stager.axes_of(var.extent), build.extent(padded.over[0])
    if not _is_wasteful(rows, bound, var, bodies):
        return None
    bins = _Bins(rows, var, bound, stager.graph)
    axes = stager.axes_of(loop)
    others = [axis for axis in axes if axis not in rows]
    own = bins.reduced(loop, others) if isinstance(loop, Reduce) else bins.folded(loop, others)
    [total] = stager.graph.sums(bins.scope, bins.count, [bins.graph.over(axes, own)])
    result = build.load(total, tuple(axes))
    if isinstance(loop, Reduce):
        return result
    has_steps = index.at_least(var.extent, 1)
    return build.apply("where", has_steps, result, loop.fold.initial[loop.position])


def _is_wasteful(rows: list[Var], bound: Expr, var: Var, bodies: list[Expr]) -> bool:
    """Whether padding each row to `bound` takes many times the elements of any operand."""
    shapes = ((source_of(x).shape, x.index) for x in loads(*bodies) if var in x.free)
    spanned = (
        [size for size, i in zip(shape, position, strict=True) if i.free & {var, *rows}]
        for shape, position in shapes
    )
    largest = max((estimate(*sizes, symbol=LONG_SYMBOL) for sizes in spanned), default=1)
    padded = estimate(bound, *(row.extent for row in rows), symbol=LONG_SYMBOL)
    return padded > OPTIONS.max_padding * max(largest, trip_count(rows))


class _Place(NamedTuple):
    """Where a row lies."""

    number: Expr
    """Its bin."""
    start: Expr
    length: Expr


class _Bins:
    """The rows' places, and the body of the loop over the bins."""

    def __init__(self, rows: list[Var], var: Var, bound: Expr, outer: GraphBuilder) -> None:
        self._rows, self._var = rows, var
        self._height = product(row.extent for row in rows)
        self._capacity = index.maximum(bound, self._height)
        self._places = self._dealt(bound, outer)
        last = sub(self._height, 1)
        number = build.load(self._places[0], (last,), index.at_least(last, 0))
        self.count = outer.over((), add(number, 1))
        self.scope = Scope(index.variable(self._height), False, outer.scope)
        self.graph = GraphBuilder(outer.origin, self.scope)
        self._owners = self._owner_of_each_slot()

    def _unraveled(self, row: Expr) -> dict[Expr, Expr]:
        position = index.unravel(row, [row.extent for row in self._rows])
        return dict(zip(self._rows, position, strict=True))

    def _dealt(self, bound: Expr, graph: GraphBuilder) -> list[Node]:
        """The fields of each row's `_Place`. A row that does not fit opens the next bin."""
        row = index.variable(self._height)
        [wanted] = substitute([self._var.extent], self._unraveled(row))
        clamped = build.apply("maximum", build.apply("minimum", wanted, bound), ZERO)
        length = build.asserted(index.at_least(bound, wanted), clamped, NO_BOUND)
        number, start, before = states = tuple(Carry(next(serials), INT64) for _ in range(3))
        fits = index.at_least(self._capacity, add(start, before, length))
        yields = (
            build.apply("where", fits, number, add(number, 1)),
            masked(fits, add(start, before)),
            length,
        )
        scan = graph.scan((row,), 0, states, (ZERO,) * 3, yields)
        return [graph.state(scan, n) for n in range(3)]

    def _place(self, row: Expr) -> _Place:
        """The place of `row`, whose length is zero unless it is in this iteration's bin."""
        number, start, length = (build.load(node, (row,)) for node in self._places)
        return _Place(number, start, masked(build.equal(number, self.scope.counter), length))

    def _owner_of_each_slot(self) -> Node:
        """The row that each slot of the bin belongs to, or -1."""
        place = self._place(row := index.variable(self._height))
        step = index.variable(place.length)
        unused = self.graph.full((self._capacity,), -1, INT64)
        return self.graph.scatter(unused, (row, step), (add(place.start, step),), row, TRUE, None)

    def _at(self, slot: Expr, *roots: Expr) -> tuple[Expr, list[Expr]]:
        """The step that `slot` holds, and `roots` there. They are zero in an unused slot."""
        owner = build.load(self._owners, (slot,))
        row, is_used = index.maximum(owner, ZERO), index.at_least(owner, 0)
        step = self.graph.outline((slot,), masked(is_used, sub(slot, self._place(row).start)))
        if most := intervals.symbolic_bound(self._var, upper=True):
            # This changes nothing, but keeps the bounds on the inner ranges that depend on it.
            step = build.apply("maximum", build.apply("minimum", step, most), ZERO)
        values = {**self._unraveled(row), self._var: step}
        return step, [substitute_where(x, values, is_used) for x in roots]

    def reduced(self, loop: Reduce, others: list[Var]) -> Expr:
        """`loop` for the rows of this bin, and zero for the rest."""
        slot = index.variable(self._capacity)
        axes, [body] = freshen(others, build.reduce(loop.op, loop.over[1:], loop.body))
        terms = self.graph.over((slot, *axes), self._at(slot, body)[1][0])
        place = self._place(index.ravel(self._rows))
        step = index.variable(place.length)
        term = build.load(terms, (add(place.start, step), *others))
        return masked(index.at_least(place.length, 1), build.reduce(loop.op, [step], term))

    def folded(self, result: FoldResult, others: list[Var]) -> Expr:
        """`result` for the rows of this bin that have steps, and zero for the rest."""
        state, slot = result.fold.states[result.position], index.variable(self._capacity)
        fold = folds.restricted(result.fold, folds.needed_by(result.fold, [state]))
        axes, parts = freshen(others, *fold.initial, *fold.yields)
        step, parts = self._at(slot, *parts)
        continues, count = index.at_least(step, 1), len(fold.states)
        before: dict[Expr, Expr] = {
            x: build.apply("where", continues, x, initial)
            for x, initial in zip(fold.states, parts[:count], strict=True)
        }
        yields = tuple(substitute(parts[count:], before))
        zeros = tuple(const(0, x.dtype) for x in fold.states)
        scan = self.graph.scan((slot, *axes), 0, fold.states, zeros, yields)
        place = self._place(index.ravel(self._rows))
        last = (add(place.start, place.length, -1), *others)
        states = self.graph.state(scan, fold.states.index(state))
        return build.load(states, last, index.at_least(place.length, 1))
