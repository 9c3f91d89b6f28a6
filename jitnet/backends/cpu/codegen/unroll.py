"""Loop transformations that let a kernel's inner loops share work and fill their vectors.

for i, j < 2: y[i * 2 + j] = x[i * 2 + 1 - j]    ->    for n: y[n] = x[n ^ 1], by a shuffle
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from jitnet.backends.cpu.codegen import vectorize
from jitnet.compiler.analysis import loops
from jitnet.compiler.ir.expr import (
    ONE,
    TRUE,
    Const,
    Expr,
    Fold,
    Load,
    Reduce,
    Var,
    loads,
    walk,
)
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import index, polynomials
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute
from jitnet.compiler.symbolic.shape_env import estimate

_MAX_ACCUMULATORS = 8


def _levels(roots: Sequence[Expr]) -> dict[Expr, int]:
    """The depth of the loops in each expression. Two loops at one level are independent."""
    levels: dict[Expr, int] = {}
    for part in walk(roots, lambda x: x.args if x.reads else ()):
        below = max((levels.get(arg, 0) for arg in part.args), default=0)
        levels[part] = below + isinstance(part, Reduce | Fold)
    return levels


def share_variables(kernel: Kernel) -> Kernel:
    """Gives independent reductions over equal ranges the same variables, so they share terms."""
    if len(loops.inner_loops(kernel)) < 2:
        return kernel
    levels, shared = _levels(kernel.roots), dict[Hashable, list[Expr]]()

    def renamed(old: Expr, args: list[Expr]) -> Expr:
        new = rebuild(old, args)
        if not (isinstance(new, Reduce) and all(var.extent.is_size for var in new.over)):
            return new
        extents = [var.extent for var in new.over]
        over = shared.setdefault((levels[old], *extents), list(map(index.variable, extents)))
        return rebuild(new, substitute(new.args, dict(zip(new.over, over, strict=True))))

    return kernel.with_roots(rewrite(kernel.roots, renamed, enter=lambda expr: expr.reads))


def siblings(roots: Sequence[Expr]) -> dict[Reduce, list[Reduce]]:
    """For each reduction, those that can run in one loop with it, itself included."""
    groups: dict[Hashable, list[Reduce]] = {}
    for part, level in _levels(roots).items():
        if isinstance(part, Reduce):
            groups.setdefault((level, part.over, part.free), []).append(part)
    return {
        reduction: group[start : start + _MAX_ACCUMULATORS]
        for group in groups.values()
        for start in range(0, len(group), _MAX_ACCUMULATORS)
        for reduction in group[start : start + _MAX_ACCUMULATORS]
    }


def collapse_short_loops(kernel: Kernel) -> Kernel:
    """Collapses an innermost loop of two or four iterations into the next, if shuffles allow it."""
    accesses = [*kernel.roots, *(Load(x.target, x.index, TRUE) for x in kernel.stores)]
    match loops.inner_loops(kernel):
        case [] if not kernel.sequential:
            values = _collapsed(kernel.axes, loads(*accesses))
            strides = (substitute(x.index, values)[0] for x in kernel.stores)
            if not (
                values and all(polynomials.stride(x, *_merged(values)) is ONE for x in strides)
            ):
                return kernel
            axes = (*kernel.axes[:-2], *_merged(values))
            return replace(kernel.with_roots(substitute(kernel.roots, values)), axes=axes)
        case [Reduce(op, over, body) as old] if values := _collapsed(over, loads(body)):
            new = Reduce(op, (*over[:-2], *_merged(values)), *substitute([body], values))
            return kernel.with_roots(rewrite(kernel.roots, done={old: new}))
    return kernel


def _merged(values: dict[Expr, Expr]) -> list[Var]:
    return [x for x in next(iter(values.values())).free if isinstance(x, Var)]


def _collapsed(nest: Sequence[Var], accesses: Sequence[Load]) -> dict[Expr, Expr]:
    match nest:
        case [*_, outer, Var(extent=Const(value=2 | 4) as length) as inner] if outer.extent.is_size:
            flat = index.variable(polynomials.mul(outer.extent, length))
            assert isinstance(flat, Var)
            values: dict[Expr, Expr] = {outer: index.floordiv(flat, length)}
            values[inner] = index.mod(flat, length)
            moved = [
                x for x in substitute(accesses, values) if isinstance(x, Load) and flat in x.free
            ]
            is_dense = any(polynomials.stride(x.index[0], flat) is ONE for x in moved)
            is_cheap = all(
                flat not in x.mask.free and vectorize.access_cost(x.index[0], flat) < 1
                for x in moved
            )
            return values if is_dense and is_cheap and estimate(flat.extent) >= 16 else {}
    return {}
