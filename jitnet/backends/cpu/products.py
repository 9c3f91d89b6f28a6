"""The contraction schedule: a register tile of rows by columns, summed along the depth.

The right operand is packed into panels one tile wide, in the order in which the depth runs:
once, if it is constant, and otherwise by each task. The left is read in place, an element a row.
A last, short tile of rows repeats its last row, so it needs no code of its own.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass

from jitnet.backends.cpu import lanes
from jitnet.backends.cpu.grids import Axis, Grid
from jitnet.backends.cpu.targets import Target
from jitnet.backends.cpu.writer import TaskWriter
from jitnet.backends.protocol import Packed
from jitnet.compiler import build, index, loops, polynomials
from jitnet.compiler.contraction import Contraction
from jitnet.compiler.ir import TRUE, Const, Expr, Load, Reduce, Var, const, loads, serials
from jitnet.compiler.polynomials import add, mul, product
from jitnet.compiler.program import Buffer, Kernel, Store
from jitnet.compiler.rewriting import rewrite, substitute
from jitnet.compiler.sizes import estimate

_MOST_ROWS = 8  # each takes a general register for its pointer
_LEFT_BYTES = 192 << 10  # of the left operand, to stay in the second-level cache across panels
_LEFT_BYTES_REPACKING = 8 << 20  # more, where every block of rows packs the panels again
_CHUNKS = 1024, 8192  # a tile leaves no registers for a second sum, so it seldom takes one
_NEAR = 4 << 10  # bytes ahead that cover the latency of memory
_STREAMED = 256 << 10  # bytes of weights from which they are taken to come from memory


@dataclass(frozen=True)
class _Tiling:
    """Which axis runs across the lanes, and the shape of the tile."""

    product: Contraction
    column: Var
    rows: int
    width: int
    cost: float


def _waste(length: Expr, step: int) -> float:
    if not isinstance(length, Const):
        return 1 + step / 256
    return float(-(-length.value // step) * step / length.value)


def _tilings(kernel: Kernel, whole: Contraction, target: Target) -> list[_Tiling]:
    """Every choice, with its cycles for each vector multiply-add, roughly."""
    register, found = target.lanes(whole.total.dtype.itemsize), []
    depth = estimate(*(var.extent for var in whole.depth))
    for product_ in (whole,) if whole.weighted else (whole, whole.swapped()):
        height = product(axis.extent for axis in product_.rows)
        for column in product_.columns:
            steps = [polynomials.stride(store.index[0], column) for store in kernel.stores]
            if not all(step is not None and step.is_size for step in steps):
                continue
            storing = sum(lanes.access_cost(s.index[0], column) for s in kernel.stores) * register
            packing = sum(lanes.access_cost(x.index[0], column) for x in loads(product_.right))
            extra = storing / depth + (not whole.weighted) * packing * register / estimate(height)
            # The width follows from the columns alone, so that all plans share the packed weights.
            # LLVM splits a vector into registers well only if their number is a power of two.
            vectors = min(
                (1, 2, 4),
                key=lambda v: _rate(_tallest(v, target), v) * _waste(column.extent, v * register),
            )
            extra += _jumps(product_)
            most = height.value if isinstance(height, Const) else _MOST_ROWS
            for rows in range(min(_tallest(vectors, target), most), 0, -1):
                waste = _waste(height, rows) * _waste(column.extent, vectors * register)
                cost = (_rate(rows, vectors) + extra) * waste
                found.append(_Tiling(product_, column, rows, vectors * register, cost))
    return found


def _jumps(product: Contraction) -> float:
    """The cost of a left operand that no summed axis runs along: a cache line for each step."""
    costs = (
        min(lanes.access_cost(x.index[0], k) for k in product.depth if k in x.free)
        for x in loads(product.left)
        if not x.free.isdisjoint(product.depth)
    )
    return 0.15 * any(cost > 1 for cost in costs)


def _tallest(vectors: int, target: Target) -> int:
    """The rows whose sums fit in registers, beside a row of the panel and one broadcast."""
    return min((target.registers - vectors - 1) // vectors, _MOST_ROWS)


def _rate(rows: int, vectors: int) -> float:
    """Cycles for each multiply-add of a tile: bound by the units, their latency, or the loads."""
    count = rows * vectors
    return (max(count / 2, 4.4, (rows + vectors) / 1.8) + 0.04 * rows + 0.12 * vectors) / count


def schedule(kernel: Kernel, whole: Contraction, target: Target) -> tuple[TaskWriter, Grid] | None:
    """The writer that holds the source, and the grid of tasks; None if no axis suits lanes."""
    tiling = min(_tilings(kernel, whole, target), key=lambda tiling: tiling.cost, default=None)
    if tiling is None:
        return None
    writer = _Product(kernel, tiling, target).write()
    steps = product(axis.extent for axis in (*kernel.axes, *whole.depth))
    return writer, writer.grid(index.quotient(steps, const(4)))


class _Product:
    def __init__(self, kernel: Kernel, tiling: _Tiling, target: Target) -> None:
        self._tiling, self._whole = tiling, tiling.product
        whole, column = self._whole, tiling.column
        self._outer = [axis for axis in kernel.axes if axis not in (*whole.rows, column)]
        self._length = product(var.extent for var in whole.depth)
        self._packed = build.unwidened(whole.right) if whole.weighted else whole.right
        self._panel = Buffer(-1, self._packed.dtype)
        depth = index.offset(whole.depth, index.strides([var.extent for var in whole.depth]))
        # The panel's pointer is set back by its first column, so the column itself indexes it.
        self._place = add(mul(depth, tiling.width), column)
        right = build.cast(Load(self._panel, (self._place,), TRUE), whole.right.dtype)
        term = build.apply("mul", whole.left, right)
        roots = rewrite(kernel.roots, done={whole.total: Reduce("add", whole.depth, term)})
        self._row = Var(next(serials), product(axis.extent for axis in whole.rows))
        rows = index.unravel(self._row, [axis.extent for axis in whole.rows])
        roots = substitute(roots, dict(zip(whole.rows, rows, strict=True)))
        self._kernel = loops.merge_reductions(kernel.with_roots(roots))
        self._writer = TaskWriter(kernel, [*self._kernel.roots, whole.right], target)
        self._writer.chunks = _CHUNKS

    def write(self) -> TaskWriter:
        writer, tiling, itemsize = self._writer, self._tiling, self._whole.left.dtype.itemsize
        function, rank = writer.function, len(self._outer)
        budget = _LEFT_BYTES if self._whole.weighted else _LEFT_BYTES_REPACKING
        rows = Axis(self._row.extent, tiling.rows, mul(self._length, itemsize), budget)
        start, stop = writer.share("m", rows, rank)
        with ExitStack() as nest:
            for n, axis in enumerate(self._outer):
                nest.enter_context(writer.over(axis, "i", rank=n))
            first = nest.enter_context(writer.over(tiling.column, "j", tiling.width, rank + 1))
            (self._find_panel if self._whole.weighted else self._pack_panel)(first)
            block = nest.enter_context(
                function.block(f"for m in range({start}, {stop}, {tiling.rows})")
            )
            numbers = f"down(m, {tiling.rows})"
            if _waste(self._row.extent, tiling.rows) > 1:
                numbers = f"minimum({numbers}, {stop} - 1)"
            if self._whole.rows:
                block.values[self._row] = function.assign("rows", numbers)
            block.bound.add(self._row)
            block.rows[self._row] = tiling.rows
            for store in self._kernel.stores:
                writer.store(store)
        return writer

    def _pack_panel(self, first: str) -> None:
        writer, function, width = self._writer, self._writer.function, self._tiling.width
        scratch = function.temporary("scratch", self._panel.dtype, mul(self._length, width))
        writer.pointers[self._panel] = function.assign("panel", f"at({scratch}, -{first})")
        writer.padded.add(self._panel)
        with ExitStack() as nest:
            for var in self._whole.depth:
                nest.enter_context(writer.over(var, "k"))
            writer.store(Store(self._panel, (self._place,), self._whole.right))

    def _find_panel(self, first: str) -> None:
        """Points at this panel of the weights, and has the next one fetched while it is in use."""
        writer, function, whole = self._writer, self._writer.function, self._whole
        column, width, dtype = self._tiling.column, self._tiling.width, self._panel.dtype
        panels = index.variable(index.quotient(add(column.extent, width - 1), const(width)))
        lane = index.variable(const(width))
        wanted = index.minimum(add(mul(panels, width), lane), add(column.extent, -1))
        outer = [axis for axis in self._outer if axis in whole.right.free]
        [body] = substitute([self._packed], {column: wanted})
        table = function.pointer(
            Packed((*outer, panels, *whole.depth, lane), body), dtype, "weights"
        )
        sizes = [*(axis.extent for axis in outer), build.extent(panels), self._length, const(width)]
        start = index.offset(outer, index.strides(sizes)[: len(outer)])
        start = add(start, mul(column, add(self._length, -1)))
        place = writer.sum(polynomials.terms(start), column)
        panel = writer.pointers[self._panel] = function.assign("panel", f"at({table}, {place})")
        writer.padded.add(self._panel)
        if estimate(*sizes) * dtype.itemsize >= _STREAMED:
            self._prefetch(panel, first)

    def _prefetch(self, panel: str, first: str) -> None:
        """Spreads the fetching of the next panel over the tiles; a lone tile fetches just ahead."""
        function, rows, width = self._writer.function, self._tiling.rows, self._tiling.width
        whole, near = estimate(self._length) * width, _NEAR // self._panel.dtype.itemsize
        with function.within(0):
            function.line(f"tiles = udiv(m_stop - m_start + {rows - 1}, {rows})")
            function.line(f"pace = udiv({width - 1}, tiles) + 1")
            function.line(f"reach = where(tiles > 1, {whole}, {near})")
        function.line(f"ahead = at({panel}, {first} + reach)")
        self._writer.each_step = lambda: function.line("ahead = prefetch(ahead, pace)")
