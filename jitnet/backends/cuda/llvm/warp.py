"""Intrinsics for a warp's votes, and for shared memory as an array of 32-bit counters."""

from __future__ import annotations

from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.llvm.arithmetic import cast
from jitnet.backends.llvm.tiles import Argument, TileType, intrinsic
from jitnet.backends.llvm.vectors import Vector


@intrinsic(lambda: None)
def warp_barrier(_: None, context: Argument) -> None:
    """`warp_barrier()`: waits for all threads of the warp."""
    ptx.warp_barrier(context.builder)


@intrinsic(lambda _: TileType("i64"))
def ballot(_: TileType, holds: Argument) -> list[Vector]:
    """`ballot(holds)`: a bit for each lane of the warp in which it does."""
    return [cast(ptx.ballot(holds.scalar), "i64")]


@intrinsic(lambda *_: TileType("i64"))
def peers(_: TileType, digit: Argument, bits: Argument) -> list[Vector]:
    """`peers(digit, bits)`: a bit for each lane of the warp that has the same `digit`."""
    value = cast(digit.scalar, "u32")
    same = value.lift(2**32 - 1)
    for bit in range(bits.literal):
        votes = ptx.ballot(is_set := (value & 1 << bit) > 0)
        same = same & is_set.select(votes, ~votes)
    return [cast(same, "i64")]


@intrinsic(lambda _: TileType("i64"))
def popcount(_: TileType, word: Argument) -> list[Vector]:
    """`popcount(word)`: how many of the low 32 bits are set."""
    return [cast(cast(word.scalar, "u32").intrinsic("ctpop"), "i64")]


def _address(slot: Argument) -> Vector:
    return ptx.shared_memory(slot.builder) + cast(slot.scalar, "u32") * 4


@intrinsic(lambda _: TileType("i64"))
def load_shared(_: TileType, slot: Argument) -> list[Vector]:
    """`load_shared(slot)`: a counter."""
    return [cast(ptx.read(_address(slot), "u32"), "i64")]


@intrinsic(lambda *_: None)
def store_shared(_: None, slot: Argument, count: Argument) -> None:
    """`store_shared(slot, count)`: sets a counter."""
    ptx.write(_address(slot), cast(count.scalar, "u32"))
