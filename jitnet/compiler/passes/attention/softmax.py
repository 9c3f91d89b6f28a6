"""The formulas that follow a softmax, in terms of its powers and of a few numbers for each row.

A derived gradient multiplies each power by its *slope*, the product of the output's gradient with
a value, and sums that along the keys. The same sum is the output's gradient times the output.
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
    loops_in,
    split_scale,
    strip_masks,
    variables_of,
)
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.autodiff.builder import masked
from jitnet.compiler.autodiff.scalar import Formula, scaled_expanded
from jitnet.compiler.ir.dtypes import FLOAT32, DType
from jitnet.compiler.ir.expr import TRUE, Apply, Carry, Expr, Reduce, const, loads, walk
from jitnet.compiler.ir.graph import Compute, Node, source_of
from jitnet.compiler.passes.attention.factoring import factor_of
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute

SLOPES = Carry(-4, FLOAT32)
"""A row's sum of each power times its slope."""

_SLOPE = Carry(-5, FLOAT32)
_OF_A_ROW = frozenset({ROW_MAX, ROW_SUM, SLOPES})


class Unlike(Exception):
    """The nodes around a softmax do more than attention and its gradients do."""


class _Term(NamedTuple):
    """`factor` times `power`. In `factor`, states stand for `slope` and for the sums of `row`."""

    factor: Expr
    power: Expr
    slope: Expr | None
    row: tuple[Expr, ...]


class Softmax:
    """The nodes `inside`, which lead from the products of scores and slopes to other products."""

    def __init__(self, peak: Compute, inside: Sequence[Compute], sums: Sequence[Compute]) -> None:
        assert isinstance(peak.body, Reduce)
        self.peak, [self.key], self.inside = peak, peak.body.over, inside
        self.slopes: Contraction | None = None
        """Their product, at the axes of `peak` and at `key`, as is `power`."""
        self.power: Expr | None = None
        self._plain = {*inside} - {peak, *sums}
        self._meanings: dict[Node, Expr] = {peak: ROW_MAX}
        for node in sums:
            self._meanings[node] = self._summed(node)

    def row_of(self, expr: Expr) -> tuple[Expr, ...]:
        """The row whose statistics `expr` reads."""
        return self._term(expr).row

    def spelled_out(self, formula: Expr) -> Expr:
        """A formula of `ROW_MAX` and `ROW_SUM` as loops over the scores, at the axes of `peak`."""
        sums: dict[Expr, Expr] = {
            state: build.load(node, self.peak.axes)
            for node, state in self._meanings.items()
            if state in (ROW_MAX, ROW_SUM)
        }
        return inline_nodes(substitute([formula], sums)[0], self.inside)

    def recomputed(self, weight: Expr, half: DType | None, stored: Callable[[Expr], Node]) -> Expr:
        """`weight` with no sums along the keys. `stored` gives a node for a formula of a row.

        Its scores come from factors that are rounded to `half`, as those of the statistics did.
        """
        term = self._term(weight)

        def read(formula: Expr) -> Expr:
            return build.load(stored(formula), term.row)

        score, shift = term.power.args[0].args
        conditions, score = strip_masks(score)
        [dot] = loops_in(score)
        exponent = _exponent(score, dot, shift, read)
        if any(map(_is_nan_test, walk([term.factor]))):  # a factor of zero is to clear the row
            exponent = masked(build.apply("lt", exponent, const(0, FLOAT32)), exponent)
        [factor] = rewrite([term.factor], done=dict.fromkeys(conditions, TRUE))
        weight = build.apply("mul", build.apply("exp2", exponent), _by_rows(factor, read))
        for condition in conditions:
            weight = masked(condition, weight)
        return rewrite([weight], done={_SLOPE: term.slope or _SLOPE, dot: _rounded(dot, half)})[0]

    def _term(self, expr: Expr) -> _Term:
        expr = inline_nodes(expr, self._plain)
        sums = [load for load in loads(expr) if load.source in self.inside]
        if len({load.args for load in sums}) != 1 or sums[0].mask is not TRUE:
            raise Unlike
        [expr] = rewrite([expr], done={load: self._meanings[source_of(load)] for load in sums})
        powers = [part for part in walk([expr]) if _is_power(part)]
        slopes = [loop for loop in loops_in(expr) if powers and loop not in loops_in(powers[0])]
        if len(powers) != 1 or len(slopes) > 1:
            raise Unlike
        states: dict[Expr, Expr] = {powers[0]: EXP_SCORE, **dict.fromkeys(slopes, _SLOPE)}
        if (factor := factor_of(EXP_SCORE, *rewrite([expr], _tested_by_row, done=states))) is None:
            raise Unlike
        return _Term(factor, powers[0], next(iter(slopes), None), sums[0].index)

    def _summed(self, node: Compute) -> Expr:
        """A sum along the keys, as a formula of its row."""
        total = node.body
        if not (isinstance(total, Reduce) and total.op == "add" and len(total.over) == 1):
            raise Unlike
        term, [key] = self._term(total.body), total.over
        if term.row != node.axes or key.extent is not self.key.extent:
            raise Unlike
        here = dict(zip((*node.axes, key), (*self.peak.axes, self.key), strict=True))
        power, *slope = substitute(filter(None, (term.power, term.slope)), here)
        self.power = self.power or power
        if power is self.power and term.factor is const(1, FLOAT32):
            return ROW_SUM
        factor = factor_of(_SLOPE, term.factor)
        if not (slope and factor and factor.free <= _OF_A_ROW and power is self.power):
            raise Unlike
        slopes = as_plain_gemm(slope[0], (*variables_of(self.peak), self.key), left=self.key)
        if not (slopes and len(slopes.k) == 1 and self.key in slopes.n):
            raise Unlike
        if self.slopes not in (None, slopes):
            raise Unlike
        self.slopes = slopes
        return scaled_expanded(factor, SLOPES)


def _is_power(expr: Expr) -> bool:
    match expr:
        case Apply("exp", (Apply("sub", (score, shift)),)):
            is_score = score.free.isdisjoint(_OF_A_ROW) and len(loops_in(score)) == 1
            return is_score and shift.free == {ROW_MAX}
    return False


def _is_nan_test(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.op == "ne" and expr.args[0] is expr.args[1]


def _tested_by_row(old: Expr, args: list[Expr]) -> Expr:
    """NaN fills a whole row of weights or none, so their factor tells."""
    new = rebuild(old, args)
    if _is_nan_test(new) and (factor := factor_of(EXP_SCORE, args[0])) and ROW_SUM in factor.free:
        return build.apply("ne", factor, factor)
    return new


def _exponent(score: Expr, dot: Expr, shift: Expr, read: Callable[[Expr], Expr]) -> Expr:
    """`score - shift` in doublings. A huge bias must cancel before it is scaled."""
    doublings, (plain, factor) = math.log2(math.e), split_scale(score, dot)
    if factor is None:
        return ((Formula(score) - Formula(read(shift))) * doublings).expr
    level = Formula(read((Formula(shift) * -doublings).expr))
    return Formula(plain).fma(factor * doublings, level).expr


def _by_rows(expr: Expr, read: Callable[[Expr], Expr]) -> Expr:
    """`expr`, reading all that is the same along a row, be it only a factor of the slope."""
    if expr.free.isdisjoint({*_OF_A_ROW, _SLOPE}):
        return expr
    if expr.dtype == FLOAT32 and expr.free <= _OF_A_ROW:
        return read(expr)
    if expr.free <= {*_OF_A_ROW, _SLOPE} and (factor := factor_of(_SLOPE, expr)):
        return build.apply("mul", _SLOPE, _by_rows(factor, read))
    match new := rebuild(expr, [_by_rows(arg, read) for arg in expr.args]):
        case Apply("add", (Apply("mul", factors), other) | (other, Apply("mul", factors))):
            return build.apply("fma", *factors, other)
    return new


def _rounded(dot: Expr, half: DType | None) -> Expr:
    assert isinstance(dot, Reduce)
    if half is None:
        return dot
    factors = (build.cast(build.cast(factor, half), FLOAT32) for factor in dot.body.args)
    return build.reduce("add", dot.over, build.apply("mul", *factors))
