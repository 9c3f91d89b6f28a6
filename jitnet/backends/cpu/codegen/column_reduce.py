"""Reducing the columns of a wide matrix band by band, as in a product with a single row.

A walk down a few columns would wait for memory at each step. So a few whole rows are read side by
side, which the prefetcher can follow, and each such band is merged into the results so far.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from jitnet.compiler.analysis import loops
from jitnet.compiler.ir.expr import ONE, TRUE, Const, Expr, Load, Reduce, Var, const, loads, serials
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import substitute

BAND = 8
"""The rows that are read side by side."""
PART = 8 * BAND
"""The rows that are best left to one task."""
FAR = 2 << 10
"""The bytes between rows from which bands pay."""


def banded(kernel: Kernel) -> Kernel:
    """`kernel` with an ordered loop over bands, if all that it does is such a reduction."""
    match kernel.axes, kernel.stores, loops.inner_loops(kernel):
        case [*outer, column], [store], [Reduce(over=(row,)) as total] if store.value is total:
            is_plain = store.mask is TRUE and not (store.combine or kernel.sequential)
            if is_plain and total.free >= {*kernel.axes} and _suits(total.body, row, column):
                band = Var(next(serials), index.ceildiv(row.extent, BAND))
                stores = (replace(store, value=_merged(total, band, store)),)
                return replace(
                    kernel, axes=(*outer, band, column), stores=stores, sequential=(band,)
                )
    return kernel


def _merged(total: Reduce, band: Var, store: Store) -> Expr:
    """The terms of `band`, with what the bands before it have stored."""
    [row], nothing = total.over, const(identity(total.op, total.dtype), total.dtype)
    last, terms = add(row.extent, -1), []
    for number in (add(mul(band, BAND), n) for n in range(BAND)):
        [value] = substitute([total.body], {row: index.minimum(number, last)})
        terms.append(build.apply("where", index.at_least(last, number), value, nothing))
    so_far = Load(store.target, store.index, TRUE)
    terms.append(build.apply("where", index.at_least(band, 1), so_far, nothing))
    return functools.reduce(functools.partial(build.apply, total.op), terms)


def _suits(body: Expr, row: Var, column: Var) -> bool:
    """Whether `body` reads along far-apart rows, and they are too few to need partial sums."""
    most = intervals.interval(row.extent)[1]
    if column in row.extent.free or row.extent.reads or not 2 * BAND <= most <= 4 * PART:
        return False

    def is_wide(load: Load) -> bool:
        down, along = (polynomials.stride(load.index[0], var) for var in (row, column))
        return along is ONE and isinstance(down, Const) and down.value * load.dtype.itemsize >= FAR

    return intervals.nonnegative(add(row.extent, -1)) and any(map(is_wide, loads(body)))
