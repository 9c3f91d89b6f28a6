"""A contraction as the operands A and B of a batched GEMM, and the rasterization of its tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.codegen.gemm.config import operand_type
from jitnet.backends.cuda.codegen.gemm.shared_tiles import TileRange
from jitnet.backends.cuda.targets import VECTOR
from jitnet.backends.protocol import PackedConstant
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.ir.dtypes import UINT8, DType
from jitnet.compiler.ir.expr import TRUE, ZERO, Expr, Load, Var, const, loads, serials
from jitnet.compiler.ir.kernel import Buffer, Kernel
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import substitute_where

_GROUP_M = 8  # tiles along M that run together, and so share their tile of B in L2


class GemmOperand(NamedTuple):
    """A or B. Each nest of loops counts as one flat index."""

    value: Expr
    mn: Sequence[Var]
    """The loops of M for A, or of N for B."""
    k: Sequence[Var]
    transposed: bool
    """Whether it is MN-major rather than K-major."""
    packed: PackedConstant | None = None
    """The prepacked weights that `value` reads, if it is constant."""

    def bind(self, emitter: CudaEmitter) -> None:
        """Adds a kernel parameter for those weights."""
        if self.packed and isinstance(self.value, Load):
            name = emitter.function.pointer(self.packed, self.value.dtype, "weights")
            emitter.pointers[self.value.source] = name


class GemmOperands(NamedTuple):
    """A and B in the MMA's type, with the unit-stride loop of each nest innermost."""

    result: Expr
    batch: Sequence[Var]
    a: GemmOperand
    b: GemmOperand
    transposed: bool
    """Whether the output is M-major."""

    @classmethod
    def of(cls, kernel: Kernel, gemm: Contraction, dtype: DType) -> GemmOperands:
        stored = coalescing.accesses(kernel)[: len(kernel.stores)]
        read = loads(gemm.a), [] if gemm.is_prepacked else loads(gemm.b)
        inner = coalescing.contiguous(read[0], gemm.k) or coalescing.contiguous(read[1], gemm.k)

        def operand(value: Expr, found: list[Load], mn: Sequence[Var]) -> GemmOperand:
            along = coalescing.contiguous(found, mn)
            transposed = coalescing.traffic(found, along) > coalescing.traffic(found, inner)
            transposed &= dtype.itemsize > 1  # tensor cores read bytes only K-major
            last = along if transposed else coalescing.contiguous(stored, mn)
            mn, k = coalescing.ending_in(last, mn), coalescing.ending_in(inner, gemm.k)
            return GemmOperand(build.cast(value, operand_type(value, dtype)), mn, k, transposed)

        a, b = map(operand, (gemm.a, gemm.b), read, (gemm.m, gemm.n))
        batch = [axis for axis in kernel.axes if axis not in (*a.mn, *b.mn)]
        b = prepacked(b, [*kernel.counters, *batch]) if gemm.is_prepacked else b
        along = coalescing.contiguous(stored, [*a.mn[-1:], b.mn[-1]])
        return cls(gemm.reduction, batch, a, b, along in a.mn)

    @property
    def unsigned(self) -> tuple[bool, bool]:
        """The value for `TileConfig.unsigned`."""
        return self.a.value.dtype == UINT8, self.b.value.dtype == UINT8

    @property
    def transposes(self) -> tuple[bool, bool, bool]:
        """The value for `TileConfig.transposed`."""
        return self.a.transposed, self.b.transposed, self.transposed

    def row_major(self) -> GemmOperands:
        """The same GEMM with an N-major output, swapping A and B if need be."""
        swapped = self._replace(a=self.b, b=self.a, transposed=False)
        return swapped if self.transposed else self

    def grid(self, m: int, n: int) -> tuple[Expr, Expr, Expr]:
        """The batch size, and the number of `m` x `n` tiles along M and along N."""
        m_tiles = index.ceildiv(coalescing.vectors(self.a.mn), m)
        n_tiles = index.ceildiv(coalescing.vectors(self.b.mn), n)
        return coalescing.vectors(self.batch), m_tiles, n_tiles

    def bind_packed(self, emitter: CudaEmitter) -> None:
        """Adds a kernel parameter for each prepacked operand."""
        self.a.bind(emitter)
        self.b.bind(emitter)

    def origin(
        self, emitter: CudaEmitter, tile: Expr, m: int, n: int
    ) -> tuple[dict[Expr, Expr], Expr, Expr]:
        """Maps a tile's index to its batch indices, row and column: grouped rasterization."""
        samples, m_tiles, n_tiles = self.grid(m, n)
        group = next(x for x in range(_GROUP_M, 0, -1) if index.is_multiple(m_tiles, x))
        shape = [samples, index.floordiv(m_tiles, const(group)), n_tiles, const(group)]
        sample, coarse, column, fine = index.unravel(tile, shape)
        batch = emitter.position("i", self.batch, sample)
        row = emitter.named("tile_m", add(mul(coarse, group), fine), m_tiles)
        return batch, mul(row, m), mul(emitter.named("tile_n", column, n_tiles), n)


def prepacked(operand: GemmOperand, batch: Sequence[Var], serial: int = -1) -> GemmOperand:
    """Prepacks a constant operand K-major, with K padded to whole vectors, as buffer `serial`."""
    value, mn, k, *_ = operand
    lanes, length = VECTOR // value.dtype.itemsize, coalescing.vectors(k)
    flat = Var(next(serials), mul(index.ceildiv(length, lanes), lanes))
    outer = [*(axis for axis in batch if axis in value.free), *mn]
    if flat.extent is length:
        packed = PackedConstant((*outer, *k), value)
    else:
        padded = substitute_where(value, *TileRange(k, ZERO, 0).at(flat))
        packed = PackedConstant((*outer, flat), padded)
    axes = [*outer, flat]
    offset = index.offset(axes, index.strides([axis.extent for axis in axes]))
    load = Load(Buffer(serial, value.dtype, constant=True), (offset,), TRUE)
    return GemmOperand(load, mn, [flat], False, packed)
