"""The two GEMMs of FlashAttention, S = QK^T and O += PV, on each MMA atom.

All atoms keep S and O in the accumulator layout of `mma.sync`, so they share one softmax. A warp
has whole rows. Of each eight, a quad of threads has one, and each of its threads has two of every
eight columns. A thread lists these pairs by their columns, and then by their queries.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.backends.cuda.codegen.attention.config import STAGES, FlashConfig
from jitnet.backends.cuda.codegen.gemm.config import SMEM_LINE
from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.llvm.mma import multiply
from jitnet.backends.cuda.llvm.shared_tile import A, B, SharedTile
from jitnet.backends.llvm.arithmetic import cast
from jitnet.backends.llvm.vectors import I32, Vector, words

_QUAD = 4
_FMA_UNROLL = 16  # elements of the head dimension; all of it would overflow the instruction cache


@dataclass(frozen=True)
class AttentionAtom:
    """One thread's part in the GEMMs. `gemm` numbers an inner one, and `step` picks a stage."""

    config: FlashConfig
    thread: Vector

    def load_q(self, gemm: int) -> list[Vector]:
        """The thread's fragments of Q, for each K block and then for each 16 rows."""
        blocks = self._k_blocks(self.config.qk[gemm][1])
        return [self.thread.like(x) for k in blocks for a in self._q_fragments(gemm, k) for x in a]

    def qk_mma(self, gemm: int, step: Vector, q: Sequence[Vector]) -> list[Vector]:
        """Returns S. `q` is the result of `load_q`, or is empty if Q stays in shared memory."""
        raise NotImplementedError

    def pv_mma(self, acc: list[Vector], p: Sequence[Vector], step: Vector) -> list[Vector]:
        """Returns `acc + P @ V`, given the pairs of P."""
        raise NotImplementedError

    @property
    def _first_row(self) -> Vector:
        """The warp's first query."""
        return (self.thread >> 5) * (8 * self.config.own_queries)

    def _q(self, gemm: int) -> SharedTile:
        start = ptx.shared_memory(self.thread.builder) + self.config.q_offset(gemm)
        return SharedTile(start, self.config.qk[gemm][0], self.config.block_m)

    def _k(self, gemm: int, step: Vector) -> SharedTile:
        return SharedTile(self._start(gemm, step), self.config.qk[gemm][0], self.config.block_n)

    def _v(self, step: Vector) -> SharedTile:
        start = self._start(self.config.v_index, step)
        return SharedTile(start, self.config.dtype, self.config.block_n, transposed=True)

    def _start(self, number: int, step: Vector) -> Vector:
        stage = step.like(step.builder.urem(step.value, step.lift(STAGES).value))
        offset = stage * self.config.stage_bytes + self.config.k_offset(number)
        return ptx.shared_memory(step.builder) + offset

    def _zero_scores(self) -> list[Vector]:
        return [self.thread.lift(0, "f32")] * self.config.own_scores

    def _k_blocks(self, length: int) -> range:
        """The first k of each MMA, which takes 32 bytes."""
        return range(0, length, 32 // self.config.tiling.itemsize)

    def _q_fragments(self, gemm: int, k: int) -> list[list[Any]]:
        parts = (self._q(gemm).moved(row, k) for row in range(0, 8 * self.config.own_queries, 16))
        return [x.fragment(A, self.thread, self._first_row, self.thread.lift(0)) for x in parts]

    def _p_fragments(self, p: Sequence[Vector]) -> Iterator[list[list[Any]]]:
        """Rounds P to fragments of A, and yields those of each K block.

        In tf32 a thread's two keys stand for the k that the MMA expects of it, which are 4 apart.
        """
        builder, dtype = self.thread.builder, self.config.dtype
        if dtype == "f32":
            halves = (
                [ptx.to_tf32(builder, words(pair)[n].value) for pair in pairs]
                for pairs in _batched(p, self.config.own_queries)
                for n in (0, 1)
            )
        else:
            halves = (
                [words(cast(pair, dtype))[0].value for pair in pairs]
                for pairs in _batched(p, self.config.own_queries)
            )
        for low, high in _batched(list(halves), 2):
            yield [low[n : n + 2] + high[n : n + 2] for n in range(0, len(low), 2)]


class Wgmma(AttentionAtom):
    """`wgmma`, which is only issued: its results must be waited for."""

    def qk_mma(self, gemm: int, step: Vector, q: Sequence[Vector]) -> list[Vector]:
        def descriptors(tile: SharedTile) -> list[Vector]:
            blocks = range(self.config.qk[gemm][1] // 16)
            offsets = (k // 4 * tile.lines * SMEM_LINE + k % 4 * 32 for k in blocks)
            return [ptx.descriptor(tile.start, 0) + (offset >> 4) for offset in offsets]

        a_parts = _batched(q, 4) or _batched(descriptors(self._q(gemm)), 1)
        pairs = list(zip(a_parts, descriptors(self._k(gemm, step)), strict=True))
        transposed = (False,) if q else (False, False)
        scores = ptx.wgmma([self.config.qk[gemm][0]] * 2, self.config.own_scores, pairs, transposed)
        return [step.like(x, "f32") for x in scores]

    def pv_mma(self, acc: list[Vector], p: Sequence[Vector], step: Vector) -> list[Vector]:
        v = ptx.descriptor(self._v(step).start, self.config.block_n * SMEM_LINE)
        a_parts = ([*map(step.like, a)] for [a] in self._p_fragments(p))
        pairs = [(a, v + n * SMEM_LINE) for n, a in enumerate(a_parts)]
        new = ptx.wgmma([self.config.dtype] * 2, [x.value for x in acc], pairs, (True,))
        return list(map(acc[0].like, new))


class MmaSync(AttentionAtom):
    """`mma.sync` on fragments from `ldmatrix`, as in FlashAttention-2."""

    def qk_mma(self, gemm: int, step: Vector, q: Sequence[Vector]) -> list[Vector]:
        held = _batched(_batched([x.value for x in q], 4), self.config.own_queries // 2)
        scores, keys = self._zero_scores(), self._k(gemm, step)
        for n, k in enumerate(self._k_blocks(self.config.qk[gemm][1])):
            a_parts = held[n] if q else self._q_fragments(gemm, k)
            scores = self._k_block(scores, a_parts, keys.moved(0, k))
        return scores

    def pv_mma(self, acc: list[Vector], p: Sequence[Vector], step: Vector) -> list[Vector]:
        blocks = self._k_blocks(self.config.block_n)
        for k, a_parts in zip(blocks, self._p_fragments(p), strict=True):
            acc = self._k_block(acc, a_parts, self._v(step).moved(0, k))
        return acc

    def _k_block(self, acc: list[Vector], a_parts: Sequence[Any], b: SharedTile) -> list[Vector]:
        """Multiplies by 16 columns of `b` at a time, so that few of its fragments are live."""
        thread, zero, results = self.thread, self.thread.lift(0), list[Vector]()
        for n, part in enumerate(_batched(acc, 8 * len(a_parts))):
            if b.transposed and b.dtype == "f32":  # in the order of the keys in P's fragments
                found = b.moved(16 * n, 0).tf32_fragment(B, thread >> 2 & 7, (thread & 3) * 2, 1)
            else:
                found = b.moved(16 * n, 0).fragment(B, thread, zero, zero)
            results += multiply([b.dtype] * 2, part, a_parts, [found])
        return results


class Fma(AttentionAtom):
    """True float32, on CUDA cores. The threads of a quad exchange P by shuffles."""

    def qk_mma(self, gemm: int, step: Vector, q: Sequence[Vector]) -> list[Vector]:
        config, queries, keys = self.config, self._q(gemm), self._k(gemm, step)
        row, key = self._first_row + (self.thread >> 2 & 7), (self.thread & 3) * 2

        def body(number: Vector, scores: list[Vector]) -> list[Vector]:
            first, lanes = number * _FMA_UNROLL, keys.chunk
            for k in range(0, _FMA_UNROLL, lanes):
                rows = range(0, 8 * config.own_queries, 8)
                a = [queries.moved(i, k).read(row, first, lanes) for i in rows]
                columns = (j + n for j in range(0, config.block_n, 8) for n in (0, 1))
                b = [keys.moved(j, k).read(key, first, lanes) for j in columns]
                for n in range(lanes):
                    scores = _outer_product(scores, [x[n] for x in a], [x[n] for x in b])
            return scores

        return _loop(config.qk[gemm][1] // _FMA_UNROLL, self._zero_scores(), body)

    def pv_mma(self, acc: list[Vector], p: Sequence[Vector], step: Vector) -> list[Vector]:
        config, values, rank = self.config, self._v(step), self.thread & 3

        def body(distance: Vector, acc: list[Vector]) -> list[Vector]:
            """Adds the keys of one thread of the quad."""
            for group, pairs in enumerate(_batched(p, config.own_queries)):
                for n in (0, 1):
                    a = [ptx.shuffle_xor(words(x)[n], distance).bitcast("f32") for x in pairs]
                    parts = (values.moved(j, 8 * group + n) for j in range(0, config.v_dim, 8))
                    b = [x for part in parts for x in part.read(rank * 2, (rank ^ distance) * 2, 2)]
                    acc = _outer_product(acc, a, b)
            return acc

        return _loop(_QUAD, acc, body)


def _batched(items: Sequence[Any], size: int) -> list[list[Any]]:
    return [list(items[n : n + size]) for n in range(0, len(items), size)]


def _outer_product(acc: list[Vector], a: list[Vector], b: list[Vector]) -> list[Vector]:
    """Adds to each accumulator the `a` of its query times the `b` of its column."""
    factors = ((x, y) for pair, x in itertools.product(_batched(b, 2), a) for y in pair)
    return [x.fma(y, total) for (x, y), total in zip(factors, acc, strict=True)]


def _loop(
    count: int, state: list[Vector], body: Callable[[Vector, list[Vector]], list[Vector]]
) -> list[Vector]:
    """Emits `for n in range(count): state = body(n, state)`, where `count` is at least one."""
    builder = state[0].builder
    before, inside = builder.block, builder.append_basic_block()
    builder.branch(inside)
    builder.position_at_end(inside)
    initial = [Vector(builder, I32(0), "u32"), *state]
    number, *current = phis = [x.like(builder.phi(x.value.type)) for x in initial]
    following, *state = updated = [number + 1, *body(number, current)]
    for phi, first, later in zip(phis, initial, updated, strict=True):
        phi.value.add_incoming(first.value, before)
        phi.value.add_incoming(later.value, builder.block)
    builder.cbranch((following < count).value, inside, after := builder.append_basic_block())
    builder.position_at_end(after)
    return state


ATOMS: dict[str, type[AttentionAtom]] = {"fma": Fma, "mma.sync": MmaSync, "wgmma": Wgmma}
