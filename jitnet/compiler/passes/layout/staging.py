"""On a GPU, a reduction whose stores would scatter writes a temporary, which a map then transposes.

    y[c, i] = f16(add(x[c, 2 * i + r] for r < 2)) + z[c, i]    with x channels-last, and y an output
    ->  t[c, i] = f16(add(x[c, 2 * i + r] for r < 2))          with t channels-last too
        y[c, i] = t[c, i] + z[c, i]

That is so for a pool like this one, and for the phases of a transposed convolution, which would
interleave their stores element by element.
"""

from __future__ import annotations

from dataclasses import replace

from jitnet.compiler.analysis.contraction import match_contraction
from jitnet.compiler.analysis.loops import inner_loops, subexpressions, trip_count
from jitnet.compiler.ir.dtypes import is_half
from jitnet.compiler.ir.expr import ONE, TRUE, Expr, Load, Reduce, Var, loads, walk
from jitnet.compiler.ir.graph import Temporary
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.layout.phases import match_phases
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.symbolic.polynomials import stride
from jitnet.compiler.symbolic.rewriting import rewrite

_MIN_LANES = 16  # of the axis along which it loads


def stage_result(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Applies to a kernel of one reduction for each element, whose result has its strides."""
    fixed = [store for store in kernel.stores if store.target in layouts.strides]
    if not (layouts.cost_model.is_simt and fixed) or kernel.sequential or kernel.is_flash:
        return None
    match inner_loops(kernel):
        case [Reduce() as total] if total.free == {*kernel.axes}:
            offsets = [layouts.offset(store.target, store.index) for store in fixed]
        case _:
            return None
    along = [axis for axis in kernel.axes if any(stride(x, axis) is ONE for x in offsets)]
    if not (along and _would_scatter(kernel, total, along[-1], layouts)):
        return None
    value = _narrowed(kernel, total)
    staged = Temporary(tuple(axis.extent for axis in kernel.axes), value.dtype)
    rest = kernel.with_roots(rewrite(kernel.roots, done={value: Load(staged, kernel.axes, TRUE)}))
    reducing = replace(kernel, stores=(Store(staged, kernel.axes, value),))
    return [Piece(reducing, "its stores would scatter in the layout of its reader"), Piece(rest)]


def _would_scatter(kernel: Kernel, total: Reduce, along: Var, layouts: Layouts) -> bool:
    if phased := match_phases(kernel):
        return along in phased.periods
    if trip_count(kernel.axes) < OPTIONS.min_streamed or match_contraction(kernel):
        return False
    streamed = [layouts.offset(x.source, x.index) for x in loads(total) if x.free >= total.free]
    others = (x for x in kernel.axes if x is not along and trip_count([x]) >= _MIN_LANES)
    is_across = any(stride(offset, axis) is ONE for axis in others for offset in streamed)
    return is_across and trip_count([along]) >= _MIN_LANES


def _narrowed(kernel: Kernel, total: Reduce) -> Expr:
    """The first rounding of `total` to 16 bits if nothing else uses the sum, or else `total`."""
    casts = (x for x in subexpressions(kernel.roots) if is_half(x.dtype) and total in walk([x]))
    first = next(casts, total)
    others = walk(kernel.roots, lambda part: () if part is first else part.args)
    return total if total in others else first
