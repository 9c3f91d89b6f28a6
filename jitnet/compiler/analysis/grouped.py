"""Matches a GEMM whose B operand data chooses for each row, as in a mixture of experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.compiler.analysis.contraction import Contraction, as_contraction
from jitnet.compiler.analysis.loops import asserts_in, inner_loops, trip_count
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import (
    FALSE,
    TRUE,
    Const,
    Expr,
    Load,
    Reduce,
    Var,
    const,
    loads,
    variables,
)
from jitnet.compiler.ir.graph import Node, source_of
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import product
from jitnet.compiler.symbolic.rewriting import rewrite, substitute_where

SORTING = "it sorts rows by the operand that they choose"

_MIN_ROWS = 4  # in an average group


class Grouping(NamedTuple):
    """`key`, a function of `rows` alone, chooses one of `groups` operands."""

    key: Expr
    groups: Const
    rows: tuple[Var, ...]
    loads: Sequence[Load] = ()
    """The loads that it indexes."""

    @property
    def height(self) -> Expr:
        """The number of rows."""
        return product(row.extent for row in self.rows)

    @property
    def is_valid(self) -> Expr:
        """Whether a row's key is in range. If not, it reads zeros or raises."""
        return build.inside([self.key], [self.groups])

    def at_row(self, number: Expr, root: Expr, exists: Expr = TRUE) -> Expr:
        """`root` in the row `number`, and zero unless that `exists`."""
        position = index.unravel(number, [row.extent for row in self.rows])
        return substitute_where(root, dict(zip(self.rows, position, strict=True)), exists)

    def group_of(self, number: Expr, kernel: Kernel) -> Expr:
        """The key of a row. All rows whose keys are out of range form one more group."""
        key = build.apply("where", self.is_valid, self.key, self.groups)
        for check in asserts_in(kernel) if kernel.sequential else ():  # which skips those rows
            key = build.asserted(check.holds, key, check.message)
        return self.at_row(number, key)

    def with_operand(self, group: Expr | None, roots: Sequence[Expr]) -> list[Expr]:
        """`roots` for the rows of one `group`, or for those that are in none."""

        def chosen(load: Load) -> Expr:
            position = (group if i is self.key and group else i for i in load.index)
            return build.load(load.source, tuple(position), TRUE if group else FALSE)

        return rewrite(roots, enter=lambda x: x.reads, done={x: chosen(x) for x in self.loads})


def _grouping(position: Sequence[Expr], shape: Sequence[Expr], mask: Expr) -> Grouping | None:
    """The one index that reads data, if the mask does no more than keep it in range."""
    match [(i, size) for i, size in zip(position, shape, strict=True) if i.reads]:
        case [(key, Const() as count)] if key.free:
            if {*build.conjuncts(mask)} <= {*build.conjuncts(build.inside([key], [count]))}:
                return Grouping(key, count, tuple(variables(key)))
    return None


def _is_worthwhile(found: Grouping, others: Sequence[Var]) -> bool:
    """Each group scans all the keys, so there must be few beside the work of one row."""
    is_static = all(isinstance(row.extent, Const) for row in found.rows)
    is_full = trip_count(found.rows) >= _MIN_ROWS * found.groups.value or not is_static
    return is_full and trip_count(others) >= OPTIONS.min_group_work * max(found.groups.value, 16)


def _are_rows(rows: Sequence[Var], gemm: Contraction) -> bool:
    """Whether one operand reads some of `rows`, and the other none."""
    return gemm.a.free.isdisjoint(rows) != gemm.b.free.isdisjoint(rows)


def as_grouped(expr: Expr, axes: Sequence[Expr]) -> Grouping | None:
    """Matches a reduction that would be a GEMM over `axes` if its rows all had the same key."""
    if not (isinstance(expr, Reduce) and expr.op == "add" and is_float(expr.dtype)):
        return None
    for load in (x for x in loads(expr) if isinstance(x.source, Node) and x.free >= {*expr.over}):
        found = _grouping(load.index, source_of(load).shape, load.mask)
        if found is None or not found.key.free <= {*axes}:
            continue
        chosen = [x for x in loads(expr) if _grouping(x.index, source_of(x).shape, x.mask) == found]
        first: dict[Expr, Expr] = {
            x: build.load(x.source, tuple(const(0) if i is found.key else i for i in x.index))
            for x in chosen
        }
        gemm = as_contraction(rewrite([expr], done=first)[0], axes)
        if gemm and _are_rows(found.rows, gemm):
            others = [var for var in variables(load) if var not in found.rows]
            return found._replace(loads=chosen) if _is_worthwhile(found, others) else None
    return None


def match_grouped(kernel: Kernel) -> Grouping | None:
    """The grouped GEMM that `kernel` computes, or the scatter that is the gradient of one."""
    if kernel.sequential:
        return _as_grouped_scatter(kernel)
    match inner_loops(kernel):
        case [reduction] if reduction.free >= {*kernel.axes}:
            is_plain = all(x.mask is TRUE and not x.combine for x in kernel.stores)
            return as_grouped(reduction, kernel.axes) if is_plain else None
    return None


def _as_grouped_scatter(kernel: Kernel) -> Grouping | None:
    """Matches a scatter-add of outer products, which is the gradient of the chosen operand."""
    [store, *more] = kernel.stores
    if more or store.combine != "add" or not is_float(store.value.dtype) or kernel.ragged:
        return None
    assert isinstance(store.target, Node)
    found = _grouping(store.index, store.target.shape, store.mask)
    if found is None or {*found.rows} != {*kernel.sequential} or inner_loops(kernel):
        return None
    if not all(check.holds.free <= {*found.rows} for check in asserts_in(kernel)):
        return None
    others = [axis for axis in kernel.axes if axis not in found.rows]
    is_aligned = all(i is found.key or i.free.isdisjoint(found.rows) for i in store.index)
    gemm = as_contraction(build.reduce("add", found.rows, store.value), others)
    return found if gemm and is_aligned and _is_worthwhile(found, others) else None
