"""Prepacks a GEMM's constants into panels: the values for a tile's columns, contiguous along K."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.backends.cpu.codegen.gemm.dots import Words
from jitnet.backends.protocol import PackedConstant
from jitnet.compiler.analysis import encoding, loops
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.constants import is_constant
from jitnet.compiler.ir.dtypes import INT32
from jitnet.compiler.ir.expr import TRUE, Apply, Expr, Load, Var, const, variables, walk
from jitnet.compiler.ir.kernel import Buffer, Kernel, Store
from jitnet.compiler.passes.launch_builder import over
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, product
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.compiler.symbolic.value_ranges import value_range

_PACKED = Buffer(0, INT32)  # stands for any target
_FIRST_SERIAL = -4  # those before it are for the scratch panel and for the operands' words


class _Packed(NamedTuple):
    constant: PackedConstant
    start: Expr
    """The offset of a column's panel, less that column, which can then index it."""
    size: int
    """The elements of a panel."""


class Panels:
    """The prepacked arrays of one GEMM: its B, or else the codes and scales that B decodes."""

    def __init__(self, outer: Sequence[Var], column: Var, width: int) -> None:
        self._outer, self._column, self._width = outer, column, width
        self._arrays: dict[Buffer, _Packed] = {}

    def operand(self, gemm: Contraction, words: Words | None) -> tuple[Expr, bool]:
        """Prepacks B. Returns its value, and whether that is decoded from a more compact form."""
        b, k = (words.gemm.b, words.gemm.k) if words else (gemm.b, gemm.k)
        k = (*gemm.blocks, *k)
        if words and b.dtype == INT32:
            low, high = value_range(gemm.b)
            bits = 1 << (high.bit_length() - 1).bit_length()
            if low >= 0 and bits < encoding.WORD_BITS // words.lanes:
                return encoding.bit_fields(b, k, bits, words.lanes, self._place), True
        elif gemm.is_encoded:
            return encoding.decoder(b, k, self._column, self._place), True
        return build.cast(self._place(k, build.unwidened(b), k), b.dtype), False

    def block_constants(self, gemm: Contraction, kernel: Kernel) -> dict[Expr, Expr]:
        """Prepacks the scales and zero points that each block reads, and returns their values."""
        axes, column = [x for x in variables(gemm.b) if x not in gemm.k], self._column

        def is_packed(expr: Expr) -> bool:
            return column in expr.free and is_constant(expr, axes)

        def parts(expr: Expr) -> Sequence[Expr]:
            return expr.args if isinstance(expr, Apply) and not is_packed(expr) else ()

        found = filter(is_packed, walk([loops.inner_loops(kernel)[-1].args[-1]], parts))
        return {x: encoding.decoder(x, gemm.blocks, column, self._place) for x in found}

    def _place(self, axes: Sequence[Expr], value: Expr, position: Sequence[Expr]) -> Expr:
        """Prepacks `value` over the K-like `axes`, and returns the load of it at `position`."""
        column, width = self._column, self._width
        panels = index.variable(index.ceildiv(column.extent, width))
        lane, extents = index.variable(const(width)), [*map(build.extent, axes)]
        wanted = index.minimum(add(mul(panels, width), lane), add(column.extent, -1))
        outer, length = [var for var in self._outer if var in value.free], product(extents)
        # Without divisions in its indices, packing takes strided copies and no gathers.
        copy = loops.split_divided(over(axes, Store(_PACKED, (), value)), lambda x: x.axes)
        axes, value = copy.axes, copy.stores[0].value
        constant = PackedConstant(
            (*outer, panels, *axes, lane), *substitute([value], {column: wanted})
        )
        sizes = [*(axis.extent for axis in outer), build.extent(panels), length, const(width)]
        start = index.offset(outer, index.strides(sizes)[: len(outer)])
        start = add(start, mul(column, add(length, -1)))
        buffer = Buffer(_FIRST_SERIAL - len(self._arrays), value.dtype)
        self._arrays[buffer] = _Packed(constant, start, estimate(length) * width)
        row = index.offset(position, index.strides(extents))
        return Load(buffer, (add(mul(row, width), column),), TRUE)

    def point(self, emitter: CpuEmitter) -> None:
        """Emits the pointers to the current column's panels."""
        function = emitter.function
        for buffer, (constant, start, _) in self._arrays.items():
            weights = function.pointer(constant, buffer.dtype, "weights")
            offset = emitter.poly(polynomials.terms(start), self._column)
            emitter.pointers[buffer] = function.assign("panel", f"at({weights}, {offset})")
            emitter.padded.add(buffer)

    def largest(self) -> tuple[Buffer, int]:
        """The array that takes the most memory, and the elements of its panels."""
        sizes = {buffer: packed.size for buffer, packed in self._arrays.items()}
        return max(sizes.items(), key=lambda item: item[0].dtype.itemsize * item[1])
