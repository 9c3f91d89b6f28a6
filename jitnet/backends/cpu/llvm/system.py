"""Intrinsics for the plan runner: atomics on 64-bit words, a clock, and indirect calls."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from jitnet.backends.llvm.tiles import Argument, TileType, define
from jitnet.backends.llvm.vectors import I32, I64, Vector, call


def _primitive(result: str | None) -> Callable[[Callable[..., Any]], Any]:
    """Defines an intrinsic on int64s from a function of an IR builder and LLVM values."""

    def register(lower: Any) -> Any:
        def emit(out: TileType | None, *args: Argument) -> list[Vector]:
            builder = args[0].builder
            value = lower(builder, *(arg.scalar.value for arg in args))
            return [Vector(builder, value, out.dtype)] if out else []

        return define(lower.__name__, lambda *_: TileType(result) if result else None, emit)

    return register


def _word(builder: Any, base: Any, number: Any) -> Any:
    return builder.gep(builder.inttoptr(base, I64.as_pointer()), [number])


@_primitive("i64")
def get(builder: Any, base: Any, number: Any) -> Any:
    """`get(address, n)`: loads word `n`, with acquire ordering."""
    return builder.load_atomic(_word(builder, base, number), "acquire", 8)


@_primitive(None)
def put(builder: Any, base: Any, number: Any, value: Any) -> None:
    """`put(address, n, value)`: stores word `n`, with release ordering."""
    builder.store_atomic(value, _word(builder, base, number), "release", 8)


@_primitive(None)
def increase(builder: Any, base: Any, number: Any, value: Any) -> None:
    """`increase(address, n, value)`: adds to word `n` atomically."""
    builder.atomic_rmw("add", _word(builder, base, number), value, "acq_rel")


@_primitive("b8")
def cas(builder: Any, base: Any, number: Any, old: Any, new: Any) -> Any:
    """`cas(address, n, old, new)`: compare-and-swap. Returns whether it succeeded."""
    result = builder.cmpxchg(_word(builder, base, number), old, new, "acq_rel", "acquire")
    return builder.extract_value(result, 1)


@_primitive(None)
def invoke(builder: Any, function: Any, *args: Any) -> None:
    """`invoke(address, *args)`: calls a kernel."""
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(args))
    builder.call(builder.inttoptr(function, kind.as_pointer()), args)


@_primitive("i64")
def nanoseconds(builder: Any, spare: Any) -> Any:
    """`nanoseconds(address)`: the monotonic clock. It uses two words at `address` as scratch."""
    call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), spare)
    seconds, rest = (builder.load(_word(builder, spare, I64(n))) for n in range(2))
    return builder.add(builder.mul(seconds, I64(10**9)), rest)


@_primitive(None)
def relax(builder: Any, spins: Any) -> None:
    """`relax(spins)`: one iteration of a spin-wait. Every 256th yields the core."""
    if builder.module.triple.startswith("x86"):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    with builder.if_then(builder.icmp_signed("==", builder.and_(spins, I64(255)), I64(255))):
        call(builder, "sched_yield", I32)
