"""Restricts the gradient of a maximum or minimum to the terms that win.

    min(f(i, j) for j < n)    has the gradient of    mean(f(i, j) for first <= j <= last if it ties)

One pass finds the first and the last winner. Without ties, the ragged range has a single term.
"""

from __future__ import annotations

from collections.abc import Callable

from jitnet.compiler.analysis.loops import loops_in, trip_count
from jitnet.compiler.ir.dtypes import INT32, INT64
from jitnet.compiler.ir.expr import (
    Carry,
    Expr,
    Fold,
    FoldResult,
    Reduce,
    Var,
    const,
    loads,
    serials,
)
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.normalize.builder import masked
from jitnet.compiler.symbolic import build, index, intervals
from jitnet.compiler.symbolic.polynomials import add, product, sub
from jitnet.compiler.symbolic.rewriting import substitute

_MIN_TERMS = 32


def is_worthwhile(reduction: Reduce) -> bool:
    """Whether it is a long maximum or minimum over pairs, so each operand serves many terms."""
    is_long = reduction.op in ("maximum", "minimum") and trip_count(reduction.over) >= _MIN_TERMS
    has_terms = all(intervals.nonnegative(sub(var.extent, 1)) for var in reduction.over)
    # The VJP of a fold or a product would need a bound on the number of ties.
    is_plain = all(isinstance(x, Reduce) and x.op != "mul" for x in loops_in(reduction))
    return (
        is_long
        and has_terms
        and is_plain
        and not any(load.free >= reduction.body.free for load in loads(reduction))
    )


def surrogate(reduction: Reduce, dense: Expr, stage: Callable[[Expr], Expr]) -> Expr:
    """The mean of the winning terms.

    `dense` is the reduction's body as the forward pass computes it, and `stage` makes a node.
    """
    lengths = [var.extent for var in reduction.over]

    def at(body: Expr, position: Expr) -> Expr:
        values = index.unravel(position, lengths)
        return substitute([body], dict(zip(reduction.over, values, strict=True)))[0]

    def clamped(position: Expr) -> Expr:  # which shows the compiler that it is in range
        position = build.apply("minimum", position, sub(step.extent, 1))
        return build.apply("maximum", position, const(0))

    step = Var(next(serials), product(lengths))
    ends = stage(_first_and_last(reduction.op, step, at(dense, step)))
    high = build.apply("shr", ends, const(32))
    first, count = clamped(high), sub(build.apply("and", ends, const(2**32 - 1)), high)

    def over_ties(term: Callable[[Expr], Expr]) -> Expr:
        position = clamped(add(first, tie := index.variable(count)))
        ties = build.apply("eq", at(dense, position), at(dense, first))
        return build.reduce("add", [tie], masked(ties, term(position)))

    ties = build.apply("stop_gradient", over_ties(lambda _: const(1, reduction.dtype)))
    return build.apply("div", stage(over_ties(lambda j: at(reduction.body, j))), stage(ties))


def _first_and_last(op: str, step: Var, term: Expr) -> Expr:
    """The range from the first winner to the last, in the halves of an int64. NaN has none."""
    best, first, last = (Carry(next(serials), dtype) for dtype in (term.dtype, INT32, INT32))
    pair, here = (best, term) if op == "maximum" else (term, best), build.cast(step, INT32)
    yields = (
        build.apply(op, best, term),
        build.apply("where", build.apply("lt", *pair), here, first),
        build.apply("where", build.apply("le", *pair), here, last),
    )
    initial = const(identity(op, term.dtype), term.dtype), const(0, INT32), const(0, INT32)
    fold = Fold(step, (best, first, last), initial, yields)
    high, low = (build.cast(FoldResult(fold, n), INT64) for n in (1, 2))
    low = masked(build.apply("eq", *[FoldResult(fold, 0)] * 2), build.apply("add", low, const(1)))
    return build.apply("or", build.apply("shl", high, const(32)), low)
