"""The contraction schedule: a block for each tile, and a pipeline along the depth."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.backends.cuda import tilings, widths
from jitnet.backends.cuda.feeding import Span, TileWriter, for_result
from jitnet.backends.cuda.targets import VECTOR, Target
from jitnet.backends.cuda.tilings import LINE, Problem, Tiling
from jitnet.backends.cuda.writer import ThreadWriter
from jitnet.backends.protocol import Packed
from jitnet.compiler import build, index, loops
from jitnet.compiler.contraction import Contraction, contraction_of
from jitnet.compiler.ir import TRUE, ZERO, Expr, Load, Var, const, loads, serials
from jitnet.compiler.polynomials import add, mul
from jitnet.compiler.program import Buffer, Kernel
from jitnet.compiler.rewriting import substitute_where

_BAND = 8  # tiles down a column that run together, and so share its factor in the cache


class _Factor(NamedTuple):
    value: Expr
    own: Span
    """The block's rows or columns."""
    depth: Sequence[Var]


def schedule(kernel: Kernel, target: Target) -> ThreadWriter | None:
    """The writer that holds the source; None unless this is a contraction that suits tiles."""
    kernel = loops.merge_reductions(kernel)
    if (whole := contraction_of(kernel)) is None:
        return None
    options = tilings.options(kernel, whole, target, _arranged(kernel, whole)[2])
    tiling = min(options, key=Problem.of(kernel, whole).cycles, default=None)
    return tiling and _ProductWriter(kernel, whole, tiling, target)


def _arranged(kernel: Kernel, whole: Contraction) -> tuple[list[Var], list[list[Var]], list[bool]]:
    """The depth, then the rows and columns, each ending along memory; and what is turned."""
    stored = widths.accesses(kernel)[: len(kernel.stores)]
    read = loads(whole.left), [] if whole.weighted else loads(whole.right)
    inner = widths.contiguous(read[0], whole.depth) or widths.contiguous(read[1], whole.depth)
    sides, turned = [], []
    for found, own in zip(read, (whole.rows, whole.columns), strict=True):
        along = widths.contiguous(found, own)
        turned.append(widths.traffic(found, along) > widths.traffic(found, inner))
        sides.append(widths.ending_in(along if turned[-1] else widths.contiguous(stored, own), own))
    along = widths.contiguous(stored, [*sides[0][-1:], sides[1][-1]])
    return widths.ending_in(inner, whole.depth), sides, [*turned, along in sides[0]]


class _ProductWriter(TileWriter):
    def __init__(self, kernel: Kernel, whole: Contraction, tiling: Tiling, target: Target) -> None:
        depth, (rows, columns), turned = _arranged(kernel, whole)
        tiling = tiling._replace(turned=(turned[0], turned[1], turned[2]))
        tiling = for_result(tiling, kernel, whole.total)
        batch = [axis for axis in kernel.axes if axis not in (*rows, *columns)]
        down = index.covering(widths.vectors(rows), tiling.rows)
        across = index.covering(widths.vectors(columns), tiling.columns)
        super().__init__(kernel, tiling, mul(widths.vectors(batch), down, across), target)

        row, column = self._corner(batch, down, across)
        spans = (
            Span(rows, mul(row, tiling.rows), tiling.rows),
            Span(columns, mul(column, tiling.columns), tiling.columns),
        )
        _, dtype = tilings.factor_type(kernel, whole, target)
        first = _Factor(build.cast(whole.left, dtype), spans[0], depth)
        second = _Factor(build.cast(whole.right, dtype), spans[1], depth)
        outer = [*kernel.counters, *batch]
        self._factors = first, self._packed(second, outer) if whole.weighted else second
        self._multiply(index.covering(widths.vectors(depth), tiling.depth))
        self.finish(kernel, whole.total, *spans)

    def _corner(self, batch: Sequence[Var], down: Expr, across: Expr) -> tuple[Expr, Expr]:
        """Finds the block's place in the batch, and gives how far down and across its tile is."""
        band = next(n for n in range(_BAND, 0, -1) if index.is_multiple(down, n))
        shape = [widths.vectors(batch), index.quotient(down, const(band)), across, const(band)]
        number, coarse, column, fine = index.unravel(self.block, shape)
        self.batch = self.position("i", batch, number)
        row = self.named("down", add(mul(coarse, band), fine), down)
        return row, self.named("across", column, across)

    def _packed(self, factor: _Factor, batch: Sequence[Var]) -> _Factor:
        """`factor` read from a table that is made once, in which each column is whole vectors."""
        value, own, depth = factor
        lanes, length = VECTOR // self.tiling.itemsize, widths.vectors(depth)
        flat = Var(next(serials), mul(index.covering(length, lanes), lanes))
        outer = [*(axis for axis in batch if axis in value.free), *own.loops]
        if flat.extent is length:
            table = Packed((*outer, *depth), value)
        else:
            table = Packed((*outer, flat), substitute_where(value, *Span(depth, ZERO, 0).at(flat)))
        buffer, axes = Buffer(-1, value.dtype), [*outer, flat]
        self.pointers[buffer] = self.function.pointer(table, buffer.dtype, "weights")
        offset = index.offset(axes, index.strides([axis.extent for axis in axes]))
        return _Factor(Load(buffer, (offset,), TRUE), own, [flat])

    def _multiply(self, steps: Expr) -> None:
        """Writes the pipeline: the first steps are fetched, then one more for each that runs."""
        function, tiling = self.function, self.tiling
        with self.steps(const(tiling.ahead)) as step:
            self._fetch_step(step, steps)
        function.line("sums = no_sums()")
        with self.steps(steps) as step:
            function.line("arrive()")
            if tiling.engine == "warpgroups":  # they work while the threads go on
                function.line(f"sums = multiply(sums, {self.value(step)})")
                self._fetch_step(add(step, tiling.ahead), steps)
                function.line("retire()")
            else:
                self._fetch_step(add(step, tiling.ahead), steps)
                with function.block("for part in range(PARTS)"):
                    function.line(f"sums = multiply(sums, {self.value(step)}, part)")

    def _fetch_step(self, wanted: Expr, steps: Expr) -> None:
        tiling = self.tiling
        for step in self.if_below(wanted, steps):
            offset = mul(index.residue(step, const(tiling.stages)), tiling.stage_bytes)
            for (value, own, depth), turned in zip(self._factors, tiling.turned, strict=False):
                deep = Span(depth, mul(step, tiling.depth), tiling.depth)
                self.fetch(value, offset, *((deep, own) if turned else (own, deep)))
                offset = add(offset, own.size * LINE)
        self.function.line("commit()")
