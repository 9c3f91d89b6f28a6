"""Intrinsics for barriers, and for reductions within a block by shuffles and shared memory."""

from __future__ import annotations

import functools
from collections.abc import Callable

from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.llvm.ptx import from_words, words
from jitnet.backends.cuda.targets import WARP
from jitnet.backends.llvm import tiles
from jitnet.backends.llvm.arithmetic import cast
from jitnet.backends.llvm.tiles import Argument, TileType
from jitnet.backends.llvm.vectors import Vector, bits


@tiles.intrinsic(lambda: None)
def barrier(_: None, context: Argument) -> None:
    """`barrier()`: waits for all threads of the block."""
    ptx.barrier(context.builder)


def _group_reduce(
    combine: Callable[[Vector, Vector], Vector], out: TileType, *args: Argument
) -> list[Vector]:
    """`group_add(value, size, spacing)` and the like: an all-reduce, with equal bits in all."""
    value, size, spacing = args
    x = value.scalar if bits(out.dtype) >= 32 else cast(value.scalar, "i32")
    distances = [spacing.literal << n for n in range(size.literal.bit_length() - 1)]
    for distance in distances:
        if distance < WARP:
            other = from_words([ptx.shuffle_xor(w, distance) for w in words(x)], x.dtype)
            x = combine(x, other)
    if far := [distance for distance in distances if distance >= WARP]:
        x = functools.reduce(combine, _of_each_warp(x, far))
    return [cast(x, out.dtype)]


def _of_each_warp(x: Vector, distances: list[int]) -> list[Vector]:
    """Gathers `x` from the threads whose index differs only in the bits `distances`."""
    builder, parts = x.builder, words(x)
    thread, memory = ptx.special(builder, "tid"), ptx.shared_memory(builder)

    def address(owner: Vector, part: int) -> Vector:
        return memory + (owner * len(parts) + part) * 4

    for part, word in enumerate(parts):
        ptx.write(address(thread, part), word)
    ptx.barrier(builder)
    first, steps = thread & ~sum(distances), range(0, sum(distances) + 1, distances[0])
    found = [ptx.read(address(first + step, 0), x.dtype, x.lanes) for step in steps]
    ptx.barrier(builder)
    return found


for _name, _combine in tiles.COMBINERS.items():
    tiles.add(f"group_{_name}", lambda x, *_: x.type, functools.partial(_group_reduce, _combine))
