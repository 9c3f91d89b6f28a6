"""Fused attention on the CPU: one panel of queries at a time, whose scores stay in cache.

Each query has a lane, so the two GEMMs are S.T = K @ Q.T and O.T = V.T @ P.T. K and V are then
A operands, the softmax never reduces across lanes, and P.T is already packed as a B panel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from jitnet.backends.codegen.vectorization import can_vectorize
from jitnet.backends.cpu.codegen import vectorize
from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.backends.cpu.codegen.gemm import tilings
from jitnet.backends.cpu.codegen.tasks import Grid
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis.attention import EXP_SCORE, ROW_MAX, ROW_SUM, Attention
from jitnet.compiler.analysis.masks import is_affine, strip_masks
from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.compiler.ir.expr import ONE, TRUE, ZERO, Expr, Load, Reduce, Var, const, loads, serials
from jitnet.compiler.ir.kernel import Buffer, Kernel, Store
from jitnet.compiler.passes.mixed_precision import by_reciprocal
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, product
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.symbolic.shape_env import estimate

_QUERIES, _SCORES, _VALUES = (Buffer(-number, FLOAT32) for number in (1, 2, 3))
_STRIP = 8  # columns of V

# Keys go two at a time, so a -inf row pads the scores. `running_max` ignores NaN, so the
# last line copies any NaN from the row sum into the row max.
_SOFTMAX = """\
store({scores}, {first} + {keys} * {width}, f32(-inf), {width})
base, row_sum = where(row_max == -inf, 0.0, row_max), tile(f32(0), 1, {width})
for chunk in range(0, {keys}, 1024):
    part = tile(f32(0), 1, {width})
    for key in range(chunk, minimum(chunk + 1024, {keys}), 2):
        pair = at({scores}, {first} + row_iota(key, 2) * {width})
        weights = softmax_exp(load(pair, 0, {width}) - base)
        store(pair, 0, weights, {width})
        part = running_sum(part, weights)
    row_sum = row_sum + part
row_max = row_max + 0.0 * row_sum"""


class AttentionConfig(NamedTuple):
    """The query axis to vectorize, and the registers that a panel of queries takes."""

    attention: Attention
    query: Var
    vectors: int


def choose(kernel: Kernel, attention: Attention, target: Target) -> AttentionConfig | None:
    """Takes the longest query axis that can be vectorized, if there is one."""
    options = [axis for axis in attention.queries if can_vectorize(kernel, axis)]
    if (query := max(options, key=lambda axis: estimate(axis.extent), default=None)) is None:
        return None
    vectors = tilings.vectors_for(query.extent, target.lanes(4), target)
    return AttentionConfig(attention, query, vectors)


def schedule(kernel: Kernel, config: AttentionConfig, target: Target) -> tuple[CpuEmitter, Grid]:
    """Emits the kernel, and returns the emitter and the task grid."""
    emitter = _AttentionEmitter(kernel, config, target)
    return emitter, emitter.grid(_length([*kernel.axes, *config.attention.pv.k]))


def _length(axes: Sequence[Var]) -> Expr:
    return product(axis.extent for axis in axes)


def _flat(axes: Sequence[Expr]) -> Expr:
    return index.offset(axes, index.strides([*map(build.extent, axes)]))


class _AttentionEmitter(CpuEmitter):
    chunks = tilings.CHUNKS

    def __init__(self, kernel: Kernel, config: AttentionConfig, target: Target) -> None:
        super().__init__(kernel, [], target)
        attention, query, self._vectors = config
        self._attention, self._query, [self._key] = attention, query, attention.pv.k
        self._width = self._vectors * target.lanes(4)
        outer = [axis for axis in kernel.axes if axis not in (query, *attention.pv.n)]
        with ExitStack() as nest:
            for rank, axis in enumerate(outer):
                nest.enter_context(self.over(axis, "i", rank=rank))
            values = self._copy_values()
            self._first = nest.enter_context(self.over(query, "q", self._width, len(outer)))
            seen = Var(next(serials), self._keys_seen())
            self._emit_qk(self._copy_queries(), seen)
            self._softmax(seen)
            if attention.has_dropout:
                self._drop_out(seen)
            self._emit_pv(kernel, values, seen)

    def _copy(self, x: Expr, load: Load, axes: Sequence[Var], width: int = 1) -> Load:
        self.expect([x])
        with ExitStack() as nest:
            for axis in axes:
                if axis is axes[-1] and vectorize.can_transpose(loads(x), self._query, axis):
                    nest.enter_context(self.row_loop(axis, "k", vectorize.SQUARE))
                else:
                    nest.enter_context(self.over(axis, "k", width if axis is axes[-1] else 1))
            self.store(Store(load.source, load.index, x))
        return load

    def _copy_values(self) -> Expr:
        """Packs V in strips of a few columns, so that each tile reads its strip sequentially."""
        pv, key = self._attention.pv, self._key
        *outer, column = pv.n
        width = const(math.gcd(*polynomials.terms(column.extent).values(), _STRIP))
        strip, lane = map(index.variable, (index.floordiv(column.extent, width), width))
        size = _length([key, *pv.n])
        self.pointers[_VALUES] = self.function.temporary("values", FLOAT32, size)
        [value] = substitute([pv.b], {column: add(mul(strip, width), lane)})
        load = Load(_VALUES, (_flat([*outer, strip, key, lane]),), TRUE)
        axes = [axis for axis in (key, *outer, strip, lane) if isinstance(axis, Var)]
        self._copy(value, load, axes, estimate(width))
        parts = index.floordiv(column, width), index.mod(column, width)
        return substitute([load], dict(zip((strip, lane), parts, strict=True)))[0]

    def _copy_queries(self) -> Load:
        qk = self._attention.qk
        self.panel(_QUERIES, "queries", mul(_length(qk.k), self._width), self._first)
        load = self._in_panel(_QUERIES, _flat(qk.k))
        return self._copy(qk.a, load, qk.k)

    def _in_panel(self, panel: Buffer, step: Expr) -> Load:
        return Load(panel, (add(mul(step, self._width), self._query),), TRUE)

    def _keys_seen(self) -> Expr:
        """The number of keys that the panel needs: under a causal mask, those of its last query."""
        query, key, count = self._query, self._key, self._key.extent
        start = self.bound(self._first, query.extent)
        for gap in (x.args[0] for x in strip_masks(self._attention.score)[0] if is_affine(x, [])):
            if (polynomials.stride(gap, query), polynomials.stride(gap, key)) == (ONE, const(-1)):
                [limit] = substitute([gap], {query: add(start, self._width), key: ZERO})
                count = index.minimum(count, index.maximum(limit, ONE))
        return count

    def _height(self, length: Expr) -> int:
        return tilings.rows_for(length, self._vectors, self._target)

    def _emit_qk(self, queries: Load, seen: Var) -> None:
        qk, line = self._attention.qk, self.function.line
        dot = Reduce("add", qk.k, build.apply("mul", qk.b, queries))
        formula = rewrite([self._attention.score], by_reciprocal, done={qk.reduction: dot})
        [score] = substitute(formula, {self._key: seen})
        self.expect([score, score])
        self.panel(_SCORES, "scores", mul(add(self._key.extent, 1), self._width), self._first)
        line(f"row_max = tile(f32(-inf), 1, {self._width})")
        with self.row_loop(seen, "n", self._height(self._key.extent)):
            self.store(Store(_SCORES, self._in_panel(_SCORES, seen).index, score))
            line(f"row_max = running_max(row_max, {self.value(score)})")

    def _softmax(self, seen: Var) -> None:
        """Replaces the scores by exp(score - max), and binds each query's row max and row sum."""
        names = {"scores": self.pointers[_SCORES], "keys": self.operand(seen.extent)}
        self.function.lines(_SOFTMAX.format(first=self._first, width=self._width, **names))
        block = self.function.blocks[-1]
        block.bound |= {ROW_MAX, ROW_SUM}
        block.values |= {ROW_MAX: "row_max", ROW_SUM: "row_sum"}
        block.lanes |= dict.fromkeys((ROW_MAX, ROW_SUM), block.lanes[self._query])

    def _normalized(self, x: Expr) -> Expr:
        scale, zero = self._attention.normalizer, const(0, FLOAT32)
        is_cleared = build.apply("eq", scale, zero)  # its weights may have been NaN
        return build.apply("where", is_cleared, zero, build.apply("mul", x, scale))

    def _drop_out(self, seen: Var) -> None:
        """Normalizes the weights and then masks them, so that a mask also hides a row of NaN."""
        old = self._in_panel(_SCORES, seen)
        values = {EXP_SCORE: self._normalized(old), self._key: seen}
        self.expect(new := rewrite(substitute([self._attention.dropout], values), by_reciprocal))
        with self.over(seen, "k"):
            self.store(Store(_SCORES, old.index, new[0]))

    def _emit_pv(self, kernel: Kernel, values: Expr, seen: Var) -> None:
        pv, [value] = self._attention.pv, substitute([values], {self._key: seen})
        acc = Reduce("add", (seen,), build.apply("mul", value, self._in_panel(_SCORES, seen)))
        result = acc if self._attention.has_dropout else self._normalized(acc)
        row = Var(next(serials), _length(pv.n))
        columns = index.unravel(row, [axis.extent for axis in pv.n])
        roots = rewrite(kernel.roots, done={pv.reduction: result})
        roots = substitute(roots, dict(zip(pv.n, columns, strict=True)))
        self.expect(roots)
        with self.row_loop(row, "c", self._height(row.extent)):
            for store in kernel.with_roots(roots).stores:
                self.store(store)
