"""A contraction as two matrices for each item of a batch, and the order of its tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import ThreadWriter
from jitnet.backends.cuda.codegen.gemm.shared_tiles import Span
from jitnet.backends.cuda.targets import VECTOR
from jitnet.backends.protocol import PackedConstant
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.ir.dtypes import DType
from jitnet.compiler.ir.expr import TRUE, ZERO, Expr, Load, Var, const, loads, serials
from jitnet.compiler.ir.kernel import Buffer, Kernel
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import substitute_where

_BAND = 8  # tiles down a column that run together, and so share its factor in the cache


class Factor(NamedTuple):
    """One of the matrices. Each nest of loops counts as one flat index."""

    value: Expr
    own: Sequence[Var]
    """The rows or the columns."""
    depth: Sequence[Var]
    turned: bool
    """Whether memory runs along `own`."""
    table: PackedConstant | None = None
    """What `value` reads, if that is made once from constants."""


class Matrices(NamedTuple):
    """The factors in the type that multiplies them, with each nest ending along memory."""

    total: Expr
    batch: Sequence[Var]
    left: Factor
    right: Factor
    turned: bool
    """Whether the result's memory runs along the rows."""

    @classmethod
    def of(cls, kernel: Kernel, whole: Contraction, dtype: DType) -> Matrices:
        """The matrices of `whole`."""
        stored = coalescing.accesses(kernel)[: len(kernel.stores)]
        read = loads(whole.a), [] if whole.is_prepacked else loads(whole.b)
        inner = coalescing.contiguous(read[0], whole.k) or coalescing.contiguous(read[1], whole.k)

        def factor(value: Expr, found: list[Load], own: Sequence[Var]) -> Factor:
            along = coalescing.contiguous(found, own)
            turned = coalescing.traffic(found, along) > coalescing.traffic(found, inner)
            own = coalescing.ending_in(along if turned else coalescing.contiguous(stored, own), own)
            depth = coalescing.ending_in(inner, whole.k)
            return Factor(build.cast(value, dtype), own, depth, turned)

        left, right = map(factor, (whole.a, whole.b), read, (whole.m, whole.n))
        batch = [axis for axis in kernel.axes if axis not in (*left.own, *right.own)]
        right = _packed(right, [*kernel.counters, *batch]) if whole.is_prepacked else right
        along = coalescing.contiguous(stored, [*left.own[-1:], right.own[-1]])
        return cls(whole.reduction, batch, left, right, along in left.own)

    @property
    def turns(self) -> tuple[bool, bool, bool]:
        """What a tiling calls `turned`."""
        return self.left.turned, self.right.turned, self.turned

    def upright(self) -> Matrices:
        """The same product, with rows for columns if the result's memory runs along the rows."""
        swapped = self._replace(left=self.right, right=self.left, turned=False)
        return swapped if self.turned else self

    def grid(self, rows: int, columns: int) -> tuple[Expr, Expr, Expr]:
        """How many items there are, and how many tiles of this shape down and across each."""
        down = index.ceildiv(coalescing.vectors(self.left.own), rows)
        across = index.ceildiv(coalescing.vectors(self.right.own), columns)
        return coalescing.vectors(self.batch), down, across

    def bind_tables(self, writer: ThreadWriter) -> None:
        """Gives the kernel a parameter for each table."""
        for value, *_, table in (self.left, self.right):
            if table and isinstance(value, Load):
                name = writer.function.pointer(table, value.dtype, "weights")
                writer.pointers[value.source] = name

    def corner(
        self, writer: ThreadWriter, tile: Expr, rows: int, columns: int
    ) -> tuple[dict[Expr, Expr], Expr, Expr]:
        """The batch's values in the tile of number `tile`, and its first row and column."""
        items, down, across = self.grid(rows, columns)
        band = next(n for n in range(_BAND, 0, -1) if index.is_multiple(down, n))
        shape = [items, index.floordiv(down, const(band)), across, const(band)]
        item, coarse, column, fine = index.unravel(tile, shape)
        batch = writer.position("i", self.batch, item)
        row = writer.named("down", add(mul(coarse, band), fine), down)
        return batch, mul(row, rows), mul(writer.named("across", column, across), columns)


def _packed(factor: Factor, batch: Sequence[Var]) -> Factor:
    """`factor` read from a table in which each column is whole vectors."""
    value, own, depth, *_ = factor
    lanes, length = VECTOR // value.dtype.itemsize, coalescing.vectors(depth)
    flat = Var(next(serials), mul(index.ceildiv(length, lanes), lanes))
    outer = [*(axis for axis in batch if axis in value.free), *own]
    if flat.extent is length:
        table = PackedConstant((*outer, *depth), value)
    else:
        table = PackedConstant(
            (*outer, flat), substitute_where(value, *Span(depth, ZERO, 0).at(flat))
        )
    axes = [*outer, flat]
    offset = index.offset(axes, index.strides([axis.extent for axis in axes]))
    return Factor(Load(Buffer(-1, value.dtype), (offset,), TRUE), own, [flat], False, table)
