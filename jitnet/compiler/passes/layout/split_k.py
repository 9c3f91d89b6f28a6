"""Split-K (Halide's rfactor): computes a long reduction as partial results, then combines them.

    y[i] = add(x[i, k] for k < 4096)
    ->  t[p, i] = add(x[i, p * 1024 + k] for k < 1024)
        y[i] = add(t[p, i] for p < 4)

It reassociates the reduction. The split depends only on shapes, so results stay deterministic.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from jitnet.compiler.analysis.attention import matched
from jitnet.compiler.analysis.contraction import gemm_of
from jitnet.compiler.analysis.loops import inner_loops, loops_in, merges, stride_hint, trip_count
from jitnet.compiler.ir.expr import (
    TRUE,
    ZERO,
    Const,
    Expr,
    Load,
    Reduce,
    Var,
    const,
    loads,
    variables,
)
from jitnet.compiler.ir.graph import Temporary
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.passes.layout.flatten import assign_target_strides
from jitnet.compiler.passes.layout.strides import Layouts, Piece, by_distance
from jitnet.compiler.powers import floor_power_of_two
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_MAX_PARTIALS = 1 << 23  # elements


def split_reduction(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Splits the kernel's reductions, if they have equal loops that the target finds too long."""
    loops = inner_loops(kernel)
    reductions = [x for x in loops if isinstance(x, Reduce) and x.free >= {*kernel.axes}]
    nests = {tuple(var.extent for var in x.over) for x in reductions}
    if kernel.sequential or len(reductions) < len(loops) or len(nests) != 1:
        return None
    first, gemm = reductions[0], gemm_of(kernel)
    is_nested = any(loops_in(x.body) for x in reductions)
    if is_nested or not all(var.extent.is_size for var in first.over):
        return None
    over = layouts.memory_order(first.over, gemm.a if gemm else first.body)
    stride = _stride_bytes(first, over[-1], layouts)
    if not (length := layouts.cost_model.split_length(kernel, first, gemm, stride)):
        return None
    bodies = [
        substitute([x.body], dict(zip(x.over, first.over, strict=True)))[0] for x in reductions
    ]
    run = over[-1:] if gemm else _contiguous(bodies, over, layouts)
    if not (cut := _cut(kernel, over, run, length)):
        return None
    parts, inner, values = cut
    axes, stores, totals = (*parts, *kernel.axes), list[Store](), dict[Expr, Expr]()
    for reduction, body in zip(reductions, substitute(bodies, values), strict=True):
        partial = Temporary(tuple(axis.extent for axis in axes), reduction.dtype)
        stores.append(Store(partial, axes, build.reduce(reduction.op, inner, body)))
        totals[reduction] = build.reduce(reduction.op, parts, Load(partial, axes, TRUE))
    result = kernel.stores[0]
    if gemm and layouts.cost_model.is_simt and result.target in layouts.strides:
        order = by_distance(kernel.axes, layouts.distances(result.target, result.index))
        assign_target_strides(stores[0], (*parts, *order), layouts)  # or the sum would transpose
    return [
        Piece(
            matched(replace(kernel, axes=axes, stores=tuple(stores))),
            "it holds the partial results of a split reduction",
        ),
        Piece(kernel.with_roots(rewrite(kernel.roots, done=totals))),
    ]


def _contiguous(bodies: Sequence[Expr], over: Sequence[Var], layouts: Layouts) -> Sequence[Var]:
    """The innermost of the loops `over` that every load runs through as one."""
    done: dict[Expr, Expr] = {
        x: Load(x.source, (layouts.offset(x.source, x.index),), x.mask) for x in loads(*bodies)
    }
    joined = merges(rewrite(bodies, done=done), over)
    run = list(itertools.takewhile(lambda var: joined.get(var) is ZERO, reversed(over[:-1])))
    inner = over[-1 - len(run) :]
    return inner if all(isinstance(var.extent, Const) for var in inner) else over[-1:]


def _digits(loops: Sequence[Var], position: Expr) -> dict[Expr, Expr]:
    """The values of `loops` at a flat position. Made this way, they add up to it again."""
    values: dict[Expr, Expr] = {}
    for var in reversed(loops[1:]):
        position, values[var] = (
            index.floordiv(position, var.extent),
            index.mod(position, var.extent),
        )
    return values | {loops[0]: position}


def _stride_bytes(reduction: Reduce, var: Var, layouts: Layouts) -> int:
    """The stride along `var` of the load with most variables, and of those the largest one; zero if
    it is not affine."""
    sizes = {x: (len(x.free), trip_count(variables(x))) for x in loads(reduction)}
    load = max(sizes, key=sizes.__getitem__, default=None)
    if load is None or load.source.constant:  # a constant is laid out to suit its reader
        return 0
    step = stride_hint(layouts.offset(load.source, load.index), var)
    return 0 if math.isinf(step) else int(step * load.dtype.itemsize)


def _cut(
    kernel: Kernel, over: Sequence[Var], run: Sequence[Var], length: int
) -> tuple[list[Var], list[Var], dict[Expr, Expr]] | None:
    """Cuts the loops `over` into parts of about `length` iterations; a GEMM's into equal ones.

    The last of those loops, `run`, count as one. Returns the loops over the parts, those within a
    part, and the values of the loops that these replace.
    """
    inner, outer, values = list(over), list[Expr](), dict[Expr, Expr]()
    while len(inner) > len(run) and trip_count(inner[1:]) > length:
        outer.append(inner.pop(0))
    cut = inner if len(inner) == len(run) else inner[:1]
    extent, below = mul(*(var.extent for var in cut)), trip_count(inner[len(cut) :])
    if step := _step(extent, max(length // below, 1), bool(gemm_of(kernel))):
        outer.append(part := index.variable(index.ceildiv(extent, step)))
        within = index.variable(index.minimum(const(step), sub(extent, mul(part, step))))
        values = _digits(cut, add(mul(part, step), within))
        inner = [var for var in (within, *inner[len(cut) :]) if isinstance(var, Var)]
    if not (parts := [var for var in outer if isinstance(var, Var)]):
        return None
    if trip_count([*parts, *kernel.axes]) > _MAX_PARTIALS:
        return _cut(kernel, over, run, 2 * length) if length < trip_count(over) else None
    return parts, inner, values


def _step(extent: Expr, target: int, must_divide: bool) -> int | None:
    """The iterations of one loop in each part: near `target`, and preferably well aligned."""
    if isinstance(extent, Const) and extent.value <= target:
        return None
    if not must_divide:
        return floor_power_of_two(target)
    steps = range(target + target // 4, target // 2, -1)
    divisors = (n for n in steps if index.is_multiple(extent, n))
    return max(divisors, key=lambda n: (n % 64 == 0, n % 8 == 0, -abs(n - target)), default=None)
