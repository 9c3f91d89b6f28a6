"""Storage flattening: gives a kernel's results their strides, and each access one offset.

    for j < 8, i < 4: y[i, j] = x[j, i]    ->    for n < 32: y[n] = x[n]

Only the first kernel to write a node chooses its strides; all others read them from `Layouts`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitnet.compiler import constants
from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.attention import Statistic
from jitnet.compiler.analysis.contraction import gemm_of
from jitnet.compiler.analysis.scatters import MAX_PRIVATE, is_atomic, is_scatter
from jitnet.compiler.ir.expr import TRUE, ZERO, Expr, Load, Reduce, Var, variables
from jitnet.compiler.ir.graph import Constant, Node, source_of
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.symbolic import build, index, intervals
from jitnet.compiler.symbolic.polynomials import product, sub
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite
from jitnet.compiler.symbolic.shape_env import estimate


def assign_strides(kernel: Kernel, layouts: Layouts) -> None:
    """Lays out each result that has no strides yet in the order of the kernel's loops."""
    for store in kernel.stores:
        assign_target_strides(store, kernel.axes, layouts)


def assign_target_strides(store: Store, axes: Sequence[Var], layouts: Layouts) -> None:
    """`assign_strides` for one store."""
    target = store.target
    assert isinstance(target, Node)
    if isinstance(target, Statistic):
        layouts.set_row_major([target])
    elif target not in layouts.strides:
        levels = {axis: level for level, axis in enumerate(axes, 1)}
        depth = [max([0, *(levels.get(v, 0) for v in variables(i))]) for i in store.index]
        order = sorted(range(len(depth)), key=depth.__getitem__)
        layouts.strides[target] = index.strides(target.shape, order)


def clamp_atomics(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Clamps the index of an atomic scatter, to show the schedule that its target is small."""
    if not (layouts.cost_model.is_simt and is_scatter(kernel) and is_atomic(kernel)):
        return None
    [store] = kernel.stores
    assert isinstance(store.target, Node)
    if intervals.interval(product(store.target.shape))[1] > MAX_PRIVATE:
        return None
    pairs = zip(store.index, store.target.shape, strict=True)
    position = tuple(index.minimum(index.maximum(i, ZERO), sub(n, 1)) for i, n in pairs)
    return [Piece(replace(kernel, stores=(replace(store, index=position),)))]


def flatten(kernel: Kernel, layouts: Layouts) -> list[Piece]:
    """Turns indices into offsets, orders each reduction's loops, and transposes small constants."""
    gemm = gemm_of(kernel)
    orders: dict[Expr, tuple[Var, ...]] = {
        part: layouts.memory_order(part.over, gemm.a if gemm else part.body)
        for part in loops.subexpressions(kernel.roots)
        if isinstance(part, Reduce) and all(var.extent.is_size for var in part.over)
    }
    may_transpose = orders and kernel.axes and not (gemm or kernel.is_flash)

    def flat(old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load):
            source, position = source_of(old), args[:-1]
            if may_transpose and isinstance(source, Constant):
                source, position = _transposed(source, position, kernel.axes[-1])
            return Load(source, (layouts.offset(source, position),), args[-1])
        if isinstance(old, Reduce) and old in orders:
            return build.reduce(old.op, orders[old], args[-1])
        return rebuild(old, args)

    kernel = kernel.with_roots(rewrite(kernel.roots, flat, enter=lambda expr: expr.reads))
    stores = (replace(s, index=(layouts.offset(s.target, s.index),)) for s in kernel.stores)
    return [Piece(replace(kernel, stores=tuple(stores)))]


def merge_axes(kernel: Kernel, _: Layouts) -> list[Piece] | None:
    """Collapses neighbouring parallel loops that every access runs through contiguously."""
    values = {} if kernel.sequential else loops.merges(kernel.roots, kernel.axes)
    return [Piece(loops.reindexed(kernel, values))] if values else None


def _transposed(source: Constant, position: list[Expr], innermost: Var) -> tuple[Node, list[Expr]]:
    """A small constant, transposed if need be so that it is contiguous along `innermost`."""
    moving = [axis for axis, i in enumerate(position) if innermost in i.free]
    is_strided = len(moving) == 1 and estimate(*source.shape[moving[0] + 1 :]) != 1
    if not is_strided or source.array.size > 1 << 20:
        return source, position
    order = sorted(range(len(position)), key=moving.__contains__)
    axes = tuple(map(index.variable, source.shape))
    array = constants.fold_constant([axes[axis] for axis in order], Load(source, axes, TRUE))
    shape = tuple(source.shape[axis] for axis in order)
    return Constant(shape, source.dtype, array), [position[axis] for axis in order]
