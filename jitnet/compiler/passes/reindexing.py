"""Broadcast elimination, invariant hoisting and axis splitting, for canonicalization.

y[h, i] = k[h // 4, i]    ->    t[g, i] = k[g, i], and y is the view t[h // 4, i]
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.contraction import as_contraction
from jitnet.compiler.ir.expr import Apply, Assert, Expr, Reduce, Var, walk
from jitnet.compiler.ir.graph import Compute
from jitnet.compiler.symbolic import index
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import substitute

_MIN_REUSE, _MIN_WORK, _MAX_TABLE = 8, 1 << 15, 1 << 22


class Reindexed(NamedTuple):
    """An expression over new axes."""

    body: Expr
    old_indices: dict[Var, Expr]
    """Each of those axes, in terms of the old ones."""

    def split(self) -> Reindexed:
        """Splits in two an axis that `body` divides by a factor of its extent, if it has one."""
        if not (found := loops.find_division([self.body], self.old_indices)):
            return self
        axis, coarse, fine = found
        [body] = substitute([self.body], {axis: add(mul(coarse, fine.extent), fine)})
        old_indices: dict[Var, Expr] = {}
        for old, i in self.old_indices.items():
            if old is axis:
                old_indices[coarse] = index.floordiv(i, fine.extent)
                old_indices[fine] = index.mod(i, fine.extent)
            else:
                old_indices[old] = i
        return Reindexed(body, old_indices)

    def trimmed(self) -> Reindexed:
        """Drops the axes that `body` does not read."""
        return Reindexed(
            self.body, {k: v for k, v in self.old_indices.items() if k in self.body.free}
        )


def without_broadcast(node: Compute) -> Reindexed | None:
    """The distinct elements of `node`, if it repeats them, as a mask does for all heads."""
    full = Reindexed(node.body, {axis: axis for axis in node.axes if isinstance(axis, Var)})
    for value in (full, full.split()):
        if len((smaller := value.trimmed()).old_indices) < len(value.old_indices):
            return smaller
    return None


def costly_invariants(node: Compute) -> dict[Expr, list[Var]]:
    """The outermost costly functions in `node` that ignore some of its loops, with their axes."""
    body = node.body.value if isinstance(node.body, Assert) else node.body
    inner = body.over if isinstance(body, Reduce) else ()
    nest = [var for var in (*node.axes, *inner) if isinstance(var, Var)]

    def is_invariant(expr: Expr) -> bool:
        if not (loops.is_costly(expr) and all(var.extent.is_size for var in nest)):
            return False
        work, size = loops.trip_count(nest), loops.trip_count(x for x in nest if x in expr.free)
        is_small = work >= _MIN_WORK and 1 < size <= min(work // _MIN_REUSE, _MAX_TABLE)
        return is_small and not any(isinstance(part, Assert) for part in walk([expr]))

    def parts(expr: Expr) -> Sequence[Expr]:
        return expr.args if isinstance(expr, Apply) and not is_invariant(expr) else ()

    found = filter(is_invariant, walk([body.body if isinstance(body, Reduce) else body], parts))
    return {part: [var for var in nest if var in part.free] for part in found}


def in_groups(reduction: Reindexed) -> Reindexed:
    """Splits a group axis off `reduction`, if that makes it a GEMM (a grouped convolution)."""
    if as_contraction(reduction.body, [*reduction.old_indices]):
        return reduction
    grouped = reduction.split()
    return grouped if as_contraction(grouped.body, [*grouped.old_indices]) else reduction
