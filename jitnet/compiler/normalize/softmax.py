"""Matches a softmax-weighted sum, however it is spelled.

    sum(exp(s[j] - m) * v[j] for j) / sum(exp(s[j] - m) for j)
    sum(exp(s[j] - logsumexp(s)) * v[j] for j)
    sum(exp2((s[j] - m) * c) / z * v[j] for j)

The shift `m` cancels whatever it is, so it is dropped, and gets no gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from jitnet.compiler.analysis.attention import path_from_gemm
from jitnet.compiler.analysis.loops import loops_in
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import (
    TRUE,
    Apply,
    Const,
    Expr,
    FoldResult,
    Load,
    Reduce,
    Var,
    const,
    loads,
)
from jitnet.compiler.ir.graph import Compute, Node, source_of
from jitnet.compiler.normalize import folds
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.renaming import are_equivalent
from jitnet.compiler.symbolic.rewriting import inline, substitute

_LOGARITHMS = {"exp": 1.0, "exp2": math.log(2)}  # of each function's base
_MAX_DEPTH = 10

_Terms: TypeAlias = list[tuple[float, Expr]]


class WeightedSum(NamedTuple):
    """The sum over `key` of `softmax(score) * value`."""

    key: Var
    score: Expr
    value: Expr
    if_empty: float
    """The result if there are no keys."""


class Matcher:
    """It looks through the loads of those nodes that are `is_transparent`."""

    def __init__(self, is_transparent: Callable[[Node], bool]) -> None:
        self._is_transparent = is_transparent

    def match(self, expr: Expr) -> WeightedSum | None:
        """Matches a sum, or its quotient. A softmax that is in stages already is left as it is."""
        if not (isinstance(expr, Reduce | Apply) and self._has_exp(expr, _MAX_DEPTH)):
            return None
        factors = list(self._factors(expr))
        match [x for x, power in factors if power > 0]:
            case [numerator] if isinstance(total := self._resolved(numerator), Reduce):
                if total.op == "add" and len(total.over) == 1:
                    return self._weighted(total, [x for x, power in factors if power < 0])
        return None

    def _weighted(self, total: Reduce, outer: list[Expr]) -> WeightedSum | None:
        [key], factors = total.over, list(self._factors(total.body))
        exps = [x for x, power in factors if power > 0 and key in x.free and _is_exp(x)]
        inner = [x for x, power in factors if power < 0 and key not in x.free and x.reads]
        if len(exps) != 1 or len(outer) > 1:
            return None
        terms = self._exponent(exps[0], key)
        logs = [x for c, x in terms if not outer and key not in x.free and _is_negative_log(c, x)]
        for divisor, is_log in [*((x, False) for x in outer or inner), *((x, True) for x in logs)]:
            own, rest = list(terms), list(factors)
            rest.remove((exps[0], 1))
            if is_log:
                own.remove((-1, divisor))
            elif not outer:
                rest.remove((divisor, -1))
            is_plain = not (outer or is_log or loops_in(total.body)) and all(
                abs(c) == 1 and (key in x.free or self._is_detached(x)) for c, x in own
            )
            if is_plain or not self._is_total(divisor.args[0] if is_log else divisor, own, key):
                continue
            score = _combined([x for x in own if key in x[1].free or not self._is_statistic(x[1])])
            if any(key in x.free for x, _ in rest) and _has_gemm(score):
                return WeightedSum(key, score, _product(rest), math.nan if outer else 0)
        return None

    def _has_exp(self, expr: Expr, depth: int) -> bool:
        """A cheap test, which substitutes nothing, for an exponential among the factors."""
        match expr if depth else None:
            case Load(Compute(body=body) as node) if self._is_transparent(node):
                return self._has_exp(body, depth - 1)
            case Reduce("add", (_,), body):
                return self._has_exp(body, depth - 1)
            case Apply("mul" | "div", args):
                return any(self._has_exp(arg, depth - 1) for arg in args)
        return _is_exp(expr) or isinstance(expr, FoldResult)

    def _resolved(self, expr: Expr) -> Expr:
        """The formula behind a load, or the reduction behind a fold's state."""
        match expr:
            case Load(Compute() as node, position, mask) if mask is TRUE:
                if self._is_transparent(node) and not any(i.reads for i in position):
                    return self._resolved(inline(node, position))
            case FoldResult(fold, position):
                return folds.as_reduction(fold, position) or expr
        return expr

    def _factors(self, expr: Expr, power: int = 1, depth: int = 0) -> Iterator[tuple[Expr, int]]:
        """The factors of `expr`, each with its power: 1, or -1 for a divisor."""
        is_worth_opening = isinstance(expr, Load) and (power < 0 or self._has_exp(expr, _MAX_DEPTH))
        match opened := self._resolved(expr) if is_worth_opening else expr:
            case Apply("mul" | "div" as op, (left, right)) if depth < _MAX_DEPTH:
                yield from self._factors(left, power, depth + 1)
                yield from self._factors(right, power if op == "mul" else -power, depth + 1)
            case Const(value=1):
                pass
            case _:
                yield opened if _is_exp(opened) else expr, power

    def _exponent(self, exp: Expr, key: Var) -> _Terms:
        assert isinstance(exp, Apply)
        return self._terms(exp.args[0], _LOGARITHMS[exp.op], key, _MAX_DEPTH)

    def _terms(self, expr: Expr, scale: float, key: Var, depth: int) -> _Terms:
        """`scale * expr` as a sum, split only as far as that separates the row's statistics."""
        match opened := self._resolved(expr) if depth else None:
            case Apply("add" | "sub" as op, (left, right)):
                parts = [(scale, left), (scale if op == "add" else -scale, right)]
            case Apply("mul", (x, Const(value=k)) | (Const(value=k), x)) if math.isfinite(k):
                parts = [(scale * k, x)]
            case Apply("div", (x, Const(value=k))) if k:
                parts = [(scale / k, x)]
            case Apply("log") if opened:
                return [(scale, opened)]
            case _:
                return [(scale, expr)]
        terms = [term for c, part in parts for term in self._terms(part, c, key, depth // 2)]
        is_split = any(key not in x.free and self._is_statistic(x) for _, x in terms)
        return terms if is_split else [(scale, expr)]

    def _is_statistic(self, expr: Expr) -> bool:
        """Whether a value that all keys share is computed here, and is not just an operand."""
        return bool(loops_in(expr)) or any(self._is_transparent(source_of(x)) for x in loads(expr))

    def _is_detached(self, expr: Expr, depth: int = _MAX_DEPTH) -> bool:
        """Whether no gradient reaches a reduction through `expr`, as it would a plain maximum."""
        match opened := self._resolved(expr) if depth else None:
            case Apply(op, args) if op != "stop_gradient":
                return all(self._is_detached(x, depth - 1) for x in args if is_float(x.dtype))
        return not isinstance(opened, Reduce)

    def _is_total(self, expr: Expr, terms: _Terms, key: Var) -> bool:
        """Whether `expr` is the sum over the keys of the exponential of `terms`."""
        match self._resolved(expr):
            case Reduce("add", (var,), body) if var.extent is key.extent:
                if _is_exp(exp := self._resolved(substitute([body], {var: key})[0])):
                    others = self._exponent(exp, key)
                    return len(others) == len(terms) and all(
                        any(a == b and are_equivalent(x, y) for b, y in others) for a, x in terms
                    )
        return False


def _is_exp(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.op in _LOGARITHMS


def _is_negative_log(scale: float, expr: Expr) -> bool:
    return scale == -1 and isinstance(expr, Apply) and expr.op == "log"


def _has_gemm(score: Expr) -> bool:
    """Whether the scores are dot products, and so worth tensors of their own."""
    nodes = [source_of(load) for load in loads(score)]
    bodies = (score, *(node.body for node in nodes if isinstance(node, Compute)))
    return any(map(loops_in, bodies)) or any(map(path_from_gemm, nodes))


def _combined(terms: _Terms) -> Expr:
    return build.combine("add", (build.apply("mul", x, const(c, x.dtype)) for c, x in terms))


def _product(factors: list[tuple[Expr, int]]) -> Expr:
    terms = (x if power > 0 else build.apply("div", const(1, x.dtype), x) for x, power in factors)
    return build.combine("mul", terms)
