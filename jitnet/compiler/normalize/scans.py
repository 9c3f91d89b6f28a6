"""Turns the states of a fold into a scan, which keeps the value of each at every step."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jitnet.compiler.analysis.loops import is_costly
from jitnet.compiler.ir.expr import ZERO, Apply, Expr, Fold, While, walk
from jitnet.compiler.ir.graph import Scan
from jitnet.compiler.normalize import folds, ragged
from jitnet.compiler.normalize.builder import freshen
from jitnet.compiler.normalize.stager import NO_BOUND, Stager
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.polynomials import add, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.errors import GradientError

_LANES = 16
_UNCOUNTED = (
    "jl.while_loop has a gradient only outside jl.scan and jl.loop, and only if what needs the "
    "gradient was an operand or was read before it; otherwise use jl.fold with jl.where"
)


class _Scanned(NamedTuple):
    scan: Scan
    fold: Fold
    """The part of the fold that it computes."""
    first: Expr
    """The scan's step at the fold's first."""


class Scans:
    """The scans for one node's folds. `split` outlines the loops of an expression."""

    def __init__(self, stager: Stager, split: Callable[[Expr], Expr]) -> None:
        self._stager, self._split = stager, split
        self._scans: dict[Fold, _Scanned] = {}

    def final(self, fold: Fold, position: int) -> Expr:
        """A state after the last step."""
        scan, own, _ = self._scan(fold, folds.needed_by(fold, [fold.states[position]]))
        return self._state_before(scan, own.states.index(fold.states[position]), scan.shape[0])

    def with_prefixes(self, fold: Fold, term: Expr) -> Expr:
        """`term`, reading the states that it needs from a scan."""
        if not (needed := folds.needed_by(fold, [term])):
            return term
        scan, own, first = self._scan(fold, needed)
        step = add(fold.counter, first)
        prefixes: dict[Expr, Expr] = {
            state: self._state_before(scan, n, step) for n, state in enumerate(own.states)
        }
        return substitute([self._with_staged_inputs(term)], prefixes)[0]

    def _with_staged_inputs(self, root: Expr) -> Expr:
        """Stages each costly function that reads no state, so the scan and its reader share it."""

        def is_input(part: Expr) -> bool:
            return is_costly(part) and self._stager.can_stage(part)

        parts = walk([root], lambda x: x.args if isinstance(x, Apply) and not is_input(x) else ())
        done = {x: self._stager.stage(self._split(x)) for x in parts if is_input(x)}
        return rewrite([root], enter=lambda x: x.reads, done=done)[0]

    def _scan(self, fold: Fold, positions: list[int]) -> _Scanned:
        own = folds.restricted(fold, positions)
        if own in self._scans:
            return self._scans[own]
        if isinstance(own, While) and not own.is_bounded:
            raise GradientError(_UNCOUNTED)
        updates = [self._with_staged_inputs(x) for x in own.yields]
        padded = ragged.pad(own.counter, updates, stays_inside=self._stager.is_checked)
        if padded is None:
            raise GradientError(NO_BOUND)
        inside = build.asserted(padded.covers, padded.inside, NO_BOUND)
        yields = (
            build.apply("where", inside, self._stager.speculated(new, padded), old)
            for new, old in zip(updates, own.states, strict=True)
        )
        [step], steps = freshen(padded.over or [ZERO], *map(self._split, yields))
        # Short axes go first, so that the last one fills a vector.
        axes = sorted(
            self._stager.axes_of(own), key=lambda axis: min(estimate(axis.extent), _LANES)
        )
        initial = tuple(map(self._split, own.initial))
        scan = self._stager.graph.scan((step, *axes), 0, own.states, initial, tuple(steps))
        first = sub(add(*padded.over), padded.values[own.counter])
        return self._scans.setdefault(own, _Scanned(scan, own, first))

    def _state_before(self, scan: Scan, position: int, step: Expr) -> Expr:
        previous, states = sub(step, 1), self._stager.graph.state(scan, position)
        has_run = build.inside([previous], scan.shape[:1])
        state = build.load(states, (previous, *scan.axes[1:]), has_run)
        return build.apply("where", has_run, state, scan.initial[position])
