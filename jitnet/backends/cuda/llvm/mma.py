"""The three ways to multiply a step of a tile: by each thread, by warps, or by warpgroups.

All read the same layout. Shared memory is lines of 128 bytes, whose eight 16-byte chunks are
permuted by the line's number, so that no access meets a bank twice. A line holds one step of a
row; in a *turned* factor it holds neighbouring rows at one depth.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.backends.cuda.codegen.gemm.config import LINE, Tiling
from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.targets import VECTOR, WARP
from jitnet.backends.llvm.vectors import Vector

LEFT, RIGHT = 0, 1
_SIDE = 16  # plain threads form a square


def swizzle(line: Vector, byte: Vector) -> Vector:
    """Where a byte of a line lies, from the start of line zero."""
    return line * LINE + (byte ^ (line & 7) << 4)


@dataclass(frozen=True)
class Engine:
    """A thread's view of the tile."""

    tiling: Tiling
    thread: Vector

    def place(self, side: int, step: Vector, own: Vector, deep: Vector) -> Vector:
        """The address of a factor's element, by its row or column and its depth within `step`."""
        tiling, line, along = self.tiling, own, deep
        if tiling.turned[side]:
            line, along = (own & -tiling.depth) + deep, own & tiling.depth - 1
        return self.start(side, step) + swizzle(line, along * tiling.itemsize)

    def start(self, side: int, step: Vector) -> Vector:
        """The address of a factor's part of the stage that holds `step`."""
        tiling, builder = self.tiling, step.builder
        stage = step.like(builder.urem(step.value, step.lift(tiling.stages).value))
        offset = stage * tiling.stage_bytes + side * tiling.rows * LINE
        return ptx.shared_memory(builder) + offset

    def corner(self) -> tuple[Vector, Vector]:
        """The row and column of the thread's first sum."""
        raise NotImplementedError

    def offsets(self) -> Iterator[tuple[int, int]]:
        """How far from the corner each of its sums lies."""
        raise NotImplementedError

    def multiply(self, sums: list[Vector], step: Vector, *part: Vector) -> list[Vector]:
        """`sums` plus the products of a step, or of one part of it."""
        raise NotImplementedError


class Threads(Engine):
    """Plain arithmetic, in any type. A part is 16 bytes deep."""

    def _run(self, side: int) -> int:
        """How many neighbouring rows or columns a thread takes: in a turned factor, a vector."""
        tiling = self.tiling
        count = (tiling.rows, tiling.columns)[side] // _SIDE
        return min(count, VECTOR // tiling.itemsize) if tiling.turned[side] else 1

    def _own(self, side: int) -> list[int]:
        size, run = (self.tiling.rows, self.tiling.columns)[side], self._run(side)
        return [start + n for start in range(0, size, _SIDE * run) for n in range(run)]

    def corner(self) -> tuple[Vector, Vector]:
        return (self.thread >> 4) * self._run(LEFT), (self.thread & 15) * self._run(RIGHT)

    def offsets(self) -> Iterator[tuple[int, int]]:
        return itertools.product(self._own(LEFT), self._own(RIGHT))

    def _elements(self, side: int, step: Vector, part: Vector) -> dict[tuple[int, int], Vector]:
        """The thread's elements of a factor, by offset and depth."""
        tiling, first, run = self.tiling, self.corner()[side], self._run(side)
        depth = VECTOR // tiling.itemsize
        lanes, found = (run if tiling.turned[side] else depth), {}
        for own in self._own(side)[::run]:
            for deep in range(depth if tiling.turned[side] else 1):
                address = self.place(side, step, first + own, part * depth + deep)
                vector = ptx.read(address, tiling.dtype, lanes)
                for n in range(lanes):
                    found[(own + n, deep) if tiling.turned[side] else (own, n)] = vector.extract(
                        [n]
                    )
        return found

    def multiply(self, sums: list[Vector], step: Vector, *part: Vector) -> list[Vector]:
        left, right = (self._elements(side, step, *part) for side in (LEFT, RIGHT))
        for deep in range(VECTOR // self.tiling.itemsize):
            pairs = zip(self.offsets(), sums, strict=True)
            sums = [left[i, deep].fma(right[j, deep], total) for (i, j), total in pairs]
        return sums


class Warps(Engine):
    """`mma.sync`. Each warp has a rectangle of 16 by 8 fragments. A part is 32 bytes deep."""

    @property
    def _shape(self) -> tuple[int, int]:
        """The rows and columns of a warp."""
        tiling = self.tiling
        down = 4 if tiling.threads > 4 * WARP and tiling.rows > tiling.columns else 2
        return tiling.rows // down, tiling.columns * down * WARP // tiling.threads

    def _origin(self) -> tuple[Vector, Vector]:
        (rows, columns), warp = self._shape, self.thread >> 5
        across = self.tiling.columns // columns
        return (warp >> across.bit_length() - 1) * rows, (warp & across - 1) * columns

    def corner(self) -> tuple[Vector, Vector]:
        row, column = self._origin()
        return row + (self.thread >> 2 & 7), column + (self.thread & 3) * 2

    def offsets(self) -> Iterator[tuple[int, int]]:
        rows, columns = self._shape
        for row, column in itertools.product(range(0, rows, 16), range(0, columns, 8)):
            yield from itertools.product((row, row + 8), (column, column + 1))

    def _fragments(self, side: int, step: Vector, part: Vector) -> Iterator[Sequence[Any]]:
        """Four registers for each 16 rows or columns: both eights, for each half of the depth."""
        tiling, thread, turned = self.tiling, self.thread, self.tiling.turned[side]
        half = VECTOR // tiling.itemsize
        for start in range(0, self._shape[side], 16):
            own, deep = self._origin()[side] + start, part * (2 * half)
            if turned and tiling.dtype == "f32":  # only halves can be turned as they are loaded
                own, deep = own + (thread >> 2 & 7), deep + (thread & 3)
                places = (self.place(side, step, own + i, deep + k) for k in (0, 4) for i in (0, 8))
                found = [ptx.read(place, "u32").value for place in places]
            else:
                own += thread & (8 if turned else 15)
                deep += (thread >> 4 & 1) * half + (thread & 7 * turned)
                found = ptx.matrices(self.place(side, step, own, deep), turned)
            if tiling.dtype == "f32":
                found = [ptx.to_tf32(step.builder, word) for word in found]
            yield found

    def multiply(self, sums: list[Vector], step: Vector, *part: Vector) -> list[Vector]:
        left = list(self._fragments(LEFT, step, *part))
        right = [found[n::2] for found in self._fragments(RIGHT, step, *part) for n in (0, 1)]
        results: list[Any] = []
        for a, b in itertools.product(left, right):
            old = [total.value for total in sums[len(results) : len(results) + 4]]
            results += ptx.warp_product(step.builder, self.tiling.dtype, old, [*a, *b])
        return list(map(sums[0].like, results))


class Warpgroups(Warps):
    """`wgmma`. Four warps take 64 whole rows, straight from shared memory, a step at once."""

    @property
    def _shape(self) -> tuple[int, int]:
        return 16, self.tiling.columns

    def _origin(self) -> tuple[Vector, Vector]:
        return (self.thread >> 5) * 16, self.thread.lift(0)

    def multiply(self, sums: list[Vector], step: Vector, *part: Vector) -> list[Vector]:
        """With no `sums`, the products alone."""
        tiling, panel = self.tiling, 64 * LINE
        starts = self.start(LEFT, step) + (self.thread >> 7) * panel, self.start(RIGHT, step)
        left, right = (ptx.descriptor(start, panel) for start in starts)
        paces = [(16 * LINE if turned else 32) >> 4 for turned in tiling.turned[:2]]
        pairs = [([left + n * paces[0]], right + n * paces[1]) for n in range(4)]
        old = [total.value for total in sums] or tiling.sums
        new = ptx.warpgroup_product(tiling.dtype, old, pairs, tiling.turned[:2])
        return [step.like(total, "f32") for total in new]


ENGINES: dict[str, tuple[type[Engine], int]] = {
    "threads": (Threads, 8),
    "warps": (Warps, 4),
    "warpgroups": (Warpgroups, 1),
}
"""Each with the parts in which it takes a step."""
