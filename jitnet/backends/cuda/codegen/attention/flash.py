"""The FlashAttention forward kernel: online softmax with lazy rescaling.

Exponentials use a stale row maximum. It is updated, and the accumulators and the row sum `l`
rescaled by `alpha`, only when the true maximum exceeds it by more than `_MAX_GAP`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.attention.config import FlashConfig
from jitnet.backends.cuda.codegen.attention.mainloop import MainloopEmitter
from jitnet.backends.cuda.codegen.attention.select import choose
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.targets import Target
from jitnet.compiler.analysis.attention import (
    EXP_SCORE,
    ROW_MAX,
    ROW_SUM,
    Attention,
    BackToBackGemm,
    split_scale,
)
from jitnet.compiler.analysis.masks import LOWEST, strip_masks
from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.compiler.ir.expr import ZERO, Expr, const
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

# The statistics have a row for each of the thread's queries. The stale maximum starts at the
# lowest finite number, so that a masked score never gives inf - inf.
_PROLOGUE = """\
true_max, l = tile(f32(-inf), {rows}, 1), tile(f32(0), {rows}, 1)
stale_max, acc = tile(f32(-3.4028234663852886e38), {rows}, 1), zero_acc()"""
_ONLINE_SOFTMAX = """\
true_max = row_max(scores, true_max)
gap = (stale_max - true_max * {before}) * {after}
grew = gap < -{threshold}
if any_row(grew):
    alpha = where(grew, approx_exp2(gap), 1.0)
    stale_max, l, acc = where(grew, true_max * {before}, stale_max), l * alpha, rescale(acc, alpha)
p = approx_exp2(fma(scores, {before}, -stale_max) * {after})
l = l + partial_row_sum(p)"""
_FINAL_RESCALE = """\
gap = (stale_max - true_max * {before}) * {after}
alpha = where(gap < 0.0, approx_exp2(gap), 1.0)"""
_MAX_GAP = 8.0  # in log2, so P stays below 256, well within the range of float16


def configure(kernel: Kernel, match: BackToBackGemm, target: Target) -> Kernel:
    """Records the kernel's `tiles`, if the target supports its types and head sizes."""
    config = choose(match, kernel.precision, target)
    return replace(kernel, tiles=config) if config else kernel


def schedule(
    kernel: Kernel, match: BackToBackGemm, config: FlashConfig, target: Target
) -> CudaEmitter:
    """Emits attention, or a GEMM of its backward pass."""
    if isinstance(match, Attention):
        return _FlashEmitter(kernel, match, config, target)
    return MainloopEmitter(kernel, match, config, target)


class _FlashEmitter(MainloopEmitter):
    masked = LOWEST

    def __init__(
        self, kernel: Kernel, match: Attention, config: FlashConfig, target: Target
    ) -> None:
        self._attention = match
        self._conditions, score = strip_masks(match.score)
        plain, scale = split_scale(score, match.qk.reduction)
        self._score, self._gain = (plain, scale) if scale else (score, 1.0)
        # A huge score must cancel before it is scaled. Plain 16-bit ones can do both at once.
        factor = math.log2(math.e) * self._gain
        self._scales = (factor, 1.0) if scale and config.dtype != "f32" else (1.0, factor)
        self._drops_keys = match.pv.k[0] in match.dropout.free
        if not self._drops_keys:  # what all keys get after the softmax joins the epilogue
            [result] = substitute([match.dropout], {EXP_SCORE: match.pv.reduction})
            kernel = kernel.with_roots(rewrite(kernel.roots, done={match.pv.reduction: result}))
        super().__init__(kernel, match, config, target)

    def formula(self) -> tuple[list[Expr], Expr]:
        return self._conditions, self._score

    def _emit_template(self, template: str) -> None:
        before, after = self._scales
        fields = {"threshold": _MAX_GAP, "rows": self._config.own_queries}
        self.function.lines(template.format(before=before, after=after, **fields))

    def prologue(self) -> None:
        self._emit_template(_PROLOGUE)

    def weights(self, values: dict[Expr, Expr]) -> str:
        self._emit_template(_ONLINE_SOFTMAX)
        if not self._drops_keys:
            return "p"
        [key] = self._attention.pv.k
        last = index.minimum(values[key], sub(key.extent, 1))  # P is zero beyond it
        values = values | {key: last, EXP_SCORE: self.tile(None, "p", FLOAT32, values[key])}
        self.expect(dropped := substitute([self._attention.dropout], values))
        return self.function.assign("kept", self.value(*dropped))

    def finalize(self, statistics: Sequence[Store]) -> None:
        """Rescales to the true maximum, and then applies the normalizer, any formula of `l`."""
        self._emit_template(_FINAL_RESCALE)
        rows = self.row(self._config.own_queries)
        states: dict[Expr, Expr] = {ROW_MAX: self.tile(None, "true_max", FLOAT32, rows)}
        states[ROW_SUM] = self.tile("stat", "row_sum(l) * alpha", FLOAT32, rows)
        [scale] = substitute([self._attention.normalizer], states)
        self.expect([scale])
        self.function.line(f"acc = normalize(acc, alpha * {self.operand(scale)})")
        if statistics:
            self._store_statistics(statistics, states)

    def _store_statistics(self, stores: Sequence[Store], states: dict[Expr, Expr]) -> None:
        """Stores the softmax statistics of each query in bounds, from its quad's first thread."""
        kernel, loops = Kernel((), tuple(stores)), self.queries.loops
        kernel = kernel.with_roots(rewrite(kernel.roots, done=dict(self._attention.statistics)))
        with self.steps(const(self._config.own_queries)) as which:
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
