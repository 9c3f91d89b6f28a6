"""Intrinsics for programmatic dependent launch, in kernels that have work to do before the wait."""

from __future__ import annotations

from jitnet.backends.cuda.llvm import ptx
from jitnet.backends.llvm.tiles import Argument, intrinsic


@intrinsic(lambda _: None)
def pdl_wait(_: None, waits: Argument) -> None:
    """`pdl_wait(waits)`: if `waits`, waits for the earlier kernels to end."""
    ptx.pdl_wait(waits.builder, (waits.scalar > 0).value)


@intrinsic(lambda: None)
def pdl_trigger(_: None, context: Argument) -> None:
    """`pdl_trigger()`: lets the next kernel start."""
    ptx.pdl_trigger(context.builder)
