"""Intrinsics for FlashAttention: its GEMMs and masks, and the online softmax's row operations.

A thread holds its scores as a tile of pairs, whose rows cycle through its queries.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jitnet.backends.cuda.codegen.attention.config import FlashConfig
from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.llvm.attention_mma import ATOMS, AttentionAtom
from jitnet.backends.llvm import tiles
from jitnet.backends.llvm.arithmetic import cast, maximum, minimum
from jitnet.backends.llvm.tiles import Argument, TileType
from jitnet.backends.llvm.vectors import Vector, build_vector

_FAR = 1 << 30


@functools.cache
def intrinsics(config: FlashConfig) -> dict[str, Any]:
    """The names that source with this `FLASH_CONFIG` may use, besides those of `cp_async`."""
    ops = _Mainloop(config)
    typers: dict[Any, Callable[..., TileType]] = {
        ops.load_q: lambda gemm, *_: TileType("u32", config.q_registers(gemm.literal)),
        ops.qk_mma: lambda *_: TileType("f32", config.own_scores),
        in_pairs: lambda s, *_: TileType("f32", s.type.rows // 2, 2),
        ops.key_mask: lambda *_: TileType("b8", config.own_scores // 2, 2),
        any_row: lambda *_: TileType("b8", 1),
    }
    for same_type in (ops.pv_mma, wait_acc, rescale, normalize, approx_exp2):
        typers[same_type] = lambda x, *_: x.type
    for per_query in (row_max, partial_row_sum, row_sum):
        typers[per_query] = lambda *_: TileType("f32", config.own_queries)
    return {f.__name__: tiles.define(f.__name__, typer, f) for f, typer in typers.items()}


@dataclass(frozen=True)
class _Mainloop:
    config: FlashConfig

    def _atom(self, builder: Any) -> AttentionAtom:
        thread = ptx.special(builder, "tid") & self.config.threads - 1
        return ATOMS[self.config.atom](self.config, thread)

    def load_q(self, _: TileType, gemm: Argument) -> list[Vector]:
        """`load_q(gemm)`: the thread's fragments of Q."""
        return self._atom(gemm.builder).load_q(gemm.literal)

    def qk_mma(self, _: TileType, gemm: Argument, step: Argument, *q: Argument) -> list[Vector]:
        """`qk_mma(gemm, step[, q])`: S = QK^T for a step's keys."""
        held = q[0].rows if q else []
        return self._atom(step.builder).qk_mma(gemm.literal, cast(step.scalar, "u32"), held)

    def pv_mma(self, _: TileType, acc: Argument, p: Argument, step: Argument) -> list[Vector]:
        """`pv_mma(acc, p, step)`: `acc + P @ V` for a step's values."""
        return self._atom(step.builder).pv_mma(acc.rows, p.rows, cast(step.scalar, "u32"))

    def key_mask(self, _: TileType, gap: Argument, stride: Argument) -> list[Vector]:
        """`key_mask(gap, stride)`: `gap + stride * key >= 0`, counting from the thread's first key.

        Each query's gap is narrowed once, which leaves one 32-bit comparison for each score.
        """
        wide = gap.broadcast(TileType("i64", self.config.own_queries))
        gaps = [cast(minimum(maximum(x, x.lift(-_FAR)), x.lift(_FAR)), "i32") for x in wide]
        pairs = ((first, first + 1) for first in range(0, self.config.block_n, 8))
        slope = cast(stride.scalar, "i32")
        return [build_vector([x >= slope * -key for key in pair]) for pair in pairs for x in gaps]


def wait_acc(_: TileType, acc: Argument) -> list[Vector]:
    """`wait_acc(acc)`: returns `acc` once every `wgmma` has completed."""
    return ptx.wait_acc(acc.rows)


def in_pairs(_: TileType, s: Argument) -> list[Vector]:
    """`in_pairs(s)`: reshapes scores so that adjacent keys are the two lanes of a row."""
    return [build_vector(s.rows[n : n + 2]) for n in range(0, s.type.rows, 2)]


def _by_row(
    combine: Callable[[Vector, Vector], Vector], pairs: Argument, count: int
) -> list[Vector]:
    rows = (functools.reduce(combine, pairs.rows[query::count]) for query in range(count))
    return [combine(row.extract([0]), row.extract([1])) for row in rows]


def _over_quad(combine: Callable[[Vector, Vector], Vector], x: Vector) -> Vector:
    """All-reduces `x` over the four threads that share a query."""
    for distance in (1, 2):
        x = combine(x, ptx.shuffle_xor(x.bitcast("u32"), distance).bitcast("f32"))
    return x


def row_max(out: TileType, scores: Argument, before: Argument) -> list[Vector]:
    """`row_max(scores, before)`: each query's running maximum."""
    own = map(maximum, _by_row(maximum, scores, out.rows), before.rows)
    return [_over_quad(maximum, x) for x in own]


def partial_row_sum(out: TileType, p: Argument) -> list[Vector]:
    """`partial_row_sum(p)`: the thread's part of each query's sum."""
    return _by_row(Vector.__add__, p, out.rows)


def row_sum(_: TileType, parts: Argument) -> list[Vector]:
    """`row_sum(parts)`: each query's sum over its quad."""
    return [_over_quad(Vector.__add__, x) for x in parts.rows]


def any_row(_: TileType, holds: Argument) -> list[Vector]:
    """`any_row(holds)`: whether the condition holds for any of the thread's queries."""
    return [functools.reduce(operator.or_, holds.rows)]


def approx_exp2(_: TileType, x: Argument) -> list[Vector]:
    """`approx_exp2(x)`: `ex2.approx`, which flushes subnormals."""
    return [*map(ptx.approx_exp2, x.rows)]


def rescale(_: TileType, acc: Argument, scales: Argument) -> list[Vector]:
    """`rescale(acc, scales)`: multiplies each accumulator by its query's scale."""
    return [x * scales.rows[n // 2 % scales.type.rows] for n, x in enumerate(acc.rows)]


def normalize(out: TileType, acc: Argument, scales: Argument) -> list[Vector]:
    """`normalize(acc, scales)`: `rescale`, where a scale of zero also clears a NaN."""
    cleared = [scale.compare("==", 0.0) for scale in scales.rows]
    scaled = enumerate(rescale(out, acc, scales))
    return [cleared[n // 2 % len(cleared)].select(0.0, x) for n, x in scaled]
