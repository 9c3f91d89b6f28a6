"""Loop splitting and loop interchange, so that a kernel runs through memory in order.

    for i < 8: y[i] = x[i // 2]    ->    for i < 4, j < 2: y[i * 2 + j] = x[i]

Parallel loops may run in any order. Sequential ones keep their order among themselves.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.attention import Attention, BackToBackGemm, matched
from jitnet.compiler.analysis.contraction import Contraction, match_contraction
from jitnet.compiler.ir.expr import Expr, Load, Reduce, Var, variables
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.passes.layout.strides import Layouts, Piece, by_distance
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.rewriting import rewrite
from jitnet.compiler.symbolic.shape_env import estimate

_LANES = 8  # of the vectors in which the readers of a GEMM's result would run


def split_divided_loops(kernel: Kernel, layouts: Layouts) -> list[Piece]:
    """Splits each loop that an index divides by a factor of its extent, and matches the result."""
    split = matched(loops.split_divided(kernel, partial(_splittable, layouts), _without_weights))
    loses_attention = kernel.is_flash and not split.pattern  # its keys need a single loop
    return [Piece(matched(kernel) if loses_attention else split)]


def _without_weights(kernel: Kernel) -> Sequence[Expr]:
    """The roots, but for a formula that is prepacked, whose indices cost nothing at run time."""
    gemm = None if kernel.is_flash else match_contraction(kernel)
    if not gemm or isinstance(build.unwidened(gemm.b), Load) or not gemm.is_prepacked:
        return kernel.roots
    return rewrite(kernel.roots, done={gemm.b: gemm.a})


def _splittable(layouts: Layouts, kernel: Kernel) -> set[Var]:
    reductions = (x for x in loops.subexpressions(kernel.roots) if isinstance(x, Reduce))
    every = {*kernel.axes, *(var for reduction in reductions for var in reduction.over)}
    is_whole = kernel.sorts or (layouts.cost_model.is_simt and loops.is_recurrent(kernel))
    return set() if kernel.ragged else every - set(kernel.sequential if is_whole else ())


def order_loops(kernel: Kernel, layouts: Layouts) -> list[Piece]:
    """Orders the axes by the strides of a result that has some, or else of the loads.

    A GEMM takes batch, M, N. A skinny one is no longer treated as a GEMM.
    """
    match pattern := kernel.pattern:
        case Contraction(a=a):
            batch, m = pattern.batch(kernel.axes), layouts.memory_order(pattern.m, a)
            by_length = sorted(pattern.n, key=lambda axis: estimate(axis.extent))
            fills_vectors = index.is_multiple(pattern.n[-1].extent, _LANES)
            n = pattern.n if fills_vectors and pattern.has_flat_n(kernel.axes) else by_length
            axes = (*batch, *m, *n)
            if layouts.cost_model.is_skinny_gemm(kernel, pattern):
                axes, pattern = (*layouts.memory_order([*batch, *m], a), *n), None
        case BackToBackGemm(pv=pv) if not isinstance(pattern, Attention):
            outer = [axis for axis in kernel.axes if axis not in pv.n]
            axes = (*layouts.memory_order(outer, pattern.qk.a), *pv.n)
        case _:
            axes = _with_broadcast_axes(layouts.memory_order(kernel.axes, *kernel.roots), kernel)
    fixed = [
        layouts.distances(s.target, s.index) for s in kernel.stores if s.target in layouts.strides
    ]
    axes = by_distance(axes, max(fixed, key=len, default={}))
    sequence = iter(kernel.sequential)
    axes = tuple(next(sequence) if axis in kernel.sequential else axis for axis in axes)
    return [Piece(replace(kernel, axes=axes, pattern=pattern))]


def _with_broadcast_axes(axes: Sequence[Var], kernel: Kernel) -> tuple[Var, ...]:
    """Moves each axis that only repeats values, as in upsampling, next to the one it refines."""
    order, read = list(axes), {var for store in kernel.stores for var in store.value.free}
    for i in kernel.stores[0].index:
        match sorted(variables(i), key=read.__contains__):
            case [fine, coarse] if fine not in read and coarse in read and i.free <= {*axes}:
                order.remove(fine)
                order.insert(order.index(coarse) + 1, fine)
    return tuple(order)
