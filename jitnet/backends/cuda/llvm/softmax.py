"""The words in which an attention's source speaks of its scores.

A thread holds its scores as a tile of pairs, whose rows belong to its two queries in turn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jitnet.backends.cuda.codegen.attention.config import STAGES, Blocking
from jitnet.backends.cuda.codegen.gemm.config import LINE
from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.llvm.mma import swizzle
from jitnet.backends.llvm import tiles
from jitnet.backends.llvm.arithmetic import cast, maximum
from jitnet.backends.llvm.tiles import Argument, TileType
from jitnet.backends.llvm.vectors import Vector, build_vector

_QUERIES = TileType("f32", 2)


@functools.cache
def vocabulary(blocking: Blocking) -> dict[str, Any]:
    """The names that a kernel with `blocking` may use, beside those of its tiling."""
    words = _Softening(blocking)
    typers: dict[Any, Callable[..., TileType]] = {
        words.held_queries: lambda *_: TileType("u32", blocking.query_registers or 1),
        words.compare: lambda *_: TileType("f32", blocking.keys // 2),
        in_pairs: lambda dots, *_: TileType("f32", dots.type.rows // 2, 2),
        words.halved: lambda pairs, *_: TileType("u32", pairs.type.rows),
        either: lambda *_: TileType("b8", 1),
    }
    for keeps_form in (words.mix, awaited, scaled, normalised, rough_exp2):
        typers[keeps_form] = lambda x, *_: x.type
    for per_query in (peaks, row_sums, row_totals):
        typers[per_query] = lambda *_: _QUERIES
    return {f.__name__: tiles.define(f.__name__, typer, f) for f, typer in typers.items()}


@dataclass(frozen=True)
class _Softening:
    blocking: Blocking

    def _stage(self, step: Argument) -> Vector:
        number = cast(step.scalar, "u32")
        stage = number.like(step.builder.urem(number.value, number.lift(STAGES).value))
        return ptx.shared_memory(step.builder) + stage * self.blocking.stage_bytes

    def held_queries(self, form: TileType, dot: Argument) -> list[Vector]:
        """`held_queries(dot)`: the thread's part of them in registers, or else where they lie."""
        blocking, builder = self.blocking, dot.builder
        thread = ptx.special(builder, "tid")
        memory = ptx.shared_memory(builder) + blocking.query_start(dot.literal)
        if not blocking.holds_queries:
            return [memory + (thread >> 7) * (64 * LINE)]
        line, half, words = (thread >> 5) * 16 + (thread & 15), (thread & 16), list[Any]()
        for part in range(form.rows // 4):
            address = memory + swizzle(line + part // 4 * blocking.rows, half + part % 4 * 32)
            words += ptx.matrices(address, turned=False)
        return list(map(thread.like, words))

    def compare(
        self, form: TileType, queries: Argument, step: Argument, dot: Argument
    ) -> list[Vector]:
        """`compare(queries, step, dot)`: starts on their dot products with a step's keys."""
        blocking, builder = self.blocking, step.builder
        dtype, features = blocking.dots[dot.literal]

        def stretch(start: Vector, lines: int, part: int) -> Vector:
            offset = part // 4 * lines * LINE + part % 4 * 32
            return ptx.descriptor(start, 0) + (offset >> 4)

        def left(part: int) -> list[Vector]:
            if blocking.holds_queries:
                return queries.rows[4 * part : 4 * part + 4]
            return [stretch(queries.scalar, blocking.rows, part)]

        keys = self._stage(step) + blocking.key_start(dot.literal)
        pairs = [(left(n), stretch(keys, blocking.keys, n)) for n in range(features // 16)]
        turned = (False,) if blocking.holds_queries else (False, False)
        dots = ptx.warpgroup_product(dtype, form.rows, pairs, turned)
        return [Vector(builder, dot, "f32") for dot in dots]

    def mix(self, _: TileType, sums: Argument, weights: Argument, step: Argument) -> list[Vector]:
        """`mix(sums, weights, step)`: starts to add a step's values, weighted."""
        blocking = self.blocking
        values = ptx.descriptor(
            self._stage(step) + blocking.key_start(blocking.values), blocking.keys * LINE
        )
        pairs = [
            (weights.rows[4 * part : 4 * part + 4], values + part * LINE)
            for part in range(blocking.keys // 16)
        ]
        old = [total.value for total in sums.rows]
        new = ptx.warpgroup_product(blocking.dtype, old, pairs, (True,))
        return list(map(sums.scalar.like, new))

    def halved(self, _: TileType, pairs: Argument) -> list[Vector]:
        """`halved(pairs)`: each pair as two halves in a word."""
        return [ptx.words(cast(pair, self.blocking.dtype))[0] for pair in pairs.rows]


def awaited(_: TileType, sums: Argument) -> list[Vector]:
    """`awaited(sums)`: `sums`, once the tensor cores are done."""
    values = [total.value for total in sums.rows]
    finished = ptx.await_products(sums.builder, 0, values)
    return list(map(sums.scalar.like, finished))


def in_pairs(_: TileType, dots: Argument) -> list[Vector]:
    """`in_pairs(dots)`: with neighbouring keys in the two lanes of a row."""
    return [build_vector(dots.rows[n : n + 2]) for n in range(0, dots.type.rows, 2)]


def _by_query(combine: Callable[[Vector, Vector], Vector], pairs: Argument) -> list[Vector]:
    rows = (functools.reduce(combine, pairs.rows[query::2]) for query in (0, 1))
    return [combine(row.extract([0]), row.extract([1])) for row in rows]


def _over_quad(combine: Callable[[Vector, Vector], Vector], x: Vector) -> Vector:
    """`x`, combined over the four threads that share a query."""
    for distance in (1, 2):
        x = combine(x, ptx.exchange(x.bitcast("u32"), distance).bitcast("f32"))
    return x


def peaks(_: TileType, scores: Argument, before: Argument) -> list[Vector]:
    """`peaks(scores, before)`: each query's greatest score so far."""
    own = map(maximum, _by_query(maximum, scores), before.rows)
    return [_over_quad(maximum, peak) for peak in own]


def row_sums(_: TileType, powers: Argument) -> list[Vector]:
    """`row_sums(powers)`: the thread's own part of each query's sum."""
    return _by_query(Vector.__add__, powers)


def row_totals(_: TileType, parts: Argument) -> list[Vector]:
    """`row_totals(parts)`: each query's whole sum."""
    return [_over_quad(Vector.__add__, part) for part in parts.rows]


def either(_: TileType, holds: Argument) -> list[Vector]:
    """`either(holds)`: whether it does for one of the thread's queries."""
    return [holds.rows[0] | holds.rows[1]]


def rough_exp2(_: TileType, x: Argument) -> list[Vector]:
    """`rough_exp2(x)`: the hardware's power of two, which flushes subnormals."""
    return [*map(ptx.rough_exp2, x.rows)]


def scaled(_: TileType, sums: Argument, factors: Argument) -> list[Vector]:
    """`scaled(sums, factors)`: each sum times its query's factor."""
    return [total * factors.rows[n // 2 % 2] for n, total in enumerate(sums.rows)]


def normalised(form: TileType, sums: Argument, factors: Argument) -> list[Vector]:
    """`normalised(sums, factors)`: `scaled`, where a factor of zero also clears a NaN."""
    cleared = [factor.compare("==", 0.0) for factor in factors.rows]
    return [cleared[n // 2 % 2].select(0.0, x) for n, x in enumerate(scaled(form, sums, factors))]
