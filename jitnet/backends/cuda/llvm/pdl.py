"""Programmatic dependent launch: a kernel waits for those before it, and triggers the next."""

from __future__ import annotations

from typing import Any

from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.cuda.runtime.graphs import TRIGGERS_FIRST, WAITS
from jitnet.backends.llvm.tiles import Argument, intrinsic
from jitnet.backends.llvm.vectors import Vector


def _has(flags: Vector, flag: int) -> Any:
    return ((flags & flag) > 0).value


def synchronize(builder: Any, waits: Any) -> None:
    """Waits and triggers, in the order that the kernel's last argument asks for."""
    flags = Vector(builder, waits, "i64")
    with builder.if_then(_has(flags, TRIGGERS_FIRST)):
        ptx.pdl_trigger(builder)
    ptx.pdl_wait(builder, _has(flags, WAITS))
    ptx.pdl_trigger(builder)


@intrinsic(lambda _: None)
def pdl_synchronize(_: None, waits: Argument) -> None:
    """`pdl_synchronize(waits)`: `synchronize`, for a kernel that has work to do before it."""
    synchronize(waits.builder, waits.scalar.value)


@intrinsic(lambda _: None)
def pdl_wait(_: None, waits: Argument) -> None:
    """`pdl_wait(waits)`: the wait alone."""
    ptx.pdl_wait(waits.builder, _has(waits.scalar, WAITS))


@intrinsic(lambda: None)
def pdl_trigger(_: None, context: Argument) -> None:
    """`pdl_trigger()`: lets the next kernel start."""
    ptx.pdl_trigger(context.builder)
