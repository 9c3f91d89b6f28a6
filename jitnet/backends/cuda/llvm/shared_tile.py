"""An MMA operand in shared memory, and the ways in which a thread reads it.

All operands have the 128-byte swizzle: a line's eight 16-byte chunks are permuted by its index,
against bank conflicts. In a K-major operand a line holds adjacent k of one row; in a transposed
(MN-major) one it holds adjacent rows at one k. What exceeds a line continues in the next panel.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from jitnet.backends.cuda.codegen.gemm.config import SMEM_LINE
from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.targets import VECTOR
from jitnet.backends.llvm.vectors import Vector, bits

A, B = 0, 1
_PERIOD = 8  # lines after which the swizzle repeats


def swizzle(line: Vector, byte: Vector) -> Vector:
    """The swizzled offset of a byte of a line."""
    return line * SMEM_LINE + (byte ^ (line & _PERIOD - 1) << 4)


class SharedTile(NamedTuple):
    """A tile whose elements are indexed by (mn, k)."""

    start: Vector
    dtype: str
    lines: int
    """The lines in a panel."""
    transposed: bool = False
    origin: tuple[int, int] = (0, 0)
    """A constant that is added to each index. Most of it becomes an instruction's offset."""

    @property
    def chunk(self) -> int:
        """The elements in 16 bytes."""
        return VECTOR * 8 // bits(self.dtype)

    def moved(self, mn: int, k: int) -> SharedTile:
        """The part of the tile that begins at (`mn`, `k`)."""
        return self._replace(origin=(self.origin[0] + mn, self.origin[1] + k))

    def _address(self, mn: Vector, k: Vector) -> tuple[Vector, int]:
        """An element's address, as a register and a constant, so that reads share registers."""
        order, size = -1 if self.transposed else 1, bits(self.dtype) // 8
        (line, along), (down, across) = (mn, k)[::order], self.origin[::order]
        panels, bytes_across = divmod(across * size, SMEM_LINE)
        byte = along * size + bytes_across
        line += (byte >> 7) * self.lines + down % _PERIOD
        offset = (panels * self.lines + down - down % _PERIOD) * SMEM_LINE
        return self.start + swizzle(line, byte & SMEM_LINE - 1), offset

    def read(self, mn: Vector, k: Vector, lanes: int = 1) -> list[Vector]:
        """Loads `lanes` elements of a line."""
        address, offset = self._address(mn, k)
        vector = ptx.read(address, self.dtype, lanes, offset)
        return [vector.extract([n]) for n in range(lanes)]

    def fragment(self, side: int, thread: Vector, mn: Vector, k: Vector) -> list[Any]:
        """Loads a warp's 16 rows by 32 bytes of K, in the order in which `mma.sync` takes them.

        Each of the four registers is part of eight rows by 16 bytes. Those of A step through the
        rows first, and those of B through K.
        """
        if self.transposed and self.dtype == "f32":  # `ldmatrix.trans` is for 16 bits only
            return self.tf32_fragment(side, mn + (thread >> 2 & 7), k + (thread & 3), spacing=4)
        halves, line = (thread >> 3 & 1, thread >> 4 & 1), thread & 7
        mn, k = mn + halves[side] * 8, k + halves[1 - side] * self.chunk
        place = self._address(mn, k + line) if self.transposed else self._address(mn + line, k)
        found = ptx.ldmatrix(*place, self.transposed)
        return [ptx.to_tf32(k.builder, x) for x in found] if self.dtype == "f32" else found

    def tf32_fragment(self, side: int, mn: Vector, k: Vector, spacing: int) -> list[Any]:
        """Loads a fragment word by word, from the thread's `k` and from `k + spacing`."""
        halves = ((n & 1, n >> 1) for n in range(4))
        parts = (self.moved(half[side] * 8, half[1 - side] * spacing) for half in halves)
        return [ptx.to_tf32(k.builder, x.read(mn, k)[0].bitcast("u32").value) for x in parts]
