"""Online softmax on a GPU: one pass over a row that exceeds the cache gives both its statistics.

    m = max(x[k] for k); s = add(exp(x[k] - m) for k)
    ->  t[p] = max(x[k] for k in chunk p); u[p] = add(exp(x[k] - t[p]) for k in chunk p)
        m = max(t[p] for p); s = add(u[p] * exp(t[p] - m) for p)

A chunk's shift is kept finite, so one that is fully masked adds nothing. The row's may be any
function of `m`, as logsumexp's is.
"""

from __future__ import annotations

from jitnet.compiler.analysis.loops import inner_loops, trip_count
from jitnet.compiler.ir.dtypes import finfo
from jitnet.compiler.ir.expr import TRUE, Apply, Expr, Load, Reduce, const
from jitnet.compiler.ir.graph import Temporary
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.launch_builder import over
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_MIN_CHUNKS = 16


def split_softmax(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Applies to a kernel whose only loops are such a pair."""
    match inner_loops(kernel) if layouts.cost_model.is_simt and not kernel.sequential else ():
        case [
            Reduce("maximum", (first,), score) as top,
            Reduce("add", (second,), Apply("exp", (Apply("sub", (again, shift)),))) as total,
        ] if first.extent is second.extent and first.extent.is_size and shift.free == top.free:
            is_long = trip_count([first]) >= _MIN_CHUNKS * OPTIONS.softmax_chunk
            if not is_long or substitute([again], {second: first}) != [score]:
                return None
        case _:
            return None
    size = OPTIONS.softmax_chunk
    part, other = (index.variable(index.ceildiv(first.extent, size)) for _ in range(2))
    start, rows = mul(part, size), [axis for axis in kernel.axes if axis in top.free]
    steps = [index.variable(index.minimum(const(size), sub(first.extent, start))) for _ in range(2)]
    scores = [substitute([score], {first: add(start, step)})[0] for step in steps]
    own_top = build.reduce("maximum", steps[:1], scores[0])
    own_sum = build.reduce("add", steps[1:], _weight(scores[1], _finite(own_top)))
    axes, again_at = (*rows, part), (*rows, other)
    tops, sums = (Temporary(tuple(map(build.extent, axes)), top.dtype) for _ in range(2))
    chunks = over(axes, Store(tops, axes, own_top), Store(sums, axes, own_sum))
    new_top = build.reduce("maximum", [part], Load(tops, axes, TRUE))
    factor = _weight(_finite(Load(tops, again_at, TRUE)), *rewrite([shift], done={top: new_top}))
    new_total = build.reduce("add", [other], build.apply("mul", Load(sums, again_at, TRUE), factor))
    roots = rewrite(kernel.roots, done={top: new_top, total: new_total})
    return [
        Piece(chunks, "it holds a softmax's statistics by chunk"),
        Piece(kernel.with_roots(roots)),
    ]


def _finite(x: Expr) -> Expr:
    low, high = (const(sign * finfo(x.dtype).max, x.dtype) for sign in (-1, 1))
    return build.apply("minimum", build.apply("maximum", x, low), high)


def _weight(score: Expr, shift: Expr) -> Expr:
    return build.apply("exp", build.apply("sub", score, shift))
