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
from jitnet.compiler.analysis.loops import inner_loops, merges, stride_hint, trip_count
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
)
from jitnet.compiler.ir.graph import Temporary
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.powers import floor_power_of_two
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_MAX_PARTIALS = 1 << 23  # elements


def split_reduction(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Splits the kernel's only reduction, if the target finds it too long."""
    match inner_loops(kernel):
        case [Reduce(_, over) as reduction] if reduction.free >= {*kernel.axes}:
            if kernel.sequential or not all(var.extent.is_size for var in over):
                return None
            gemm = gemm_of(kernel)
            over = layouts.memory_order(over, gemm.a if gemm else reduction.body)
            stride = _stride_bytes(reduction, over[-1], layouts)
            if length := layouts.cost_model.split_length(kernel, reduction, gemm, stride):
                run = over[-1:] if gemm else _contiguous(reduction, over, layouts)
                return _split(kernel, reduction, over, run, length)
    return None


def _contiguous(reduction: Reduce, over: Sequence[Var], layouts: Layouts) -> Sequence[Var]:
    """The innermost of the loops `over` that every load runs through as one."""
    done: dict[Expr, Expr] = {
        x: Load(x.source, (layouts.offset(x.source, x.index),), x.mask) for x in loads(reduction)
    }
    joined = merges(rewrite([reduction.body], done=done), over)
    run = list(itertools.takewhile(lambda var: joined.get(var) is ZERO, reversed(over[:-1])))
    inner = over[-1 - len(run) :]
    return inner if all(isinstance(var.extent, Const) for var in inner) else over[-1:]


def _at(body: Expr, loops: Sequence[Var], position: Expr) -> Expr:
    """`body` at a flat position in `loops`. Digits that are made this way add up to it again."""
    values: dict[Expr, Expr] = {}
    for var in reversed(loops[1:]):
        position, values[var] = (
            index.floordiv(position, var.extent),
            index.mod(position, var.extent),
        )
    return substitute([body], values | {loops[0]: position})[0]


def _stride_bytes(reduction: Reduce, var: Var, layouts: Layouts) -> int:
    """The stride along `var` of the load with most variables; zero if it is not affine."""
    load = max(loads(reduction), key=lambda load: len(load.free), default=None)
    if load is None or load.source.constant:  # a constant is laid out to suit its reader
        return 0
    step = stride_hint(layouts.offset(load.source, load.index), var)
    return 0 if math.isinf(step) else int(step * load.dtype.itemsize)


def _split(
    kernel: Kernel, reduction: Reduce, over: Sequence[Var], run: Sequence[Var], length: int
) -> list[Piece] | None:
    """Parts of about `length` iterations of the loops `over`. A GEMM's are all equally long.

    The last of those loops, `run`, count as one.
    """
    inner, outer = list(over), list[Expr]()
    while len(inner) > len(run) and trip_count(inner[1:]) > length:
        outer.append(inner.pop(0))
    body, cut = reduction.body, inner if len(inner) == len(run) else inner[:1]
    extent, below = mul(*(var.extent for var in cut)), trip_count(inner[len(cut) :])
    if step := _step(extent, max(length // below, 1), bool(gemm_of(kernel))):
        outer.append(part := index.variable(index.ceildiv(extent, step)))
        within = index.variable(index.minimum(const(step), sub(extent, mul(part, step))))
        body = _at(body, cut, add(mul(part, step), within))
        inner = [var for var in (within, *inner[len(cut) :]) if isinstance(var, Var)]
    if not (parts := [var for var in outer if isinstance(var, Var)]):
        return None
    if trip_count(axes := (*parts, *kernel.axes)) > _MAX_PARTIALS:
        is_part = length < trip_count(over)
        return _split(kernel, reduction, over, run, 2 * length) if is_part else None
    partial = Temporary(tuple(axis.extent for axis in axes), reduction.dtype)
    store = Store(partial, axes, build.reduce(reduction.op, inner, body))
    combined = build.reduce(reduction.op, parts, Load(partial, axes, TRUE))
    return [
        Piece(
            matched(replace(kernel, axes=axes, stores=(store,))),
            "it holds the partial results of a split reduction",
        ),
        Piece(kernel.with_roots(rewrite(kernel.roots, done={reduction: combined}))),
    ]


def _step(extent: Expr, target: int, must_divide: bool) -> int | None:
    """The iterations of one loop in each part: near `target`, and preferably well aligned."""
    if isinstance(extent, Const) and extent.value <= target:
        return None
    if not must_divide:
        return floor_power_of_two(target)
    steps = range(target + target // 4, target // 2, -1)
    divisors = (n for n in steps if index.is_multiple(extent, n))
    return max(divisors, key=lambda n: (n % 64 == 0, n % 8 == 0, -abs(n - target)), default=None)
