"""Polyphase decomposition: a transposed strided convolution becomes one GEMM for each phase.

    y[o] = add(x[o // 2 - t] * (w[2 * t + o % 2] if that is a tap) for t < 2), with o < 7 and 3 taps
    ->  y[2 * i] = add(x[i - t] * w[2 * t] for t < 2) for i < 4
        y[2 * i + 1] = x[i] * w[1] for i < 3

Each phase has its own number of outputs and of taps. If all have the same, loop splitting makes the
phase a batch axis of one kernel instead. A GPU prefers one GEMM with the phases as part of N
(sub-pixel convolution), which multiplies by the missing taps too, but fills its tiles.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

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
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.layout.packing import packable_load, packed_copy
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.symbolic import build, index, intervals
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_MAX_PHASES = 27
_FULL_TILE = 128  # filters that fill a GPU's tiles without the phases
_MIN_SAVING = 1.5  # the ratio of multiplications that repays a kernel for each phase


class Phased(NamedTuple):
    """A large sum of products that is a GEMM in each phase."""

    total: Reduce
    periods: dict[Var, int]
    parts: list[Kernel]


def match_phases(kernel: Kernel) -> Phased | None:
    """Matches a transposed convolution with a stride."""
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
    return Phased(total, periods, parts) if any(map(match_contraction, parts)) else None


def split_phases(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Splits a sum of products by phase, if the phases differ."""
    if not (found := match_phases(kernel)):
        return None
    (total, periods, parts), is_simt = found, layouts.cost_model.is_simt
    sums = [(part, loop) for part in parts for loop in inner_loops(part)]
    work = sum(trip_count([*part.axes, *x.over]) for part, x in sums if isinstance(x, Reduce))
    saves = _MIN_SAVING * work <= trip_count([*kernel.axes, *total.over])
    is_even = all(index.is_multiple(axis.extent, n) for axis, n in periods.items())
    filters = max(trip_count(gemm.n) for gemm in map(match_contraction, parts) if gemm)
    wants_subpixel = is_simt and (filters < _FULL_TILE or not is_even)
    if wants_subpixel and (merged := _as_subpixel(kernel, total, periods)):
        return [Piece(matched(merged))]
    if is_even and (is_simt or not saves):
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


def _image(total: Reduce, periods: Mapping[Var, int]) -> Load | None:
    """The load of the input's pixels, if its mask only pads."""
    pixels = {index.floordiv(axis, const(period)) for axis, period in periods.items()}
    found = (x for x in loads(total) if not pixels.isdisjoint(subexpressions(x.index)))
    return next(map(packable_load, found), None)


def _as_subpixel(kernel: Kernel, total: Reduce, periods: Mapping[Var, int]) -> Kernel | None:
    """Groups the outputs that read the same window of the input. The groups at the ends may be
    partial, so the stores are masked."""
    if (image := _image(total, periods)) is None:
        return None
    position, values, split = list(image.index), dict[Expr, Expr](), dict[Expr, list[Expr]]()
    for axis, period in periods.items():
        for shift in range(period):
            pixel = index.variable(index.ceildiv(add(axis.extent, shift), period))
            outputs = (add(mul(pixel, period), n - shift) for n in range(period))
            first, *others = (substitute(position, {axis: output}) for output in outputs)
            if all(other == first for other in others):
                break
        else:
            return None
        position, split[axis] = first, [pixel, phase := index.variable(const(period))]
        values[axis] = add(mul(pixel, period), phase, -shift)
    inside = build.inside(position, source_of(image).shape)
    shared = values | {image: build.load(image.source, tuple(position), inside)}
    done: dict[Expr, Expr] = {total: rewrite([total], done=shared)[0]}
    done |= {x: index.maximum(index.minimum(values[x], sub(x.extent, 1)), ZERO) for x in periods}
    is_output = build.inside([values[x] for x in periods], [x.extent for x in periods])
    stores = (
        Store(x.target, (*substitute(x.index, values),), value, build.all_of([mask, is_output]))
        for x in kernel.stores
        for value, mask in [rewrite([x.value, x.mask], done=done)]
    )
    axes = (x for axis in kernel.axes for x in split.get(axis, [axis]) if isinstance(x, Var))
    merged = replace(kernel, axes=tuple(axes), stores=tuple(stores))
    return merged if match_contraction(merged) else None


def _with_padding_copied(
    kernel: Kernel, total: Reduce, periods: Mapping[Var, int]
) -> tuple[Piece, Kernel] | None:
    """Pads the input once for all phases, with its channels innermost."""
    if (image := _image(total, periods)) is None or image.mask is TRUE:
        return None
    if not (found := packed_copy(image, kernel.axes, total.over, None, lambda x, _: x)):
        return None
    return found[0], kernel.with_roots(rewrite(kernel.roots, done={image: found[1]}))
