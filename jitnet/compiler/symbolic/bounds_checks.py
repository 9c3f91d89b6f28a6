"""Bounds-check elimination: an index is proved in range, guarded on sizes, or checked at run time.

For example:

    x[i]       for i < len(x)    proved
    x[i]       for i < n         the trace is guarded on n <= len(x)
    x[ids[i]]                    an `Assert` at run time
"""

from __future__ import annotations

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
    While,
    serials,
    walk,
)
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite
from jitnet.compiler.symbolic.shape_env import ShapeGuards

_MOST_CASES = 8


def unproven(position: Sequence[Expr], shape: Sequence[Expr], guards: ShapeGuards) -> Expr:
    """The part of "`position` lies within `shape`" that is left to check at run time."""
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
    """Whether the bounds condition `holds` is false for some index, at the traced sizes."""
    for condition in build.conjuncts(holds):
        if condition is FALSE:
            return True
        # The lower bound is tight only if no two atoms share a variable.
        moving = [atom for atom in polynomials.atoms(condition.args[0]) if not atom.is_size]
        if all(isinstance(atom, Var) and atom.extent.is_size for atom in moving):
            least = _least_gap(condition, guards)
            if least is not None and guards.present[least] < 0:
                return True
    return False


def certain_checks(roots: Sequence[Expr], guards: ShapeGuards) -> list[Assert]:
    """The asserts under `roots` that always run: under no condition, and in no empty loop."""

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
    """Strip the asserts from `roots`. Returns the new roots, one joint condition, and its message.

    A failed assert counts unless a `where` discards the value that it feeds.
    """
    failures: dict[Expr, list[Expr]] = {}
    messages: dict[str, None] = {}

    def strip(expr: Expr, args: list[Expr]) -> Expr:
        inner = [failures.get(arg, []) for arg in expr.args]
        if isinstance(expr, Assert):
            messages[expr.message] = None
            cases = [build.apply("not", part) for part in build.conjuncts(args[0])]
            failures[expr] = _union([*inner, cases])
            return args[1]
        clean = rebuild(expr, args)
        if isinstance(clean, While) and any(inner):
            clean = _stopping(clean, inner)
            failures[expr] = [FoldResult(clean, len(clean.states) - 1)]
        elif any(inner):
            failures[expr] = _failures(expr, args, inner)
        return clean

    clean = rewrite(roots, strip, enter=lambda expr: expr.reads)
    failure = _either(_union([failures.get(root, []) for root in roots]))
    return clean, build.apply("not", failure), "; or ".join(messages)


def _failures(expr: Expr, args: list[Expr], inner: list[list[Expr]]) -> list[Expr]:
    """The conditions under which `expr` depends on a failed assert, given its arguments' own."""

    def only_if(condition: Expr, cases: list[Expr]) -> list[Expr]:
        return [build.all_of([condition, case]) for case in cases]

    match expr:
        case Apply("where"):
            otherwise = build.apply("not", args[0])
            return _union([inner[0], only_if(args[0], inner[1]), only_if(otherwise, inner[2])])
        case Apply("and" | "or" as op) if expr.dtype == BOOL:  # a sound side may decide it alone
            left, right = (x if op == "and" else build.apply("not", x) for x in args)
            right = build.apply("or", right, _either(inner[1]))
            return _union([only_if(right, inner[0]), only_if(left, inner[1])])
        case Reduce():  # each later range, like the body, is evaluated within the earlier ones
            later = ((args[:n], _either(cases)) for n, cases in enumerate(inner) if n)
            anywhere = [build.reduce("maximum", _needed(loops, x), x) for loops, x in later]
            return _union([inner[0], anywhere])
        case Fold(states=states):
            fold, failed = rebuild(expr, args), Carry(next(serials), BOOL)
            assert isinstance(fold, Fold)
            during = _either([failed, *_union(inner[len(states) + 1 :])])
            tracked = fold.with_state(failed, FALSE, during)
            return _union([*inner[: len(states) + 1], [FoldResult(tracked, len(states))]])
    return _union(inner)


def _stopping(loop: While, inner: list[list[Expr]]) -> While:
    """`loop`, with a last state that says whether an assert has failed. It then stops."""
    middle, failed = len(loop.states) + 1, Carry(next(serials), BOOL)
    before, during = (_either(_union(cases)) for cases in (inner[:middle], inner[middle:]))
    initial, yields = (
        (build.all_of([build.apply("not", failure), values[0]]), *values[1:])
        for failure, values in ((before, loop.initial), (during, loop.yields))
    )
    stops = While(loop.counter, loop.states, initial, yields)
    return stops.with_state(failed, before, _either([failed, during]))


def _needed(loops: Sequence[Expr], body: Expr) -> list[Expr]:
    """Those of `loops` that `body` or another's extent reads, or that may be empty."""
    read = body.free.union(*(build.extent(var).free for var in loops))
    return [var for var in loops if var in read or intervals.interval(build.extent(var))[0] < 1]


def _union(groups: list[list[Expr]]) -> list[Expr]:
    cases = list({case: None for group in groups for case in group if case is not FALSE})
    return cases if len(cases) <= _MOST_CASES else [_either(cases)]


def _either(cases: list[Expr]) -> Expr:
    return TRUE if TRUE in cases else build.combine("or", [FALSE, *cases])
