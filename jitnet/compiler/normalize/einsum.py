"""Rewrites sums of products, so that they are GEMMs or take fewer multiplications.

    sum(q[i, e] * k[j, e] * v[j, d] for j, e)  ->  sum(q[i, e] * sum(k[j, e] * v[j, d] for j) for e)
    sum(q[i, e] * r[f(i, j), e] for e)         ->  t[i, f(i, j)], where t = q @ r.T
    sum(q[i, e] * (k[j, e] + r[i - j, e]) for e)  ->  one sum for k, and one for r

Each reassociates a sum.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitnet.compiler.analysis.contraction import as_contraction, operands_of
from jitnet.compiler.analysis.grouped import as_grouped
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import (
    ONE,
    TRUE,
    Apply,
    Const,
    Expr,
    Load,
    Reduce,
    Var,
    loads,
    variables,
)
from jitnet.compiler.ir.graph import source_of
from jitnet.compiler.normalize.builder import freshen, masked
from jitnet.compiler.normalize.reroll import rerolled
from jitnet.compiler.normalize.stager import Stager
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.rewriting import rewrite, substitute_where

_MIN_TERMS = 8  # of a sum, below which it is cheaper than storing its results
_MAX_UNROLLED = 128  # terms
_MIN_SAVING = 4  # the factor by which a change of order must cut the multiplications
_THIN = 64  # rows of a GEMM, below which packing its other operand dominates
_MAX_TABLE = 2.5  # its size, over the number of results; a GEMM is several times faster


def rewritten(reduction: Reduce, stager: Stager) -> Expr | None:
    """What the first rule that applies makes of a rectangular sum."""
    if reduction.op != "add" or not stager.can_stage(reduction):
        return None
    rules = _rerolled_body, _factorized, _by_key, _tabulated, _distributed
    return next(filter(None, (rule(reduction, stager) for rule in rules)), None)


def rerolled_sums(total: Expr, stager: Stager) -> Expr | None:
    """Merges the sums among the terms of `total` into one GEMM, as for the taps of a filter."""
    terms = _terms(total)
    sums = [term for term in terms if isinstance(term, Reduce) and term.op == "add"]
    if len(sums) > 1 and (gemm := rerolled(sums)) and _is_gemm(gemm, stager):
        return build.combine("add", [gemm, *(term for term in terms if term not in sums)])
    return None


def _terms(total: Expr) -> list[Expr]:
    """The terms of `total`, without the zero from which Python's `sum` starts."""
    terms = operands_of("add", total, _MAX_UNROLLED)
    return [term for term in terms if not (isinstance(term, Const) and term.value == 0)]


def _is_gemm(expr: Expr, stager: Stager) -> bool:
    return stager.can_stage(expr) and as_contraction(expr, stager.axes_of(expr)) is not None


def _rerolled_body(reduction: Reduce, stager: Stager) -> Expr | None:
    if len(terms := _terms(reduction.body)) < 2 or not (body := rerolled(terms)):
        return None
    total = build.reduce("add", reduction.over, body)
    return total if _is_gemm(total, stager) else None


def _factorized(reduction: Reduce, stager: Stager) -> Expr | None:
    """Sums first over the variables that only some factors read: a greedy step of einsum's path."""
    factors, nest = (
        operands_of("mul", reduction.body),
        {*stager.axes_of(reduction), *reduction.over},
    )

    def options() -> Iterator[tuple[int, list[Var], list[Expr], list[Expr]]]:
        for var in reduction.over:
            inner = [factor for factor in factors if var in factor.free]
            outer = [factor for factor in factors if var not in factor.free]
            summed = [x for x in reduction.over if all(x not in factor.free for factor in outer)]
            spanned = nest & {*summed}.union(*map(variables, inner))
            if inner and outer:
                yield trip_count(spanned) + trip_count(nest - {*summed}), summed, inner, outer

    best = min(options(), key=lambda option: option[0], default=None)
    if best is None or _MIN_SAVING * best[0] > trip_count(nest):
        return None
    _, summed, inner, outer = best
    partial = build.reduce("add", summed, build.combine("mul", inner))
    rest = (var for var in reduction.over if var not in summed)
    return build.reduce("add", rest, build.combine("mul", [*outer, partial]))


def _by_key(reduction: Reduce, stager: Stager) -> Expr | None:
    """Sums last over the choices of an operand, as over a token's experts, if the rest is then a
    grouped GEMM."""
    keys = [i for load in loads(reduction) for i in load.index if i.reads]
    choices = [var for var in reduction.over if any(var in key.free for key in keys)]
    inner = build.reduce("add", (x for x in reduction.over if x not in choices), reduction.body)
    if not (choices and as_grouped(inner, stager.axes_of(inner))):
        return None
    return build.reduce("add", choices, stager.stage(inner))


class _Lookup(NamedTuple):
    """`load` picks the `row` of an operand. `whole` is that load for each `choice` of the row."""

    load: Load
    row: Expr
    whole: Expr
    choice: Expr


def _lookups(reduction: Reduce) -> Iterator[_Lookup]:
    """The factors with an index that several axes share, but no summed variable."""
    over, factors = {*reduction.over}, map(build.unwidened, operands_of("mul", reduction.body))
    for load in (x for x in factors if isinstance(x, Load) and over.isdisjoint(x.mask.free)):
        shape = source_of(load).shape
        for axis, row in enumerate(load.index):
            if len(row.free) > 1 and over.isdisjoint(row.free) and shape[axis] is not ONE:
                choice = index.variable(shape[axis])
                position = (*load.index[:axis], choice, *load.index[axis + 1 :])
                whole = build.load(load.source, position, build.inside(position, shape))
                yield _Lookup(load, row, whole, choice)


def _as_lookup(reduction: Reduce, stager: Stager) -> _Lookup | None:
    """Matches a sum that would be a better GEMM over all the rows that it chooses among."""
    axes = stager.axes_of(reduction)
    for found in _lookups(reduction) if trip_count(reduction.over) >= _MIN_TERMS else ():
        [table] = rewrite([reduction], done={found.load: found.whole})
        gemm = as_contraction(reduction, axes)
        repacks = gemm and not found.row.free.isdisjoint(gemm.batch(axes))
        is_slow = not gemm or (repacks and min(map(trip_count, (gemm.m, gemm.n))) < _THIN)
        most = trip_count(axes) * (_MAX_TABLE if is_slow else 1 / _MIN_SAVING)
        if trip_count(stager.axes_of(table)) <= most and _is_gemm(table, stager):
            return None if as_grouped(reduction, axes) else found
    return None


def _tabulated(reduction: Reduce, stager: Stager) -> Expr | None:
    """Multiplies by every row of a small table and then looks up, as for relative positions."""
    if (found := _as_lookup(reduction, stager)) is None:
        return None
    load, row, whole, choice = found
    if stager.for_gradient:  # a row that nothing chooses may hold a NaN, which zero does not cancel
        whole = stager.stage(masked(_is_chosen(found, stager), whole))
    [table] = rewrite([reduction], done={load: whole})
    return substitute_where(stager.stage(table), {choice: row}, load.mask)


def _is_chosen(found: _Lookup, stager: Stager) -> Expr:
    graph, row, mask = stager.graph, found.row, found.load.mask
    choosers = [var for var in stager.axes_of(found.load) if var in row.free | mask.free]
    domain, (row, mask) = freshen(choosers, row, mask)
    none = graph.full((build.extent(found.choice),), False, BOOL)
    return build.load(graph.scatter(none, (*domain,), (row,), TRUE, mask, None), (found.choice,))


def _distributed(reduction: Reduce, stager: Stager) -> Expr | None:
    """Distributes a sum that is no GEMM over the terms of its body or a factor, if each is one."""

    def over_terms(term: Expr, others: Sequence[Expr]) -> Expr | None:
        match term:
            case Apply("add", (Const(value=0), rest)):
                return over_terms(rest, others)
            case Apply("add" | "sub" as op, (left, right)):
                parts = [over_terms(left, others), over_terms(right, others)]
                return build.apply(op, *filter(None, parts)) if all(parts) else None
        over, [term] = freshen(reduction.over, build.combine("mul", [*others, term]))
        total = build.reduce("add", over, term)
        if not isinstance(total, Reduce) or total.free != reduction.free:
            return None
        return total if _is_gemm(total, stager) or _as_lookup(total, stager) else None

    if trip_count(reduction.over) < _MIN_TERMS or _is_gemm(reduction, stager):
        return None
    factors = operands_of("mul", reduction.body)
    sums = (n for n, x in enumerate(factors) if isinstance(x, Apply) and x.op in ("add", "sub"))
    options = (over_terms(factors[n], [*factors[:n], *factors[n + 1 :]]) for n in sums)
    return next(filter(None, options), None)
