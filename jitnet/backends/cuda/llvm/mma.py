"""The MMA atoms: FMA per thread, `mma.sync` per warp, and `wgmma` per warpgroup.

All read shared memory with the 128-byte swizzle: a line's eight 16-byte chunks are permuted by its
index, against bank conflicts. In a K-major operand a line holds one row's K for a step; in a
transposed (MN-major) one it holds adjacent rows at one k.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.backends.cuda.codegen.gemm.config import SMEM_LINE, TileConfig
from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.targets import VECTOR, WARP
from jitnet.backends.llvm.vectors import Vector

A, B = 0, 1
_SIDE = 16  # FMA threads form a square


def swizzle(line: Vector, byte: Vector) -> Vector:
    """The swizzled offset of a byte of a line."""
    return line * SMEM_LINE + (byte ^ (line & 7) << 4)


@dataclass(frozen=True)
class MmaAtom:
    """One thread's part in multiplying a block's tile. `side` is `A` or `B`."""

    tiling: TileConfig
    thread: Vector

    def address(self, side: int, step: Vector, mn: Vector, k: Vector) -> Vector:
        """The shared-memory address of an operand's element (`mn`, `k`) within `step`."""
        tiling, line, along = self.tiling, mn, k
        if tiling.transposed[side]:
            line, along = (mn & -tiling.k) + k, mn & tiling.k - 1
        return self.start(side, step) + swizzle(line, along * tiling.itemsize)

    def start(self, side: int, step: Vector) -> Vector:
        """The address of an operand's tile in the stage that holds `step`."""
        tiling, builder = self.tiling, step.builder
        stage = step.like(builder.urem(step.value, step.lift(tiling.stages).value))
        offset = stage * tiling.stage_bytes + side * tiling.m * SMEM_LINE
        return ptx.shared_memory(builder) + offset

    def origin(self) -> tuple[Vector, Vector]:
        """The row and column of the thread's first accumulator."""
        raise NotImplementedError

    def offsets(self) -> Iterator[tuple[int, int]]:
        """The row and column of each accumulator, relative to the origin."""
        raise NotImplementedError

    def mma(self, acc: list[Vector], step: Vector, *k_block: Vector) -> list[Vector]:
        """Returns `acc + A @ B` for a step, or for one K block of it."""
        raise NotImplementedError


class Fma(MmaAtom):
    """Scalar FMAs on CUDA cores, in any type. A K block is 16 bytes."""

    def _run(self, side: int) -> int:
        """How many adjacent rows or columns a thread takes: a vector, if they are contiguous."""
        tiling = self.tiling
        count = (tiling.m, tiling.n)[side] // _SIDE
        return min(count, VECTOR // tiling.itemsize) if tiling.transposed[side] else 1

    def _mn_offsets(self, side: int) -> list[int]:
        size, run = (self.tiling.m, self.tiling.n)[side], self._run(side)
        return [start + n for start in range(0, size, _SIDE * run) for n in range(run)]

    def origin(self) -> tuple[Vector, Vector]:
        return (self.thread >> 4) * self._run(A), (self.thread & 15) * self._run(B)

    def offsets(self) -> Iterator[tuple[int, int]]:
        return itertools.product(self._mn_offsets(A), self._mn_offsets(B))

    def _elements(self, side: int, step: Vector, k_block: Vector) -> dict[tuple[int, int], Vector]:
        """Loads the thread's elements of an operand, keyed by (mn, k)."""
        tiling, first, run = self.tiling, self.origin()[side], self._run(side)
        chunk = VECTOR // tiling.itemsize
        lanes, found = (run if tiling.transposed[side] else chunk), {}
        for mn in self._mn_offsets(side)[::run]:
            for k in range(chunk if tiling.transposed[side] else 1):
                at = self.address(side, step, first + mn, k_block * chunk + k)
                vector = ptx.read(at, tiling.dtype, lanes)
                for n in range(lanes):
                    found[(mn + n, k) if tiling.transposed[side] else (mn, n)] = vector.extract([n])
        return found

    def mma(self, acc: list[Vector], step: Vector, *k_block: Vector) -> list[Vector]:
        a_parts, b_parts = (self._elements(side, step, *k_block) for side in (A, B))
        for k in range(VECTOR // self.tiling.itemsize):
            pairs = zip(self.offsets(), acc, strict=True)
            acc = [a_parts[i, k].fma(b_parts[j, k], x) for (i, j), x in pairs]
        return acc


class MmaSync(MmaAtom):
    """`mma.sync`. Each warp has a rectangle of 16 x 8 fragments. A K block is 32 bytes."""

    @property
    def _shape(self) -> tuple[int, int]:
        """The rows and columns of a warp's tile."""
        tiling = self.tiling
        down = 4 if tiling.threads > 4 * WARP and tiling.m > tiling.n else 2
        return tiling.m // down, tiling.n * down * WARP // tiling.threads

    def _warp_origin(self) -> tuple[Vector, Vector]:
        (rows, columns), warp = self._shape, self.thread >> 5
        across = self.tiling.n // columns
        return (warp >> across.bit_length() - 1) * rows, (warp & across - 1) * columns

    def origin(self) -> tuple[Vector, Vector]:
        row, column = self._warp_origin()
        return row + (self.thread >> 2 & 7), column + (self.thread & 3) * 2

    def offsets(self) -> Iterator[tuple[int, int]]:
        rows, columns = self._shape
        for row, column in itertools.product(range(0, rows, 16), range(0, columns, 8)):
            yield from itertools.product((row, row + 8), (column, column + 1))

    def _fragments(self, side: int, step: Vector, k_block: Vector) -> Iterator[Sequence[Any]]:
        """Yields four registers per 16 rows or columns: two groups of eight, by two K chunks."""
        tiling, thread, transposed = self.tiling, self.thread, self.tiling.transposed[side]
        chunk = VECTOR // tiling.itemsize
        for start in range(0, self._shape[side], 16):
            mn, k = self._warp_origin()[side] + start, k_block * (2 * chunk)
            if transposed and tiling.dtype == "f32":  # `ldmatrix.trans` is for 16 bits only
                mn, k = mn + (thread >> 2 & 7), k + (thread & 3)
                at = (self.address(side, step, mn + i, k + j) for j in (0, 4) for i in (0, 8))
                found = [ptx.read(address, "u32").value for address in at]
            else:
                mn += thread & (8 if transposed else 15)
                k += (thread >> 4 & 1) * chunk + (thread & 7 * transposed)
                found = ptx.ldmatrix(self.address(side, step, mn, k), transposed)
            if tiling.dtype == "f32":
                found = [ptx.to_tf32(step.builder, word) for word in found]
            yield found

    def mma(self, acc: list[Vector], step: Vector, *k_block: Vector) -> list[Vector]:
        a_parts = list(self._fragments(A, step, *k_block))
        b_parts = [found[n::2] for found in self._fragments(B, step, *k_block) for n in (0, 1)]
        results: list[Any] = []
        for a, b in itertools.product(a_parts, b_parts):
            old = [x.value for x in acc[len(results) : len(results) + 4]]
            results += ptx.mma_sync(step.builder, self.tiling.dtype, old, [*a, *b])
        return list(map(acc[0].like, results))


class Wgmma(MmaSync):
    """`wgmma`. A warpgroup takes 64 whole rows and a whole step, straight from shared memory."""

    @property
    def _shape(self) -> tuple[int, int]:
        return 16, self.tiling.n

    def _warp_origin(self) -> tuple[Vector, Vector]:
        return (self.thread >> 5) * 16, self.thread.lift(0)

    def mma(self, acc: list[Vector], step: Vector, *k_block: Vector) -> list[Vector]:
        """An empty `acc` starts from zero."""
        tiling, panel = self.tiling, 64 * SMEM_LINE
        starts = self.start(A, step) + (self.thread >> 7) * panel, self.start(B, step)
        a, b = (ptx.descriptor(start, panel) for start in starts)
        strides = [(16 * SMEM_LINE if flag else 32) >> 4 for flag in tiling.transposed[:2]]
        pairs = [([a + n * strides[0]], b + n * strides[1]) for n in range(4)]
        old = [x.value for x in acc] or tiling.accumulators
        new = ptx.wgmma(tiling.dtype, old, pairs, tiling.transposed[:2])
        return [step.like(x, "f32") for x in new]


ATOMS: dict[str, tuple[type[MmaAtom], int]] = {
    "fma": (Fma, 8),
    "mma.sync": (MmaSync, 4),
    "wgmma": (Wgmma, 1),
}
"""Each atom, with its number of K blocks per step."""
