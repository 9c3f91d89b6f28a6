"""Solves the states of a fold that are reductions in disguise.

    t = fold(t + g(k))                             ->  t = t0 + sum(g(k))
    m = fold(max(m, s(k)))                         ->  m = max(m0, max(s(k)))
    t = fold(t * exp(m - m') + exp(s(k) - m') * v) ->  t = t0 * exp(m0 - m) + sum(exp(s(k) - m) * v)

The last is the online softmax, whose corrections telescope. Each reassociates the fold's sum.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from jitnet.compiler.analysis.attention import strip_casts
from jitnet.compiler.analysis.contraction import operands_of
from jitnet.compiler.analysis.loops import loops_in
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import (
    Apply,
    Carry,
    Const,
    Expr,
    Fold,
    FoldResult,
    Reduce,
    Var,
    While,
    const,
    serials,
    walk,
)
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.normalize.builder import freshen
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite

_REDUCTIONS = ("add", "maximum", "minimum")


class Accumulation(NamedTuple):
    """A state's final value is `initial`, combined by `op` with `term` at each step."""

    op: str
    initial: Expr
    term: Expr
    """It may read the other states."""

    def total(self, fold: Fold, term: Expr) -> Expr:
        """The final value, given the term in a form that reads no state."""
        [step], [term] = freshen([fold.counter], term)
        total = build.reduce(self.op, [step], term)
        is_neutral = self.initial is const(identity(self.op, total.dtype), total.dtype)
        return total if is_neutral else build.apply(self.op, self.initial, total)


def needed_by(fold: Fold, roots: Iterable[Expr]) -> list[int]:
    """The positions of the states that `roots` read, directly or through other states."""
    pending, found = list(roots), set[int]()
    while pending:
        free = pending.pop().free
        new = {n for n, state in enumerate(fold.states) if state in free} - found
        pending += [fold.yields[n] for n in new]
        found |= new
    return sorted(found)


def restricted(fold: Fold, positions: list[int]) -> Fold:
    """The fold of only the states at `positions`, and of the one that ends it."""
    positions = sorted({0, *positions}) if isinstance(fold, While) else positions
    states, initial, yields = (
        tuple(part[n] for n in positions) for part in (fold.states, fold.initial, fold.yields)
    )
    return type(fold)(fold.counter, states, initial, yields)  # type: ignore[arg-type]


def as_accumulation(fold: Fold, position: int) -> Accumulation | None:
    """Matches a state that only accumulates terms which do not depend on it."""
    state, initial = fold.states[position], fold.initial[position]
    match fold.yields[position]:
        case Apply(op, (first, second)) if op in _REDUCTIONS and is_float(state.dtype):
            for own, term in (first, second), (second, first):
                if own is state and position not in needed_by(fold, [term]):
                    return Accumulation(op, initial, term)
                if op == "add" and (found := _rescaled_sum(fold, position, own, term)):
                    return found
    return None


def as_reduction(fold: Fold, position: int) -> Expr | None:
    """A state's final value without the fold, if its terms read no state."""
    found = as_accumulation(fold, position)
    return found.total(fold, found.term) if found and not needed_by(fold, [found.term]) else None


def solved(root: Expr) -> Expr:
    """`root`, with `as_reduction` applied to each state that it holds for."""
    done: dict[Expr, Expr] = {}

    def enter(expr: Expr) -> bool:
        if isinstance(expr, FoldResult) and expr not in done:
            found = as_reduction(expr.fold, expr.position)
            done[expr] = within(found) if found else expr
        return expr.reads and expr not in done

    def within(expr: Expr) -> Expr:
        for _ in walk([expr], lambda part: part.args if enter(part) else ()):
            pass
        return rewrite([expr], enter=lambda part: part.reads, done=done)[0]

    return within(root)


def as_fold(reduction: Reduce) -> FoldResult:
    """`reduction` as nested folds."""
    op, dtype, (var, *inner) = reduction.op, reduction.dtype, reduction.over
    term = as_fold(Reduce(op, tuple(inner), reduction.body)) if inner else reduction.body
    state, initial = Carry(next(serials), dtype), const(identity(op, dtype), dtype)
    return FoldResult(Fold(var, (state,), (initial,), (build.apply(op, state, term),)), 0)


def serialized(root: Expr) -> Expr:
    """`root` with each float sum and product as a fold, which every kernel rounds alike."""

    def change(old: Expr, args: list[Expr]) -> Expr:
        new = rebuild(old, args)
        rounds = isinstance(new, Reduce) and new.op in ("add", "mul") and is_float(new.dtype)
        return as_fold(new) if isinstance(new, Reduce) and rounds else new

    return rewrite([root], change, enter=lambda expr: expr.reads)[0]


def compared(op: str, left: Expr, right: Expr) -> Expr:
    """A comparison in which a maximum or a minimum equals its winning term, computed again.

    A sum over a rectangle becomes a stage that both sides read. Any other one is serialized.
    """
    extremes = (x for x in map(strip_casts, (left, right)) if isinstance(x, Reduce))
    loops = (loop for x in extremes if x.op in ("maximum", "minimum") for loop in loops_in(x.body))
    if any(not (isinstance(x, Var) and x.extent.is_size) for loop in loops for x in loop.free):
        left, right = serialized(left), serialized(right)
    return build.apply(op, left, right)


def _rescaled_sum(fold: Fold, position: int, carried: Expr, term: Expr) -> Accumulation | None:
    """Matches `state * exp(m - m') + exp(s - m') * v`, where `m'` is the running maximum."""
    state, initial = fold.states[position], fold.initial[position]
    match [factor for factor in operands_of("mul", carried) if factor is not state]:
        case [Apply("exp", (Apply("sub", (Carry() as old, new)),))] if old in fold.states:
            maximum = fold.states.index(old)
        case _:
            return None
    if (
        len(operands_of("mul", carried)) != 2
        or fold.yields[maximum] is not new
        or maximum == position
    ):
        return None
    if not (isinstance(new, Apply) and new.op == "maximum" and old in new.args):
        return None
    final = FoldResult(fold, maximum)
    factors = operands_of("mul", term)
    match [factor for factor in factors if not factor.free.isdisjoint(fold.states)]:
        case [Apply("exp", (Apply("sub", (score, shift)),)) as weight] if shift is new:
            if score not in new.args or not score.free.isdisjoint(fold.states):
                return None
        case _:
            return None
    if not (isinstance(initial, Const) and initial.value == 0):
        rescaled = build.apply("mul", initial, _shifted_exp(fold.initial[maximum], final))
        initial = build.apply("where", index.at_least(fold.counter.extent, 1), rescaled, initial)
    factors = [_shifted_exp(score, final) if x is weight else x for x in factors]
    return Accumulation("add", initial, build.combine("mul", factors))


def _shifted_exp(x: Expr, shift: Expr) -> Expr:
    return build.apply("exp", build.apply("sub", x, shift))
