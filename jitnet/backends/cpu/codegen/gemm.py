"""The contraction schedule: a register tile of rows by columns, summed along the depth.

The right operand is packed into panels one tile wide, in the order in which the depth runs:
once, if it is constant, and otherwise by each task. The left is read in place, an element a row.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from jitnet.backends.cpu.codegen import column_reduce, gemm_config, int_dot, vectorize
from jitnet.backends.cpu.codegen.emitter import TaskWriter
from jitnet.backends.cpu.codegen.gemm_config import Tiling
from jitnet.backends.cpu.codegen.tasks import Axis, Grid
from jitnet.backends.cpu.targets import Target
from jitnet.backends.protocol import PackedConstant
from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.ir.expr import ONE, TRUE, Const, Load, Reduce, Var, const, loads, serials
from jitnet.compiler.ir.kernel import Buffer, Kernel, Store
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, product
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.symbolic.shape_env import estimate

_LEFT_BYTES = 192 << 10  # of the left operand, to stay in the second-level cache across panels
_LEFT_BYTES_REPACKING = 8 << 20  # more, where every block of rows packs the panels again
_GROUP_BYTES, _MOST_PANELS = 1 << 20, 16  # that a task packs at once
_STREAMED = 512 << 10  # bytes of weights beyond which they are taken to come from memory


def schedule(kernel: Kernel, whole: Contraction, target: Target) -> tuple[TaskWriter, Grid] | None:
    """The writer that holds the source, and the grid of tasks; None if no axis suits lanes."""
    tiling = gemm_config.choose(kernel, whole, target)
    if tiling is None:
        return None
    writer = _Product(kernel, tiling, target).write()
    steps = product(axis.extent for axis in (*kernel.axes, *whole.k))
    return writer, writer.grid(index.floordiv(steps, const(4)))


class _TileWriter(TaskWriter):
    chunks = gemm_config.CHUNKS
    strands = 1
    """The sums that take the terms in turn."""
    each_step = ""
    """A statement for the innermost loop."""

    def _reduce(self, total: Reduce, own: int = 1) -> str:
        function, count, (var, *inner) = self.function, self.strands, total.over
        is_short = isinstance(var.extent, Const) and var.extent.value < self.chunks[1]
        if count == 1 or inner or not (is_short and index.is_multiple(var.extent, count)):
            return super()._reduce(total, own)
        sums = [function.assign("acc", self._identity(total, 1)) for _ in range(count)]
        turn = Var(next(serials), index.floordiv(var.extent, const(count)))
        with self.over(turn, "k"):
            for number, into in enumerate(sums):
                self.expect(term := substitute([total.body], {var: add(mul(turn, count), number)}))
                self._step(Reduce(total.op, (turn,), *term), into)
        return function.assign("acc", " + ".join(sums))

    def _step(self, total: Reduce, into: str) -> None:
        super()._step(total, into)
        self.function.lines(self.each_step)


class _Product:
    def __init__(self, kernel: Kernel, tiling: Tiling, target: Target) -> None:
        words = int_dot.in_words(tiling.product, target)
        self._tiling, self._whole = tiling, words or tiling.product
        whole, column = self._whole, tiling.column
        self._outer = [axis for axis in kernel.axes if axis not in (*whole.m, column)]
        self._length = product(var.extent for var in whole.k)
        self._pitch = add(self._length, 1)  # so panels start in different sets of the cache
        self._packed = build.unwidened(whole.b) if whole.is_prepacked else whole.b
        self._panel = Buffer(-1, self._packed.dtype)
        depth = index.offset(whole.k, index.strides([var.extent for var in whole.k]))
        # The panel's pointer is set back by its first column, so the column itself indexes it.
        self._place = add(mul(depth, tiling.width), column)
        right = build.cast(Load(self._panel, (self._place,), TRUE), whole.b.dtype)
        term = build.apply("mul", whole.a, right)
        roots = rewrite(kernel.roots, done={tiling.product.reduction: Reduce("add", whole.k, term)})
        self._row = Var(next(serials), product(axis.extent for axis in whole.m))
        rows = index.unravel(self._row, [axis.extent for axis in whole.m])
        roots = substitute(roots, dict(zip(whole.m, rows, strict=True)))
        self._kernel = loops.merge_reductions(kernel.with_roots(roots))
        self._writer = _TileWriter(kernel, [*self._kernel.roots, whole.b], target)
        self._writer.strands = gemm_config.strands_for(tiling, target)
        if words:
            int_dot.prepare(self._writer, tiling.product, target)

    def write(self) -> TaskWriter:
        writer, tiling, itemsize = self._writer, self._tiling, self._whole.a.dtype.itemsize
        rank, column, width = len(self._outer), tiling.column, tiling.width
        budget = _LEFT_BYTES if self._whole.is_prepacked else _LEFT_BYTES_REPACKING
        rows = Axis(self._row.extent, tiling.rows, mul(self._length, itemsize), budget)
        bounds = writer.share("m", rows, rank)
        with ExitStack() as nest:
            for n, axis in enumerate(self._outer):
                nest.enter_context(writer.over(axis, "i", rank=n))
            if self._whole.is_prepacked:
                self._find_panel(nest.enter_context(writer.over(column, "j", width, rank + 1)))
            else:
                nest.enter_context(
                    self._packing(writer.share("j", Axis(column.extent, width), rank + 1))
                )
            nest.enter_context(writer.down(self._row, "m", tiling.rows, bounds))
            for store in self._kernel.stores:
                writer.store(store)
        return writer

    @contextmanager
    def _packing(self, bounds: tuple[str, str]) -> Iterator[None]:
        """A loop over panels. They are packed in groups, so that each read takes a few lines."""
        writer, function, whole = self._writer, self._writer.function, self._whole
        column, width = self._tiling.column, self._tiling.width
        is_along = all(vectorize.access_cost(x.index[0], column) < 1 for x in loads(whole.b))
        size = index.maximum(mul(self._length, width * self._panel.dtype.itemsize), ONE)
        fitting = index.maximum(index.floordiv(const(_GROUP_BYTES), size), ONE)
        group = mul(index.minimum(fitting, const(_MOST_PANELS)) if is_along else ONE, width)
        scratch = writer.scratch(self._panel, "panels", mul(self._pitch, group))
        (start, stop), step = bounds, writer.operand(group)
        with function.block(f"for number in range(udiv({stop} - {start} + {step} - 1, {step}))"):
            function.line(f"group = {start} + number * {step}")
            function.line(f"end = minimum(group + {step}, {stop})")
            self._pack(is_along)
            with self._panels("j") as shift:
                writer.pointers[self._panel] = function.assign("panel", f"at({scratch}, {shift})")
                yield

    @contextmanager
    def _panels(self, name: str) -> Iterator[str]:
        """A loop over the group's panels. It gives the offset of each, set back by its column."""
        with self._writer.loop(self._tiling.column, name, self._tiling.width, ("group", "end")):
            yield f"({name} - group) * {self._writer.operand(self._pitch)} - {name}"

    def _pack(self, is_along: bool) -> None:
        """Fills the group's panels; by bands, if the columns lie side by side in memory."""
        writer, (*outer, last) = self._writer, self._whole.k
        with ExitStack() as nest:
            shift = "" if is_along else nest.enter_context(self._panels("n"))
            for var in outer:
                nest.enter_context(writer.over(var, "k"))
            if is_along:
                nest.enter_context(writer.down(last, "k", column_reduce.BAND))
                shift = nest.enter_context(self._panels("n"))
            elif vectorize.turns(loads(self._whole.b), self._tiling.column, last):
                nest.enter_context(writer.down(last, "k", vectorize.TURN))
            else:
                nest.enter_context(writer.over(last, "k"))
            place = add(self._place, writer.bound(shift, ONE))
            writer.store(Store(self._panel, (place,), self._whole.b))

    def _find_panel(self, first: str) -> None:
        """Points at this panel of the weights, and has the next one fetched while it is in use."""
        writer, function, whole = self._writer, self._writer.function, self._whole
        column, width, dtype = self._tiling.column, self._tiling.width, self._panel.dtype
        panels = index.variable(index.ceildiv(column.extent, width))
        lane = index.variable(const(width))
        wanted = index.minimum(add(mul(panels, width), lane), add(column.extent, -1))
        outer = [var for var in (*self._kernel.counters, *self._outer) if var in whole.b.free]
        [body] = substitute([self._packed], {column: wanted})
        table = function.pointer(
            PackedConstant((*outer, panels, *whole.k, lane), body), dtype, "weights"
        )
        sizes = [*(axis.extent for axis in outer), build.extent(panels), self._length, const(width)]
        start = index.offset(outer, index.strides(sizes)[: len(outer)])
        start = add(start, mul(column, add(self._length, -1)))
        place = writer.poly(polynomials.terms(start), column)
        panel = writer.pointers[self._panel] = function.assign("panel", f"at({table}, {place})")
        writer.padded.add(self._panel)
        if estimate(*sizes) * dtype.itemsize > _STREAMED:
            self._prefetch(panel, first)

    def _prefetch(self, panel: str, first: str) -> None:
        """Spreads the fetching of the next panel over the tiles.

        A lone tile waits for memory, so it fetches both halves in turns: two streams are quicker.
        """
        function, rows, width = self._writer.function, self._tiling.rows, self._tiling.width
        whole = estimate(self._length) * width
        with function.within(0):
            function.line(f"tiles = udiv(m_stop - m_start + {rows - 1}, {rows})")
            function.line(f"pace = where(tiles > 1, udiv({width - 1}, tiles) + 1, {width // 2})")
            function.line(f"half = where(tiles > 1, 0, {whole // 2})")
        function.line(f"ahead, turn = at({panel}, {first} + {whole}), 0")
        self._writer.each_step = "ahead, turn = prefetch(ahead, turn, pace), turn ^ half"
