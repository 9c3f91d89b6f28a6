"""Queries on a kernel's loops, and the analyses behind loop splitting and loop collapsing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Assert,
    Const,
    Expr,
    Fold,
    Load,
    Poly,
    Reduce,
    Var,
    const,
    loads,
    serials,
    variables,
    walk,
    walk_data,
)
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.ir.primitives import PRIMITIVES
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute
from jitnet.compiler.symbolic.shape_env import ShapeEnv, estimate

MAX_UNROLL = 4
_COSTLY = 12  # simple operations in a function such as exp or tanh
_SHORT_INDEX, _LONG_INDEX = 12, 128  # expressions, as a tree
_MAX_NESTING, _MAX_COEFFICIENT = 4, 2**31


def subexpressions(roots: Iterable[Expr]) -> list[Expr]:
    """The expressions under `roots`, with symbolic sizes as leaves."""
    return list(walk(roots, lambda expr: () if expr.is_size else expr.args))


def is_costly(expr: Expr) -> bool:
    """Whether `expr` itself, apart from its arguments, is too expensive to recompute."""
    return isinstance(expr, Apply) and PRIMITIVES[expr.op].costly and not expr.is_size


def scalar_cost(expr: Expr) -> float:
    """The simple operations that `expr` itself takes."""
    return _COSTLY if is_costly(expr) else 1.0


def is_unwieldy(position: Expr) -> bool:
    """Whether composing an index with another could stall the simplifier, or overflow."""
    if position.weight < _SHORT_INDEX or position.reads:
        return False
    depths: dict[Expr, int] = {}
    for part in subexpressions([position]):
        if isinstance(part, Poly) and any(abs(k) > _MAX_COEFFICIENT for _, k in part.terms):
            return True
        is_step = isinstance(part, Apply) and part.dtype == INT64 and not part.is_size
        depths[part] = is_step + max((depths.get(arg, 0) for arg in part.args), default=0)
    return position.weight > _LONG_INDEX and depths[position] > _MAX_NESTING


def bound_by(expr: Expr) -> Sequence[Var]:
    """The variables that `expr` itself loops over."""
    if isinstance(expr, Reduce):
        return expr.over
    return (expr.counter,) if isinstance(expr, Fold) else ()


def loops_in(*roots: Expr) -> list[Reduce | Fold]:
    """The reductions and folds of `roots`, each after those inside it."""
    return [part for part in walk_data(roots) if isinstance(part, Reduce | Fold)]


def inner_loops(kernel: Kernel) -> list[Reduce | Fold]:
    """The loops inside the kernel's axes."""
    return loops_in(*kernel.roots)


def asserts_in(kernel: Kernel) -> list[Assert]:
    """The kernel's bounds checks."""
    return [part for part in walk_data(kernel.roots) if isinstance(part, Assert)]


def row_axes(kernel: Kernel) -> list[Var]:
    """The axes that select an independent row of a reduction, scan or sort."""
    if kernel.sequential:
        return [axis for axis in kernel.axes if axis not in kernel.sequential]
    outside = {*kernel.axes, *kernel.counters}
    outermost = [loop for loop in inner_loops(kernel) if loop.free <= outside]
    return [axis for axis in kernel.axes if all(axis in loop.free for loop in outermost)]


def is_recurrent(kernel: Kernel) -> bool:
    """Whether `kernel` loads what it stores, as a scan does."""
    targets = {store.target for store in kernel.stores}
    return any(load.source in targets for load in loads(*kernel.roots))


def carried_states(kernel: Kernel) -> dict[Load, Store]:
    """For a scan: each load of what the previous step has stored, with that store."""
    if kernel.sorts or len(kernel.sequential) != 1:
        return {}
    [along] = kernel.sequential
    later = add(index.variable(along.extent), 1)
    stores = {
        (store.target, *substitute(store.index, {along: sub(along, 1)})): store
        for store in kernel.stores
        if store.mask is TRUE and not store.combine
    }
    return {
        load: store
        for load in loads(*kernel.roots)
        if (store := stores.get((load.source, *load.index)))
        and substitute([load.mask], {along: later}) == [TRUE]
    }


def schedule_name(kernel: Kernel) -> str:
    """The name of the schedule for a kernel that is not run as a contraction."""
    return "ordered" if kernel.sequential else "row" if inner_loops(kernel) else "map"


def trip_count(loops: Iterable[Var]) -> int:
    """The product of the extents of `loops`, with the size hint for each symbol."""
    return estimate(*(var.extent for var in loops))


def is_short(reduction: Reduce) -> bool:
    """Whether a reduction has so few terms that they are cheaper to repeat than to load."""
    is_static = all(isinstance(var.extent, Const) for var in reduction.over)
    return is_static and trip_count(reduction.over) <= MAX_UNROLL


def unrolled(reduction: Reduce) -> Expr:
    """A short reduction, without its loops."""
    steps = itertools.product(*(map(const, range(trip_count([var]))) for var in reduction.over))
    points = (dict[Expr, Expr](zip(reduction.over, step, strict=True)) for step in steps)
    return build.combine(reduction.op, (substitute([reduction.body], at)[0] for at in points))


def stride_hint(position: Expr, var: Expr) -> float:
    """The estimated stride of `position` along `var`; infinite if it is not affine."""
    step = polynomials.stride(position, var)
    return abs(ShapeEnv(None)[step]) if step is not None and step.is_size else math.inf


def reindexed(kernel: Kernel, values: Mapping[Expr, Expr]) -> Kernel:
    """`kernel` with each loop in `values` replaced by the loops of its new value."""

    def loops(old: Sequence[Var]) -> tuple[Var, ...]:
        return tuple(
            new for var in old for new in (variables(values[var]) if var in values else [var])
        )

    roots = rewrite(kernel.roots, enter=lambda expr: not expr.is_size, done=dict(values))
    return replace(
        kernel.with_roots(roots), axes=loops(kernel.axes), sequential=loops(kernel.sequential)
    )


def find_division(roots: Sequence[Expr], loops: Collection[Var]) -> tuple[Var, Var, Var] | None:
    """Finds a loop that an index divides by a factor of its extent: (loop, outer, inner)."""
    for part in subexpressions(roots):
        if not (isinstance(part, Apply) and part.op in ("index_div", "index_mod")) or part.reads:
            continue
        value, divisor = part.args
        for var in variables(value):
            step = polynomials.stride(value, var)
            if var not in loops or step in (None, ZERO) or not var.extent.is_size:
                continue
            assert step is not None
            inner, uneven = polynomials.divide(divisor, step)
            if uneven is not ZERO or inner is ONE or not intervals.nonnegative(inner):
                continue
            outer, uneven = polynomials.divide(var.extent, inner)
            if uneven is ZERO and outer is not ONE:
                coarse, fine = (Var(next(serials), length) for length in (outer, inner))
                return var, coarse, fine
    return None


def split_divided(
    kernel: Kernel,
    splittable: Callable[[Kernel], Collection[Var]],
    searched: Callable[[Kernel], Sequence[Expr]] = lambda kernel: kernel.roots,
) -> Kernel:
    """`kernel` with each of its `splittable` loops split where an index divides it."""
    while found := find_division(searched(kernel), splittable(kernel)):
        var, coarse, fine = found
        kernel = reindexed(kernel, {var: add(mul(coarse, fine.extent), fine)})
    return kernel


def merges(roots: Sequence[Expr], loops: Sequence[Var]) -> dict[Expr, Expr]:
    """The substitution that collapses adjacent `loops` which occur only as one flat index."""
    parts = subexpressions(roots)
    sums = [part for part in parts if isinstance(part, Poly)]
    alone = {arg for part in parts if not isinstance(part, Poly) for arg in _uses(part)}
    alone.update(roots)

    def joins(outer: Var, inner: Var) -> bool:
        if {outer, inner} & alone or not (outer.extent.is_size and inner.extent.is_size):
            return False
        for poly in sums:
            if outer in poly.args or inner in poly.args:
                coarse, fine = polynomials.linear(poly, outer), polynomials.linear(poly, inner)
                if not (coarse and fine and coarse[0] is mul(fine[0], inner.extent)):
                    return False
        return True

    runs: list[list[Var]] = []
    for var in loops:
        if runs and joins(runs[-1][-1], var):
            runs[-1].append(var)
        else:
            runs.append([var])
    values: dict[Expr, Expr] = {}
    for *outer, last in (run for run in runs if len(run) > 1):
        values.update(dict.fromkeys(outer, ZERO))
        values[last] = index.variable(mul(*(var.extent for var in (*outer, last))))
    return values


def _uses(expr: Expr) -> Sequence[Expr]:
    return (expr.body,) if isinstance(expr, Reduce) else expr.args


def merge_reductions(kernel: Kernel) -> Kernel:
    """Collapses the contiguous axes of each reduction into one."""

    def merged(old: Expr, args: list[Expr]) -> Expr:
        new = rebuild(old, args)
        if isinstance(new, Reduce) and len(new.over) > 1:
            values = merges([new.body, *(var.extent for var in new.over)], new.over)
            return rewrite([new], enter=lambda e: not e.is_size, done=values)[0] if values else new
        return new

    return kernel.with_roots(rewrite(kernel.roots, merged, enter=lambda expr: expr.reads))


def covers_once(position: Sequence[Expr], shape: Sequence[Expr], loops: Sequence[Var]) -> bool:
    """Whether `loops` take `position` to each element of `shape` once, forwards or backwards."""
    flat, step = index.offset(position, index.strides(shape)), add(1)
    strides = [(polynomials.stride(flat, var), var) for var in loops]
    by_stride = {mul(stride, sign): var for stride, var in strides if stride for sign in (1, -1)}
    for _ in loops:
        if step not in by_stride:
            return False
        step = mul(step, by_stride[step].extent)
    return step is polynomials.product(shape)
