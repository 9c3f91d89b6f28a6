"""The words in which an attention's source speaks of its scores.

A thread holds its scores as a tile of pairs, whose rows belong to its two queries in turn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jitnet.backends.cuda.codegen.attention.config import STAGES, FlashConfig
from jitnet.backends.cuda.codegen.gemm.config import SMEM_LINE
from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.llvm.mma import swizzle
from jitnet.backends.llvm import tiles
from jitnet.backends.llvm.arithmetic import cast, maximum
from jitnet.backends.llvm.tiles import Argument, TileType
from jitnet.backends.llvm.vectors import Vector, build_vector

_PER_ROW = TileType("f32", 2)


@functools.cache
def intrinsics(config: FlashConfig) -> dict[str, Any]:
    """The names that a kernel with `config` may use, beside those of its tiling."""
    ops = _Attention(config)
    typers: dict[Any, Callable[..., TileType]] = {
        ops.load_q: lambda *_: TileType("u32", config.q_registers or 1),
        ops.qk_mma: lambda *_: TileType("f32", config.block_n // 2),
        in_pairs: lambda dots, *_: TileType("f32", dots.type.rows // 2, 2),
        ops.pack_p: lambda pairs, *_: TileType("u32", pairs.type.rows),
        any_row: lambda *_: TileType("b8", 1),
    }
    for keeps_form in (ops.pv_mma, wait_acc, rescale, normalize, approx_exp2):
        typers[keeps_form] = lambda x, *_: x.type
    for per_query in (row_max, partial_row_sum, row_sum):
        typers[per_query] = lambda *_: _PER_ROW
    return {f.__name__: tiles.define(f.__name__, typer, f) for f, typer in typers.items()}


@dataclass(frozen=True)
class _Attention:
    config: FlashConfig

    def _stage(self, step: Argument) -> Vector:
        number = cast(step.scalar, "u32")
        stage = number.like(step.builder.urem(number.value, number.lift(STAGES).value))
        return ptx.shared_memory(step.builder) + stage * self.config.stage_bytes

    def load_q(self, form: TileType, dot: Argument) -> list[Vector]:
        """`load_q(dot)`: the thread's part of them in registers, or else where they lie."""
        config, builder = self.config, dot.builder
        thread = ptx.special(builder, "tid")
        memory = ptx.shared_memory(builder) + config.q_offset(dot.literal)
        if not config.q_in_registers:
            return [memory + (thread >> 7) * (64 * SMEM_LINE)]
        line, half, ops = (thread >> 5) * 16 + (thread & 15), (thread & 16), list[Any]()
        for part in range(form.rows // 4):
            address = memory + swizzle(line + part // 4 * config.block_m, half + part % 4 * 32)
            ops += ptx.ldmatrix(address, transposed=False)
        return list(map(thread.like, ops))

    def qk_mma(
        self, form: TileType, queries: Argument, step: Argument, dot: Argument
    ) -> list[Vector]:
        """`qk_mma(queries, step, dot)`: starts on their dot products with a step's keys."""
        config, builder = self.config, step.builder
        dtype, head_dim = config.qk[dot.literal]

        def descriptor(start: Vector, lines: int, part: int) -> Vector:
            offset = part // 4 * lines * SMEM_LINE + part % 4 * 32
            return ptx.descriptor(start, 0) + (offset >> 4)

        def q_operand(part: int) -> list[Vector]:
            if config.q_in_registers:
                return queries.rows[4 * part : 4 * part + 4]
            return [descriptor(queries.scalar, config.block_m, part)]

        keys = self._stage(step) + config.k_offset(dot.literal)
        pairs = [(q_operand(n), descriptor(keys, config.block_n, n)) for n in range(head_dim // 16)]
        transposed = (False,) if config.q_in_registers else (False, False)
        dots = ptx.wgmma(dtype, form.rows, pairs, transposed)
        return [Vector(builder, dot, "f32") for dot in dots]

    def pv_mma(self, _: TileType, acc: Argument, weights: Argument, step: Argument) -> list[Vector]:
        """`pv_mma(acc, weights, step)`: starts to add a step's values, weighted."""
        config = self.config
        values = ptx.descriptor(
            self._stage(step) + config.k_offset(config.v_index), config.block_n * SMEM_LINE
        )
        pairs = [
            (weights.rows[4 * part : 4 * part + 4], values + part * SMEM_LINE)
            for part in range(config.block_n // 16)
        ]
        old = [x.value for x in acc.rows]
        new = ptx.wgmma(config.dtype, old, pairs, (True,))
        return list(map(acc.scalar.like, new))

    def pack_p(self, _: TileType, pairs: Argument) -> list[Vector]:
        """`pack_p(pairs)`: each pair as two halves in a word."""
        return [ptx.words(cast(pair, self.config.dtype))[0] for pair in pairs.rows]


def wait_acc(_: TileType, acc: Argument) -> list[Vector]:
    """`wait_acc(acc)`: `acc`, once the tensor cores are done."""
    values = [x.value for x in acc.rows]
    finished = ptx.wgmma_wait(acc.builder, 0, values)
    return list(map(acc.scalar.like, finished))


def in_pairs(_: TileType, dots: Argument) -> list[Vector]:
    """`in_pairs(dots)`: with neighbouring keys in the two lanes of a row."""
    return [build_vector(dots.rows[n : n + 2]) for n in range(0, dots.type.rows, 2)]


def _by_row(combine: Callable[[Vector, Vector], Vector], pairs: Argument) -> list[Vector]:
    rows = (functools.reduce(combine, pairs.rows[query::2]) for query in (0, 1))
    return [combine(row.extract([0]), row.extract([1])) for row in rows]


def _over_quad(combine: Callable[[Vector, Vector], Vector], x: Vector) -> Vector:
    """`x`, combined over the four threads that share a query."""
    for distance in (1, 2):
        x = combine(x, ptx.shuffle_xor(x.bitcast("u32"), distance).bitcast("f32"))
    return x


def row_max(_: TileType, scores: Argument, before: Argument) -> list[Vector]:
    """`row_max(scores, before)`: each query's greatest score so far."""
    own = map(maximum, _by_row(maximum, scores), before.rows)
    return [_over_quad(maximum, x) for x in own]


def partial_row_sum(_: TileType, p: Argument) -> list[Vector]:
    """`partial_row_sum(p)`: the thread's own part of each query's sum."""
    return _by_row(Vector.__add__, p)


def row_sum(_: TileType, parts: Argument) -> list[Vector]:
    """`row_sum(parts)`: each query's whole sum."""
    return [_over_quad(Vector.__add__, part) for part in parts.rows]


def any_row(_: TileType, holds: Argument) -> list[Vector]:
    """`any_row(holds)`: whether it does for one of the thread's queries."""
    return [holds.rows[0] | holds.rows[1]]


def approx_exp2(_: TileType, x: Argument) -> list[Vector]:
    """`approx_exp2(x)`: the hardware's power of two, which flushes subnormals."""
    return [*map(ptx.approx_exp2, x.rows)]


def rescale(_: TileType, acc: Argument, scales: Argument) -> list[Vector]:
    """`rescale(acc, scales)`: each sum times its query's factor."""
    return [x * scales.rows[n // 2 % 2] for n, x in enumerate(acc.rows)]


def normalize(form: TileType, acc: Argument, scales: Argument) -> list[Vector]:
    """`normalize(acc, scales)`: `rescale`, where a factor of zero also clears a NaN."""
    cleared = [scale.compare("==", 0.0) for scale in scales.rows]
    return [cleared[n // 2 % 2].select(0.0, x) for n, x in enumerate(rescale(form, acc, scales))]
