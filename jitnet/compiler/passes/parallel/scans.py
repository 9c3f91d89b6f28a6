"""Runs a long scan in chunks that are all in flight at once, if its steps compose.

    h[t] = a[t] * h[t - 1] + x[t]
    ->  for each chunk c: (A[c], b[c]) = its steps, composed
        for c in order:   h0[c] = A[c] * h0[c - 1] + b[c]
        for each chunk c: its steps, from h0[c - 1]

That reassociates the scan. A is kept in float64. A row in which it still meets an infinity or a NaN
is then scanned again serially, so those spread exactly as the steps would spread them.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from jitnet.compiler.analysis.loops import row_axes, trip_count
from jitnet.compiler.analysis.recurrence import (
    Slopes,
    State,
    as_monoid,
    monoids_of,
    slopes_of,
    states_of,
)
from jitnet.compiler.ir.dtypes import FLOAT64
from jitnet.compiler.ir.expr import Carry, Const, Expr, Fold, FoldResult, Var, const, serials
from jitnet.compiler.ir.graph import Node, Temporary
from jitnet.compiler.ir.kernel import Kernel, Launch, Step, Steps, Store
from jitnet.compiler.normalize.builder import masked
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.hoist_checks import without_asserts
from jitnet.compiler.passes.launch_builder import LaunchBuilder, expand_launches, over
from jitnet.compiler.passes.parallel.primitives import scanned
from jitnet.compiler.powers import floor_power_of_two
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.symbolic.shape_env import LONG_SYMBOL, estimate
from jitnet.compiler.target import CostModel

_MAX_COUPLED = 3  # states that one depends on; composing two steps takes the cube of their number
_MIN_CHUNKS, _FEW_CHUNKS = 8, 1024

_Jacobian: TypeAlias = Mapping[Expr, Slopes]
_Updates: TypeAlias = Mapping[Carry, tuple[Expr, Expr]]
"""The first and the next value of each state of a fold."""


def chunk_scans(steps: Steps, cost_model: CostModel) -> Steps:
    """Chunks each scan whose rows alone would leave most of the device idle."""
    return expand_launches(functools.partial(_chunked, cost_model), steps)


def _chunked(cost_model: CostModel, launch: Launch) -> list[Step] | None:
    kernel = launch.kernel
    if len(kernel.sequential) != 1 or kernel.ragged:
        return None
    length = estimate(kernel.sequential[0].extent, symbol=LONG_SYMBOL)
    chunks = cost_model.threads // trip_count(row_axes(kernel))
    if length < OPTIONS.min_chunked_scan or chunks < _MIN_CHUNKS:
        return None
    is_small = length <= OPTIONS.max_row_scan or chunks <= _FEW_CHUNKS
    is_row = _is_static(kernel) and kernel.axes[-1:] == kernel.sequential
    if is_small and is_row and monoids_of(kernel):
        return None  # a block for each row will do
    states = states_of(without_asserts(kernel))
    carries = {state.carry for state in states}
    monoids = {state: found for state in states if (found := as_monoid(state, carries))}
    affine = [state for state in states if state not in monoids]
    if not states or (slopes := slopes_of(affine, carries)) is None:
        return None
    jacobian: _Jacobian = {state.carry: row for state, row in zip(affine, slopes, strict=True)}
    if any(len(_coupled(carry, jacobian)) > _MAX_COUPLED for carry in jacobian):
        return None
    # An associative scan of the chunks is chunked again. An affine one stays serial.
    least = OPTIONS.min_chunked_scan // _MIN_CHUNKS
    size = max(math.isqrt(length), length // chunks, least) if affine else least
    scan = _Chunks(launch, floor_power_of_two(max(size, 2)))
    totals = {state: scan.monoid_totals(state, *found) for state, found in monoids.items()}
    steps = (
        list(chunk_scans(scan.launches.steps, cost_model))
        if _is_static(kernel)
        else scan.launches.steps[:]
    )
    scan.launches.steps.clear()
    totals |= scan.affine_totals(affine, jacobian)
    steps += [*scan.launches.steps, replace(launch, kernel=scan.steps_from(totals))]
    if affine:
        redone = scan.redone_unless_finite([totals[state] for state in affine])
        steps.append(Launch(redone, launch.origins, "it runs only for a row that is not finite"))
    return steps


def _coupled(carry: Expr, jacobian: _Jacobian) -> list[Expr]:
    """`carry`, and the states that it depends on after any number of steps."""
    found = [carry]
    for state in found:
        found += [x for x in jacobian[state] if x not in found]
    return found


def _is_static(kernel: Kernel) -> bool:
    return isinstance(kernel.sequential[0].extent, Const)


class _Chunks:
    """The three phases of one scan. A *total* is a state's value after each chunk."""

    def __init__(self, launch: Launch, size: int) -> None:
        self._kernel, [self._along] = launch.kernel, launch.kernel.sequential
        self.launches = LaunchBuilder(launch.origins, "it carries a scan from chunk to chunk")
        length, self._rows = self._along.extent, row_axes(launch.kernel)
        self._count = index.ceildiv(length, size)
        self._chunk = index.variable(self._count)
        steps = index.minimum(const(size), sub(length, mul(self._chunk, size)))
        self._step = Var(next(serials), steps)
        self._position = add(mul(self._chunk, size), self._step)
        self._axes = (*self._rows, self._chunk)

    def _within(self, *roots: Expr) -> list[Expr]:
        return substitute(roots, {self._along: self._position})

    def monoid_totals(self, state: State, op: str, term: Expr) -> Node:
        own = self.launches.stored(self._axes, build.reduce(op, [self._step], *self._within(term)))
        total = build.apply(op, state.carry, build.load(own, self._axes))
        return scanned(self.launches, self._axes, [state.carry], [state.initial], [total])[0]

    def affine_totals(self, states: Sequence[State], jacobian: _Jacobian) -> dict[State, Node]:
        if not states:
            return {}
        entries = _entries(jacobian)
        # A chunk's steps as one: the states that it reaches from zero, and the entries of A.
        offsets = {x.carry: (const(0, x.carry.dtype), x.update) for x in states}
        matrix = {
            entry: (const(row is column, FLOAT64), _dot(jacobian[row], _column(entries, column)))
            for (row, column), entry in entries.items()
        }
        is_shared = not self._fold(matrix).free >= {*self._rows}  # as a gate is, by many states
        folds = (offsets, matrix) if is_shared else (offsets | matrix,)
        composed = {carry: x for fold in folds for carry, x in self._stored(fold).items()}
        yields = []
        for carry in offsets:
            row = {x: composed[entries[carry, x]] for x in _coupled(carry, jacobian)}
            offset = build.cast(composed[carry], FLOAT64)
            total = build.apply("add", _dot(row, {x: x for x in row}), offset)
            yields.append(build.cast(total, carry.dtype))
        totals = scanned(self.launches, self._axes, [*offsets], [x.initial for x in states], yields)
        return dict(zip(states, totals, strict=True))

    def _fold(self, states: _Updates) -> Fold:
        initial, yields = zip(*states.values(), strict=True)
        return Fold(self._step, (*states,), initial, tuple(self._within(*yields)))

    def _stored(self, states: _Updates) -> dict[Carry, Expr]:
        """Folds `states` over each chunk, and returns the load of each result."""
        fold = self._fold(states)
        axes = tuple(axis for axis in self._axes if axis in fold.free)
        nodes = [Temporary(tuple(map(build.extent, axes)), x.dtype) for x in states]
        results = (FoldResult(fold, n) for n in range(len(nodes)))
        self.launches.add(over(axes, *map(Store, nodes, itertools.repeat(axes), results)))
        return {x: build.load(node, axes) for x, node in zip(states, nodes, strict=True)}

    def steps_from(self, totals: dict[State, Node]) -> Kernel:
        """The scan of every chunk, from the total of the one before."""
        kernel, done = self._kernel, dict[Expr, Expr]({self._along: self._position})
        continues, follows = (index.at_least(var, 1) for var in (self._step, self._chunk))
        for state, total in totals.items():
            earlier = build.load(total, (*self._rows, sub(self._chunk, 1)), follows)
            previous = build.load(state.load.source, (*self._within(*state.load.index),), continues)
            first = build.apply("where", follows, earlier, state.initial)
            done[state.before] = build.apply("where", continues, previous, first)
        stores = kernel.with_roots(rewrite(kernel.roots, done=done)).stores
        parts = self._chunk, self._step
        axes = [x for axis in kernel.axes for x in (parts if axis is self._along else [axis])]
        return over(axes, *stores, serial=[self._step])

    def redone_unless_finite(self, totals: Sequence[Node]) -> Kernel:
        """The serial scan, of no steps in a row whose last totals are finite."""
        last = (
            build.load(total, (*self._rows, sub(self._count, 1)), index.at_least(self._count, 1))
            for total in totals
        )
        are_finite = (
            build.apply("lt", build.apply("abs", x), const(math.inf, x.dtype)) for x in last
        )
        step = index.variable(
            masked(build.apply("not", build.all_of(are_finite)), self._along.extent)
        )
        stores = self._kernel.with_roots(substitute(self._kernel.roots, {self._along: step})).stores
        return over((*self._rows, step), *stores, serial=[step])


def _entries(jacobian: _Jacobian) -> dict[tuple[Expr, Expr], Carry]:
    """A carry for each entry of A that is not zero. Independent states that decay alike share."""
    carry = functools.cache(lambda _: Carry(next(serials), FLOAT64))
    return {
        (row, column): carry(slopes[row] if slopes.keys() == {row} else (row, column))
        for row, slopes in jacobian.items()
        for column in _coupled(row, jacobian)
    }


def _column(entries: Mapping[tuple[Expr, Expr], Expr], column: Expr) -> Slopes:
    return {row: entry for (row, other), entry in entries.items() if other is column}


def _dot(left: Slopes, right: Slopes) -> Expr:
    """The dot product of two sparse vectors, in float64."""
    pairs = ((build.cast(v[x], FLOAT64) for v in (left, right)) for x in left if x in right)
    return build.combine("add", [build.apply("mul", *x) for x in pairs] or [const(0, FLOAT64)])
