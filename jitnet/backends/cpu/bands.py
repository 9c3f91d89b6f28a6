"""Reducing the columns of a wide matrix band by band, as in a product with a single row.

A walk down a few columns would wait for memory at each step. So a few whole rows are read side by
side, which the prefetcher can follow, and each such band is merged into the results so far.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from jitnet.compiler import build, index, loops, polynomials, ranges
from jitnet.compiler.ir import ONE, TRUE, Const, Expr, Load, Reduce, Var, const, loads
from jitnet.compiler.polynomials import add, mul
from jitnet.compiler.program import Kernel, Store
from jitnet.compiler.rewriting import substitute
from jitnet.compiler.scalars import identity

BAND = 8
"""The rows that are read side by side."""
PART = 8 * BAND
"""The rows that are best left to one task."""
FAR = 2 << 10
"""The bytes between rows from which bands pay."""


def banded(kernel: Kernel) -> Kernel:
    """`kernel` with an ordered loop over bands, if all that it does is such a reduction."""
    match kernel:
        case Kernel(
            [*outer, column], [Store(value=Reduce(op, (row,), body) as total) as store], ()
        ):
            is_plain = store.mask is TRUE and not store.combine and total.free >= {*kernel.axes}
            if is_plain and len(loops.inner_loops(kernel)) == 1 and _suits(body, row, column):
                band = index.variable(index.covering(row.extent, BAND))
                assert isinstance(band, Var)
                nothing, last = const(identity(op, body.dtype), body.dtype), add(row.extent, -1)

                def term(number: Expr) -> Expr:
                    [value] = substitute([body], {row: index.minimum(number, last)})
                    return build.apply("where", index.at_least(last, number), value, nothing)

                so_far = Load(store.target, store.index, TRUE)
                terms = [term(add(mul(band, BAND), n)) for n in range(BAND)]
                terms.append(build.apply("where", index.at_least(band, 1), so_far, nothing))
                merged = functools.reduce(functools.partial(build.apply, op), terms)
                stores = (replace(store, value=merged),)
                return replace(kernel, axes=(*outer, band, column), stores=stores, ordered=(band,))
    return kernel


def _suits(body: Expr, row: Var, column: Var) -> bool:
    """Whether `body` reads along far-apart rows, and they are too few to need partial sums."""
    most = ranges.interval(row.extent)[1]
    if column in row.extent.free or row.extent.reads or not 2 * BAND <= most <= 4 * PART:
        return False

    def is_wide(load: Load) -> bool:
        down, along = (polynomials.stride(load.index[0], var) for var in (row, column))
        return along is ONE and isinstance(down, Const) and down.value * load.dtype.itemsize >= FAR

    return ranges.nonnegative(add(row.extent, -1)) and any(map(is_wide, loads(body)))
