"""The generic CPU schedule: a loop nest with one vectorized loop (map, row and ordered)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from jitnet.backends.codegen.unroll import unroll_short_axis
from jitnet.backends.codegen.vectorization import can_vectorize
from jitnet.backends.cpu.codegen import (
    column_reduce,
    depthwise,
    prefetch,
    scan,
    sort,
    transpose,
    unroll,
    vectorize,
)
from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.backends.cpu.codegen.tasks import Grid
from jitnet.backends.cpu.targets import Target
from jitnet.backends.protocol import PackedConstant
from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.loops import is_costly
from jitnet.compiler.constants import is_constant
from jitnet.compiler.ir.expr import (
    ONE,
    TRUE,
    Const,
    Expr,
    Load,
    Reduce,
    Var,
    While,
    const,
    loads,
    variables,
    walk,
)
from jitnet.compiler.ir.kernel import Buffer, Kernel, Store
from jitnet.compiler.symbolic import index, polynomials
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute
from jitnet.compiler.symbolic.shape_env import estimate

_SHORT = 4096  # an innermost axis up to this length is not split, if there are others to split
_FEW_STATES = 4  # of a scan, which may then take several registers each
_CROWDED = 2 << 10  # bytes; with this stride, cache lines map to two sets of L1


def schedule(kernel: Kernel, target: Target) -> tuple[CpuEmitter, Grid]:
    """Emits `kernel`, and returns the emitter and the task grid."""
    kernel, folded = _fold_reductions(kernel)
    kernel = column_reduce.unroll_rows(loops.merge_reductions(kernel))
    kernel = unroll.share_variables(unroll_short_axis(unroll.collapse_short_loops(kernel)))
    if not (carried := scan.in_registers(kernel)):
        kernel = scan.fold_storage(kernel)
    across, rows = _vector_axis(kernel, carried), loops.row_axes(kernel)
    in_order = kernel.sequential and not carried
    order = sorted(kernel.axes, key=lambda a: (not (in_order or a in rows), a is across))
    order = rows if kernel.sorts else order
    for special in (depthwise, transpose) if order[-1:] == [across] and not folded else ():
        if tiled := special.emit(kernel, order, target):
            return tiled, tiled.grid(_work(kernel))
    if across and order[-1] is across and _upsamples(kernel, across):
        order[-2:] = reversed(order[-2:])  # the columns' index arithmetic then serves many rows
    has_rows = not kernel.sequential and len(rows) < len(order)
    if has_rows and len(order) == len(rows) + 1:
        kernel = _along_one_variable(kernel, order[-1])
    kept = _worth_keeping(kernel, order[-1]) if has_rows and across not in rows else {}
    emitter = _RowEmitter(kernel, target, kept)
    for buffer, constant in folded.items():
        emitter.pointers[buffer] = emitter.function.pointer(constant, buffer.dtype, "table")
    ranks = {axis: rank for rank, axis in enumerate(_grid_axes(rows))}
    waiting = [store for store in kernel.stores if not (carried and store.is_private)]
    with ExitStack() as nest:
        for axis in order:
            emitter.hoist(kernel.roots)
            if has_rows and axis not in rows:  # a row's own results are stored once
                for store in [s for s in waiting if s.index[0].free <= {*rows, *kernel.counters}]:
                    emitter.store(store)
                    waiting.remove(store)
            if carried and axis is order[-1]:
                nest.enter_context(scan.carrying(emitter, axis, carried))
                continue
            registers = 2 if axis in rows and len(rows) < len(order) else 4
            registers = 8 if axis is across and _sums_chosen_rows(kernel, axis) else registers
            registers = 1 if len(carried) > _FEW_STATES else registers
            width = vectorize.width(kernel.roots, axis, target, registers) if axis is across else 1
            nest.enter_context(emitter.over(axis, "i", width, ranks.get(axis)))
        if kernel.sorts:
            sort.emit(emitter, kernel)
        else:
            if not kernel.sequential and loops.is_recurrent(kernel):  # in place: all loads go first
                for store in waiting:
                    emitter.value(store.value)
            for store in waiting:
                emitter.store(store)
    is_uneven = any(
        isinstance(loop, While) or not all(var.extent.is_size for var in loops.bound_by(loop))
        for loop in loops.inner_loops(kernel)
    )
    return emitter, emitter.grid(_work(kernel))._replace(is_uneven=is_uneven)


def _fold_reductions(kernel: Kernel) -> tuple[Kernel, dict[Buffer, PackedConstant]]:
    """Replaces each inner reduction of constants by a load from a folded constant."""
    folded: dict[Buffer, PackedConstant] = {}
    reads: dict[Expr, Expr] = {}
    for inner in loops.inner_loops(kernel)[:-1]:
        axes = [var for var in variables(inner) if isinstance(var.extent, Const)]
        if isinstance(inner, Reduce) and is_constant(inner, axes):
            buffer = Buffer(-1 - len(folded), inner.dtype)
            offset = index.offset(axes, index.strides([axis.extent for axis in axes]))
            folded[buffer] = PackedConstant(tuple(axes), inner)
            reads[inner] = Load(buffer, (offset,), TRUE)
    return kernel.with_roots(rewrite(kernel.roots, done=reads)) if reads else kernel, folded


class _RowEmitter(CpuEmitter):
    """Saves each value of `kept` in a scratch row, so that later passes over the row reload it."""

    def __init__(self, kernel: Kernel, target: Target, kept: dict[Expr, Var]) -> None:
        super().__init__(kernel, kernel.roots, target)
        self._kept, self._rows = kept, dict[Expr, Load]()
        self.siblings = unroll.siblings(kernel.roots)

    def _pending(self, expr: Expr) -> Iterable[Expr]:
        return () if expr in self._rows else super()._pending(expr)

    def _emit(self, expr: Expr) -> str:
        if expr in self._rows or expr not in self._kept:
            return super()._emit(self._rows.get(expr, expr))
        function, var = self.function, self._kept[expr]
        row = Buffer(-1 - len(self.pointers), expr.dtype)
        name = function.blocks[-1].values[expr] = function.assign("v", super()._emit(expr))
        self.pointers[row] = function.temporary("row", expr.dtype, var.extent)
        self.store(Store(row, (var,), expr))
        self._rows[expr] = Load(row, (var,), TRUE)
        return name

    def _load(self, load: Load) -> str:
        function, [offset] = self.function, load.index
        lanes = function.lanes(load.free)
        is_row = lanes and offset.reads and self.lane_stride(offset, lanes) is ONE
        if lanes and is_row and (later := prefetch.later_offset(load, lanes.var)):
            row = function.assign("ahead", f"at({self._address(load.source, later, TRUE, lanes)})")
            for step in range(0, lanes.width, prefetch.LINE // load.dtype.itemsize):
                function.line(f"prefetch({row}, {step}, 0)")
        return super()._load(load)


def _grid_axes(rows: Sequence[Var]) -> list[Var]:
    """The axes that are partitioned into tasks."""
    if len(rows) > 1 and isinstance(last := rows[-1].extent, Const) and last.value <= _SHORT:
        outer = [axis.extent for axis in rows[:-1]]
        is_static = all(isinstance(n, Const) for n in outer)
        if estimate(*outer) >= 16 and (last.value <= 256 or is_static):
            return list(rows[:-1])
    return list(rows)


def _vector_axis(kernel: Kernel, carried: Mapping[Expr, Store]) -> Var | None:
    """The cheapest axis to vectorize, or None if scalar code is cheaper."""
    if carried:  # a register is as good as contiguous along every axis
        if not all(store.is_private for store in carried.values()):
            return None
        anywhere = (polynomials.add(*kernel.axes),)
        done: dict[Expr, Expr] = {x: Load(y.target, anywhere, TRUE) for x, y in carried.items()}
        roots = rewrite(kernel.roots, done=done)
        stores = (store for store in kernel.with_roots(roots).stores if not store.is_private)
        kernel = replace(kernel, stores=tuple(stores))
    roots = [*kernel.roots, *(Load(s.target, s.index, TRUE) for s in kernel.stores)]
    axes = () if kernel.sorts else reversed(kernel.axes)
    candidates = [x for x in axes if can_vectorize(kernel, x) and not _is_crowded(kernel, x)]
    return vectorize.cheapest(roots, [*candidates, None], kernel.counters)


def _sums_chosen_rows(kernel: Kernel, across: Var) -> bool:
    """Whether its one accumulator takes rows from an index array, which each vector reads anew."""
    match [loop for loop in loops.inner_loops(kernel) if across in loop.free]:
        case [Reduce(_, over, body)]:
            offsets = (load.index[0] for load in loads(body) if across in load.free)
            return any(over[-1] in entry.free for entry in loads(*offsets))
    return False


def _upsamples(kernel: Kernel, across: Var) -> bool:
    """Whether it is a map that resamples rows to a finer grid, by indices that are not periodic."""
    offsets = (load.index[0] for load in loads(*kernel.roots))
    is_map = loops.schedule_name(kernel) == "map"
    return is_map and any(vectorize.access_cost(x, across) == vectorize.PERMUTED for x in offsets)


def _is_crowded(kernel: Kernel, axis: Var) -> bool:
    """Whether vectorizing `axis` would make the stores conflict in a few cache sets."""
    steps = ((polynomials.stride(s.index[0], axis), s.target.dtype.itemsize) for s in kernel.stores)
    return any(isinstance(n, Const) and n.value * size % _CROWDED == 0 for n, size in steps)


def _along_one_variable(kernel: Kernel, along: Var) -> Kernel:
    """Renames the loop variable of each reduction over a row to the row's own.

    Subexpressions that the reductions and the stores have in common then become one node.
    """

    def renamed(old: Expr, args: list[Expr]) -> Expr:
        match new := rebuild(old, args):
            case Reduce(op, (var,), body) if var.extent is along.extent and new.free <= outside:
                return Reduce(op, (along,), substitute([body], {var: along})[0])
        return new

    outside = {*kernel.axes, *kernel.counters} - {along}
    return kernel.with_roots(rewrite(kernel.roots, renamed, enter=lambda expr: expr.reads))


def _worth_keeping(kernel: Kernel, along: Var) -> dict[Expr, Var]:
    """The expensive values that more than one pass over a row computes."""
    groups = {tuple(group) for group in unroll.siblings(kernel.roots).values()}
    passes = [kernel.roots, *([r.body for r in x] for x in groups if x[0].over == (along,))]
    outside = {*kernel.axes, *kernel.counters}
    found = Counter(
        expr
        for roots in passes
        for expr in walk(roots, lambda e: e.args if along in e.free else ())
        if is_costly(expr) and along in expr.free and expr.free <= outside
    )
    return {expr: along for expr, count in found.items() if count > 1}


def _work(kernel: Kernel) -> Expr:
    """An estimate of the kernel's simple operations."""
    parts = [part for part in loops.subexpressions(kernel.roots) if part.reads]

    def steps(over: Iterable[Expr]) -> Expr:
        lengths = [v.extent for v in over if isinstance(v, Var) and v not in kernel.counters]
        return polynomials.product(n if n.is_size else const(estimate(n)) for n in lengths)

    costs = (polynomials.mul(steps(part.free), 8 if is_costly(part) else 1) for part in parts)
    count = polynomials.add(steps(kernel.axes), *costs)
    return polynomials.mul(count, 32 if kernel.sorts else 1)
