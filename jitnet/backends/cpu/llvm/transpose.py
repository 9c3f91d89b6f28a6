"""The vocabulary for tiles that lie turned in memory: rows side by side, and lanes far apart.

Each lane moves four rows at once, and blocks of four by four are turned over in registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jitnet.backends.llvm import arithmetic
from jitnet.backends.llvm.memory import advance
from jitnet.backends.llvm.tiles import Argument, TileType, intrinsic
from jitnet.backends.llvm.vectors import Vector, vector_type


def _form(pointer: Argument, lanes: Argument) -> TileType:
    return TileType(pointer.type.dtype[:-1], pointer.type.rows, lanes.literal)


def _blocks(
    pointer: Argument, offset: Argument, lanes: int, count: Argument, stride: Argument
) -> Iterator[tuple[int, list[Vector]]]:
    """The first of every four rows, and its place in each lane. The last four may step back."""
    start, step, rows = advance(pointer.scalar, offset.scalar), stride.scalar, pointer.type.rows
    numbers = [step.lift(lane) for lane in range(lanes)]
    if (count.literal or 0) < lanes:  # a lane past the count falls on the last
        numbers = [arithmetic.minimum(count.scalar - 1, number) for number in numbers]
    places = [advance(start, number * step) for number in numbers]
    for first in (min(row, rows - 4) for row in range(0, rows, 4)):
        yield first, [advance(place, step.lift(first)) for place in places]


def _joined(parts: Sequence[Vector]) -> Vector:
    half = len(parts) // 2
    return _joined(parts[:half]).concat(_joined(parts[half:])) if half else parts[0]


def _turned(four: Sequence[Vector]) -> list[Vector]:
    """Four vectors, with each block of four lanes transposed."""
    lanes = four[0].lanes

    def mixed(left: Vector, right: Vector, *picks: int) -> Vector:
        return left.concat(right).extract([b + pick for b in range(0, lanes, 4) for pick in picks])

    a, b, c, d = four
    pairs = [
        [mixed(*two, n, lanes + n, n + 1, lanes + n + 1) for two in ((a, b), (c, d))]
        for n in (0, 2)
    ]
    return [mixed(x, y, n, n + 1, lanes + n, lanes + n + 1) for x, y in pairs for n in (0, 2)]


@intrinsic(lambda pointer, _, lanes, *rest: _form(pointer, lanes))
def load_turned(
    form: TileType,
    pointer: Argument,
    offset: Argument,
    _: Argument,
    count: Argument,
    stride: Argument,
) -> list[Vector]:
    """`load_turned(p, offset, lanes, count, stride)`: `load`, if the rows of `p` are neighbours."""
    kind, rows = vector_type(form.dtype, 4), dict[int, Vector]()
    for first, places in _blocks(pointer, offset, form.lanes, count, stride):
        fours = [p.like(p.builder.load(p.value, typ=kind, align=1), form.dtype) for p in places]
        rows.update(enumerate(_turned([_joined(fours[n::4]) for n in range(4)]), first))
    return list(rows.values())


@intrinsic(lambda *_: None)
def store_turned(
    _: None,
    pointer: Argument,
    offset: Argument,
    value: Argument,
    lanes: Argument,
    count: Argument,
    stride: Argument,
) -> None:
    """`store_turned(p, offset, value, lanes, count, stride)`: the inverse of `load_turned`."""
    form = _form(pointer, lanes)
    rows = [arithmetic.cast(row, form.dtype) for row in value.broadcast(form)]
    for first, places in _blocks(pointer, offset, form.lanes, count, stride):
        turned = _turned(rows[first : first + 4])
        for lane in reversed(range(form.lanes)):  # the last one overwrites those past the count
            block = lane - lane % 4
            four = turned[lane % 4].extract(range(block, block + 4))
            pointer.builder.store(four.value, places[lane].value, align=1)
