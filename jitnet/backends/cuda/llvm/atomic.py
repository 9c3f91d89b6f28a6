"""Intrinsics that update an integer in global memory atomically, and return nothing."""

from __future__ import annotations

import functools

from jitnet.backends.llvm import tiles
from jitnet.backends.llvm.arithmetic import cast
from jitnet.backends.llvm.tiles import Argument


def _atomic(op: str, changes: str | None, _: None, pointer: Argument, update: Argument) -> None:
    """`atomic_add(p, value)` and the like. A plain load spares most updates of an extreme."""
    builder, address = pointer.builder, pointer.scalar.value
    value = cast(update.scalar, pointer.type.dtype[:-1])
    seen = value.like(builder.load(address, typ=value.value.type)) if changes else value.lift(0)
    with builder.if_then(value.compare(changes or "!=", seen).value):
        builder.atomic_rmw(op, address, value.value, "monotonic")


for _name, _op, _changes in ("add", "add", None), ("maximum", "max", ">"), ("minimum", "min", "<"):
    tiles.add(f"atomic_{_name}", lambda *_: None, functools.partial(_atomic, _op, _changes))
