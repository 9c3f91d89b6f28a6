"""Partial evaluation of a kernel outside a mask, to show that its columns there can be skipped.

    exp(where(mask, s, -inf) - m) * v    ->    exp(-inf - m) * v    ->    0 * v    ->    0

`-inf - m` and `0 * v` may also be NaN. Such a value still counts as the identity of a reduction,
but it decides no comparison, and is never filled into a result.
"""

from __future__ import annotations

import math

from jitnet.compiler.analysis.loops import inner_loops
from jitnet.compiler.analysis.masks import conjuncts
from jitnet.compiler.ir.dtypes import BOOL, is_float
from jitnet.compiler.ir.expr import (
    FALSE,
    TRUE,
    Apply,
    Assert,
    Carry,
    Const,
    Expr,
    Fold,
    Load,
    Reduce,
    Source,
    Var,
    const,
    walk,
)
from jitnet.compiler.ir.graph import Node, source_of
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.passes.tiling.regions import Axis, Region
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite


class Outside:
    """One kernel, at the columns `var` where `condition` is false."""

    def __init__(self, condition: Expr, var: Var, fills: dict[Source, Expr], columns: Axis) -> None:
        self._parts, self._var = {*conjuncts(condition)}, var
        self._fills, self._columns = fills, columns

    def can_skip(self, kernel: Kernel, region: Region, row: Var) -> bool:
        """Whether the kernel can leave out those columns. Notes the fill of what it stores."""
        var, loops = self._var, inner_loops(kernel)
        if var in kernel.sequential or any(isinstance(x, Fold) and x.counter is var for x in loops):
            return False
        if any(isinstance(x, Assert) and var in x.holds.free for x in walk(kernel.roots)):
            return False
        summed = var if var not in kernel.axes else row
        if summed not in kernel.axes:
            over = (x for x in loops if isinstance(x, Reduce) and summed in x.over)
            return all(_number(self._value(x.body)) == identity(x.op, x.dtype) for x in over)
        stores = (x for x in kernel.stores if any(var in i.free for i in x.index))
        return all(self._can_leave(store, region) for store in stores)

    def _can_leave(self, store: Store, region: Region) -> bool:
        """Whether the skipped elements are never read, or else can be filled in beforehand."""
        target = store.target
        assert isinstance(target, Node)
        writers = sum(target in written for written in region.flow.writes.values())
        is_whole = tuple(map(build.extent, store.index)) == target.shape
        is_plain = writers == 1 and is_whole and store.mask is TRUE and not store.combine
        if is_plain and _number(fill := self._value(store.value)) is not None:
            self._fills[target] = fill
        is_exact = isinstance(self._fills.get(target), Const)
        return target in region.large or (is_exact and target not in region.passed)

    def _value(self, root: Expr) -> Expr:
        def change(old: Expr, args: list[Expr]) -> Expr:
            if old.dtype == BOOL and not isinstance(old, Fold):
                for holds, part in (FALSE, old), (TRUE, build.apply("not", old)):
                    if self._parts <= {*conjuncts(part)}:
                        return holds
            if isinstance(old, Load) and old.mask is TRUE and old.source in self._fills:
                is_here = old.index[self._columns.positions[source_of(old)]] is self._var
                return self._fills[old.source] if is_here else old
            new = rebuild(old, args)
            return _absorbed(new) or new if isinstance(new, Apply) and is_float(new.dtype) else new

        return rewrite([root], change, enter=lambda x: not x.is_size and not isinstance(x, Var))[0]


_OR_NAN = {-1: 0.0, -2: -math.inf}
"""By its serial, the number that a placeholder stands for unless it is NaN."""


def _number(expr: Expr) -> float | None:
    if isinstance(expr, Carry):
        return _OR_NAN.get(expr.serial)
    return expr.value if isinstance(expr, Const) else None


def _absorbed(expr: Apply) -> Expr | None:
    """The placeholder for `expr`, if it is zero or minus infinity unless it is NaN."""
    numbers = [_number(arg) for arg in expr.args]
    match expr.op, numbers:
        case ("mul" | "div", (0, None)) | ("mul", (None, 0)) | ("where", (_, 0, 0)):
            value: float | None = 0.0
        case ("add" | "sub", (first, None)) | ("add", (None, first)) if first == -math.inf:
            value = first
        case op, _ if None not in numbers:
            args = (const(x or 0, arg.dtype) for x, arg in zip(numbers, expr.args, strict=True))
            value = _number(build.apply(op, *args, dtype=expr.dtype))
        case _:
            return None
    return next((Carry(serial, expr.dtype) for serial, x in _OR_NAN.items() if x == value), None)
