"""The attention schedule: a chain whose weights are a softmax, which it works out as it goes.

Powers are taken from a *level* that trails a row's greatest score. Only when that has risen far
does the level follow, and the sums so far fade.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.attention import config
from jitnet.backends.cuda.codegen.attention.mainloop import ChainWriter
from jitnet.backends.cuda.codegen.emitter import ThreadWriter
from jitnet.backends.cuda.targets import Target
from jitnet.compiler.analysis.attention import (
    LOWEST,
    ROW_MAX,
    ROW_SUM,
    Attention,
    match_back_to_back,
    split_scale,
    strip_masks,
)
from jitnet.compiler.ir.dtypes import FLOAT32, DType
from jitnet.compiler.ir.expr import ZERO, Expr, const
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

# A tile of two rows, one a query, broadcasts over the thread's pairs of scores. The level starts at
# the lowest finite number, so that a hidden score never meets another infinity.
_START = """\
peak, total = tile(f32(-inf), 2, 1), tile(f32(0), 2, 1)
level, sums = tile(f32(-3.4028234663852886e38), 2, 1), no_sums()"""
_SOFTEN = """\
peak = peaks(scores, peak)
lag = (level - peak * {before}) * {after}
risen = lag < -{slack}
if either(risen):
    fade = where(risen, rough_exp2(lag), 1.0)
    level, total, sums = where(risen, peak * {before}, level), total * fade, scaled(sums, fade)
powers = rough_exp2(fma(scores, {before}, -level) * {after})
total = total + row_sums(powers)"""
_SETTLE = """\
lag = (level - peak * {before}) * {after}
fade = where(lag < 0.0, rough_exp2(lag), 1.0)"""
_SLACK = 8.0  # doublings by which a weight may exceed one, well within the range of a half


def schedule(kernel: Kernel, target: Target) -> ThreadWriter | None:
    """The writer that holds the source; None unless this is a chain that suits blocks."""
    whole = match_back_to_back(kernel)
    if not (whole and (types := config.factor_types(whole, kernel.precision, target))):
        return None
    if isinstance(whole, Attention):
        return _AttentionWriter(kernel, whole, types, target)
    return ChainWriter(kernel, whole, types, target)


class _AttentionWriter(ChainWriter):
    hidden = LOWEST

    def __init__(
        self, kernel: Kernel, whole: Attention, types: Sequence[DType], target: Target
    ) -> None:
        self._attention = whole
        self._conditions, score = strip_masks(whole.score)
        plain, factor = split_scale(score, whole.qk.reduction)
        # A huge bias must cancel before it is scaled; plain scores can do both at once.
        self._score, self._gain = (plain, factor) if factor else (score, 1.0)
        doublings = math.log2(math.e)
        self._scales = (doublings * factor, 1.0) if factor else (1.0, doublings)
        super().__init__(kernel, whole, types, target)

    def formula(self) -> tuple[list[Expr], Expr]:
        return self._conditions, self._score

    def _fill_in(self, template: str) -> None:
        before, after = self._scales
        self.function.lines(template.format(slack=_SLACK, before=before, after=after))

    def begin(self) -> None:
        self._fill_in(_START)

    def weights(self) -> str:
        self._fill_in(_SOFTEN)
        return "powers"

    def end(self, kept: Sequence[Store]) -> None:
        """The factor may be any formula of the total, which must first fade to the true peak."""
        self._fill_in(_SETTLE)
        texts, rows = {ROW_MAX: "peak", ROW_SUM: "row_totals(total) * fade"}, self.row(2)
        states: dict[Expr, Expr] = {x: self.tile("whole", texts[x], FLOAT32, rows) for x in texts}
        [factor] = substitute([self._attention.normalizer], states)
        self.expect([factor])
        self.function.line(f"sums = normalised(sums, fade * {self.operand(factor)})")
        if kept:
            self._keep(kept, states)

    def _keep(self, stores: Sequence[Store], states: dict[Expr, Expr]) -> None:
        """Writes the statistics of each real query, by the first of the threads that share it."""
        kernel, loops = Kernel((), tuple(stores)), self.queries.loops
        kernel = kernel.with_roots(rewrite(kernel.roots, done=dict(self._attention.statistics)))
        with self.steps(const(2)) as which:
            number, pair = self.own_query(which)
            is_real = index.at_least(coalescing.vectors(loops), add(number, 1))
            writes = build.all_of([is_real, index.at_least(ZERO, pair)])
            with self.function.block(f"if {self.value(writes)}"):
                values = {**self.batch, **self.position("query", loops, number)}
                for state, both in states.items():
                    text = f"extract_row({self.value(both)}, {self.value(which)})"
                    values[state] = self.tile("own", text, FLOAT32, ZERO)
                values[ROW_MAX] = build.apply("mul", values[ROW_MAX], const(self._gain, FLOAT32))
                self.store_all(kernel.stores, values)
