"""Polyphase decomposition: a transposed strided convolution becomes one GEMM for each phase.

    y[o] = add(x[o // 2 - t] * (w[2 * t + o % 2] if that is a tap) for t < 2), with o < 7 and 3 taps
    ->  y[2 * i] = add(x[i - t] * w[2 * t] for t < 2) for i < 4
        y[2 * i + 1] = x[i] * w[1] for i < 3

Each phase has its own number of outputs and of taps. If all have the same, loop splitting makes the
phase a batch axis of one kernel instead.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

from jitnet.compiler.analysis.attention import matched
from jitnet.compiler.analysis.contraction import match_contraction
from jitnet.compiler.analysis.loops import inner_loops, reindexed, subexpressions, trip_count
from jitnet.compiler.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Load,
    Reduce,
    Var,
    const,
    loads,
)
from jitnet.compiler.ir.graph import source_of
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.layout.packing import packed_copy
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.symbolic import build, index, intervals
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_MAX_PHASES = 27
_MIN_SAVING = 1.5  # the ratio of multiplications that repays a kernel for each phase


def split_phases(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Splits a sum of products by phase, if the phases differ."""
    match inner_loops(kernel):
        case [Reduce("add", over, Apply("mul")) as total] if not kernel.sequential:
            is_large = trip_count([*kernel.axes, *over]) >= OPTIONS.min_phase_work
        case _:
            return None
    if not (is_large and all(var.extent.is_size for var in over)):
        return None
    periods = _periods(kernel, total)
    if not 1 < math.prod(periods.values()) <= _MAX_PHASES:
        return None
    parts = _phases(kernel, periods)
    sums = [(part, loop) for part in parts for loop in inner_loops(part)]
    if not any(map(match_contraction, parts)):
        return None
    work = sum(trip_count([*part.axes, *x.over]) for part, x in sums if isinstance(x, Reduce))
    saves = _MIN_SAVING * work <= trip_count([*kernel.axes, *over])
    is_even = all(index.is_multiple(axis.extent, n) for axis, n in periods.items())
    if is_even and (layouts.cost_model.is_simt or not saves):
        return None
    if padded := _with_padding_copied(kernel, total, periods):
        parts = _phases(padded[1], periods)
    # The first piece chooses the strides of the results, so it should be a GEMM.
    parts.sort(key=lambda part: match_contraction(part) is None)
    return [*(padded[:1] if padded else ()), *(Piece(matched(part)) for part in parts)]


def _periods(kernel: Kernel, total: Reduce) -> dict[Var, int]:
    """The axes whose remainders choose the taps, each with its divisor."""
    found: dict[Var, int] = {}
    for part in subexpressions([total]):
        match part:
            case Apply("index_mod", (Var() as axis, Const(value=period))) if axis in kernel.axes:
                if intervals.nonnegative(sub(axis.extent, 1)):
                    found[axis] = math.lcm(found.get(axis, 1), period)
    return found


def _phases(kernel: Kernel, periods: Mapping[Var, int]) -> list[Kernel]:
    parts = []
    for phase in itertools.product(*map(range, periods.values())):
        counts = {
            axis: index.ceildiv(sub(axis.extent, first), periods[axis])
            for axis, first in zip(periods, phase, strict=True)
        }
        values: dict[Expr, Expr] = {
            axis: add(mul(index.variable(count), periods[axis]), first)
            for (axis, count), first in zip(counts.items(), phase, strict=True)
        }
        if ZERO not in counts.values():
            parts.append(_without_masked_taps(reindexed(kernel, values)))
    return parts


def _without_masked_taps(kernel: Kernel) -> Kernel:
    """Ends each loop of the sum before the steps at which a factor is always masked out."""
    match inner_loops(kernel):
        case [Reduce("add", over, Apply("mul", factors) as term) as total]:
            operands = [*map(build.unwidened, factors)]
        case _:
            return kernel
    mask = build.all_of(x.mask for x in operands if isinstance(x, Load))
    steps: dict[Expr, Expr] = {}
    for var in (x for x in over if x in mask.free and isinstance(x.extent, Const)):
        taken = (
            n for n in range(trip_count([var])) if substitute([mask], {var: const(n)}) != [FALSE]
        )
        steps[var] = index.variable(const(max(taken, default=-1) + 1))
    shorter = build.reduce("add", [steps.get(var, var) for var in over], *substitute([term], steps))
    if any(isinstance(x, Const) and x.value == 0 for x in operands):
        shorter = const(0, total.dtype)
    return kernel.with_roots(rewrite(kernel.roots, done={total: shorter}))


def _with_padding_copied(
    kernel: Kernel, total: Reduce, periods: Mapping[Var, int]
) -> tuple[Piece, Kernel] | None:
    """Pads the input once for all phases, with its channels innermost."""
    pixels = {index.floordiv(axis, const(period)) for axis, period in periods.items()}
    image = next((x for x in loads(total) if not pixels.isdisjoint(subexpressions(x.index))), None)
    if image is None or image.mask is TRUE or any(i.reads for i in image.index):
        return None
    if image.mask is not build.inside(image.index, source_of(image).shape):
        return None
    found = packed_copy(image.source, image.index, kernel.axes, total.over, None, lambda x, _: x)
    if not found:
        return None
    return found[0], kernel.with_roots(rewrite(kernel.roots, done={image: found[1]}))
