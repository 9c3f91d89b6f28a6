"""Intrinsics that update an integer atomically, and return nothing."""

from __future__ import annotations

import functools

from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.llvm import tiles
from jitnet.backends.llvm.arithmetic import cast
from jitnet.backends.llvm.tiles import Argument


def _atomic(op: str, _: None, pointer: Argument, update: Argument) -> None:
    """`atomic_add(p, value)` and the like, in global memory. Adding zero touches nothing."""
    builder, value = pointer.builder, cast(update.scalar, pointer.type.dtype[:-1])
    with builder.if_then((value.compare("!=", 0) | (op != "add")).value):
        builder.atomic_rmw(op, pointer.scalar.value, value.value, "monotonic")


for _name, _op in ("add", "add"), ("maximum", "max"), ("minimum", "min"):
    tiles.add(f"atomic_{_name}", lambda *_: None, functools.partial(_atomic, _op))


@tiles.intrinsic(lambda *_: None)
def add_shared(_: None, slot: Argument, update: Argument) -> None:
    """`add_shared(slot, value)`: adds to an int64 in shared memory, whose atomics have 32 bits."""
    address, value = (
        ptx.shared_memory(slot.builder) + cast(slot.scalar, "u32") * 8,
        cast(update.scalar, "i64"),
    )
    low = cast(value, "u32")
    carry = ptx.fetch_add(address, low) + low < low
    high = cast(value >> 32, "u32") + cast(carry, "u32")
    with slot.builder.if_then(high.compare("!=", 0).value):
        ptx.fetch_add(address + 4, high)
