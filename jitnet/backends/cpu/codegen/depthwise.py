"""The schedule for depthwise convolutions, and other sliding windows that are not GEMMs.

A tile computes several adjacent outputs along the sliding axis. They share each weight and most
inputs, and only those at its two ends can read the padding.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from jitnet.backends.codegen.depthwise import unroll_outputs, weighted_sum
from jitnet.backends.cpu.codegen import vectorize
from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.backends.cpu.codegen.tasks import Axis
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.ir.expr import Const, Reduce, Var
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import intervals
from jitnet.compiler.symbolic.polynomials import add
from jitnet.compiler.symbolic.shape_env import estimate

_OUTPUTS, _REGISTERS = 4, 2  # with a row of weights, the accumulators fill 16 registers
_LONG = 4096  # channels, beyond which they are also split into tasks
_MAX_TAPS = 7  # along each axis of the window


def emit(kernel: Kernel, order: Sequence[Var], target: Target) -> CpuEmitter | None:
    """Emits the kernel if a window slides along `order[-2]`. It vectorizes `order[-1]`."""
    reduction = weighted_sum(kernel)
    if reduction is None or len(order) < 2 or not _slides(reduction, order[-2]):
        return None
    *outer, axis, across = order
    emitter = CpuEmitter(kernel, [], target)
    with ExitStack() as nest:
        for number, var in enumerate(outer):
            nest.enter_context(emitter.over(var, "i", rank=number))
        start, stop = emitter.task_bounds("m", Axis(axis.extent, _OUTPUTS), len(outer))
        nest.enter_context(emitter.function.block(f"for m in range({start}, {stop}, {_OUTPUTS})"))
        last = add(axis.extent, -_OUTPUTS)  # the last tile overlaps another, to stay in bounds
        name = emitter.function.assign("first", f"minimum(m, {emitter.value(last)})")
        first = emitter.bound(name, add(last, 1))
        unrolled = unroll_outputs(emitter, kernel, [{axis: add(first, n)} for n in range(_OUTPUTS)])
        if unrolled is None:
            return None
        width = vectorize.width(kernel.roots, across, target, _REGISTERS)
        rank = len(outer) + 1 if estimate(across.extent) > _LONG else None
        nest.enter_context(emitter.over(across, "j", width, rank))
        emitter.unroll_and_jam(unrolled[0], unrolled[0][0].over[-1:])
        for store in unrolled[1]:
            emitter.store(store)
    return emitter


def _slides(reduction: Reduce, axis: Var) -> bool:
    """Whether the window is small, and one operand, the weight, does not depend on `axis`."""
    extents = (var.extent for var in reduction.over)
    is_small = all(isinstance(n, Const) and n.value <= _MAX_TAPS for n in extents)
    has_weight = any(x.reads and axis not in x.free for x in reduction.body.args)
    return is_small and has_weight and intervals.nonnegative(add(axis.extent, -_OUTPUTS))
