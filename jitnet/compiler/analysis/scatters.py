"""Classifies a scatter kernel, for the passes and schedules that run one on a GPU."""

from __future__ import annotations

from jitnet.compiler.analysis.loops import asserts_in, is_recurrent
from jitnet.compiler.ir.dtypes import INT32, INT64
from jitnet.compiler.ir.expr import Var
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic.shape_env import estimate

MAX_PRIVATE = 4096
"""The elements of a target that each block of a GPU can keep a copy of."""

WIDE = 16
"""The columns from which one sort for all of them is cheaper than atomics for each."""

MANY_TERMS = 1 << 16
"""What a symbolic count of terms is taken as: more kernels cost little if it is short."""


def is_scatter(kernel: Kernel) -> bool:
    """Whether `kernel` is serial only because its stores may collide."""
    is_serial = bool(kernel.sequential) and len(kernel.stores) == 1
    return is_serial and not (kernel.sorts or is_recurrent(kernel))


def is_long(kernel: Kernel) -> bool:
    """Whether so many of a scatter's updates may collide that it is worth several kernels."""
    updates = estimate(*(var.extent for var in kernel.sequential), symbol=MANY_TERMS)
    return updates >= OPTIONS.min_parallel_updates


def is_atomic(kernel: Kernel) -> bool:
    """Whether a scatter gives the same bits in any order, and the hardware has its operation."""
    store = kernel.stores[0]
    return store.value.dtype in (INT32, INT64) and store.combine in ("add", "maximum", "minimum")


def columns_of(kernel: Kernel) -> dict[int, Var]:
    """The axes of a scatter's target that a loop runs through by itself, each with that loop."""
    [store] = kernel.stores
    checks = [store.mask, *(check.holds for check in asserts_in(kernel))]
    return {
        axis: var
        for axis, var in enumerate(store.index)
        if isinstance(var, Var) and var in kernel.axes and var not in kernel.sequential
        if sum(var in x.free for x in (*store.index, *checks)) == 1
    }
