"""Runs a quantized GEMM on integers: scales and zero points move out of the sum over each block.

    y[m, n] = add((a[m, k] - za) * sa * (b[n, k] - zb) * sb[n, k // 32] for k)
    ->  t[m, p] = add(a[m, 32 * p + j] - za for j < 32)
        d = add(a[m, 32 * p + j] * b[n, 32 * p + j] for j < 32) - zb * t[m, p] - za * colsum[n, p]
        y[m, n] = add(f32(d) * (sa * sb[n, p]) for p)

Both operands are shifted into the ranges of one of the target's dot-product instructions. The sums
are exact, so the result differs from the float GEMM's only by having less rounding error.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitnet.compiler import constants
from jitnet.compiler.analysis.attention import matched
from jitnet.compiler.analysis.contraction import Contraction, gemm_of
from jitnet.compiler.analysis.encoding import bits_for
from jitnet.compiler.analysis.loops import reindexed, trip_count
from jitnet.compiler.analysis.quantized import NO_ZERO_POINT, Affine
from jitnet.compiler.ir.dtypes import INT8, INT16, INT32, UINT8, DType
from jitnet.compiler.ir.expr import ONE, TRUE, Const, Expr, Load, Var, const, variables
from jitnet.compiler.ir.graph import Constant, Temporary, source_of
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.passes.layout.packing import packed_copy
from jitnet.compiler.passes.layout.strides import Layouts, Piece
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute, substitute_where
from jitnet.compiler.symbolic.value_ranges import byte_type, contains, range_of, value_range
from jitnet.compiler.target import CostModel

_WORD = 4  # bytes that a dot-product instruction takes from each operand, for one lane


def use_integer_gemm(kernel: Kernel, layouts: Layouts) -> list[Piece] | None:
    """Rewrites a quantized GEMM, if the target has integer dot products."""
    gemm = gemm_of(kernel)
    if not (gemm and (found := layouts.cost_model.as_integer_gemm(kernel, gemm))):
        return None
    splits: dict[Expr, Expr] = {
        var: add(mul(index.variable(index.ceildiv(var.extent, n)), n), index.variable(const(n)))
        for var, n in found.block.items()
        if 1 < n < trip_count([var])
    }
    if splits:
        return use_integer_gemm(matched(reindexed(kernel, splits)), layouts)
    k = [var for var in gemm.k if found.block[var] > 1]
    return _IntegerGemm(kernel, gemm, k, layouts).rewritten(found.a, found.b)


def _shifted(operand: Affine, shift: int) -> Affine:
    """The same values, with `shift` added to the code and to the zero point."""
    parts = build.cast(operand.code, INT32), operand.zero
    code, zero = (build.apply("add", part, const(shift, INT32)) for part in parts)
    return replace(operand, code=code, zero=zero)


def _encodings(a: DType, b: Expr, has_blocks: bool, cost_model: CostModel) -> tuple[DType, int]:
    """The type of A, and the shift of B. Unsigned codes can share a byte, and need A's sums."""
    low, high = value_range(b)
    signed = 0 if contains(range_of(INT8), (low, high)) else -128 - low
    shifts = (-low, signed) if has_blocks or bits_for(b) < 8 else (signed, -low)
    for shift in shifts:
        for dtype in a, INT8 if a == UINT8 else UINT8:
            if cost_model.has_byte_dot(range_of(dtype), (low + shift, high + shift)):
                return dtype, shift
    return INT16, shifts[0]


class _IntegerGemm:
    def __init__(self, kernel: Kernel, gemm: Contraction, k: list[Var], layouts: Layouts) -> None:
        self._kernel, self._gemm, self._layouts = kernel, gemm, layouts
        self._k, self._blocks = k, [var for var in gemm.k if var not in k]
        self._pieces: list[Piece] = []

    def rewritten(self, a: Affine, b: Affine) -> list[Piece] | None:
        load, gemm = a.code, self._gemm
        assert isinstance(load, Load)
        dtype, shift = _encodings(load.dtype, b.code, bool(self._blocks), self._layouts.cost_model)
        a = _shifted(a, 0 if dtype == INT16 else range_of(dtype)[0] - range_of(load.dtype)[0])
        b, padded = _shifted(b, shift), self._whole_words(load)
        if (words := self._packed(a, load, dtype, padded)) is None:
            return None
        k = [padded.get(var, var) for var in self._k]
        is_real = build.inside([*padded.values()], [var.extent for var in padded])
        weights = substitute_where(b.code, dict(padded.items()), is_real)
        if self._layouts.cost_model.is_simt:  # an MMA takes its operands in their own types
            narrow = byte_type(value_range(weights)) or UINT8
            weights = build.cast(build.cast(weights, narrow), INT32)
        term = build.apply("mul", words, weights)
        [unpadded] = substitute([words], {new: old for old, new in padded.items()})
        total = build.reduce("add", k, term)
        for correction in self._row_correction(unpadded, a, b), self._column_correction(a, b):
            total = build.apply("add", total, correction)
        value = build.cast(total, gemm.reduction.dtype)
        if scales := [*a.scales, *b.scales]:
            value = build.apply("mul", value, build.combine("mul", scales))
        done: dict[Expr, Expr] = {gemm.reduction: build.reduce("add", self._blocks, value)}
        kernel = self._kernel.with_roots(rewrite(self._kernel.roots, done=done))
        return [*self._pieces, Piece(matched(kernel))]

    def _whole_words(self, load: Load) -> dict[Var, Var]:
        """A longer variable for the channels, if those do not fill whole words."""
        whole = [var for var in self._k if var in load.index]
        if not whole or any(index.is_multiple(var.extent, _WORD) for var in whole):
            return {}
        longer = index.variable(mul(index.ceildiv(whole[-1].extent, _WORD), _WORD))
        assert isinstance(longer, Var)
        return {whole[-1]: longer}

    def _packed(self, a: Affine, load: Load, dtype: DType, padded: dict[Var, Var]) -> Expr | None:
        """A's code in `dtype`, from a copy unless it forms words, and its padding may be zeros."""
        k = [padded.get(var, var) for var in self._k]
        inner = self._layouts.memory_order(self._k, load)[-1]
        offset = self._layouts.offset(load.source, load.index)
        is_dense = polynomials.stride(offset, inner) is ONE and inner not in load.mask.free
        is_dense &= all(index.is_multiple(x, _WORD) for x in (inner.extent, sub(offset, inner)))
        pads_by_zero = a.mask is TRUE or a.zero is NO_ZERO_POINT
        if is_dense and pads_by_zero and dtype == load.dtype and not padded:
            return a.code

        def element(source: Expr, inside: Expr) -> Expr:
            [code] = rewrite([a.code], done={load: source})
            code = code if a.mask is TRUE else build.apply("where", inside, code, a.zero)
            return build.cast(code, dtype)

        position = tuple(substitute(load.index, dict(padded.items())))
        whole = [var for var in k if var in position and index.is_multiple(var.extent, _WORD)]
        loops = [*self._kernel.axes, *self._blocks]
        along = whole[-1] if whole else None
        wider = Load(load.source, position, build.inside(position, source_of(load).shape))
        if not (found := packed_copy(wider if padded else load, loops, k, along, element)):
            return None
        self._pieces.append(found[0])
        return build.cast(found[1], INT32)

    def _row_correction(self, code: Expr, a: Affine, b: Affine) -> Expr:
        """`-zb * sum(a - za)`, with the sums from a kernel of their own."""
        if b.zero is NO_ZERO_POINT:
            return b.zero
        factor, length = build.apply("neg", b.zero), const(trip_count(self._k), INT32)
        sums = build.reduce("add", self._k, code)
        if a.zero is not NO_ZERO_POINT:
            sums = build.apply("sub", sums, build.apply("mul", a.zero, length))
        if isinstance(factor, Const):
            sums, factor = build.apply("mul", sums, factor), const(1, INT32)
        axes = tuple(var for var in (*self._kernel.axes, *self._blocks) if var in sums.free)
        node = Temporary(tuple(axis.extent for axis in axes), INT32)
        summing = Kernel(axes, (Store(node, axes, sums),))
        self._pieces.append(Piece(summing, "it corrects the next kernel for a zero point"))
        return build.apply("mul", build.load(node, axes), factor)

    def _column_correction(self, a: Affine, b: Affine) -> Expr:
        """`-za * sum(b)`, with the sums folded."""
        if a.zero is NO_ZERO_POINT:
            return a.zero
        return build.apply("mul", _folded_sums(b.code, self._k), build.apply("neg", a.zero))


def _folded_sums(code: Expr, k: Sequence[Var]) -> Expr:
    axes = tuple(variables(sums := build.reduce("add", k, code)))
    array = constants.fold_constant(axes, sums)
    return build.load(Constant(tuple(axis.extent for axis in axes), INT32, array), axes)
