"""Unroll-and-jam for the column reductions of a wide matrix, as in a GEMV.

Walking down a few columns would miss the cache at each step. So `UNROLL` rows are streamed at once,
which the hardware prefetcher can follow, and each such block is accumulated into the output.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from jitnet.compiler.analysis import loops
from jitnet.compiler.ir.expr import ONE, TRUE, Expr, Load, Reduce, Var, const, loads, serials
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import LONG_SYMBOL, estimate

UNROLL = 8


def unroll_rows(kernel: Kernel) -> Kernel:
    """Rewrites a kernel that is one such reduction as a serial loop over blocks of rows."""
    match kernel.axes, kernel.stores, loops.inner_loops(kernel):
        case [*outer, column], [store], [Reduce(over=(row,)) as x] if store.value is x:
            is_plain = store.mask is TRUE and not (store.combine or kernel.sequential)
            if is_plain and x.free >= {*kernel.axes} and _suits(x.body, row, column):
                block = Var(next(serials), index.ceildiv(row.extent, UNROLL))
                stores = (replace(store, value=_merged(x, block, store)),)
                axes = *outer, block, column
                return replace(kernel, axes=axes, stores=stores, sequential=(block,))
    return kernel


def _merged(reduction: Reduce, block: Var, store: Store) -> Expr:
    """The terms of `block`, combined with what the earlier blocks stored."""
    [row], op, dtype = reduction.over, reduction.op, reduction.dtype
    zero = const(identity(op, dtype), dtype)
    last, terms = add(row.extent, -1), []
    for number in (add(mul(block, UNROLL), n) for n in range(UNROLL)):
        [value] = substitute([reduction.body], {row: index.minimum(number, last)})
        terms.append(build.apply("where", index.at_least(last, number), value, zero))
    so_far = Load(store.target, store.index, TRUE)
    terms.append(build.apply("where", index.at_least(block, 1), so_far, zero))
    return functools.reduce(functools.partial(build.apply, op), terms)


def _suits(body: Expr, row: Var, column: Var) -> bool:
    """Whether `body` reads rows with a long stride, too few of them for a split reduction."""
    most = intervals.interval(row.extent)[1]
    is_one_split = 2 * UNROLL <= most <= 4 * OPTIONS.column_split
    if column in row.extent.free or row.extent.reads or not is_one_split:
        return False

    def is_wide(load: Load) -> bool:
        down, along = (polynomials.stride(load.index[0], var) for var in (row, column))
        row_bytes = estimate(down, symbol=LONG_SYMBOL) * load.dtype.itemsize if down else 0
        return along is ONE and row_bytes >= OPTIONS.prefetch_stride

    return intervals.nonnegative(add(row.extent, -1)) and any(map(is_wide, loads(body)))
