"""The CPU GEMM schedule, after BLIS: a register tile of M x N accumulators, summed along K.

B is packed into panels one tile wide, in K order: once if it is constant, and otherwise by each
task. A is read in place, by broadcasting one element to each row of the tile. Quantized weights
stay encoded in their panels. The K loop decodes them, or each task does if it has many rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from jitnet.backends.codegen.source import Infix
from jitnet.backends.cpu.codegen import column_reduce, vectorize
from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.backends.cpu.codegen.gemm import dots, padding, streaming, tilings
from jitnet.backends.cpu.codegen.gemm.microkernel import MicroKernel
from jitnet.backends.cpu.codegen.gemm.panels import Panels
from jitnet.backends.cpu.codegen.gemm.tilings import GemmConfig
from jitnet.backends.cpu.codegen.tasks import Axis, Grid
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis import loops
from jitnet.compiler.ir.dtypes import is_float, short_name
from jitnet.compiler.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    Const,
    Expr,
    Load,
    Reduce,
    Symbol,
    Var,
    const,
    loads,
    serials,
    variables,
)
from jitnet.compiler.ir.kernel import Buffer, Kernel, Store
from jitnet.compiler.symbolic import build, index, intervals
from jitnet.compiler.symbolic.polynomials import add, mul, product
from jitnet.compiler.symbolic.rewriting import rewrite, substitute
from jitnet.compiler.symbolic.shape_env import LONG_SYMBOL, estimate, upper_bound

_A_BYTES = 192 << 10  # of A, which stay in L2 across panels
_A_BYTES_REPACKING = 8 << 20  # more, if each block of M packs B again
_GROUP_BYTES, _MAX_PANELS = 1 << 20, 16  # that a task packs at once
_SHORT_K = 128  # up to which writing the result bounds the speed, so that goes row by row
_FEW_TILES = 2  # along M, up to which each decodes the weights for itself
_SHORT_TILE = 2  # rows of a second tile for a symbolic M, since a batch size is often 1 or 2
_UNROLL = 8  # steps that decode one word, or one block
_STREAMED = 512 << 10  # bytes of weights beyond which they are assumed to miss the cache


def schedule(kernel: Kernel, config: GemmConfig, target: Target) -> tuple[CpuEmitter, Grid]:
    """Emits the GEMM, and returns the emitter and the task grid."""
    emitter = _Gemm(kernel, config, target).emit()
    steps = product(axis.extent for axis in (*kernel.axes, *config.gemm.blocks, *config.gemm.k))
    return emitter, emitter.grid(index.floordiv(steps, const(4)))


def _k_loops(kernel: Kernel) -> Sequence[Var]:
    return loops.bound_by(loops.inner_loops(kernel)[0])


class _Gemm:
    def __init__(self, kernel: Kernel, config: GemmConfig, target: Target) -> None:
        given, column, words = config.gemm, config.column, dots.as_words(config.gemm, target)
        self._config, self._gemm = config, words.gemm if words else given
        gemm = self._gemm
        self._outer = [axis for axis in kernel.axes if axis not in (*gemm.m, column)]
        self._steps = (*gemm.blocks, *gemm.k)
        self._k = product(var.extent for var in self._steps)
        self._pitch = add(self._k, 1)  # so panels start in different cache sets
        self._panel = Buffer(-1, gemm.b.dtype)
        # The panel's pointer is offset by minus its first column, so the column indexes it.
        self._offset = add(mul(index.ravel(self._steps), config.width), column)
        self._weights = Panels([*kernel.counters, *self._outer], column, config.width)
        self._b, is_encoded = gemm.b, False
        if given.is_prepacked:
            self._b, is_encoded = self._weights.operand(given, words)
        has_many_rows = loops.trip_count(gemm.m) > _FEW_TILES * config.rows
        self._is_staged = not given.is_prepacked or (is_encoded and has_many_rows and not words)
        self._read_b = Load(self._panel, (self._offset,), TRUE) if self._is_staged else self._b
        size = loops.trip_count(variables(gemm.b)) * build.unwidened(self._b).dtype.itemsize
        self._is_streamed = given.is_prepacked and (size > _STREAMED or is_encoded)
        self._row = Var(next(serials), product(axis.extent for axis in gemm.m))
        self._kernel = self._over_panels(kernel, bool(words and words.is_swapped))
        if unrolls := bool(gemm.blocks) or (is_encoded and not self._is_staged):
            self._kernel = loops.split_divided(self._kernel, _k_loops)
        paired = words and dots.in_word_pairs(self._kernel, words, config.rows, target)
        self._kernel, self._streams = paired or self._kernel, 1
        self._is_one_tile = intervals.interval(self._row.extent)[1] <= config.rows
        if self._is_streamed and self._is_one_tile and not unrolls:
            buffer, elements = self._weights.largest()
            split = streaming.interleaved(self._kernel, elements * buffer.dtype.itemsize)
            self._kernel, self._streams = split or (self._kernel, 1)
        self._emitter = MicroKernel(kernel, [*self._kernel.roots, self._b], target)
        self._set_k_loops(unrolls, target)
        if words:
            self._read_as_words(words, bool(paired))

    def _set_k_loops(self, unrolls: bool, target: Target) -> None:
        emitter = self._emitter
        has_taps = len(k := _k_loops(self._kernel)) > 1 and isinstance(k[-1].extent, Const)
        emitter.chunks = emitter.chunks[0] // self._streams, emitter.chunks[1] // self._streams
        emitter.has_blocks = bool(self._gemm.blocks)
        emitter.unroll = _UNROLL if unrolls or has_taps else 0
        emitter.accumulators = 1 if unrolls else tilings.accumulators_for(self._config, target)

    def _read_as_words(self, words: dots.Words, is_paired: bool) -> None:
        emitter = self._emitter
        emitter.dot = dots.MATRIX_FORMS[words.dot] if is_paired else words.dot
        for view, source in words.views.items():
            text = f"as_{short_name(view.dtype)}_pointer({emitter.pointer(source)})"
            emitter.pointers[view] = emitter.function.assign("words", text)

    def _over_panels(self, kernel: Kernel, is_swapped: bool) -> Kernel:
        """`kernel` reading B from panels, and with one variable for all of M."""
        given, gemm = self._config.gemm, self._gemm
        operands = (self._read_b, gemm.a) if is_swapped else (gemm.a, self._read_b)
        term = build.apply("mul", *operands)
        done = self._weights.block_constants(given, kernel) if given.blocks else {}
        roots = rewrite(kernel.roots, done=done | {given.reduction: Reduce("add", gemm.k, term)})
        return loops.merge_reductions(kernel.with_roots(self._by_row(roots)))

    def _by_row(self, roots: Sequence[Expr]) -> list[Expr]:
        rows = index.unravel(self._row, [axis.extent for axis in self._gemm.m])
        return substitute(roots, dict(zip(self._gemm.m, rows, strict=True)))

    def emit(self) -> CpuEmitter:
        emitter, config, itemsize = self._emitter, self._config, self._gemm.a.dtype.itemsize
        rank, column, width = len(self._outer), config.column, config.width
        budget = _A_BYTES if config.gemm.is_prepacked else _A_BYTES_REPACKING
        rows = Axis(self._row.extent, config.rows, mul(self._k, itemsize), budget)
        bounds = emitter.task_bounds("m", rows, rank)
        with ExitStack() as nest:
            for n, axis in enumerate(self._outer):
                nest.enter_context(emitter.over(axis, "i", rank=n))
            if config.gemm.is_prepacked:
                panels = self._prepacked_panels(rank + 1)
            else:
                columns = emitter.task_bounds("j", Axis(column.extent, width), rank + 1)
                panels = self._packed_panels(nest.enter_context(self._packing(columns)))
            along_m: AbstractContextManager[object]
            has_short_tile = isinstance(self._row.extent, Symbol) and config.rows > _SHORT_TILE
            if has_short_tile:
                along_m = emitter.function.block(f"for m in range(m_start, m_stop, {config.rows})")
            else:
                along_m = emitter.row_loop(self._row, "m", config.rows, bounds)
            is_short = estimate(self._k, symbol=LONG_SYMBOL) <= _SHORT_K and not self._is_streamed
            for loop in (along_m, panels) if is_short else (panels, along_m):
                nest.enter_context(loop)
                if loop is panels and not (is_short or has_short_tile):
                    self._skip_padding()
            if has_short_tile:
                emitter.function.if_else(f"m_stop - m > {_SHORT_TILE}", self._store_either_tile)
            else:
                for store in self._kernel.stores:
                    emitter.store(store)
        return emitter

    def _skip_padding(self) -> None:
        """Lets tiles skip the taps that are all padding, unless zero times this panel is NaN."""
        has_floats = is_float(self._gemm.reduction.dtype)
        if has_floats and self._emitter.dot:  # the test would see one bfloat16 of each pair
            return
        taps = padding.skippable_taps(self._gemm, self._config.rows)
        nested = itertools.pairwise(_k_loops(self._kernel))
        if inside := {inner: taps[tap] for tap, inner in nested if tap in taps}:
            is_needed = self._is_not_finite() if has_floats else FALSE
            guards = (build.apply("or", x, is_needed) for x in self._by_row([*inside.values()]))
            self._emitter.guards = dict(zip(inside, guards, strict=True))

    def _is_not_finite(self) -> Expr:
        """Emits the test whether the current panel holds an infinity or a NaN."""
        emitter, function = self._emitter, self._emitter.function
        zero = emitter.value(const(0, self._gemm.reduction.dtype))
        total = function.assign("acc", f"tile({zero}, 1, {self._config.width})")
        with ExitStack() as nest:
            for var in self._gemm.k:
                nest.enter_context(emitter.over(var, "k"))
            function.line(f"{total} = muladd({emitter.value(self._read_b)}, {zero}, {total})")
        flag = function.assign("is_not_finite", f"i64(any_lane({total} != {total}))")
        return index.at_least(emitter.bound(flag, const(2)), 1)

    def _store_either_tile(self, is_tall: bool) -> None:
        emitter, count = self._emitter, self._config.rows if is_tall else _SHORT_TILE
        rows = emitter.function.assign("rows", f"minimum(row_iota(m, {count}), m_stop - 1)")
        row = emitter.bound(rows, self._row.extent, count)
        emitter.expect(roots := substitute(self._kernel.roots, {self._row: row}))
        for store in self._kernel.with_roots(roots).stores:
            emitter.store(store)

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
            self._weights.point(self._emitter)
            if self._is_staged:
                self._decode_panel(first)
            if self._is_streamed and self._streams == 1:
                self._prefetch(first)
            yield

    def _decode_panel(self, first: str) -> None:
        """Decodes the current panel into scratch memory, once for all tiles."""
        emitter, store = self._emitter, Store(self._panel, (self._offset,), self._b)
        emitter.panel(self._panel, "decoded", mul(self._k, self._config.width), first)
        decoding = loops.split_divided(Kernel(self._steps, (store,)), lambda x: x.axes)
        with ExitStack() as nest:
            for var in decoding.axes:
                nest.enter_context(emitter.over(var, "k"))
            emitter.store(*decoding.stores)

    def _prefetch(self, first: str) -> None:
        emitter, (buffer, size) = self._emitter, self._weights.largest()
        panel, width = emitter.pointers[buffer], max(size // estimate(self._k), 1)
        if self._is_one_tile:
            streaming.prefetch_pages(emitter, f"at({panel}, {first})", width)
        else:
            start = f"at({panel}, {first} + {size})"
            streaming.prefetch_next_panel(emitter, start, size, width, self._config.rows)
