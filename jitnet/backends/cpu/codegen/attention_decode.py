"""Attention with a few queries, as in decoding: one pass over the keys, and one over the values.

The queries are too few to fill a vector, so the lanes run along the features. Nothing is packed,
since each key and value is used once, for all queries that share it. Keys past the last that the
mask leaves, such as the empty part of a cache, are not read.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from jitnet.backends.codegen.vectorization import can_vectorize
from jitnet.backends.cpu.codegen import vectorize
from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.backends.cpu.codegen.tasks import Grid
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis.attention import ROW_MAX, ROW_SUM, Attention, finite
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.analysis.masks import is_affine, strip_masks
from jitnet.compiler.ir.dtypes import FLOAT32, INT32, INT64
from jitnet.compiler.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Load,
    Reduce,
    Var,
    const,
    loads,
    serials,
)
from jitnet.compiler.ir.kernel import Buffer, Kernel, Store
from jitnet.compiler.powers import floor_power_of_two
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, product
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_QUERIES, _SCORES, _MAXIMA, _SUMS = (Buffer(-number, FLOAT32) for number in (1, 2, 3, 4))
_MAX_QUERIES = 8  # each has its own accumulators
_LINE = 16  # float32 elements in a cache line


class DecodeConfig(NamedTuple):
    """An attention whose queries are the rows of one tile."""

    attention: Attention


def choose(kernel: Kernel, attention: Attention) -> DecodeConfig | None:
    """Takes attention with a static, small number of queries for each head of keys."""
    queries, features = attention.queries, attention.pv.n
    is_static = all(isinstance(axis.extent, Const) for axis in queries)
    if not (is_static and trip_count(queries) <= _MAX_QUERIES) or attention.has_dropout:
        return None
    is_plain = all(store.mask is TRUE for store in kernel.stores)
    return DecodeConfig(attention) if is_plain and can_vectorize(kernel, features[-1]) else None


def schedule(kernel: Kernel, config: DecodeConfig, target: Target) -> tuple[CpuEmitter, Grid]:
    """Emits the kernel, and returns the emitter and the task grid."""
    emitter = _DecodeEmitter(kernel, config.attention, target)
    return emitter, emitter.grid(product(x.extent for x in (*kernel.axes, *config.attention.pv.k)))


class _DecodeEmitter(CpuEmitter):
    def __init__(self, kernel: Kernel, attention: Attention, target: Target) -> None:
        super().__init__(kernel, [], target)
        self._attention, [self._key] = attention, attention.pv.k
        self._count = count = trip_count(attention.queries)
        self._features = product(axis.extent for axis in attention.qk.k)
        self.scratch(_QUERIES, "queries", mul(count, self._features))
        self.scratch(_SCORES, "scores", mul(count, self._key.extent))
        for buffer, stem in ((_MAXIMA, "maxima"), (_SUMS, "sums")):
            self.scratch(buffer, stem, const(count))
        self.padded.clear()  # their rows are adjacent
        outer = [x for x in kernel.axes if x not in (*attention.queries, *attention.pv.n)]
        with ExitStack() as nest:
            for rank, axis in enumerate(outer):
                nest.enter_context(self.over(axis, "i", rank=rank))
            self._bound_keys()
            self._copy_queries()
            self._emit_qk()
            self._emit_softmax()
            self._emit_pv(kernel)

    def _bound_keys(self) -> None:
        """Finds the keys that some query may see. The conditions that say so then always hold."""
        key, count, others = self._key, self._key.extent, []
        self._known: dict[Expr, Expr] = {}
        conditions = strip_masks(self._attention.score)[0]
        for condition in (x for x in conditions if x.free.isdisjoint(self._attention.queries)):
            gap = condition.args[0] if is_affine(condition, [key]) else ZERO
            if polynomials.stride(gap, key) is const(-1):
                last = index.minimum(substitute([gap], {key: ZERO})[0], add(count, -1))
                count, self._known[condition] = add(index.maximum(last, const(-1)), 1), TRUE
            elif key in condition.free:
                others.append(condition)
        self._seen = self._named(count)
        if others:  # one past the last key that they leave
            [visible] = self._at([build.all_of(others)], ZERO, place := self._new_key())
            ends = build.apply("where", visible, build.cast(add(place, 1), INT32), const(0, INT32))
            last = build.cast(Reduce("maximum", (place,), ends), INT64)
            self._seen = self._named(index.maximum(last, ZERO))

    def _named(self, count: Expr) -> Expr:
        if count.is_size:
            return count
        self.expect([count])
        return self.bound(self.function.assign("seen", self.value(count)), add(self._key.extent, 1))

    def _new_key(self) -> Var:
        return Var(next(serials), self._seen)

    def _at(self, roots: Sequence[Expr], query: Expr, key: Expr | None = None) -> list[Expr]:
        """`roots` for the query with a flat number, and for a key that is seen."""
        queries = self._attention.queries
        values: dict[Expr, Expr] = dict(
            zip(queries, index.unravel(query, [x.extent for x in queries]), strict=True)
        )
        roots = rewrite(roots, done=dict(self._known))
        return substitute(roots, values | ({self._key: key} if key else {}))

    def _score(self, query: Expr, key: Expr) -> Load:
        return Load(_SCORES, (add(mul(query, self._key.extent), key),), TRUE)

    def _query(self, query: Expr) -> Load:
        features = self._attention.qk.k
        offset = index.offset(features, index.strides([x.extent for x in features]))
        return Load(_QUERIES, (add(mul(query, self._features), offset),), TRUE)

    def _put(self, target: Load, value: Expr) -> None:
        self.expect([value])
        self.store(Store(target.source, target.index, value))

    def _copy_queries(self) -> None:
        qk = self._attention.qk
        with ExitStack() as nest:
            nest.enter_context(self.over(query := Var(next(serials), const(self._count)), "q"))
            [value] = self._at([qk.a], query)
            for axis in qk.k:
                width = vectorize.width([value], axis, self._target, 1) if axis is qk.k[-1] else 1
                nest.enter_context(self.over(axis, "k", width))
            self._put(self._query(query), value)

    def _prefetch(self, operand: Expr, key: Expr, features: Sequence[Var]) -> None:
        """Prefetches one key's row of `operand`, so that two streams of memory are in flight."""
        for load in loads(operand):
            [offset], length = load.index, features[-1].extent
            is_row = polynomials.stride(offset, features[-1]) is ONE and not offset.reads
            if is_row and isinstance(length, Const) and self._key in offset.free:
                start = substitute([offset], {self._key: key, **dict.fromkeys(features, ZERO)})[0]
                row = self.function.assign(
                    "row", f"at({self.pointer(load.source)}, {self.value(start)})"
                )
                for step in range(0, length.value, _LINE):
                    self.function.line(f"prefetch({row}, {step}, 0)")

    def _emit_qk(self) -> None:
        qk, key = self._attention.qk, self._new_key()
        [keys], numbers = self._at([qk.b], ZERO, key), list(map(const, range(self._count)))
        dots = [Reduce("add", qk.k, build.apply("mul", keys, self._query(n))) for n in numbers]
        self.siblings = dict.fromkeys(dots, dots)
        self.expect(dots)
        is_transposed = vectorize.cheapest(dots, [None, key], self._counters) is key
        with self.over(key, "j", self._target.lanes(4) if is_transposed else 1):
            if not is_transposed:
                self._prefetch(self._attention.pv.b, key, self._attention.pv.n)
            for number, dot in zip(numbers, dots, strict=True):
                self.store(Store(_SCORES, self._score(number, key).index, dot))

    def _emit_softmax(self) -> None:
        """Replaces each query's dot products by exp(score - max), and keeps its statistics."""
        attention, lanes = self._attention, self._target.lanes(4)
        with self.over(query := Var(next(serials), const(self._count)), "q"):
            row_max, row_sum = (Load(x, (query,), TRUE) for x in (_MAXIMA, _SUMS))
            dot = self._score(query, self._key)
            formula = rewrite([attention.score], done={attention.qk.reduction: dot})
            with self.over(key := self._new_key(), "j", lanes):
                self._put(self._score(query, key), *self._at(formula, query, key))
            key = self._new_key()
            self._put(row_max, Reduce("maximum", (key,), self._score(query, key)))
            with self.over(key := self._new_key(), "j", lanes):
                shifted = build.apply("sub", self._score(query, key), finite(row_max))
                self._put(self._score(query, key), build.apply("exp", shifted))
            key = self._new_key()
            self._put(row_sum, Reduce("add", (key,), self._score(query, key)))

    def _emit_pv(self, kernel: Kernel) -> None:
        attention, key = self._attention, self._new_key()
        pv, query = attention.pv, Var(next(serials), const(self._count))
        states: dict[Expr, Expr] = {ROW_MAX: Load(_MAXIMA, (query,), TRUE)}
        states[ROW_SUM] = Load(_SUMS, (query,), TRUE)
        scale, *statistics = substitute(
            [attention.normalizer, *attention.statistics.values()], states
        )
        [values], zero = self._at([pv.b], ZERO, key), const(0, FLOAT32)
        acc = Reduce("add", (key,), build.apply("mul", self._score(query, key), values))
        is_cleared = build.apply("eq", scale, zero)  # its weights may have been NaN
        done = dict(zip(attention.statistics, statistics, strict=True))
        done[pv.reduction] = build.apply("where", is_cleared, zero, build.apply("mul", acc, scale))
        roots = self._at(rewrite(kernel.roots, done=done), query)
        self.expect(roots)
        stores = kernel.with_roots(roots).stores
        registers = min(4, floor_power_of_two((self._target.registers - 4) // self._count))
        with ExitStack() as nest:
            nest.enter_context(self.row_loop(query, "q", self._count))
            for store in (x for x in stores if x.index[0].free.isdisjoint(pv.n)):
                self.store(store)
            for axis in pv.n:
                width = vectorize.width([values], axis, self._target, registers)
                nest.enter_context(self.over(axis, "c", width if axis is pv.n[-1] else 1))
            for store in (x for x in stores if not x.index[0].free.isdisjoint(pv.n)):
                self.store(store)
