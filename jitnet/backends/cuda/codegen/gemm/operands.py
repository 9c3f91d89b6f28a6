"""A contraction as two matrices for each item of a batch, and the order of its tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.codegen.gemm.shared_tiles import TileRange
from jitnet.backends.cuda.targets import VECTOR
from jitnet.backends.protocol import PackedConstant
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.ir.dtypes import DType
from jitnet.compiler.ir.expr import TRUE, ZERO, Expr, Load, Var, const, loads, serials
from jitnet.compiler.ir.kernel import Buffer, Kernel
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import substitute_where

_GROUP_M = 8  # tiles down a column that run together, and so share its factor in the cache


class GemmOperand(NamedTuple):
    """One of the matrices. Each nest of loops counts as one flat index."""

    value: Expr
    mn: Sequence[Var]
    """The rows or the columns."""
    k: Sequence[Var]
    transposed: bool
    """Whether memory runs along `mn`."""
    packed: PackedConstant | None = None
    """What `value` reads, if that is made once from constants."""


class GemmOperands(NamedTuple):
    """The factors in the type that multiplies them, with each nest ending along memory."""

    total: Expr
    batch: Sequence[Var]
    a: GemmOperand
    b: GemmOperand
    transposed: bool
    """Whether the result's memory runs along the rows."""

    @classmethod
    def of(cls, kernel: Kernel, gemm: Contraction, dtype: DType) -> GemmOperands:
        """The matrices of `gemm`."""
        stored = coalescing.accesses(kernel)[: len(kernel.stores)]
        read = loads(gemm.a), [] if gemm.is_prepacked else loads(gemm.b)
        inner = coalescing.contiguous(read[0], gemm.k) or coalescing.contiguous(read[1], gemm.k)

        def operand(value: Expr, found: list[Load], mn: Sequence[Var]) -> GemmOperand:
            along = coalescing.contiguous(found, mn)
            transposed = coalescing.traffic(found, along) > coalescing.traffic(found, inner)
            mn = coalescing.ending_in(
                along if transposed else coalescing.contiguous(stored, mn), mn
            )
            k = coalescing.ending_in(inner, gemm.k)
            return GemmOperand(build.cast(value, dtype), mn, k, transposed)

        a, b = map(operand, (gemm.a, gemm.b), read, (gemm.m, gemm.n))
        batch = [axis for axis in kernel.axes if axis not in (*a.mn, *b.mn)]
        b = _packed(b, [*kernel.counters, *batch]) if gemm.is_prepacked else b
        along = coalescing.contiguous(stored, [*a.mn[-1:], b.mn[-1]])
        return cls(gemm.reduction, batch, a, b, along in a.mn)

    @property
    def transposes(self) -> tuple[bool, bool, bool]:
        """What a tiling calls `transposed`."""
        return self.a.transposed, self.b.transposed, self.transposed

    def row_major(self) -> GemmOperands:
        """The same product, with rows for columns if the result's memory runs along the rows."""
        swapped = self._replace(a=self.b, b=self.a, transposed=False)
        return swapped if self.transposed else self

    def grid(self, m: int, n: int) -> tuple[Expr, Expr, Expr]:
        """How many items there are, and how many tiles of this shape down and across each."""
        m_tiles = index.ceildiv(coalescing.vectors(self.a.mn), m)
        n_tiles = index.ceildiv(coalescing.vectors(self.b.mn), n)
        return coalescing.vectors(self.batch), m_tiles, n_tiles

    def bind_packed(self, emitter: CudaEmitter) -> None:
        """Gives the kernel a parameter for each table."""
        for value, *_, packed in (self.a, self.b):
            if packed and isinstance(value, Load):
                name = emitter.function.pointer(packed, value.dtype, "weights")
                emitter.pointers[value.source] = name

    def origin(
        self, emitter: CudaEmitter, tile: Expr, m: int, n: int
    ) -> tuple[dict[Expr, Expr], Expr, Expr]:
        """The batch's values in the tile of number `tile`, and its first row and column."""
        samples, m_tiles, n_tiles = self.grid(m, n)
        group = next(x for x in range(_GROUP_M, 0, -1) if index.is_multiple(m_tiles, x))
        shape = [samples, index.floordiv(m_tiles, const(group)), n_tiles, const(group)]
        sample, coarse, column, fine = index.unravel(tile, shape)
        batch = emitter.position("i", self.batch, sample)
        row = emitter.named("tile_m", add(mul(coarse, group), fine), m_tiles)
        return batch, mul(row, m), mul(emitter.named("tile_n", column, n_tiles), n)


def _packed(operand: GemmOperand, batch: Sequence[Var]) -> GemmOperand:
    """`operand` read from a table in which each column is whole vectors."""
    value, mn, k, *_ = operand
    lanes, length = VECTOR // value.dtype.itemsize, coalescing.vectors(k)
    flat = Var(next(serials), mul(index.ceildiv(length, lanes), lanes))
    outer = [*(axis for axis in batch if axis in value.free), *mn]
    if flat.extent is length:
        packed = PackedConstant((*outer, *k), value)
    else:
        packed = PackedConstant(
            (*outer, flat), substitute_where(value, *TileRange(k, ZERO, 0).at(flat))
        )
    axes = [*outer, flat]
    offset = index.offset(axes, index.strides([axis.extent for axis in axes]))
    return GemmOperand(Load(Buffer(-1, value.dtype), (offset,), TRUE), mn, [flat], False, packed)
