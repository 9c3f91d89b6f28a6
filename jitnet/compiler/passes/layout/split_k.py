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
    variables,
)
from jitnet.compiler.ir.graph import Temporary
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.passes.layout.strides import Layouts, Piece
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
                collapsed = (over, reduction.body) if gemm else _collapsed(reduction, over, layouts)
                return _split(kernel, reduction, *collapsed, length)
    return None


def _collapsed(
    reduction: Reduce, over: Sequence[Var], layouts: Layouts
) -> tuple[Sequence[Var], Expr]:
    """The loops and the term, with the innermost loops as one if they are contiguous in memory."""
    done: dict[Expr, Expr] = {
        x: Load(x.source, (layouts.offset(x.source, x.index),), x.mask) for x in loads(reduction)
    }
    joined = merges(rewrite([reduction.body], done=done), over)
    run = list(itertools.takewhile(lambda var: joined.get(var) is ZERO, reversed(over[:-1])))
    inner = over[-1 - len(run) :]
    if not run or not all(isinstance(var.extent, Const) for var in inner):
        return over, reduction.body
    [flat] = variables(joined[over[-1]])
    values = zip(inner, index.unravel(flat, [var.extent for var in inner]), strict=True)
    return (*over[: -len(inner)], flat), substitute([reduction.body], dict(values))[0]


def _stride_bytes(reduction: Reduce, var: Var, layouts: Layouts) -> int:
    """The stride along `var` of the load with most variables; zero if it is not affine."""
    load = max(loads(reduction), key=lambda load: len(load.free), default=None)
    if load is None or load.source.constant:  # a constant is laid out to suit its reader
        return 0
    step = stride_hint(layouts.offset(load.source, load.index), var)
    return 0 if math.isinf(step) else int(step * load.dtype.itemsize)


def _split(
    kernel: Kernel, reduction: Reduce, over: Sequence[Var], body: Expr, length: int
) -> list[Piece] | None:
    """Parts of about `length` iterations of the loops `over`. A GEMM's are all equally long."""
    inner, outer = list(over), list[Expr]()
    while len(inner) > 1 and trip_count(inner[1:]) > length:
        outer.append(inner.pop(0))
    term, cut = body, inner[0]
    if step := _step(cut.extent, max(length // trip_count(inner[1:]), 1), bool(gemm_of(kernel))):
        outer.append(part := index.variable(index.ceildiv(cut.extent, step)))
        within = index.variable(index.minimum(const(step), sub(cut.extent, mul(part, step))))
        [term] = substitute([body], {cut: add(mul(part, step), within)})
        inner[:1] = [within] if isinstance(within, Var) else []
    if not (parts := [var for var in outer if isinstance(var, Var)]):
        return None
    if trip_count(axes := (*parts, *kernel.axes)) > _MAX_PARTIALS:
        is_part = length < trip_count(over)
        return _split(kernel, reduction, over, body, 2 * length) if is_part else None
    partial = Temporary(tuple(axis.extent for axis in axes), reduction.dtype)
    store = Store(partial, axes, build.reduce(reduction.op, inner, term))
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
        return 1 << target.bit_length() - 1
    steps = range(target + target // 4, target // 2, -1)
    divisors = (n for n in steps if index.is_multiple(extent, n))
    return max(divisors, key=lambda n: (n % 64 == 0, n % 8 == 0, -abs(n - target)), default=None)
