"""The schedule for depthwise convolutions, and other sliding windows that are not GEMMs.

A thread computes several adjacent outputs along the sliding axis, which share each weight and most
inputs. In the weight gradient the outputs are the taps, and the image is reduced.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from jitnet.backends.codegen.depthwise import unroll_outputs, weighted_sum
from jitnet.backends.codegen.vectorization import can_vectorize
from jitnet.backends.cuda.codegen import coalescing, realignment
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.targets import Target
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.expr import ZERO, Const, Reduce, Var, const, loads, serials
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic import index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_THREADS = 128
_ENOUGH = 128  # threads to fill an SM; below that, each computes fewer outputs
_MAX_OUTPUTS, _MAX_LANES, _MAX_UNROLL = 8, 4, 8
_MAX_TAPS = 25  # of a window that is unrolled both ways
_MAX_STRIDE = 4  # the largest stride or dilation of the window

MAX_REDUCTION = 1024
"""The longest reduction. A longer one needs partial sums to stay accurate."""


def schedule(kernel: Kernel, target: Target) -> CudaEmitter | None:
    """Emits the kernel, or returns None unless it is a sliding window with enough outputs."""
    if (reduction := weighted_sum(kernel)) is None or not _is_short(reduction, kernel):
        return None
    found = coalescing.accesses(kernel)
    across = coalescing.contiguous(found, [x for x in kernel.axes if can_vectorize(kernel, x)])
    outputs = [x for x in kernel.axes if x is not across]
    _, axis, tap = min(_slides(reduction, outputs), key=lambda x: x[0], default=(0, None, None))
    if axis is None or tap is None:
        return None
    lanes = min(coalescing.width(found, across), _MAX_LANES) if across else 1
    unrolled = _unrolled(reduction, tap)
    taps, vectors = trip_count(unrolled.over[-1:]), trip_count(kernel.axes) // lanes
    count = _outputs_per_thread(axis, taps, vectors, target)
    if count == 1:
        return None
    kernel = kernel.with_roots(rewrite(kernel.roots, done={reduction: unrolled}))
    kernel = replace(kernel, axes=tuple(coalescing.ending_in(across, kernel.axes)))
    return _emit(kernel, axis, count, lanes)


def _is_short(reduction: Reduce, kernel: Kernel) -> bool:
    is_bounded = all(var.extent.free <= {*kernel.axes} for var in reduction.over)
    steps = math.prod(intervals.interval(var.extent)[1] for var in reduction.over)
    return is_bounded and steps <= MAX_REDUCTION


def _slides(reduction: Reduce, outputs: list[Var]) -> Iterator[tuple[int, Var, Var]]:
    """Yields (stride ratio, output axis, tap) for each two loops that slide the same load.

    One operand of the multiplication, the weight, must not depend on the output axis.
    """
    lengths = {var for loop in reduction.over for var in loop.extent.free}
    fixed = [x for x in (*reversed(outputs), *reduction.over) if isinstance(x.extent, Const)]
    everywhere = frozenset.intersection(*(x.free for x in reduction.body.args))
    for load in loads(reduction.body):
        steps = {var: polynomials.stride(load.index[0], var) for var in fixed if var not in lengths}
        moving = {var: step for var, step in steps.items() if step not in (None, ZERO)}
        for axis in (var for var in moving if var in outputs and var not in everywhere):
            for tap in (var for var in moving if var in reduction.over):
                for pair in ((axis, tap), (tap, axis)):
                    ratio, uneven = polynomials.divide(*(moving[var] for var in pair))
                    is_exact = uneven is ZERO
                    if is_exact and isinstance(ratio, Const) and abs(ratio.value) <= _MAX_STRIDE:
                        yield abs(ratio.value), axis, tap


def _unrolled(reduction: Reduce, tap: Var) -> Reduce:
    """`reduction`, with `tap` innermost, or as much of it as can be unrolled."""
    length, others = trip_count([tap]), [var for var in reduction.over if var is not tap]
    if length <= _MAX_UNROLL:
        return Reduce(reduction.op, (*others, tap), reduction.body)
    inner = next(n for n in range(_MAX_UNROLL, 0, -1) if length % n == 0)
    coarse, fine = (Var(next(serials), const(n)) for n in (length // inner, inner))
    [body] = substitute([reduction.body], {tap: add(mul(coarse, inner), fine)})
    return Reduce(reduction.op, (*others, coarse, fine), body)


def _outputs_per_thread(axis: Var, taps: int, vectors: int, target: Target) -> int:
    """The count that minimizes loads, while leaving enough threads."""
    length = trip_count([axis])
    spare = max(vectors // (OPTIONS.full_grid or target.sm_count * _ENOUGH), 1)
    counts = range(1, min(length, _MAX_OUTPUTS, spare) + 1)
    return min(counts, key=lambda count: -(-length // count) * (count + 2 * taps - 1))


def _emit(kernel: Kernel, axis: Var, count: int, lanes: int) -> CudaEmitter | None:
    tile = Var(next(serials), index.ceildiv(axis.extent, count))
    axes = [tile if x is axis else x for x in kernel.axes]
    emitter, number = CudaEmitter.flat(kernel, _THREADS, coalescing.vectors(axes, lanes))
    values = emitter.position("i", axes, number, lanes)
    last = add(axis.extent, -count)  # the last tile overlaps its neighbour, to stay in bounds
    first = emitter.named("first", index.minimum(mul(values[tile], count), last), add(last, 1))
    outputs = [values | {axis: add(first, n)} for n in range(count)]
    if (unrolled := unroll_outputs(emitter, kernel, outputs)) is None:
        return None
    (sums, stores), taps = unrolled, unrolled[0][0].over[-1:]
    vector = emitter.function.lanes(sums[0].free)
    if vector and (shifting := realignment.shifting_tap(sums[0], vector)) and shifting not in taps:
        taps = (shifting, *taps) if trip_count([shifting, *taps]) <= _MAX_TAPS else taps
    emitter.unroll_and_jam(sums, taps)
    emitter.store_all(stores, {})
    return emitter
