"""The CPU GEMM schedule, after BLIS: a register tile of M x N accumulators, summed along K.

B is packed into panels one tile wide, in K order: once if it is constant, and otherwise by each
task. A is read in place, by broadcasting one element to each row of the tile.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from jitnet.backends.codegen.source import Infix
from jitnet.backends.cpu.codegen import column_reduce, gemm_config, int_dot, vectorize
from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.backends.cpu.codegen.gemm_config import GemmConfig
from jitnet.backends.cpu.codegen.tasks import Axis, Grid
from jitnet.backends.cpu.targets import Target
from jitnet.backends.protocol import PackedConstant
from jitnet.compiler.analysis import loops
from jitnet.compiler.ir.expr import (
    ONE,
    TRUE,
    Const,
    Load,
    Reduce,
    Var,
    const,
    loads,
    serials,
    variables,
)
from jitnet.compiler.ir.kernel import Buffer, Kernel, Store
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, product
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.symbolic.shape_env import LONG_SYMBOL, estimate, upper_bound

_A_BYTES = 192 << 10  # of A, which stay in L2 across panels
_A_BYTES_REPACKING = 8 << 20  # more, if each block of M packs B again
_GROUP_BYTES, _MAX_PANELS = 1 << 20, 16  # that a task packs at once
_SHORT_K = 128  # up to which writing the result bounds the speed, so that goes row by row
_STREAMED = 512 << 10  # bytes of weights beyond which they are assumed to miss the cache


def schedule(kernel: Kernel, config: GemmConfig, target: Target) -> tuple[CpuEmitter, Grid]:
    """Emits the GEMM, and returns the emitter and the task grid."""
    emitter = _Gemm(kernel, config, target).emit()
    steps = product(axis.extent for axis in (*kernel.axes, *config.gemm.k))
    return emitter, emitter.grid(index.floordiv(steps, const(4)))


class _MicroKernel(CpuEmitter):
    """Emits the K loop."""

    chunks = gemm_config.CHUNKS
    accumulators = 1
    """The number of split accumulators per output."""
    each_step = ""
    """An extra statement for the innermost loop."""

    def _reduce(self, reduction: Reduce, own: int = 1) -> str:
        function, count, (var, *inner) = self.function, self.accumulators, reduction.over
        is_short = isinstance(var.extent, Const) and var.extent.value < self.chunks[1]
        if count == 1 or inner or not (is_short and index.is_multiple(var.extent, count)):
            return super()._reduce(reduction, own)
        accs = [function.assign("acc", self._identity(reduction, 1)) for _ in range(count)]
        step = Var(next(serials), index.floordiv(var.extent, const(count)))
        with self.over(step, "k"):
            for n, acc in enumerate(accs):
                self.expect(term := substitute([reduction.body], {var: add(mul(step, count), n)}))
                self._step(Reduce(reduction.op, (step,), *term), acc)
        return function.assign("acc", " + ".join(accs))

    def _step(self, reduction: Reduce, acc: str) -> None:
        super()._step(reduction, acc)
        self.function.lines(self.each_step)


class _Gemm:
    def __init__(self, kernel: Kernel, config: GemmConfig, target: Target) -> None:
        packed = int_dot.packed(config.gemm, target)
        self._config, self._gemm = config, packed or config.gemm
        gemm, column = self._gemm, config.column
        self._outer = [axis for axis in kernel.axes if axis not in (*gemm.m, column)]
        self._k = product(var.extent for var in gemm.k)
        self._pitch = add(self._k, 1)  # so panels start in different cache sets
        self._packed = build.unwidened(gemm.b) if gemm.is_prepacked else gemm.b
        self._panel = Buffer(-1, self._packed.dtype)
        weights = loops.trip_count(variables(gemm.b)) * self._panel.dtype.itemsize
        self._is_streamed = gemm.is_prepacked and weights > _STREAMED
        k = index.offset(gemm.k, index.strides([var.extent for var in gemm.k]))
        # The panel's pointer is offset by minus its first column, so the column indexes it.
        self._offset = add(mul(k, config.width), column)
        b = build.cast(Load(self._panel, (self._offset,), TRUE), gemm.b.dtype)
        term = build.apply("mul", gemm.a, b)
        roots = rewrite(kernel.roots, done={config.gemm.reduction: Reduce("add", gemm.k, term)})
        self._row = Var(next(serials), product(axis.extent for axis in gemm.m))
        rows = index.unravel(self._row, [axis.extent for axis in gemm.m])
        roots = substitute(roots, dict(zip(gemm.m, rows, strict=True)))
        self._kernel = loops.merge_reductions(kernel.with_roots(roots))
        self._emitter = _MicroKernel(kernel, [*self._kernel.roots, gemm.b], target)
        self._emitter.accumulators = gemm_config.accumulators_for(config, target)
        if packed:
            int_dot.prepare(self._emitter, config.gemm, target)

    def emit(self) -> CpuEmitter:
        emitter, config, itemsize = self._emitter, self._config, self._gemm.a.dtype.itemsize
        rank, column, width = len(self._outer), config.column, config.width
        budget = _A_BYTES if self._gemm.is_prepacked else _A_BYTES_REPACKING
        rows = Axis(self._row.extent, config.rows, mul(self._k, itemsize), budget)
        bounds = emitter.task_bounds("m", rows, rank)
        with ExitStack() as nest:
            for n, axis in enumerate(self._outer):
                nest.enter_context(emitter.over(axis, "i", rank=n))
            if self._gemm.is_prepacked:
                panels = self._prepacked_panels(rank + 1)
            else:
                columns = emitter.task_bounds("j", Axis(column.extent, width), rank + 1)
                panels = self._packed_panels(nest.enter_context(self._packing(columns)))
            tiles = panels, emitter.row_loop(self._row, "m", config.rows, bounds)
            is_short = estimate(self._k, symbol=LONG_SYMBOL) <= _SHORT_K and not self._is_streamed
            for loop in reversed(tiles) if is_short else tiles:
                nest.enter_context(loop)
            for store in self._kernel.stores:
                emitter.store(store)
        return emitter

    @contextmanager
    def _packing(self, bounds: tuple[str, str]) -> Iterator[str]:
        """Packs the panels in groups, so that each read spans several cache lines. Yields those."""
        emitter, function, gemm = self._emitter, self._emitter.function, self._gemm
        column, width = self._config.column, self._config.width
        is_dense = all(vectorize.access_cost(x.index[0], column) < 1 for x in loads(gemm.b))
        size = index.maximum(mul(upper_bound(self._k), width * self._panel.dtype.itemsize), ONE)
        fitting = index.maximum(index.floordiv(const(_GROUP_BYTES), size), ONE)
        group = mul(index.minimum(fitting, const(_MAX_PANELS)) if is_dense else ONE, width)
        scratch = emitter.scratch(self._panel, "panels", mul(self._pitch, group))
        (start, stop), step = bounds, emitter.operand(group)
        with function.block(f"for number in range(udiv({stop} - {start} + {step} - 1, {step}))"):
            function.line(f"group = {start} + number * {step}")
            function.line(f"end = minimum(group + {step}, {stop})")
            self._pack(is_dense)
            yield scratch

    @contextmanager
    def _packed_panels(self, scratch: str) -> Iterator[None]:
        with self._panels("j") as shift:
            panel = self._emitter.function.assign("panel", f"at({scratch}, {shift})")
            self._emitter.pointers[self._panel] = panel
            yield

    @contextmanager
    def _panels(self, name: str) -> Iterator[str]:
        """Loops over the group's panels, and yields each one's offset less its first column."""
        with self._emitter.loop(self._config.column, name, self._config.width, ("group", "end")):
            yield Infix(f"({name} - group) * {self._emitter.operand(self._pitch)} - {name}")

    def _pack(self, is_dense: bool) -> None:
        """Packs the group's panels: several rows of B at a time if those are contiguous."""
        emitter, (*outer, last) = self._emitter, self._gemm.k
        with ExitStack() as nest:
            shift = "" if is_dense else nest.enter_context(self._panels("n"))
            for var in outer:
                nest.enter_context(emitter.over(var, "k"))
            if is_dense:
                nest.enter_context(emitter.row_loop(last, "k", column_reduce.UNROLL))
                shift = nest.enter_context(self._panels("n"))
            elif vectorize.can_transpose(loads(self._gemm.b), self._config.column, last):
                nest.enter_context(emitter.row_loop(last, "k", vectorize.SQUARE))
            else:
                nest.enter_context(emitter.over(last, "k"))
            offset = add(self._offset, emitter.bound(shift, ONE))
            emitter.store(Store(self._panel, (offset,), self._gemm.b))

    @contextmanager
    def _prepacked_panels(self, rank: int) -> Iterator[None]:
        with self._emitter.over(self._config.column, "j", self._config.width, rank) as first:
            self._find_panel(first)
            yield

    def _find_panel(self, first: str) -> None:
        """Points at the current panel of prepacked weights, and prefetches the next one."""
        emitter, function, gemm = self._emitter, self._emitter.function, self._gemm
        column, width, dtype = self._config.column, self._config.width, self._panel.dtype
        panels = index.variable(index.ceildiv(column.extent, width))
        lane = index.variable(const(width))
        wanted = index.minimum(add(mul(panels, width), lane), add(column.extent, -1))
        outer = [var for var in (*self._kernel.counters, *self._outer) if var in gemm.b.free]
        [body] = substitute([self._packed], {column: wanted})
        constant = PackedConstant((*outer, panels, *gemm.k, lane), body)
        weights = function.pointer(constant, dtype, "weights")
        sizes = [*(axis.extent for axis in outer), build.extent(panels), self._k, const(width)]
        start = index.offset(outer, index.strides(sizes)[: len(outer)])
        start = add(start, mul(column, add(self._k, -1)))
        offset = emitter.poly(polynomials.terms(start), column)
        panel = emitter.pointers[self._panel] = function.assign("panel", f"at({weights}, {offset})")
        emitter.padded.add(self._panel)
        if self._is_streamed:
            self._prefetch(panel, first)

    def _prefetch(self, panel: str, first: str) -> None:
        """Spreads the prefetch of the next panel over the tiles that use this one.

        A single tile is memory-bound, so it alternates between two streams, which is faster.
        """
        function, rows, width = self._emitter.function, self._config.rows, self._config.width
        size = estimate(self._k) * width
        with function.within(0):
            function.line(f"tiles = udiv(m_stop - m_start + {rows - 1}, {rows})")
            function.line(f"pace = where(tiles > 1, udiv({width - 1}, tiles) + 1, {width // 2})")
            function.line(f"half = where(tiles > 1, 0, {size // 2})")
        function.line(f"ahead, stream = at({panel}, {first} + {size}), 0")
        self._emitter.each_step = "ahead, stream = prefetch(ahead, stream, pace), stream ^ half"
