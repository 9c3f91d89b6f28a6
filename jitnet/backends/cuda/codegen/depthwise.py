"""A row schedule for a weighted window that is no contraction, such as a depthwise convolution.

A thread takes several neighbours along the sliding axis, which share each weight and most inputs.
In the gradient of the weights, the neighbours are the taps, and the sum runs along the image.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from jitnet.backends.codegen.vectorization import can_vectorize
from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import ThreadWriter
from jitnet.backends.cuda.targets import PROCESSORS
from jitnet.compiler.analysis import loops
from jitnet.compiler.ir.expr import (
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Reduce,
    Var,
    const,
    loads,
    serials,
)
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_THREADS = 128
_ENOUGH = PROCESSORS * 128  # threads; where there would be fewer, each takes fewer neighbours
_MOST_NEIGHBOURS, _MOST_LANES = 8, 4
_MOST_UNROLLED = 8
_FARTHEST = 4  # steps of one loop, for one step of the loop that it slides with

MOST_STEPS = 1024
"""Of one sum. A longer one would need parts for its accuracy."""


def schedule(kernel: Kernel) -> ThreadWriter | None:
    """The writer that holds the source; None unless a window slides, at places enough."""
    if (total := _weighted_sum(kernel)) is None:
        return None
    found = coalescing.accesses(kernel)
    across = coalescing.contiguous(found, [x for x in kernel.axes if can_vectorize(kernel, x)])
    places = [axis for axis in kernel.axes if axis is not across]
    _, place, tap = min(_slides(total, places), key=lambda x: x[0], default=(0, None, None))
    if place is None or tap is None:
        return None
    lanes = min(coalescing.width(found, across), _MOST_LANES) if across else 1
    unrolled = _unrolled(total, tap)
    count = _neighbours(
        place, loops.trip_count(unrolled.over[-1:]), loops.trip_count(kernel.axes) // lanes
    )
    if count == 1:
        return None
    kernel = kernel.with_roots(rewrite(kernel.roots, done={total: unrolled}))
    return _written(
        replace(kernel, axes=tuple(coalescing.ending_in(across, kernel.axes))), place, count, lanes
    )


def _weighted_sum(kernel: Kernel) -> Reduce | None:
    if kernel.sequential or any(s.mask is not TRUE or s.combine for s in kernel.stores):
        return None
    match loops.inner_loops(kernel):
        case [Reduce("add", over, Apply("mul")) as total] if total.free >= {*kernel.axes}:
            is_bounded = all(var.extent.free <= {*kernel.axes} for var in over)
            steps = math.prod(intervals.interval(var.extent)[1] for var in over)
            return total if is_bounded and steps <= MOST_STEPS else None
    return None


def _slides(total: Reduce, places: list[Var]) -> Iterator[tuple[int, Var, Var]]:
    """The axes and summed loops that move a read alike, each pair after the ratio of its steps.

    One factor must stay in place along the axis.
    """
    lengths = {var for loop in total.over for var in loop.extent.free}
    fixed = [x for x in (*reversed(places), *total.over) if isinstance(x.extent, Const)]
    everywhere = frozenset.intersection(*(factor.free for factor in total.body.args))
    for load in loads(total.body):
        steps = {var: polynomials.stride(load.index[0], var) for var in fixed if var not in lengths}
        moving = {var: step for var, step in steps.items() if step not in (None, ZERO)}
        for place in (var for var in moving if var in places and var not in everywhere):
            for tap in (var for var in moving if var in total.over):
                for pair in ((place, tap), (tap, place)):
                    ratio, uneven = polynomials.divide(*(moving[var] for var in pair))
                    if (
                        uneven is ZERO
                        and isinstance(ratio, Const)
                        and abs(ratio.value) <= _FARTHEST
                    ):
                        yield abs(ratio.value), place, tap


def _unrolled(total: Reduce, tap: Var) -> Reduce:
    """`total`, with `tap` innermost, or as much of it as can be unrolled."""
    length, others = loops.trip_count([tap]), [var for var in total.over if var is not tap]
    if length <= _MOST_UNROLLED:
        return Reduce(total.op, (*others, tap), total.body)
    inner = next(n for n in range(_MOST_UNROLLED, 0, -1) if length % n == 0)
    coarse, fine = (Var(next(serials), const(n)) for n in (length // inner, inner))
    [body] = substitute([total.body], {tap: add(mul(coarse, inner), fine)})
    return Reduce(total.op, (*others, coarse, fine), body)


def _neighbours(place: Var, taps: int, vectors: int) -> int:
    """As many as make the fewest loads, while there are threads enough."""
    length = loops.trip_count([place])
    counts = range(1, min(length, _MOST_NEIGHBOURS, max(vectors // _ENOUGH, 1)) + 1)
    return min(counts, key=lambda count: -(-length // count) * (count + 2 * taps - 1))


def _written(kernel: Kernel, place: Var, count: int, lanes: int) -> ThreadWriter | None:
    tile = Var(next(serials), index.ceildiv(place.extent, count))
    axes = [tile if axis is place else axis for axis in kernel.axes]
    threads = coalescing.vectors(axes, lanes)
    writer = ThreadWriter(kernel, _THREADS, index.ceildiv(threads, _THREADS))
    writer.leave_unless_below(number := add(mul(writer.block, _THREADS), writer.thread), threads)
    values = writer.position("i", axes, number, lanes)
    last = add(place.extent, -count)  # where the last tile steps back to
    first = writer.named("first", index.minimum(mul(values[tile], count), last), add(last, 1))
    moves: list[dict[Expr, Expr]] = [values | {place: add(first, n)} for n in range(count)]
    [total] = (x for x in loops.inner_loops(kernel) if isinstance(x, Reduce))
    totals = [substitute([total], move)[0] for move in moves]
    sums = [x for x in totals if isinstance(x, Reduce) and len(x.over) == len(total.over)]
    if len(set(sums)) < count:  # the padding has swallowed one
        return None
    kernels = [kernel.with_roots(substitute(kernel.roots, move)) for move in moves]
    writer.expect([root for k in kernels for root in k.roots])
    writer.unroll_and_jam(sums)
    writer.store_all([store for k in kernels for store in k.stores], {})
    return writer
