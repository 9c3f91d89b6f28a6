"""Prepacks a GEMM's constants into panels: the values for a tile's columns, contiguous along K."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.backends.protocol import PackedConstant
from jitnet.compiler.analysis.loops import find_division
from jitnet.compiler.ir.expr import TRUE, Expr, Load, Var, const
from jitnet.compiler.ir.kernel import Buffer
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, product
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import estimate

_FIRST_SERIAL = -3  # those before it are for the scratch panel and for A's words


class _Packed(NamedTuple):
    constant: PackedConstant
    start: Expr
    """The offset of a column's panel, less that column, which can then index it."""
    size: int
    """The elements of a panel."""


class Panels:
    """The prepacked arrays of one GEMM: its B, or else the codes and scales that B decodes."""

    def __init__(self, outer: Sequence[Var], column: Var, width: int) -> None:
        self._outer, self.column, self._width = outer, column, width
        self._arrays: dict[Buffer, _Packed] = {}

    def place(self, axes: Sequence[Expr], value: Expr, position: Sequence[Expr]) -> Expr:
        """Prepacks `value` over the K-like `axes`, and returns the load of it at `position`."""
        column, width = self.column, self._width
        panels = index.variable(index.ceildiv(column.extent, width))
        lane, extents = index.variable(const(width)), [*map(build.extent, axes)]
        wanted = index.minimum(add(mul(panels, width), lane), add(column.extent, -1))
        outer, length = [var for var in self._outer if var in value.free], product(extents)
        axes, value = _without_divisions(axes, value)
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
            offset = emitter.poly(polynomials.terms(start), self.column)
            emitter.pointers[buffer] = function.assign("panel", f"at({weights}, {offset})")
            emitter.padded.add(buffer)

    def largest(self) -> tuple[Buffer, int]:
        """The array that takes the most memory, and the elements of its panels."""
        sizes = {buffer: packed.size for buffer, packed in self._arrays.items()}
        return max(sizes.items(), key=lambda item: item[0].dtype.itemsize * item[1])


def _without_divisions(axes: Sequence[Expr], value: Expr) -> tuple[list[Expr], Expr]:
    """Splits the axes that `value` divides, so that packing takes strided copies and no gathers."""
    axes = list(axes)
    while found := find_division([value], [x for x in axes if isinstance(x, Var)]):
        var, coarse, fine = found
        [value] = substitute([value], {var: add(mul(coarse, fine.extent), fine)})
        axes[axes.index(var) : axes.index(var) + 1] = coarse, fine
    return axes, value
