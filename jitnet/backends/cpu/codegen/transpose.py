"""The pointwise schedule for operands in different memory orders, as in a transpose.

It loads square tiles and transposes them in registers, so that every access is a whole vector. A
single row would read one element from each of many cache lines.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from jitnet.backends.cpu.codegen import vectorize
from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.backends.cpu.codegen.tasks import Axis
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis import loops
from jitnet.compiler.ir.expr import TRUE, Load, Var, loads
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS

_SIMPLE = 8  # simple operations; a longer formula gets a tile of fewer rows


def emit(kernel: Kernel, order: Sequence[Var], target: Target) -> CpuEmitter | None:
    """Emits the kernel if its accesses strided along `order[-1]` are contiguous along another."""
    *others, across = order
    width = vectorize.width(kernel.roots, across, target, 1)
    is_small = width < vectorize.SQUARE or loops.trip_count(order) < OPTIONS.min_transpose
    if is_small or not _can_repeat(kernel):
        return None
    accesses = [*loads(*kernel.roots), *(Load(s.target, s.index, TRUE) for s in kernel.stores)]
    down = next((axis for axis in others if vectorize.can_transpose(accesses, across, axis)), None)
    if down is None:
        return None
    others.remove(down)
    parts = (part for part in loops.subexpressions(kernel.roots) if part.reads)
    is_simple, side = sum(vectorize.cost(part, None) for part in parts) <= _SIMPLE, target.lanes(4)
    rows = side if is_simple and loops.trip_count([down]) >= side else vectorize.SQUARE
    is_transposed = vectorize.access_cost(kernel.stores[0].index[0], across) > 1
    inner = (across, down) if is_transposed else (down, across)  # the last follows the stores
    emitter = CpuEmitter(kernel, kernel.roots, target)
    with ExitStack() as nest:
        for rank, axis in enumerate([*others, *inner]):
            if axis is down:
                bounds = emitter.task_bounds("m", Axis(down.extent, rows), rank)
                nest.enter_context(emitter.row_loop(down, "m", rows, bounds))
            else:
                nest.enter_context(emitter.over(axis, "i", width if axis is across else 1, rank))
        for store in kernel.stores:
            emitter.store(store)
    return emitter


def _can_repeat(kernel: Kernel) -> bool:
    """Whether the kernel is idempotent and pointwise, so the last tile may overlap the previous."""
    is_plain = all(s.mask is TRUE and not s.combine for s in kernel.stores)
    read = {load.source for load in loads(*kernel.roots)}
    is_map = loops.schedule_name(kernel) == "map"
    return is_map and is_plain and read.isdisjoint(s.target for s in kernel.stores)
