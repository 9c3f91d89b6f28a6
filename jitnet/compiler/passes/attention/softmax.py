"""Softmax algebra for the FlashAttention backward pass.

With dP = dO @ V.T, autodiff emits rowsum(P * dP). This module finds that sum and names it `DELTA`,
so that it can be replaced by the equal rowsum(dO * O), which needs no stored scores.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jitnet.compiler.analysis.attention import (
    EXP_SCORE,
    ROW_MAX,
    ROW_SUM,
    as_plain_gemm,
    inline_nodes,
    split_scale,
    variables_of,
)
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.loops import loops_in
from jitnet.compiler.analysis.masks import strip_masks
from jitnet.compiler.autodiff.scalar import Formula, scaled_expanded
from jitnet.compiler.ir.dtypes import FLOAT32, DType
from jitnet.compiler.ir.expr import FALSE, TRUE, Apply, Carry, Expr, Reduce, const, loads, walk
from jitnet.compiler.ir.graph import Compute, Node, source_of
from jitnet.compiler.normalize.builder import masked
from jitnet.compiler.passes.attention.factoring import factor_of
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute

DELTA = Carry(-4, FLOAT32)
"""The placeholder for rowsum(exp(score - m) * dP), FlashAttention's D before normalization."""

_DP = Carry(-5, FLOAT32)
_ROW_STATISTICS = frozenset({ROW_MAX, ROW_SUM, DELTA})


class MatchFailure(Exception):
    """The nodes around a softmax are not just attention and its gradient."""


class _Term(NamedTuple):
    """`factor * exp_score`. `factor` has placeholders for `dp` and the statistics of `row`."""

    factor: Expr
    exp_score: Expr
    dp: Expr | None
    """dP, with any dropout applied to it."""
    row: tuple[Expr, ...]


class Softmax:
    """The nodes `inside`, which lead from the GEMMs for S and dP to the GEMMs that consume them."""

    def __init__(
        self, row_max: Compute, inside: Sequence[Compute], sums: Sequence[Compute]
    ) -> None:
        assert isinstance(row_max.body, Reduce)
        self.row_max, [self.key], self.inside = row_max, row_max.body.over, inside
        self.dp_gemm: Contraction | None = None
        """dP = dO @ V.T. Like `exp_score`, it is indexed by the axes of `row_max` and by `key`."""
        self.exp_score: Expr | None = None
        self.dropout: Expr = const(1, FLOAT32)
        """The factor that each weight gets after the softmax, indexed likewise."""
        self._plain = {*inside} - {row_max, *sums}
        self._placeholders: dict[Node, Expr] = {row_max: ROW_MAX}
        for node in sums:
            self._placeholders[node] = self._summed(node)

    def row_of(self, expr: Expr) -> tuple[Expr, ...]:
        """The row whose statistics `expr` reads."""
        return self._term(expr).row

    def inlined(self, formula: Expr) -> Expr:
        """`formula`, with `ROW_MAX` and `ROW_SUM` expanded to their reductions over the scores."""
        sums: dict[Expr, Expr] = {
            state: build.load(node, self.row_max.axes)
            for node, state in self._placeholders.items()
            if state in (ROW_MAX, ROW_SUM)
        }
        return inline_nodes(substitute([formula], sums)[0], self.inside)

    def recomputed(self, weight: Expr, low: DType | None, stored: Callable[[Expr], Node]) -> Expr:
        """`weight` with no reduction over the keys: it loads the statistics that `stored` gives.

        The scores' operands are rounded to `low`, as they were when the statistics were computed.
        """
        term = self._term(weight)

        def read(formula: Expr) -> Expr:
            return build.load(stored(formula), term.row)

        score, shift = term.exp_score.args[0].args
        conditions, score = strip_masks(score)
        [qk] = loops_in(score)
        power = exponent(score, qk, shift, read)
        if any(map(_is_nan_test, walk([term.factor]))):  # a factor of zero is to clear the row
            power = masked(build.apply("lt", power, const(0, FLOAT32)), power)
        known = dict.fromkeys(conditions, TRUE) | {build.apply("not", x): FALSE for x in conditions}
        [factor] = rewrite([term.factor], done=known)
        weight = build.apply("mul", build.apply("exp2", power), _by_rows(factor, read))
        for condition in conditions:
            weight = masked(condition, weight)
        return rewrite([weight], done={_DP: term.dp or _DP, qk: _rounded(qk, low)})[0]

    def _term(self, expr: Expr) -> _Term:
        expr = inline_nodes(expr, self._plain)
        sums = [load for load in loads(expr) if load.source in self.inside]
        if len({load.args for load in sums}) != 1 or sums[0].mask is not TRUE:
            raise MatchFailure
        [expr] = rewrite([expr], done={load: self._placeholders[source_of(load)] for load in sums})
        exps = [part for part in walk([expr]) if _is_exp_score(part)]
        dps: list[Expr] = [x for x in loops_in(expr) if exps and x not in loops_in(exps[0])]
        if len(exps) != 1 or len(dps) > 1:
            raise MatchFailure
        dps = [_with_dropout(dp, expr) for dp in dps]
        states: dict[Expr, Expr] = {exps[0]: EXP_SCORE, **dict.fromkeys(dps, _DP)}
        if (factor := factor_of(EXP_SCORE, *rewrite([expr], _tested_by_row, done=states))) is None:
            raise MatchFailure
        return _Term(factor, exps[0], next(iter(dps), None), sums[0].index)

    def _summed(self, node: Compute) -> Expr:
        """A sum over the keys, in terms of the placeholders for its row."""
        reduction = node.body
        if not (
            isinstance(reduction, Reduce) and reduction.op == "add" and len(reduction.over) == 1
        ):
            raise MatchFailure
        term, [key] = self._term(reduction.body), reduction.over
        if term.row != node.axes or key.extent is not self.key.extent:
            raise MatchFailure
        here = dict(zip((*node.axes, key), (*self.row_max.axes, self.key), strict=True))
        exp_score, *dp = substitute(filter(None, (term.exp_score, term.dp)), here)
        self.exp_score = self.exp_score or exp_score
        if exp_score is self.exp_score and term.factor is const(1, FLOAT32):
            return ROW_SUM
        factor = factor_of(_DP, term.factor)
        if not (dp and factor and factor.free <= _ROW_STATISTICS and exp_score is self.exp_score):
            raise MatchFailure
        [loop] = loops_in(dp[0])
        dp_gemm = as_plain_gemm(loop, (*variables_of(self.row_max), self.key), b_axis=self.key)
        if not (dp_gemm and len(dp_gemm.k) == 1 and self.key in dp_gemm.n):
            raise MatchFailure
        dropout = _factor(loop, dp[0])
        if not dropout or (self.dp_gemm and (self.dp_gemm, self.dropout) != (dp_gemm, dropout)):
            raise MatchFailure
        self.dp_gemm, self.dropout = dp_gemm, dropout
        return scaled_expanded(factor, DELTA)


def _factor(dp: Expr, expr: Expr) -> Expr | None:
    return factor_of(_DP, *rewrite([expr], done={dp: _DP}))


def _with_dropout(dp: Expr, term: Expr) -> Expr:
    """The largest part of `term` that is `dp` times a factor which varies, and no weight."""
    parts = (x for x in walk([term]) if x.free.isdisjoint(_ROW_STATISTICS) and loops_in(x) == [dp])
    factors = ((x, _factor(dp, x)) for x in parts if x.dtype == FLOAT32)
    return [dp, *(x for x, factor in factors if factor and factor.free)][-1]


def _is_exp_score(expr: Expr) -> bool:
    match expr:
        case Apply("exp", (Apply("sub", (score, shift)),)):
            is_score = score.free.isdisjoint(_ROW_STATISTICS) and len(loops_in(score)) == 1
            return is_score and shift.free == {ROW_MAX}
    return False


def _is_nan_test(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.op == "ne" and expr.args[0] is expr.args[1]


def _tested_by_row(old: Expr, args: list[Expr]) -> Expr:
    """Tests the row's normalizer for NaN instead of each weight: all of a row are, or none."""
    new = rebuild(old, args)
    if _is_nan_test(new) and (factor := factor_of(EXP_SCORE, args[0])) and ROW_SUM in factor.free:
        return build.apply("ne", factor, factor)
    return new


def exponent(score: Expr, qk: Expr, shift: Expr, read: Callable[[Expr], Expr]) -> Expr:
    """`(score - shift) * log2(e)`. A huge bias must cancel before it is scaled."""
    log2_e, (plain, factor) = math.log2(math.e), split_scale(score, qk)
    if factor is None:
        return ((Formula(score) - Formula(read(shift))) * log2_e).expr
    offset = Formula(read((Formula(shift) * -log2_e).expr))
    return Formula(plain).fma(factor * log2_e, offset).expr


def _by_rows(expr: Expr, read: Callable[[Expr], Expr]) -> Expr:
    """`expr`, loading each part that is constant along a row, even a mere factor of dP."""
    if expr.free.isdisjoint({*_ROW_STATISTICS, _DP}):
        return expr
    if expr.dtype == FLOAT32 and expr.free <= _ROW_STATISTICS:
        return read(expr)
    if expr.free <= {*_ROW_STATISTICS, _DP} and (factor := factor_of(_DP, expr)):
        return build.apply("mul", _DP, _by_rows(factor, read))
    match new := rebuild(expr, [_by_rows(arg, read) for arg in expr.args]):
        case Apply("add", (Apply("mul", factors), other) | (other, Apply("mul", factors))):
            return build.apply("fma", *factors, other)
    return new


def _rounded(qk: Expr, low: DType | None) -> Expr:
    assert isinstance(qk, Reduce)
    if low is None:
        return qk
    factors = (build.cast(build.cast(factor, low), FLOAT32) for factor in qk.body.args)
    return build.reduce("add", qk.over, build.apply("mul", *factors))
