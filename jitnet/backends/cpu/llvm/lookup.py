"""The intrinsic that looks up a small table of float32 by permuting registers, on x86."""

from __future__ import annotations

from functools import partial

from jitnet.backends.cpu.llvm.dots import by_registers
from jitnet.backends.llvm import arithmetic
from jitnet.backends.llvm.tiles import Argument, TileType, intrinsic
from jitnet.backends.llvm.vectors import Vector, call

_PERMUTES = {8: "llvm.x86.avx2.permps", 16: "llvm.x86.avx512.permvar.sf.512"}


def _permuted(table: Vector, positions: Vector) -> Vector:
    lanes = positions.lanes
    if table.lanes > lanes:
        low, high = (_permuted(table.extract(range(n, n + lanes)), positions) for n in (0, lanes))
        return (positions < lanes).select(low, high)
    kind = table.value.type
    return table.like(call(table.builder, _PERMUTES[lanes], kind, table.value, positions.value))


@intrinsic(lambda table, positions, _: positions.type._replace(dtype="f32"))
def lookup(_: TileType, table: Argument, positions: Argument, lanes: Argument) -> list[Vector]:
    """`lookup(table, positions, lanes)`: elements of a 16-lane `table`, in registers of `lanes`."""
    rows = (arithmetic.cast(row, "i32") for row in positions.rows)
    return [by_registers(partial(_permuted, table.scalar), lanes.literal, row) for row in rows]
