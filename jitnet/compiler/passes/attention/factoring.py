"""Factoring: divides an expression by a placeholder that it is linear in, as a VJP's terms are."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from jitnet.compiler.analysis.attention import strip_casts
from jitnet.compiler.autodiff.scalar import scaled_expanded
from jitnet.compiler.ir.expr import FALSE, TRUE, Apply, Carry, Const, Expr, const, walk
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rewrite

_MAX_CASES = 3  # conditions


def factor_of(x: Carry, expr: Expr) -> Expr | None:
    """Returns `expr / x`, if `expr` is linear in `x` apart from rounding."""
    match expr := strip_casts(expr):
        case Carry() if expr is x:
            return const(1, x.dtype)
        case Const(value=0):
            return const(0, x.dtype)
        case Apply(
            "where", (Apply("ne", (cotangent, Const(value=0))), Apply("mul", pair), Const(value=0))
        ) if cotangent is pair[0]:
            found = _in_one(x, pair)
            return scaled_expanded(*found) if found else None
        case Apply("where", (condition, *choices)) if x not in condition.free:
            found = _in_all(x, choices)
            return build.apply("where", condition, *found) if found else None
        case Apply("add" | "sub" | "neg" as op, terms) if found := _in_all(x, terms):
            return build.apply(op, *found)
        case Apply("mul" | "div" as op, pair) if op == "mul" or x not in pair[1].free:
            return build.apply(op, *found) if (found := _in_one(x, pair)) else None
    return None


def are_equal_by_cases(left: Expr, right: Expr) -> bool:
    """Whether two factors simplify alike, whichever way the selects of `left` go."""
    selects = (x for x in walk([left]) if isinstance(x, Apply) and x.op == "where")
    conditions = list(dict.fromkeys(x.args[0] for x in selects if x.args[0].free))[:_MAX_CASES]
    cases = itertools.product((TRUE, FALSE), repeat=len(conditions))
    pairs = (rewrite([left, right], done=dict(zip(conditions, x, strict=True))) for x in cases)
    return all(first is second for first, second in pairs)


def _in_all(x: Carry, terms: Sequence[Expr]) -> list[Expr]:
    """`terms`, each divided by `x`; or nothing."""
    found = [factor for term in terms if (factor := factor_of(x, term))]
    return found if len(found) == len(terms) else []


def _in_one(x: Carry, factors: Sequence[Expr]) -> list[Expr]:
    """`factors`, with the only one that depends on `x` divided by it; or nothing."""
    match [factor for factor in factors if x in factor.free]:
        case [only] if rest := factor_of(x, only):
            return [rest if factor is only else factor for factor in factors]
    return []
