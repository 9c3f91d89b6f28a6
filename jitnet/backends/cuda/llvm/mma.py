"""The MMA atoms: FMA per thread, `mma.sync` per warp, and `wgmma` per warpgroup."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.backends.cuda.codegen.gemm.config import SMEM_LINE, TileConfig
from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.llvm.shared_tile import A, B, SharedTile
from jitnet.backends.cuda.targets import VECTOR, WARP
from jitnet.backends.llvm.vectors import Vector

_SIDE = 16  # FMA threads form a square


def multiply(
    dtypes: Sequence[str], acc: Sequence[Vector], a_parts: Sequence[Any], b_parts: Sequence[Any]
) -> list[Vector]:
    """Returns `acc + A @ B` by `mma.sync`, given a K block's fragments of 16 rows and 16 columns.

    `acc` has four values for each 16 x 8 fragment, which are in column-major order.
    """
    values, columns = [x.value for x in acc], [b[n : n + 2] for b in b_parts for n in (0, 2)]
    for (i, a), (j, b) in itertools.product(enumerate(a_parts), enumerate(columns)):
        at = 4 * (j * len(a_parts) + i)
        values[at : at + 4] = ptx.mma_sync(acc[0].builder, dtypes, values[at : at + 4], [*a, *b])
    return list(map(acc[0].like, values))


@dataclass(frozen=True)
class MmaAtom:
    """One thread's part in multiplying a block's tile. `side` is `A` or `B`."""

    tiling: TileConfig
    thread: Vector

    def operand(self, side: int, step: Vector) -> SharedTile:
        """An operand's tile in the stage that holds `step`."""
        tiling, builder = self.tiling, step.builder
        stage = step.like(builder.urem(step.value, step.lift(tiling.stages).value))
        offset = stage * tiling.stage_bytes + side * tiling.m * SMEM_LINE
        start = ptx.shared_memory(builder) + offset
        return SharedTile(start, tiling.dtype, tiling.k, tiling.transposed[side])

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
        """Threads lie in Z-order: a vector that neighbours share is read in half the cycles."""
        thread = self.thread
        row = (thread >> 1 & 1) + (thread >> 3 & 2) + (thread >> 4 & 12)
        column = (thread & 1) + (thread >> 1 & 6) + (thread >> 2 & 8)
        return row * self._run(A), column * self._run(B)

    def offsets(self) -> Iterator[tuple[int, int]]:
        return itertools.product(self._mn_offsets(A), self._mn_offsets(B))

    def _elements(self, side: int, step: Vector, k_block: Vector) -> dict[tuple[int, int], Vector]:
        """Loads the thread's elements of an operand, keyed by (mn, k)."""
        tile, first, run = self.operand(side, step), self.origin()[side], self._run(side)
        lanes, found = (run if tile.transposed else tile.chunk), {}
        for mn in self._mn_offsets(side)[::run]:
            for k in range(tile.chunk if tile.transposed else 1):
                for n, x in enumerate(tile.moved(mn, k).read(first, k_block * tile.chunk, lanes)):
                    found[(mn + n, k) if tile.transposed else (mn, n)] = x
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
        down = tiling.threads // WARP if tiling.whole_rows else down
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
        for column, row in itertools.product(range(0, columns, 8), range(0, rows, 16)):
            yield from itertools.product((row, row + 8), (column, column + 1))

    def _fragments(self, side: int, step: Vector, k_block: Vector) -> list[list[Any]]:
        tile, first = self.operand(side, step), self._warp_origin()[side]
        k = k_block * (2 * tile.chunk)
        parts = (tile.moved(start, 0) for start in range(0, self._shape[side], 16))
        return [part.fragment(side, self.thread, first, k) for part in parts]

    def mma(self, acc: list[Vector], step: Vector, *k_block: Vector) -> list[Vector]:
        a_parts, b_parts = (self._fragments(side, step, *k_block) for side in (A, B))
        return multiply(self.tiling.operand_types, acc, a_parts, b_parts)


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
        a = ptx.descriptor(self.operand(A, step).start + (self.thread >> 7) * panel, panel)
        b = ptx.descriptor(self.operand(B, step).start, panel)
        strides = [(16 * SMEM_LINE if flag else 32) >> 4 for flag in tiling.transposed[:2]]
        pairs = [([a + n * strides[0]], b + n * strides[1]) for n in range(4)]
        old = [x.value for x in acc] or tiling.accumulators
        new = ptx.wgmma(tiling.operand_types, old, pairs, tiling.transposed[:2])
        return [step.like(x, tiling.acc_type) for x in new]


ATOMS: dict[str, tuple[type[MmaAtom], int]] = {
    "fma": (Fma, 8),
    "mma.sync": (MmaSync, 4),
    "wgmma": (Wgmma, 1),
}
"""Each atom, with its number of K blocks per step."""
