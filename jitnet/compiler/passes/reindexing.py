"""Giving a value other axes than it was traced with, so that its structure shows."""

from __future__ import annotations

from typing import NamedTuple

from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.contraction import as_contraction
from jitnet.compiler.ir.expr import Expr, Var
from jitnet.compiler.ir.graph import Compute
from jitnet.compiler.symbolic import index
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import substitute


class Reindexed(NamedTuple):
    """A formula over new axes."""

    body: Expr
    places: dict[Var, Expr]
    """Each of those axes, in terms of the old ones."""

    def split(self) -> Reindexed:
        """The same, with two axes for one that `body` divides into groups, if there is such."""
        if not (found := loops.find_division([self.body], self.places)):
            return self
        axis, coarse, fine = found
        [body] = substitute([self.body], {axis: add(mul(coarse, fine.extent), fine)})
        places: dict[Var, Expr] = {}
        for old, place in self.places.items():
            if old is axis:
                places[coarse] = index.floordiv(place, fine.extent)
                places[fine] = index.mod(place, fine.extent)
            else:
                places[old] = place
        return Reindexed(body, places)

    def trimmed(self) -> Reindexed:
        """The same, without the axes that `body` does not read."""
        return Reindexed(self.body, {k: v for k, v in self.places.items() if k in self.body.free})


def without_repeats(node: Compute) -> Reindexed | None:
    """Each element of `node` once, if it repeats them: a mask for all queries, a key for heads."""
    whole = Reindexed(node.body, {axis: axis for axis in node.axes if isinstance(axis, Var)})
    for value in (whole, whole.split()):
        if len((lean := value.trimmed()).places) < len(value.places):
            return lean
    return None


def in_groups(total: Reindexed) -> Reindexed:
    """`total` with an axis for its groups, if that makes it a contraction."""
    if as_contraction(total.body, [*total.places]):
        return total
    grouped = total.split()
    return grouped if as_contraction(grouped.body, [*grouped.places]) else total
