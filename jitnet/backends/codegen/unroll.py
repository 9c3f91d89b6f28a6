"""Unroll-and-jam of a short axis, so that its reductions share the work that ignores it.

for i, c < 3: y[i, c] = add(f(i, j) * v[j, c] for j)
->  for i: one loop over j, which computes f(i, j) once, and has three accumulators
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitnet.compiler.analysis import loops
from jitnet.compiler.ir.expr import Const, Expr, Fold, Reduce, Var, const
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute


def unroll_short_axis(kernel: Kernel) -> Kernel:
    """Unrolls a short axis that most of the work in the kernel's reductions ignores."""
    inner = loops.inner_loops(kernel)
    if kernel.sequential or not inner or any(isinstance(x, Fold) for x in inner):
        return kernel
    for axis in kernel.axes:
        count = axis.extent.value if isinstance(axis.extent, Const) else 0
        if 0 < count <= loops.MAX_UNROLL and len(kernel.stores) <= 2 and _is_ignored(axis, inner):
            copies = (loops.reindexed(kernel, {axis: const(n)}) for n in range(count))
            stores = tuple(dict.fromkeys(store for copy in copies for store in copy.stores))
            return replace(
                kernel, axes=tuple(x for x in kernel.axes if x is not axis), stores=stores
            )
    return kernel


def unroll_short_sums(kernel: Kernel) -> Kernel:
    """Likewise unrolls a short loop of a reduction, if that has other loops."""

    def unrolled(old: Expr, args: list[Expr]) -> Expr:
        match new := rebuild(old, args):
            case Reduce(op, (*outer, Var(extent=Const() as count) as last), body) if outer:
                if 0 < count.value <= loops.MAX_UNROLL and _is_ignored(last, [new]):
                    terms = (substitute([body], {last: const(n)})[0] for n in range(count.value))
                    return build.reduce(op, outer, build.combine(op, terms))
        return new

    roots = rewrite(kernel.roots, unrolled, enter=lambda expr: expr.reads)
    return kernel if roots == kernel.roots else kernel.with_roots(roots)


def _is_ignored(axis: Var, inner: Sequence[Expr]) -> bool:
    if not (own := [x for x in inner if isinstance(x, Reduce) and axis in x.body.free]):
        return False
    bound = {var for reduction in own for var in reduction.over}
    parts = [x for x in loops.subexpressions(own) if x.reads and x.free & bound]
    shared = sum(loops.scalar_cost(x) for x in parts if axis not in x.free)
    return shared > max(loops.MAX_UNROLL, sum(loops.scalar_cost(x) for x in parts) / 2)
