"""Packs a convolution's input so that a GPU loads it in whole vectors along K.

    y[i, f] = add(x[c, i + r] * w[f, c, r] for c < 3, r < 5)
    ->  t[i, v] = x[v % 3, i + v // 3] if v < 15        for v < 16, and likewise u from w
        y[i, f] = add(t[i, v] * u[f, v] for v < 16)

The vector runs over the channels. Where those are few it also takes in the innermost taps, which is
a partial im2col. Both operands are padded with zeros, so the padding adds nothing, not even a NaN.
"""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.compiler.analysis.attention import matched
from jitnet.compiler.analysis.contraction import Contraction, gemm_of
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.dtypes import DType, is_integer
from jitnet.compiler.ir.expr import TRUE, Const, Expr, Load, Var, const, variables
from jitnet.compiler.ir.graph import Temporary, source_of
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.passes.launch_builder import over
from jitnet.compiler.passes.layout.packing import bounding_box, packable_load, packing_piece
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute_where
from jitnet.compiler.target import Operand


def pack_channels(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Applies to a GEMM whose A slides a window over its M axes, if the target asks for it."""
    if not ((gemm := gemm_of(kernel)) and (load := packable_load(gemm.a))):
        return None
    taps = [var for i in load.index if i.free & {*gemm.m} for var in gemm.k if var in i.free]
    channels = [var for var in gemm.k if var not in taps]
    is_static = all(isinstance(var.extent, Const) for var in gemm.k)
    # The gradient of the weights has the same form, but it sums over the pixels and the samples.
    if not (taps and is_static and trip_count(taps) < trip_count(gemm.m)):
        return None
    inner = layouts.memory_order(channels or taps, gemm.a)[-1]
    operand = Operand(load, layouts.offset(load.source, load.index), inner, True, None)
    if not (vector := layouts.cost_model.operand_vector(kernel, gemm, operand)):
        return None
    dtype, lanes = vector
    loops = [*taps[-1:], *channels] if 2 * trip_count(channels) <= lanes else channels
    return _vectorized(kernel, gemm, load, loops, dtype, lanes)


def _vectorized(
    kernel: Kernel, gemm: Contraction, load: Load, loops: Sequence[Var], dtype: DType, lanes: int
) -> list[Piece] | None:
    length = trip_count(loops)
    vector = index.variable(const(-(-length // lanes) * lanes))
    digits = index.unravel(vector, [var.extent for var in loops])
    values = dict[Expr, Expr](zip(loops, digits, strict=True))
    is_real = index.at_least(const(length - 1), vector)
    k = [*(var for var in gemm.k if var not in loops), vector]
    if not (found := _packed_input(kernel, gemm, load, values, vector, is_real, dtype)):
        return None
    pieces, a, b = [found[0]], found[1], substitute_where(gemm.b, values, is_real)
    if not gemm.is_prepacked:
        axes = tuple(x for x in (*gemm.batch(kernel.axes), *gemm.n, *k) if x in b.free)
        own = build.unwidened(gemm.b).dtype if is_integer(dtype) else dtype  # signs may differ
        copy = Temporary(tuple(map(build.extent, axes)), own)
        pieces.append(packing_piece(over(axes, Store(copy, axes, build.cast(b, own)))))
        b = Load(copy, axes, TRUE)
    term = build.apply("mul", *(build.cast(x, gemm.reduction.dtype) for x in (a, b)))
    roots = rewrite(kernel.roots, done={gemm.reduction: build.reduce("add", k, term)})
    return [*pieces, Piece(matched(kernel.with_roots(roots)))]


def _packed_input(
    kernel: Kernel,
    gemm: Contraction,
    load: Load,
    values: dict[Expr, Expr],
    vector: Expr,
    is_real: Expr,
    dtype: DType,
) -> tuple[Piece, Load] | None:
    """The copy's axes are the groups, the input's axes that the vector leaves, and the pixels."""
    kept = [n for n, i in enumerate(load.index) if i.free.isdisjoint(values)]
    folded = (var for n, i in enumerate(load.index) if n not in kept for var in variables(i))
    own = [var for var in dict.fromkeys(folded) if var not in values]
    box = bounding_box(load, {*kernel.axes, *gemm.k}, kept)
    if box is None or not {*own} <= {*kernel.axes}:
        return None
    axes = {n: index.variable(size) for n, (_, size) in box.items()}
    position = tuple(add(axes[n], box[n][0]) if n in box else i for n, i in enumerate(load.index))
    element = build.load(load.source, position, build.inside(position, source_of(load).shape))
    value = build.cast(substitute_where(element, values, is_real), dtype)
    groups, pixels = [x for x in own if x not in gemm.m], [x for x in own if x in gemm.m]
    stored = (*groups, *axes.values(), *pixels, vector)
    copy = Temporary(tuple(map(build.extent, stored)), dtype)
    read = (*groups, *(sub(load.index[n], low) for n, (low, _) in box.items()), *pixels, vector)
    return packing_piece(over(stored, Store(copy, stored, value))), Load(copy, read, TRUE)
