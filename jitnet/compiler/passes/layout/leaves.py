"""Keeps a GEMM's encoded weights small on a GPU, by repacking the leaves of their formula.

    y[n] = add(x[k] * decode(p[n, k // 2], s[n, k // 32]) for k)
    ->  y[n] = add(x[t * 32 + j * 4 + l] * decode(field j of q[n, t, l], r[n, t]) for t, j, l)

So a thread loads four words at once, and each of their fields in turn gives four adjacent weights.
A GEMV decodes them in its loop. Before any other GEMM, a kernel decodes them into a temporary.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitnet.compiler import constants
from jitnet.compiler.analysis import encoding
from jitnet.compiler.analysis.attention import matched
from jitnet.compiler.analysis.contraction import gemm_of
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.expr import TRUE, Expr, Load, Var, const, loads, serials
from jitnet.compiler.ir.graph import Constant, Temporary
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.passes.launch_builder import over
from jitnet.compiler.passes.layout.packing import packing_piece
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_WORDS, _CODES = 4, 8  # that a thread loads at once, of bit fields and of whole bytes


def pack_leaves(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Applies to all but convolutions, whose weights are too few to repay a kernel in each call."""
    gemm = gemm_of(kernel) if layouts.cost_model.is_simt else None
    length = trip_count(gemm.k) if gemm else 0
    if not (gemm and gemm.is_encoded and length > _CODES and length % _CODES == 0):
        return None
    if any(i.free & {*gemm.k} and i.free & {*gemm.m} for x in loads(gemm.a) for i in x.index):
        return None
    flat = Var(next(serials), const(length))
    digits = index.unravel(flat, [var.extent for var in gemm.k])
    a, b = substitute([gemm.a, build.unwidened(gemm.b)], dict(zip(gemm.k, digits, strict=True)))
    codes = (x.bits for x in encoding.leaves(b, [flat]) if encoding.period(x.value, flat) == 1)
    bits = min(codes, default=encoding.WORD_BITS)
    fields = math.gcd(encoding.WORD_BITS // bits, length // _WORDS) if bits < 8 else 1
    fields = min(fields, length // _CODES)  # so that there are several runs
    lanes = _WORDS if fields > 1 else _CODES
    k = [index.variable(const(n)) for n in (length // lanes // fields, fields, lanes)]
    a, b = substitute([a, b], {flat: index.ravel(k)})
    outer = [axis for axis in (*gemm.batch(kernel.axes), *gemm.n) if axis in b.free]
    b = _decoder(b, outer, k)
    if layouts.cost_model.is_gemv(kernel, gemm):
        term = build.apply("mul", a, build.cast(b, a.dtype))
        total = build.reduce("add", k, term)
        return [
            Piece(matched(kernel.with_roots(rewrite(kernel.roots, done={gemm.reduction: total}))))
        ]
    copy = Temporary((*(axis.extent for axis in outer), flat.extent), b.dtype)
    decoding = over([*outer, *k], Store(copy, (*outer, index.ravel(k)), b))
    decoded = build.cast(Load(copy, (*outer, index.ravel(gemm.k)), TRUE), gemm.a.dtype)
    total = build.reduce("add", gemm.k, build.apply("mul", gemm.a, decoded))
    roots = rewrite(kernel.roots, done={gemm.reduction: total})
    return [packing_piece(decoding), Piece(matched(kernel.with_roots(roots)))]


def _decoder(b: Expr, outer: Sequence[Var], k: Sequence[Expr]) -> Expr:
    def place(axes: Sequence[Expr], value: Expr, position: Sequence[Expr]) -> Expr:
        own = [axis for axis in outer if axis in value.free]
        array = constants.fold_constant([*own, *axes], value)
        stored = Constant(tuple(map(const, array.shape)), value.dtype, array)
        return build.load(stored, (*own, *position))

    run, field, lane = k
    loops = [var for var in (run, lane, field) if isinstance(var, Var)]
    return encoding.decoder(b, loops, outer[-1], place)
