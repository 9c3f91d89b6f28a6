"""The attention schedule: a panel of queries at a time, whose scores never leave the cache.

Each query has a lane. So keys and values are left operands, read an element a row of the tile;
the softmax never combines lanes; and the weights lie just as the second product wants its panel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack

from jitnet.backends.codegen.vectorization import can_vectorize
from jitnet.backends.cpu.codegen import gemm_config, vectorize
from jitnet.backends.cpu.codegen.emitter import TaskWriter
from jitnet.backends.cpu.codegen.tasks import Grid
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis.attention import (
    ROW_MAX,
    ROW_SUM,
    Attention,
    match_attention,
    strip_masks,
)
from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.compiler.ir.expr import ONE, TRUE, ZERO, Expr, Load, Reduce, Var, const, loads, serials
from jitnet.compiler.ir.kernel import Buffer, Kernel, Store
from jitnet.compiler.passes.mixed_precision import by_reciprocal
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, product
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.symbolic.shape_env import estimate

_QUERIES, _SCORES, _VALUES = (Buffer(-number, FLOAT32) for number in (1, 2, 3))
_STRIP = 8  # columns

# Keys go two at a time, so a -inf row pads the scores. `running_max` ignores NaN, so the
# last line copies any NaN from the row sum into the row max.
_SOFTMAX = """\
store({scores}, {first} + {keys} * {width}, f32(-inf), {width})
base, total = where(peak == -inf, 0.0, peak), tile(f32(0), 1, {width})
for chunk in range(0, {keys}, 1024):
    part = tile(f32(0), 1, {width})
    for key in range(chunk, minimum(chunk + 1024, {keys}), 2):
        places = at({scores}, {first} + row_iota(key, 2) * {width})
        powers = softmax_exp(load(places, 0, {width}) - base)
        store(places, 0, powers, {width})
        part = running_sum(part, powers)
    total = total + part
peak = peak + 0.0 * total"""


def schedule(kernel: Kernel, target: Target) -> tuple[TaskWriter, Grid] | None:
    """The writer that holds the source, and the grid of tasks; None unless this is attention."""
    if (whole := match_attention(kernel)) is None:
        return None
    options = [axis for axis in whole.queries if can_vectorize(kernel, axis)]
    if (query := max(options, key=lambda axis: estimate(axis.extent), default=None)) is None:
        return None
    writer = _AttentionWriter(kernel, whole, query, target)
    return writer, writer.grid(_length([*kernel.axes, *whole.pv.k]))


def _length(axes: Sequence[Var]) -> Expr:
    return product(axis.extent for axis in axes)


def _flat(axes: Sequence[Expr]) -> Expr:
    return index.offset(axes, index.strides([*map(build.extent, axes)]))


class _AttentionWriter(TaskWriter):
    chunks = gemm_config.CHUNKS

    def __init__(self, kernel: Kernel, whole: Attention, query: Var, target: Target) -> None:
        super().__init__(kernel, [], target)
        self._whole, self._query, [self._key] = whole, query, whole.pv.k
        self._vectors = gemm_config.vectors_for(query.extent, target.lanes(4), target)
        self._width = self._vectors * target.lanes(4)
        outer = [axis for axis in kernel.axes if axis not in (query, *whole.pv.n)]
        with ExitStack() as nest:
            for rank, axis in enumerate(outer):
                nest.enter_context(self.over(axis, "i", rank=rank))
            values = self._copy_values()
            self._first = nest.enter_context(self.over(query, "q", self._width, len(outer)))
            seen = Var(next(serials), self._keys_seen())
            self._score(self._copy_queries(), seen)
            self._soften(seen)
            self._mix(kernel, values, seen)

    def _copy(self, factor: Expr, place: Load, axes: Sequence[Var], width: int = 1) -> Load:
        self.expect([factor])
        with ExitStack() as nest:
            for axis in axes:
                if axis is axes[-1] and vectorize.turns(loads(factor), self._query, axis):
                    nest.enter_context(self.down(axis, "k", vectorize.TURN))
                else:
                    nest.enter_context(self.over(axis, "k", width if axis is axes[-1] else 1))
            self.store(Store(place.source, place.index, factor))
        return place

    def _copy_values(self) -> Expr:
        """In strips of a few columns, so that a tile reads its own from start to end."""
        mixing, key = self._whole.pv, self._key
        *outer, column = mixing.n
        width = const(math.gcd(*polynomials.terms(column.extent).values(), _STRIP))
        strip, lane = map(index.variable, (index.floordiv(column.extent, width), width))
        self.pointers[_VALUES] = self.function.temporary(
            "values", FLOAT32, _length([key, *mixing.n])
        )
        [value] = substitute([mixing.b], {column: add(mul(strip, width), lane)})
        place = Load(_VALUES, (_flat([*outer, strip, key, lane]),), TRUE)
        axes = [axis for axis in (key, *outer, strip, lane) if isinstance(axis, Var)]
        self._copy(value, place, axes, estimate(width))
        parts = index.floordiv(column, width), index.mod(column, width)
        return substitute([place], dict(zip((strip, lane), parts, strict=True)))[0]

    def _copy_queries(self) -> Load:
        scoring = self._whole.qk
        self.panel(_QUERIES, "queries", mul(_length(scoring.k), self._width), self._first)
        place = self._in_panel(_QUERIES, _flat(scoring.k))
        return self._copy(scoring.a, place, scoring.k)

    def _in_panel(self, panel: Buffer, step: Expr) -> Load:
        return Load(panel, (add(mul(step, self._width), self._query),), TRUE)

    def _keys_seen(self) -> Expr:
        """How many keys the panel needs: under a causal mask, those that its last query sees."""
        query, key, count = self._query, self._key, self._key.extent
        start = self.bound(self._first, query.extent)
        for gap in (condition.args[0] for condition in strip_masks(self._whole.score)[0]):
            if (polynomials.stride(gap, query), polynomials.stride(gap, key)) == (ONE, const(-1)):
                [reach] = substitute([gap], {query: add(start, self._width), key: ZERO})
                count = index.minimum(count, index.maximum(reach, ONE))
        return count

    def _height(self, length: Expr) -> int:
        return gemm_config.rows_for(length, self._vectors, self._target)

    def _score(self, queries: Load, seen: Var) -> None:
        scoring, line = self._whole.qk, self.function.line
        dot = Reduce("add", scoring.k, build.apply("mul", scoring.b, queries))
        formula = rewrite([self._whole.score], by_reciprocal, done={scoring.reduction: dot})
        [score] = substitute(formula, {self._key: seen})
        self.expect([score, score])
        self.panel(_SCORES, "scores", mul(add(self._key.extent, 1), self._width), self._first)
        line(f"peak = tile(f32(-inf), 1, {self._width})")
        with self.down(seen, "n", self._height(self._key.extent)):
            self.store(Store(_SCORES, self._in_panel(_SCORES, seen).index, score))
            line(f"peak = running_max(peak, {self.value(score)})")

    def _soften(self, seen: Var) -> None:
        """Turns the scores into powers, and binds the peak and the total of each query."""
        words = {"scores": self.pointers[_SCORES], "keys": self.operand(seen.extent)}
        self.function.lines(_SOFTMAX.format(first=self._first, width=self._width, **words))
        block = self.function.blocks[-1]
        block.bound |= {ROW_MAX, ROW_SUM}
        block.values |= {ROW_MAX: "peak", ROW_SUM: "total"}
        block.lanes |= dict.fromkeys((ROW_MAX, ROW_SUM), block.lanes[self._query])

    def _mix(self, kernel: Kernel, values: Expr, seen: Var) -> None:
        mixing, factor, zero = self._whole.pv, self._whole.normalizer, const(0, FLOAT32)
        [value] = substitute([values], {self._key: seen})
        total = Reduce("add", (seen,), build.apply("mul", value, self._in_panel(_SCORES, seen)))
        is_cleared = build.apply("eq", factor, zero)  # its weights may have been NaN
        result = build.apply("where", is_cleared, zero, build.apply("mul", total, factor))
        row = Var(next(serials), _length(mixing.n))
        columns = index.unravel(row, [axis.extent for axis in mixing.n])
        roots = rewrite(kernel.roots, done={mixing.reduction: result})
        roots = substitute(roots, dict(zip(mixing.n, columns, strict=True)))
        self.expect(roots)
        with self.down(row, "c", self._height(row.extent)):
            for store in kernel.with_roots(roots).stores:
                self.store(store)
