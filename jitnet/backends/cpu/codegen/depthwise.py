"""A row schedule for a weighted window that is no contraction, such as a depthwise convolution.

A tile holds several neighbours along the sliding axis. They share each weight and most inputs,
and only the two at its ends can meet the padding.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from jitnet.backends.cpu.codegen import vectorize
from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.backends.cpu.codegen.tasks import Axis
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis import loops
from jitnet.compiler.ir.expr import TRUE, Apply, Const, Expr, Reduce, Var
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import intervals
from jitnet.compiler.symbolic.polynomials import add
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import estimate

_NEIGHBOURS, _REGISTERS = 4, 2  # with a row of weights, their sums fill sixteen registers
_LONG = 4096  # channels, which tasks then share as well
_MOST_TAPS = 7  # along each axis


def emit(kernel: Kernel, order: Sequence[Var], target: Target) -> CpuEmitter | None:
    """The writer, if a window slides along the last axis but one of `order`, which has lanes."""
    total = _window(kernel, order)
    if total is None:
        return None
    *outer, place, across = order
    emitter = CpuEmitter(kernel, [], target)
    with ExitStack() as nest:
        for number, axis in enumerate(outer):
            nest.enter_context(emitter.over(axis, "i", rank=number))
        start, stop = emitter.task_bounds("m", Axis(place.extent, _NEIGHBOURS), len(outer))
        nest.enter_context(
            emitter.function.block(f"for m in range({start}, {stop}, {_NEIGHBOURS})")
        )
        last = add(place.extent, -_NEIGHBOURS)  # where the last tile steps back to
        name = emitter.function.assign("first", f"minimum(m, {emitter.value(last)})")
        first = emitter.bound(name, add(last, 1))
        moves: list[dict[Expr, Expr]] = [{place: add(first, n)} for n in range(_NEIGHBOURS)]
        totals = [substitute([total], move)[0] for move in moves]
        sums = [x for x in totals if isinstance(x, Reduce) and x.over == total.over]
        if len(set(sums)) < _NEIGHBOURS:  # the padding has swallowed one
            return None
        kernels = [kernel.with_roots(substitute(kernel.roots, move)) for move in moves]
        emitter.expect([root for k in kernels for root in k.roots])
        width = vectorize.width(kernel.roots, across, target, _REGISTERS)
        rank = len(outer) + 1 if estimate(across.extent) > _LONG else None
        nest.enter_context(emitter.over(across, "j", width, rank))
        emitter.unroll_and_jam(sums)
        for store in (store for k in kernels for store in k.stores):
            emitter.store(store)
    return emitter


def _window(kernel: Kernel, order: Sequence[Var]) -> Reduce | None:
    """The kernel's one sum, if its loops are short, and one factor stays in place."""
    if kernel.sequential or any(s.mask is not TRUE or s.combine for s in kernel.stores):
        return None
    match loops.inner_loops(kernel), order:
        case [Reduce("add", over, Apply("mul", factors)) as total], [*_, place, _]:
            is_whole = total.free >= {*order} and all(isinstance(v.extent, Const) for v in over)
            is_small = is_whole and all(loops.trip_count([v]) <= _MOST_TAPS for v in over)
            is_shared = any(x.reads and place not in x.free for x in factors)
            if is_small and is_shared and intervals.nonnegative(add(place.extent, -_NEIGHBOURS)):
                return total
    return None
