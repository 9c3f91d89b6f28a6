"""The schedule for reductions along the rows of a large matrix, as in `x @ w.T` with a small `x`.

A register tile takes several rows at once, with its lanes along K. The rows are as many streams for
the hardware prefetcher, and they share each load of `x`. Unlike the GEMM schedule it packs nothing,
which would cost more than so few rows of `x` can repay.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from jitnet.backends.codegen.vectorization import can_vectorize
from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.backends.cpu.codegen.tasks import Grid
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.contraction import Contraction, gemm_of
from jitnet.compiler.ir.dtypes import FLOAT32, FLOAT64
from jitnet.compiler.ir.expr import ONE, TRUE, Const, Expr, Load, Reduce, Var, const, loads
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.powers import floor_power_of_two
from jitnet.compiler.symbolic import index, polynomials
from jitnet.compiler.symbolic.rewriting import substitute

_STREAMS = 8  # that the hardware prefetcher follows well
_STEPS = 32  # of K for each row of `x`, which repay the sums across lanes
_MAX_TERM = 4  # simple operations; a costlier term is not bound by memory
_MIN_TILES = 32  # with fewer, threads would idle


@dataclass(frozen=True)
class DotConfig:
    """A tile takes `rows` values of `column`, and all values of the `unrolled` axes."""

    column: Var
    rows: int
    unrolled: tuple[Var, ...]


def suits(gemm: Contraction, target: Target) -> bool:
    """Whether `gemm` runs here, provided that both its operands are contiguous along K."""
    few = min(gemm.m, gemm.n, key=loops.trip_count)
    is_few = all(isinstance(x.extent, Const) for x in few) and _rows(few, target) > 1
    is_long = loops.trip_count(gemm.k) >= _STEPS * loops.trip_count(few)
    return is_few and is_long and not gemm.is_prepacked and _is_float(gemm.reduction)


def choose(kernel: Kernel, target: Target) -> DotConfig | None:
    """The tile, if `kernel` is one such reduction and its epilogue."""
    match loops.inner_loops(loops.merge_reductions(kernel)):
        case [Reduce(over=(k,)) as reduction] if _is_plain(kernel, reduction):
            operands = [x for x in loads(reduction) if k in x.free]
        case _:
            return None
    if not (operands and all(_is_contiguous(x, k) for x in operands)):
        return None
    matrix = max(operands, key=lambda x: loops.trip_count(a for a in kernel.axes if a in x.free))
    unrolled = tuple(axis for axis in kernel.axes if axis not in matrix.free)
    column = next((axis for axis in reversed(kernel.axes) if axis in matrix.free), None)
    if column is None or not can_vectorize(kernel, column):
        return None
    streams = floor_power_of_two(max(_STREAMS // sum(column in x.free for x in operands), 1))
    rows = min(_rows(unrolled, target), streams, target.lanes(reduction.dtype.itemsize))
    if gemm := gemm_of(kernel):
        is_worthwhile = suits(gemm, target) and {*unrolled} in ({*gemm.m}, {*gemm.n})
    else:
        is_worthwhile = not unrolled and _is_memory_bound(kernel, reduction, matrix, rows)
    fills_tile = 1 < rows <= loops.trip_count([column])
    return DotConfig(column, rows, unrolled) if is_worthwhile and fills_tile else None


def _rows(unrolled: Sequence[Var], target: Target) -> int:
    """The rows whose accumulators fill half of the registers."""
    return floor_power_of_two(max(target.registers // 2 // loops.trip_count(unrolled), 1))


def _is_float(reduction: Reduce) -> bool:
    return reduction.dtype in (FLOAT32, FLOAT64)


def _is_plain(kernel: Kernel, reduction: Reduce) -> bool:
    is_ordered = kernel.sequential or any(store.combine for store in kernel.stores)
    is_dense = reduction.free >= {*kernel.axes} and reduction.over[0].extent.is_size
    is_pure = not (loops.is_recurrent(kernel) or loops.asserts_in(kernel))
    return is_dense and is_pure and _is_float(reduction) and not is_ordered


def _is_contiguous(load: Load, k: Var) -> bool:
    [offset] = load.index
    return load.mask is TRUE and not offset.reads and polynomials.stride(offset, k) is ONE


def _is_memory_bound(kernel: Kernel, reduction: Reduce, matrix: Load, rows: int) -> bool:
    count = loops.trip_count(kernel.axes)
    row_bytes = loops.trip_count(reduction.over) * matrix.dtype.itemsize
    is_large = row_bytes >= OPTIONS.prefetch_stride and count * row_bytes > OPTIONS.min_column_bytes
    parts = (x for x in loops.subexpressions([reduction.body]) if x.reads)
    is_cheap = sum(loops.scalar_cost(x) for x in parts if not isinstance(x, Load)) <= _MAX_TERM
    return is_large and is_cheap and count >= _MIN_TILES * rows


def schedule(kernel: Kernel, config: DotConfig, target: Target) -> tuple[CpuEmitter, Grid]:
    """Emits the kernel, and returns the emitter and the task grid."""
    kernel, column, unrolled = loops.merge_reductions(kernel), config.column, config.unrolled
    steps = itertools.product(*(map(const, range(loops.trip_count([x]))) for x in unrolled))
    copies = [loops.reindexed(kernel, dict(zip(unrolled, step, strict=True))) for step in steps]
    emitter = _DotEmitter(kernel, [root for copy in copies for root in copy.roots], target)
    with ExitStack() as nest:
        outer = [axis for axis in kernel.axes if axis is not column and axis not in unrolled]
        for rank, axis in enumerate(outer):
            nest.enter_context(emitter.over(axis, "i", rank=rank))
        nest.enter_context(emitter.over(column, "j", config.rows, len(outer)))
        emitter.reduce_rows(sums := [x for copy in copies for x in loops.inner_loops(copy)], config)
        for store in (store for copy in copies for store in copy.stores):
            emitter.store(store)
    work = polynomials.product(x.extent for x in (*kernel.axes, *loops.bound_by(sums[0])))
    return emitter, emitter.grid(index.floordiv(work, const(len(copies))))


class _DotEmitter(CpuEmitter):
    def reduce_rows(self, reductions: Sequence[Expr], config: DotConfig) -> None:
        """Emits `reductions` as one loop, with a row of its tile for each lane of the column."""
        function, column = self.function, config.column
        rows = f"row_iota({self.start(column)}, {config.rows})"
        if not index.is_multiple(column.extent, config.rows):
            rows = f"minimum({rows}, {self.value(polynomials.add(column.extent, -1))})"
        row = self.bound(function.assign("rows", rows), column.extent, config.rows)
        tiled = [x for x in substitute(reductions, {column: row}) if isinstance(x, Reduce)]
        self.expect(tiled)
        lanes = self._target.lanes(tiled[0].dtype.itemsize)
        zeros = {x: self._identity(x, lanes) for x in tiled}
        accs = {x: function.assign("acc", zero) for x, zero in zeros.items()}
        self._accumulate(accs, tiled[0].over, lanes, zeros)
        for reduction, x in zip(reductions, tiled, strict=True):
            function.blocks[-1].values[reduction] = function.assign("v", f"{x.op}_each({accs[x]})")
