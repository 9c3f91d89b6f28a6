"""Keeping reads in range: by proof, by a guard on the sizes, or by a check at run time."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import (
    FALSE,
    TRUE,
    Apply,
    Assert,
    Carry,
    Expr,
    Fold,
    FoldResult,
    Reduce,
    Var,
    serials,
    walk,
)
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite
from jitnet.compiler.symbolic.shape_env import ShapeGuards

_MOST_CASES = 8


def unproven(position: Sequence[Expr], shape: Sequence[Expr], guards: ShapeGuards) -> Expr:
    """What must still be tested at run time for `position` to lie within `shape`."""
    left = []
    for condition in build.conjuncts(build.inside(position, shape)):
        least = _least_gap(condition, guards)
        if least is None or guards.present[least] < 0:
            left.append(condition)
        else:
            guards.decide(index.at_least(least, 0))
    return build.all_of(left)


def _least_gap(condition: Expr, guards: ShapeGuards) -> Expr | None:
    def is_nonnegative(slope: Expr) -> bool:
        if slope.is_size:
            return guards.decide(index.at_least(slope, 0))
        return intervals.nonnegative(slope)

    if condition is FALSE or intervals.interval(condition.args[0])[0] == -float("inf"):
        return None
    return intervals.symbolic_bound(condition.args[0], upper=False, is_nonnegative=is_nonnegative)


def must_fail(holds: Expr, guards: ShapeGuards) -> bool:
    """Whether a range condition fails for some index, at the present sizes."""
    for condition in build.conjuncts(holds):
        if condition is FALSE:
            return True
        # The least gap is reached, and not merely a bound, where no two atoms share a variable.
        moving = [atom for atom in polynomials.atoms(condition.args[0]) if not atom.is_size]
        if all(isinstance(atom, Var) and atom.extent.is_size for atom in moving):
            least = _least_gap(condition, guards)
            if least is not None and guards.present[least] < 0:
                return True
    return False


def certain_checks(roots: Sequence[Expr], guards: ShapeGuards) -> list[Assert]:
    """The checks under `roots` that no condition or empty loop can excuse."""

    def runs(var: Var) -> bool:
        return var.extent.is_size and guards.present[var.extent] > 0

    def parts(expr: Expr) -> Sequence[Expr]:
        match expr:
            case Apply("where", (condition, _, _)):
                return (condition,)
            case Apply("and" | "or") if expr.dtype == BOOL:
                return ()
            case Reduce(over=over) if not all(map(runs, over)):
                return ()
            case Fold(counter) if not runs(counter):
                return ()
        return expr.args if expr.reads else ()

    return [expr for expr in walk(roots, parts) if isinstance(expr, Assert)]


def gather_checks(roots: Sequence[Expr]) -> tuple[list[Expr], Expr, str]:
    """`roots` without their checks, the condition that none which matters fails, and a message.

    A failed check matters unless a `where` discards what it feeds.
    """
    faults: dict[Expr, list[Expr]] = {}
    messages: dict[str, None] = {}

    def strip(expr: Expr, args: list[Expr]) -> Expr:
        inner = [faults.get(arg, []) for arg in expr.args]
        if isinstance(expr, Assert):
            messages[expr.message] = None
            cases = [build.apply("not", part) for part in build.conjuncts(args[0])]
            faults[expr] = _joined([*inner, cases])
            return args[1]
        clean = rebuild(expr, args)
        if any(inner):
            faults[expr] = _faults(expr, args, inner)
        return clean

    clean = rewrite(roots, strip, enter=lambda expr: expr.reads)
    fault = _either(_joined([faults.get(root, []) for root in roots]))
    return clean, build.apply("not", fault), "; or ".join(messages)


def _faults(expr: Expr, args: list[Expr], inner: list[list[Expr]]) -> list[Expr]:
    """The cases in which `expr` is spoilt, given those of its arguments."""

    def only_if(condition: Expr, cases: list[Expr]) -> list[Expr]:
        return [build.all_of([condition, case]) for case in cases]

    match expr:
        case Apply("where"):
            otherwise = build.apply("not", args[0])
            return _joined([inner[0], only_if(args[0], inner[1]), only_if(otherwise, inner[2])])
        case Apply("and" | "or" as op) if expr.dtype == BOOL and not all(inner):
            sound = args[0] if inner[1] else args[1]  # this side may settle the answer alone
            return only_if(sound if op == "and" else build.apply("not", sound), _joined(inner))
        case Reduce():
            anywhere = build.reduce("maximum", args[:-1], _either(inner[-1]))
            return _joined([*inner[:-1], [anywhere]])
        case Fold(states=states):
            fold, seen = rebuild(expr, args), Carry(next(serials), BOOL)
            assert isinstance(fold, Fold)
            during = _either([seen, *_joined(inner[len(states) + 1 :])])
            watched = Fold(
                fold.counter, (*states, seen), (*fold.initial, FALSE), (*fold.yields, during)
            )
            return _joined([*inner[: len(states) + 1], [FoldResult(watched, len(states))]])
    return _joined(inner)


def _joined(groups: list[list[Expr]]) -> list[Expr]:
    cases = list({case: None for group in groups for case in group if case is not FALSE})
    return cases if len(cases) <= _MOST_CASES else [_either(cases)]


def _either(cases: list[Expr]) -> Expr:
    return TRUE if TRUE in cases else functools.reduce(_or, [FALSE, *cases])


def _or(left: Expr, right: Expr) -> Expr:
    return build.apply("or", left, right)
