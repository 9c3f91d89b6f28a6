"""The contraction schedule: a block for each tile of rows by columns, fed through shared memory.

Rows, columns and depth are each taken as one flat index, so a convolution is a product whose left
factor is never written out. A factor that lies in whole vectors is copied asynchronously; any other
expression is worked out on its way. The finished tile passes through shared memory, so that what
follows it is an ordinary map. A tile that overhangs repeats its last row or column.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from jitnet.backends.cuda import tilings, widths
from jitnet.backends.cuda.targets import VECTOR, Target
from jitnet.backends.cuda.tilings import Problem, Tiling
from jitnet.backends.cuda.writer import ThreadWriter
from jitnet.backends.protocol import Packed
from jitnet.backends.writing.spans import can_store_across
from jitnet.compiler import build, index, loops
from jitnet.compiler.contraction import Contraction, contraction_of
from jitnet.compiler.ir import FALSE, TRUE, ZERO, Expr, Load, State, Var, const, loads, serials
from jitnet.compiler.polynomials import add, mul, product, sub, terms
from jitnet.compiler.program import Buffer, Kernel
from jitnet.compiler.rewriting import rewrite, substitute, substitute_where

_BAND = 8  # tiles down a column that run together, and so share its factor in the cache
_STORED_AT_ONCE = 4  # vectors of the result that a thread has in flight


class _Side(NamedTuple):
    """One factor, and the block's stretch of its rows or columns."""

    name: str
    factor: Expr
    own: Sequence[Var]
    depth: Sequence[Var]
    first: Expr
    size: int
    turned: bool


def schedule(kernel: Kernel, target: Target) -> ThreadWriter | None:
    """The writer that holds the source; None unless the kernel is a contraction that suits tiles."""
    kernel = loops.merge_reductions(kernel)
    if (whole := contraction_of(kernel)) is None:
        return None
    options = tilings.options(kernel, whole, target)
    tiling = min(options, key=Problem.of(kernel, whole).cycles, default=None)
    return tiling and _ProductWriter(kernel, whole, tiling, target)


def _arranged(kernel: Kernel, whole: Contraction) -> tuple[list[Var], list[list[Var]], list[bool]]:
    """The depth, the rows and the columns, each ending in what runs along memory; what is turned."""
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


class _ProductWriter(ThreadWriter):
    def __init__(self, kernel: Kernel, whole: Contraction, tiling: Tiling, target: Target) -> None:
        depth, (rows, columns), turned = _arranged(kernel, whole)
        # A line of shared memory must be filled by one tile.
        left, right = (size >= tiling.depth for size in (tiling.rows, tiling.columns))
        tiling = tiling._replace(turned=(turned[0] and left, turned[1] and right, turned[2]))
        batch = [axis for axis in kernel.axes if axis not in (*rows, *columns)]
        down = widths.covering(widths.vectors(rows), tiling.rows)
        across = widths.covering(widths.vectors(columns), tiling.columns)
        super().__init__(kernel, tiling.threads, mul(widths.vectors(batch), down, across))
        self._tiling, self._copies = tiling, target.has_tensor_cores
        self.settings |= {"RESIDENT": tiling.resident, "TILING": tiling}
        self.shared_bytes = tiling.shared_bytes

        self._batch, first_row, first_column = self._corner(batch, down, across)
        _, dtype = tilings.factor_type(kernel, whole, target)
        factors = [build.cast(factor, dtype) for factor in (whole.left, whole.right)]
        sides = [
            _Side("left", factors[0], rows, depth, first_row, tiling.rows, tiling.turned[0]),
            _Side(
                "right", factors[1], columns, depth, first_column, tiling.columns, tiling.turned[1]
            ),
        ]
        fed = [sides[0], self._packed(sides[1], batch) if whole.weighted else sides[1]]
        self._multiply(fed, widths.covering(widths.vectors(depth), tiling.depth))
        self._finish(kernel, whole.total, *(sides[::-1] if tiling.turned[2] else sides))

    def _corner(
        self, batch: Sequence[Var], down: Expr, across: Expr
    ) -> tuple[dict[Expr, Expr], Expr, Expr]:
        """The block's place in the batch, and its first row and column."""
        band = next(n for n in range(_BAND, 0, -1) if widths.is_multiple(down, n))
        shape = [widths.vectors(batch), index.quotient(down, const(band)), across, const(band)]
        number, coarse, column, fine = index.unravel(self.block, shape)
        row = self.named("down", add(mul(coarse, band), fine), down)
        column = self.named("across", column, across)
        place = self.position("i", batch, number)
        return place, mul(row, self._tiling.rows), mul(column, self._tiling.columns)

    def _packed(self, side: _Side, batch: Sequence[Var]) -> _Side:
        """`side` read from a table that is made once, in which each column is whole vectors."""
        lanes, length = VECTOR // self._tiling.itemsize, widths.vectors(side.depth)
        flat = Var(next(serials), mul(widths.covering(length, lanes), lanes))
        outer = [*(axis for axis in batch if axis in side.factor.free), *side.own]
        if flat.extent is length:
            table = Packed((*outer, *side.depth), side.factor)
        else:
            values, real = self._at(side.depth, flat, ZERO)
            table = Packed((*outer, flat), substitute_where(side.factor, values, real))
        buffer = Buffer(-1, side.factor.dtype)
        self.pointers[buffer] = self.function.pointer(table, buffer.dtype, "weights")
        axes = [*outer, flat]
        offset = index.offset(axes, index.strides([axis.extent for axis in axes]))
        return side._replace(factor=Load(buffer, (offset,), TRUE), depth=[flat])

    def _multiply(self, sides: Sequence[_Side], steps: Expr) -> None:
        """Writes the pipeline: the first steps are fetched, and then one more for each that runs."""
        function, tiling = self.function, self._tiling
        places = [self._places(side) for side in sides]

        def fetch(step: Expr) -> None:
            pending = index.at_least(steps, add(step, 1))
            if pending is not FALSE:
                with (
                    nullcontext()
                    if pending is TRUE
                    else function.block(f"if {self.value(pending)}")
                ):
                    later = self.bound(function.assign("later", self.value(step)), steps)
                    for side, place in zip(sides, places, strict=True):
                        self._fetch(side, later, *place)
            function.line("commit()")

        with self.loop(step := Var(next(serials), const(tiling.ahead)), function.fresh("step")):
            fetch(step)
        function.line("sums = no_sums()")
        with self.loop(step := Var(next(serials), steps), name := function.fresh("step")):
            function.line("arrive()")
            if tiling.engine == "warpgroups":  # they work while the threads go on
                function.line(f"sums = multiply(sums, {name})")
                fetch(add(step, tiling.ahead))
                function.line("retire()")
            else:
                fetch(add(step, tiling.ahead))
                with function.block("for part in range(PARTS)"):
                    function.line(f"sums = multiply(sums, {name}, part)")
        function.line("spill(sums)")

    def _places(self, side: _Side) -> tuple[Expr, Expr, Expr, Expr]:
        """Where in a step of the tile the thread's vectors start, and their factor with its lanes."""
        lanes = VECTOR // self._tiling.itemsize
        lines, length = (self._tiling.depth, side.size)[:: 1 if side.turned else -1]
        together = self.threads // (length // lanes)
        line, chunk = index.unravel(self.thread, [const(together), const(length // lanes)])
        line = self.named(
            "line", add(mul(self.row(lines // together), together), line), const(lines)
        )
        start, lane = (
            mul(self.named("chunk", chunk, const(length // lanes)), lanes),
            self.lane(lanes),
        )
        own, deep = (start, line) if side.turned else (line, start)
        values = self._clamped(side.own, add(side.first, own), lane if side.turned else ZERO)
        [factor] = substitute([side.factor], self._batch | values)
        return own, deep, factor, ZERO if side.turned else lane

    def _clamped(self, nest: Sequence[Var], start: Expr, lane: Expr) -> dict[Expr, Expr]:
        """The values of `nest` at the flat position `start + lane`, or at its end beyond that."""
        lanes = lane.extent.value if isinstance(lane, Var) else 1  # type: ignore[attr-defined]
        if nest and not widths.is_multiple(nest[-1].extent, lanes):
            last = sub(widths.vectors(nest), 1)
            return self._at(nest, index.minimum(add(start, lane), last), ZERO)[0]
        shape = widths.vector_shape(nest, lanes)
        number = index.minimum(index.quotient(start, const(lanes)), sub(product(shape), 1))
        coarse = [Var(next(serials), length) for length in shape]
        digits = list(self.position("i", coarse, number).values())
        digits[-1:] = [add(mul(digit, lanes), lane) for digit in digits[-1:]]
        return dict(zip(nest, digits, strict=True))

    def _at(self, nest: Sequence[Var], start: Expr, lane: Expr) -> tuple[dict[Expr, Expr], Expr]:
        """The values of `nest` at the flat position `start + lane`, and whether that lies in it."""
        lanes = lane.extent.value if isinstance(lane, Var) else 1  # type: ignore[attr-defined]
        if not widths.is_multiple(nest[-1].extent, lanes):
            start, lane, lanes = add(start, lane), ZERO, 1
        shape, number = widths.vector_shape(nest, lanes), index.quotient(start, const(lanes))
        *outer, last = index.unravel(number, shape)
        values = dict[Expr, Expr](zip(nest, [*outer, add(mul(last, lanes), lane)], strict=True))
        return values, index.at_least(product(shape), add(number, 1))

    def _fetch(
        self, side: _Side, step: Expr, own: Expr, deep: Expr, factor: Expr, lane: Expr
    ) -> None:
        """Writes the thread's share of one step of a factor into shared memory."""
        values, real = self._at(side.depth, add(mul(step, self._tiling.depth), deep), lane)
        value = substitute_where(factor, values, real)
        self.expect([value])
        place = f"{side.name}_place({self.value(step)}, {self.value(own)}, {self.value(deep)})"
        if self._copies and isinstance(value, Load) and self._is_whole_vector(value):
            [offset], lanes = value.index, self.function.lanes(value.free)
            source = f"{self.pointer(value.source)}, {self.sum(terms(offset), lanes and lanes.var)}"
            self.function.line(f"copy({place}, at({source}), {self.value(value.mask)})")
        else:
            self.function.line(f"put({place}, {self.value(value)})")

    def _is_whole_vector(self, load: Load) -> bool:
        lanes = self.function.lanes(load.free)
        uniform = self.function.lanes(load.mask.free) is None
        return lanes is not None and uniform and self.is_aligned(load.index[0], lanes)

    def _finish(self, kernel: Kernel, total: Expr, lines: _Side, along: _Side) -> None:
        """Writes the stores, as a map over the finished tile that runs `along` one side."""
        function, last = self.function, along.own[-1]
        lanes = widths.width(widths.accesses(kernel), last) if can_store_across(kernel, last) else 1
        lanes = min(lanes, lines.size * along.size // self.threads)
        together = self.threads * lanes // along.size
        line, chunk = index.unravel(self.thread, [const(together), const(along.size // lanes)])
        number = add(index.quotient(along.first, const(lanes)), chunk)
        self.leave_unless_below(number, widths.vectors(along.own, lanes))
        values = self._batch | self.position("j", along.own, number, lanes)

        height = min(lines.size // together, _STORED_AT_ONCE)
        real = index.minimum(const(lines.size), sub(widths.vectors(lines.own), lines.first))
        part, row = Var(next(serials), widths.covering(real, height * together)), self.row(height)
        with self.loop(part, function.fresh("part")):
            line = add(mul(add(mul(part, height), row), together), line)
            line = self.named("line", index.minimum(line, sub(real, 1)), const(lines.size))
            values |= self.position("i", lines.own, add(lines.first, line))
            block, found = function.blocks[-1], State(next(serials), total.dtype)
            text = f"spilled({self.value(line)}, {self.value(mul(chunk, lanes))}, {lanes})"
            block.bound.add(found)
            block.values[found] = function.assign("total", text)
            block.rows[found] = function.rows(line.free)
            if spanned := function.lanes(values[last].free):
                block.lanes[found] = spanned
            roots = rewrite(kernel.roots, done={total: found})
            self.store_all(kernel.with_roots(roots).stores, values)
