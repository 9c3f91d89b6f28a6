"""Intrinsics by which a block's threads exchange values: reductions, scans and transposes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.targets import WARP
from jitnet.backends.llvm import tiles
from jitnet.backends.llvm.arithmetic import cast
from jitnet.backends.llvm.tiles import Argument, TileType
from jitnet.backends.llvm.vectors import Vector, bits, build_vector, from_words, words

_Combine: TypeAlias = Callable[[Vector, Vector], Vector]


@tiles.intrinsic(lambda: None)
def barrier(_: None, context: Argument) -> None:
    """`barrier()`: waits for all threads of the block."""
    ptx.barrier(context.builder)


def _group_reduce(combine: _Combine, out: TileType, *args: Argument) -> list[Vector]:
    """`group_add(value, size, spacing)` and the like: an all-reduce, with equal bits in all."""
    value, size, spacing = args
    x = value.scalar if bits(out.dtype) >= 32 else cast(value.scalar, "i32")
    distances = _powers(spacing.literal, spacing.literal * size.literal)
    return [cast(_all_reduce(combine, x, distances), out.dtype)]


def _powers(first: int, stop: int) -> list[int]:
    return [1 << n for n in range(first.bit_length() - 1, stop.bit_length() - 1)]


def _exchanged(x: Vector, distance: int) -> Vector:
    return from_words([ptx.shuffle_xor(word, distance) for word in words(x)], x.dtype)


def _all_reduce(combine: _Combine, x: Vector, distances: list[int]) -> Vector:
    near, far = [n for n in distances if n < WARP], [n for n in distances if n >= WARP]
    for distance in near:
        x = combine(x, _exchanged(x, distance))
    return functools.reduce(combine, _of_each_warp(x, far, sum(near))) if far else x


@tiles.intrinsic(lambda value, _: TileType(value.type.dtype))
def reduce_scatter(_: TileType, value: Argument, size: Argument) -> list[Vector]:
    """`reduce_scatter(value, size)`: gives thread `n` the sum of row `n % rows`, over its lanes and
    over `size` adjacent threads. Each exchange halves the rows that a thread keeps."""
    lanes = ([row.extract([n]) for n in range(row.lanes)] for row in value.rows)
    sums = [functools.reduce(Vector.__add__, own) for own in lanes]
    thread = ptx.special(value.builder, "tid")
    while half := len(sums) // 2:
        is_upper, pairs = (thread & half) > 0, zip(sums[:half], sums[half:], strict=True)
        sums = [is_upper.select(b, a) + _exchanged(is_upper.select(a, b), half) for a, b in pairs]
    return [_all_reduce(Vector.__add__, sums[0], _powers(value.type.rows, size.literal))]


def _of_each_warp(x: Vector, distances: list[int], equal: int) -> list[Vector]:
    """Gathers `x` from the threads whose index differs only in the bits `distances`.

    It is equal among the threads that differ in the bits `equal`, so one of those writes it.
    """
    builder, parts = x.builder, words(x)
    thread, memory, size = ptx.special(builder, "tid"), ptx.shared_memory(builder), 4 * len(parts)
    with builder.if_then(((thread & equal) < 1).value):
        for start in range(0, len(parts), 4):
            ptx.write(memory + thread * size, build_vector(parts[start : start + 4]), 4 * start)
    ptx.barrier(builder)
    first = memory + (thread & ~(sum(distances) + equal)) * size
    steps = range(0, sum(distances) + 1, distances[0])
    found = [ptx.read(first, x.dtype, x.lanes, step * size) for step in steps]
    ptx.barrier(builder)
    return found


def _prefix(combine: _Combine, _: TileType, *args: Argument) -> list[Vector]:
    """`prefix_add(terms, carry, size)` and the like: an exclusive scan from `carry`, over the lanes
    of `size` adjacent threads, which are at least a warp."""
    terms, prefix, size = args[0].scalar, args[1].scalar, args[2].literal
    lanes = [terms.extract([n]) for n in range(terms.lanes)]
    total, rank = functools.reduce(combine, lanes), ptx.special(terms.builder, "tid") & size - 1
    for distance in _powers(1, WARP):
        other = _exchanged(total, distance)
        prefix = ((rank & distance) > 0).select(combine(prefix, other), prefix)
        total = combine(total, other)
    if far := _powers(WARP, size):
        for warp, other in enumerate(_of_each_warp(total, far, WARP - 1)[:-1], 1):
            prefix = (rank >= warp * WARP).select(combine(prefix, other), prefix)
    return [build_vector([*itertools.accumulate(lanes[:-1], combine, initial=prefix)])]


def _slots(slots: Argument, like: TileType) -> Iterator[list[Vector]]:
    """For each row, the address of each lane's word of shared memory."""
    for row in slots.broadcast(like._replace(dtype="i64")):
        start = ptx.shared_memory(slots.builder)
        yield [start + cast(row.extract([n]), "u32") * 4 for n in range(like.lanes)]


@tiles.intrinsic(lambda *_: None)
def stage(_: None, slots: Argument, value: Argument) -> None:
    """`stage(slots, value)`: writes each element, of up to 32 bits, to a word of shared memory."""
    out = tiles.common([slots, value])._replace(dtype=value.type.dtype)
    for addresses, row in zip(_slots(slots, out), value.broadcast(out), strict=True):
        raw = cast(row.bitcast(f"u{bits(out.dtype)}"), "u32")
        for lane, address in enumerate(addresses):
            ptx.write(address, raw.extract([lane]))


@tiles.intrinsic(lambda slots, like: slots.type._replace(dtype=like.type.dtype))
def unstage(out: TileType, slots: Argument, _: Argument) -> list[Vector]:
    """`unstage(slots, like)`: reads elements of the type of `like`, as `stage` wrote them."""
    rows = (build_vector([ptx.read(x, "u32") for x in row]) for row in _slots(slots, out))
    return [cast(row, f"u{bits(out.dtype)}").bitcast(out.dtype) for row in rows]


for _name, _combine in tiles.COMBINERS.items():
    tiles.add(f"prefix_{_name}", lambda x, *_: x.type, functools.partial(_prefix, _combine))
    tiles.add(f"group_{_name}", lambda x, *_: x.type, functools.partial(_group_reduce, _combine))
