"""Builds a `While`, and counts its steps."""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.compiler.ir.dtypes import BOOL, INT64
from jitnet.compiler.ir.expr import (
    FALSE,
    ONE,
    ZERO,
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
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute


def while_loop(
    counter: Var,
    states: Sequence[Carry],
    initial: Sequence[Expr],
    updates: Sequence[Expr],
    condition: Expr,
) -> While:
    """The loop that takes `states` to `updates` for as long as `condition` holds of them."""
    running = Carry(next(serials), BOOL)

    def holds(values: Sequence[Expr]) -> Expr:
        return substitute([condition], dict(zip(states, values, strict=True)))[0]

    def nested(old: Expr, args: list[Expr]) -> Expr:  # an element that has stopped starts no loop
        new = rebuild(old, args)
        return build.started_if(new, running) if isinstance(new, While) else new

    steps = rewrite([holds(updates), *updates], nested, enter=lambda x: bool(x.free & {*states}))
    pairs = zip(steps, (FALSE, *states), strict=True)
    yields = tuple(build.apply("where", running, new, old) for new, old in pairs)
    return While(counter, (running, *states), (holds(initial), *initial), yields)


def steps_taken(root: Expr, counter: Var) -> Expr:
    """The most steps that the loop over `counter` takes anywhere within `root`."""
    found: dict[Expr, Expr] = {}

    def among(parts: Sequence[Expr]) -> list[Expr]:
        return [found[part] for part in parts if part in found]

    for expr in walk([root], lambda x: x.args if x.reads else ()):
        counts = among(expr.args)
        if isinstance(expr, Reduce) and counts:
            counts = [build.reduce("maximum", expr.over, build.combine("maximum", counts))]
        elif isinstance(expr, Fold) and (expr.counter is counter or among(expr.yields)):
            most = Carry(next(serials), INT64)
            update = build.combine("maximum", [most, *among(expr.yields)])
            if expr.counter is counter:
                update = build.apply("where", expr.states[0], build.apply("add", most, ONE), most)
            counted = FoldResult(expr.with_state(most, ZERO, update), len(expr.states))
            counts = [counted, *among(expr.initial)]
        if counts:
            found[expr] = build.combine("maximum", counts)
    return found.get(root, ZERO)
