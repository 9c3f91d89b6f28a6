"""Transposing loads and stores, for tiles whose rows are adjacent in memory and lanes strided.

Each lane moves four rows as one vector, and 4 x 4 blocks are transposed in registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jitnet.backends.llvm import arithmetic
from jitnet.backends.llvm.memory import advance, lane_pointers, load_type
from jitnet.backends.llvm.tiles import Argument, TileType, intrinsic
from jitnet.backends.llvm.vectors import Vector, vector_type


def _blocks(
    pointer: Argument, offset: Argument, lanes: Argument, count: Argument, stride: Argument
) -> Iterator[tuple[int, list[Vector]]]:
    """Yields every fourth row and its address in each lane. The last block may overlap."""
    start, rows = advance(pointer.scalar, offset.scalar), pointer.type.rows
    ptrs = lane_pointers(start, lanes.literal, count, stride)
    for first in (min(row, rows - 4) for row in range(0, rows, 4)):
        yield first, [advance(ptr, stride.scalar.lift(first)) for ptr in ptrs]


def _concat(parts: Sequence[Vector]) -> Vector:
    half = len(parts) // 2
    return _concat(parts[:half]).concat(_concat(parts[half:])) if half else parts[0]


def _transpose(four: Sequence[Vector]) -> list[Vector]:
    """Transposes each 4 x 4 block of four vectors."""
    lanes = four[0].lanes

    def mixed(left: Vector, right: Vector, *picks: int) -> Vector:
        return left.concat(right).extract([b + pick for b in range(0, lanes, 4) for pick in picks])

    a, b, c, d = four
    pairs = [
        [mixed(*two, n, lanes + n, n + 1, lanes + n + 1) for two in ((a, b), (c, d))]
        for n in (0, 2)
    ]
    return [mixed(x, y, n, n + 1, lanes + n, lanes + n + 1) for x, y in pairs for n in (0, 2)]


@intrinsic(load_type)
def load_transposed(out: TileType, *args: Argument) -> list[Vector]:
    """`load_transposed(p, offset, lanes, count, stride)`: `load`, for adjacent rows of `p`."""
    kind, rows = vector_type(out.dtype, 4), dict[int, Vector]()
    for first, ptrs in _blocks(*args):
        quads = [p.like(p.builder.load(p.value, typ=kind, align=1), out.dtype) for p in ptrs]
        rows.update(enumerate(_transpose([_concat(quads[n::4]) for n in range(4)]), first))
    return list(rows.values())


@intrinsic(lambda *_: None)
def store_transposed(_: None, pointer: Argument, offset: Argument, *args: Argument) -> None:
    """`store_transposed(p, offset, value, lanes, count, stride)`: the matching `store`."""
    value, *extent = args
    out = load_type(pointer, offset, *extent)
    rows = [arithmetic.cast(row, out.dtype) for row in value.broadcast(out)]
    for first, ptrs in _blocks(pointer, offset, *extent):
        columns = _transpose(rows[first : first + 4])
        for lane in reversed(range(out.lanes)):  # the last one overwrites those past the count
            block = lane - lane % 4
            four = columns[lane % 4].extract(range(block, block + 4))
            pointer.builder.store(four.value, ptrs[lane].value, align=1)
