"""Intrinsics for FlashAttention: the QK^T and PV MMAs, and the online softmax's row operations.

A thread holds its scores as a tile of pairs, whose rows alternate between its two queries.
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
    """The names that source with this `FLASH_CONFIG` may use, besides those of `cp_async`."""
    ops = _Attention(config)
    typers: dict[Any, Callable[..., TileType]] = {
        ops.load_q: lambda *_: TileType("u32", config.q_registers or 1),
        ops.qk_mma: lambda *_: TileType("f32", config.block_n // 2),
        in_pairs: lambda s, *_: TileType("f32", s.type.rows // 2, 2),
        ops.pack_p: lambda pairs, *_: TileType("u32", pairs.type.rows),
        any_row: lambda *_: TileType("b8", 1),
    }
    for same_type in (ops.pv_mma, wait_acc, rescale, normalize, approx_exp2):
        typers[same_type] = lambda x, *_: x.type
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

    def load_q(self, out: TileType, gemm: Argument) -> list[Vector]:
        """`load_q(gemm)`: the thread's fragments of Q, or else Q's address in shared memory."""
        config, builder = self.config, gemm.builder
        thread = ptx.special(builder, "tid")
        memory = ptx.shared_memory(builder) + config.q_offset(gemm.literal)
        if not config.q_in_registers:
            return [memory + (thread >> 7) * (64 * SMEM_LINE)]
        line, half, words = (thread >> 5) * 16 + (thread & 15), (thread & 16), list[Any]()
        for k in range(out.rows // 4):
            address = memory + swizzle(line + k // 4 * config.block_m, half + k % 4 * 32)
            words += ptx.ldmatrix(address, transposed=False)
        return list(map(thread.like, words))

    def qk_mma(self, out: TileType, q: Argument, step: Argument, gemm: Argument) -> list[Vector]:
        """`qk_mma(q, step, gemm)`: issues S = QK^T for a step's keys."""
        config, builder = self.config, step.builder
        dtype, head_dim = config.qk[gemm.literal]

        def descriptor(start: Vector, lines: int, k: int) -> Vector:
            offset = k // 4 * lines * SMEM_LINE + k % 4 * 32
            return ptx.descriptor(start, 0) + (offset >> 4)

        def q_operand(k: int) -> list[Vector]:
            if config.q_in_registers:
                return q.rows[4 * k : 4 * k + 4]
            return [descriptor(q.scalar, config.block_m, k)]

        keys = self._stage(step) + config.k_offset(gemm.literal)
        pairs = [(q_operand(n), descriptor(keys, config.block_n, n)) for n in range(head_dim // 16)]
        transposed = (False,) if config.q_in_registers else (False, False)
        return [Vector(builder, s, "f32") for s in ptx.wgmma(dtype, out.rows, pairs, transposed)]

    def pv_mma(self, _: TileType, acc: Argument, p: Argument, step: Argument) -> list[Vector]:
        """`pv_mma(acc, p, step)`: issues `acc += P @ V` for a step's values."""
        config = self.config
        start = self._stage(step) + config.k_offset(config.v_index)
        v, k_blocks = ptx.descriptor(start, config.block_n * SMEM_LINE), config.block_n // 16
        pairs = [(p.rows[4 * n : 4 * n + 4], v + n * SMEM_LINE) for n in range(k_blocks)]
        new = ptx.wgmma(config.dtype, [x.value for x in acc.rows], pairs, (True,))
        return list(map(acc.scalar.like, new))

    def pack_p(self, _: TileType, pairs: Argument) -> list[Vector]:
        """`pack_p(pairs)`: rounds each pair to 16 bits, packed as a fragment of A."""
        return [ptx.words(cast(pair, self.config.dtype))[0] for pair in pairs.rows]


def wait_acc(_: TileType, acc: Argument) -> list[Vector]:
    """`wait_acc(acc)`: returns `acc` once every `wgmma` has completed."""
    return ptx.wait_acc(acc.rows)


def in_pairs(_: TileType, s: Argument) -> list[Vector]:
    """`in_pairs(s)`: reshapes scores so that adjacent keys are the two lanes of a row."""
    return [build_vector(s.rows[n : n + 2]) for n in range(0, s.type.rows, 2)]


def _by_row(combine: Callable[[Vector, Vector], Vector], pairs: Argument) -> list[Vector]:
    rows = (functools.reduce(combine, pairs.rows[query::2]) for query in (0, 1))
    return [combine(row.extract([0]), row.extract([1])) for row in rows]


def _over_quad(combine: Callable[[Vector, Vector], Vector], x: Vector) -> Vector:
    """All-reduces `x` over the four threads that share a query."""
    for distance in (1, 2):
        x = combine(x, ptx.shuffle_xor(x.bitcast("u32"), distance).bitcast("f32"))
    return x


def row_max(_: TileType, scores: Argument, before: Argument) -> list[Vector]:
    """`row_max(scores, before)`: each query's running maximum."""
    own = map(maximum, _by_row(maximum, scores), before.rows)
    return [_over_quad(maximum, x) for x in own]


def partial_row_sum(_: TileType, p: Argument) -> list[Vector]:
    """`partial_row_sum(p)`: the thread's part of each query's sum."""
    return _by_row(Vector.__add__, p)


def row_sum(_: TileType, parts: Argument) -> list[Vector]:
    """`row_sum(parts)`: each query's sum over its quad."""
    return [_over_quad(Vector.__add__, x) for x in parts.rows]


def any_row(_: TileType, holds: Argument) -> list[Vector]:
    """`any_row(holds)`: whether the condition holds for either of the thread's queries."""
    return [holds.rows[0] | holds.rows[1]]


def approx_exp2(_: TileType, x: Argument) -> list[Vector]:
    """`approx_exp2(x)`: `ex2.approx`, which flushes subnormals."""
    return [*map(ptx.approx_exp2, x.rows)]


def rescale(_: TileType, acc: Argument, scales: Argument) -> list[Vector]:
    """`rescale(acc, scales)`: multiplies each accumulator by its query's scale."""
    return [x * scales.rows[n // 2 % 2] for n, x in enumerate(acc.rows)]


def normalize(out: TileType, acc: Argument, scales: Argument) -> list[Vector]:
    """`normalize(acc, scales)`: `rescale`, where a scale of zero also clears a NaN."""
    cleared = [scale.compare("==", 0.0) for scale in scales.rows]
    return [cleared[n // 2 % 2].select(0.0, x) for n, x in enumerate(rescale(out, acc, scales))]
