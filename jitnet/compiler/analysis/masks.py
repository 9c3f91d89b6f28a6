"""Takes attention's mask apart into conditions, and says how each varies over a block of scores."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.compiler.ir.expr import Apply, Const, Expr, Fold, Reduce, Var, const, walk
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import substitute

LOWEST = const(-math.inf, FLOAT32)

BLOCK = 64
"""The queries, and the keys, of a block that a GPU's kernel may skip."""


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that must all hold, also through a negated `or`."""
    match condition:
        case Apply("not", (Apply("or", sides),)):
            return [x for side in sides for x in conjuncts(build.apply("not", side))]
        case Apply("and", sides):
            return [x for side in sides for x in conjuncts(side)]
    return [condition]


def strip_masks(score: Expr, masked: Expr = LOWEST) -> tuple[list[Expr], Expr]:
    """Splits `score` into the conditions without which it is `masked`, and the unmasked score."""
    match score:
        case Apply("where", (visible, inner, other)) if other is masked:
            pass
        case Apply("where", (hidden, other, inner)) if other is masked:
            visible = build.apply("not", hidden)
        case Apply("add", terms) if masked is LOWEST:
            (first, left), (second, right) = map(strip_masks, terms)
            is_zero = second and isinstance(right, Const) and right.value == 0
            return first + second, left if is_zero else build.apply("add", left, right)
        case Apply("sub", (inner, other)) | Apply("mul" | "div", (inner, Const() as other)):
            is_kept = score.op == "sub" or (isinstance(other, Const) and 0 < other.value < math.inf)
            conditions, rest = strip_masks(inner) if is_kept and masked is LOWEST else ([], inner)
            return conditions, build.apply(score.op, rest, other)
        case _:
            return [], score
    if any(isinstance(part, Reduce | Fold) for part in walk([visible])):
        return [], score
    conditions, rest = strip_masks(inner, masked)
    return [*conjuncts(visible), *conditions], rest


def is_affine(condition: Expr, loops: Sequence[Var]) -> bool:
    """Whether `condition` is `gap >= 0`, for a gap with a constant stride along each of `loops`."""
    is_bound = isinstance(condition, Apply) and condition.op == "nonnegative"
    return is_bound and all(
        isinstance(polynomials.stride(condition.args[0], x), Const) for x in loops
    )


def is_blockwise(condition: Expr, loops: Sequence[Var]) -> bool:
    """Whether `condition` is the same throughout each block of `loops`."""
    places = [index.variable(const(BLOCK)) for _ in loops]
    numbers = (index.variable(index.ceildiv(var.extent, BLOCK)) for var in loops)
    values = (add(mul(number, BLOCK), place) for number, place in zip(numbers, places, strict=True))
    return substitute([condition], dict(zip(loops, values, strict=True)))[0].free.isdisjoint(places)
