"""The intrinsics that replace a gather of float32s by a permutation of registers, on x86."""

from __future__ import annotations

from functools import partial
from typing import Any

from jitnet.backends.cpu.llvm.dots import by_registers
from jitnet.backends.llvm import arithmetic
from jitnet.backends.llvm.memory import advance, gather, masked_load
from jitnet.backends.llvm.tiles import Argument, TileType, first_lanes, intrinsic
from jitnet.backends.llvm.vectors import I64, Vector, call, if_else, mangled

_FAR = 1 << 61  # beyond every offset
_PERMUTES = {8: "llvm.x86.avx2.permps", 16: "llvm.x86.avx512.permvar.sf.512"}


def _permuted(table: Vector, positions: Vector) -> Vector:
    lanes = positions.lanes
    if table.lanes > lanes:
        low, high = (_permuted(table.extract(range(n, n + lanes)), positions) for n in (0, lanes))
        return (positions < lanes).select(low, high)
    kind = table.value.type
    return table.like(call(table.builder, _PERMUTES[lanes], kind, table.value, positions.value))


@intrinsic(lambda _, offsets, *masks: offsets.type._replace(dtype="f32"))
def gather_nearby(out: TileType, *args: Argument) -> list[Vector]:
    """`gather_nearby(p, offsets, lanes, mask)`: `gather`, by one load if a register spans it.

    `mask` is `lanes` or all false. The span does not depend on it, and so can be hoisted.
    """
    pointer, offsets, lanes, mask = args
    builder, base, places = pointer.builder, pointer.scalar, offsets.scalar
    [spanned], [active] = (x.broadcast(out._replace(dtype="b8")) for x in (lanes, mask))

    def extremum(name: str, neutral: int) -> Vector:
        values = spanned.select(places, neutral).value
        function = f"llvm.vector.reduce.{name}.{mangled(values.type)}"
        return places.like(call(builder, function, I64, values))

    first, last = extremum("smin", _FAR), extremum("smax", -_FAR)

    def permuted() -> Any:
        is_active = active.like(active.any()).splat(out.lanes)
        is_read = first_lanes(last - first + 1, out.lanes) & is_active
        window = masked_load(advance(base, first), is_read)
        positions = arithmetic.cast(places - first.splat(out.lanes), "i32")
        return active.select(_permuted(window, positions), 0.0).value

    def gathered() -> Any:
        return gather(out, pointer, offsets, mask)[0].value

    is_near = (last - first < out.lanes).value
    return [base.like(if_else(builder, is_near, permuted, gathered), "f32")]


@intrinsic(lambda table, positions, _: positions.type._replace(dtype="f32"))
def lookup(_: TileType, table: Argument, positions: Argument, lanes: Argument) -> list[Vector]:
    """`lookup(table, positions, lanes)`: elements of a 16-lane `table`, in registers of `lanes`."""
    rows = (arithmetic.cast(row, "i32") for row in positions.rows)
    return [by_registers(partial(_permuted, table.scalar), lanes.literal, row) for row in rows]
