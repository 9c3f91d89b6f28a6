"""The generic schedules ("map", "row", "ordered"): a thread group per row, often of one thread.

A row that fits in the group's registers is loaded once. A longer one is read again for each
reduction, but independent reductions share a pass.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from jitnet.backends.codegen.unroll import unroll_short_axis, unroll_short_sums
from jitnet.backends.codegen.vectorization import has_uniform_bounds
from jitnet.backends.cuda.codegen import coalescing, realignment, scan
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.codegen.thread_groups import ThreadGroup, choose_group
from jitnet.backends.cuda.targets import VECTOR, WARP, Target
from jitnet.compiler.analysis import loops
from jitnet.compiler.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Assert,
    Const,
    Expr,
    Fold,
    Load,
    Reduce,
    Var,
    While,
    const,
    loads,
    serials,
    variables,
    walk,
)
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, stride, sub
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute

_MAX_IN_REGISTERS = 32  # elements of a row in each thread's registers
_UNROLL = 8  # steps that a thread takes at once
_MAX_UNROLLED = 32  # expressions in each of those
_MAX_VECTORS = 6  # of one thread, in a pointwise kernel
_FEW_ELEMENTS = 1 << 15  # too few to fill the GPU with a thread for each
_FEW_TERMS = 1 << 20  # of all reductions together, so that they take about as long as a launch
_SHORT = 1024  # the longest reduction that is accurate without partial sums


def schedule(kernel: Kernel, target: Target) -> CudaEmitter:
    """Emits any kernel."""
    kernel = _near_loads(unroll_short_axis(unroll_short_sums(loops.merge_reductions(kernel))))
    rows = list(kernel.axes) if _is_latency_bound(kernel) else loops.row_axes(kernel)
    group = choose_group(kernel, rows, target.sm_count)
    rest = [axis for axis in kernel.axes if axis not in rows]
    emitter = _GroupEmitter(kernel, group, coalescing.ending_in(group.across, rows))
    if scan.can_emit(kernel):
        scan.emit(emitter, kernel, emitter.rows)
    elif kernel.sequential:
        with ExitStack() as nest:
            for axis in rest:
                nest.enter_context(emitter.loop(axis, emitter.function.fresh("k")))
            emitter.store_all(kernel.stores, emitter.rows)
    else:
        emitter.emit_row(kernel, rest)
    return emitter


def _near_loads(kernel: Kernel) -> Kernel:
    """Puts the axis that a pointwise kernel loads along next to the one that it stores along."""
    if kernel.sequential or loops.inner_loops(kernel):
        return kernel
    stored = coalescing.contiguous(coalescing.accesses(kernel)[:1], kernel.axes)
    read = coalescing.contiguous(loads(*kernel.roots), kernel.axes)
    axes = coalescing.ending_in(stored, coalescing.ending_in(stored and read, kernel.axes))
    kernel = replace(kernel, axes=tuple(axes))
    return _unrolled_vectors(kernel, stored) if stored else kernel


def _unrolled_vectors(kernel: Kernel, along: Var) -> Kernel:
    """Gives one thread all vectors of a short axis that indices divide, so that those fold."""
    lanes, length = coalescing.store_width(kernel, along), along.extent
    if not (isinstance(length, Const) and 1 < lanes < length.value <= _MAX_VECTORS * lanes):
        return kernel
    parts = (x for x in walk(kernel.roots) if isinstance(x, Apply) and x.free == {along})
    if len(kernel.stores) > 1 or not any(x.op in ("index_div", "index_mod") for x in parts):
        return kernel
    lane, starts = index.variable(const(lanes)), range(0, length.value, lanes)
    copies = [loops.reindexed(kernel, {along: add(start, lane)}) for start in starts]
    return replace(copies[0], stores=tuple(copy.stores[0] for copy in copies))


def _is_latency_bound(kernel: Kernel) -> bool:
    """Whether each element of a small kernel has a reduction of its own, beside those of its row.
    Threads then share out all of them, and repeat the row's."""
    inner, axes = loops.inner_loops(kernel), {*kernel.axes}
    own = [x for x in inner if isinstance(x, Reduce) and x.free == axes]
    is_plain = all(isinstance(x, Reduce) and x.free <= axes for x in inner)
    if kernel.sequential or not (own and is_plain) or any(x.combine for x in kernel.stores):
        return False
    steps = [loops.trip_count(loops.bound_by(x)) for x in inner]
    most = max(_FEW_ELEMENTS, _FEW_TERMS // steps[0])
    return max(steps) == min(steps) and loops.trip_count(axes) <= most


def _is_short(reduction: Reduce) -> bool:
    is_static = all(isinstance(x.extent, Const) for x in reduction.over)
    return is_static and loops.trip_count(reduction.over) <= _SHORT


def _is_long_extreme(reduction: Reduce) -> bool:
    """Whether it is a long maximum or minimum of cheap terms."""
    is_extreme = reduction.op in ("maximum", "minimum")
    return is_extreme and _is_streamed(reduction.over, [reduction.body], _SHORT // 4)


def _is_streamed(nest: Sequence[Var], roots: Sequence[Expr], length: int) -> bool:
    """Whether `nest` is one loop of at least `length` steps, in which `roots` are cheap."""
    [var, *others] = nest
    own = [x for x in loops.subexpressions(roots) if var in x.free]
    is_simple = not any(
        isinstance(x, Reduce | Fold | While | Assert) or (isinstance(x, Load) and x.index[0].reads)
        for x in own
    )
    is_long = not (others or var.extent.reads) and loops.trip_count([var]) >= length
    return is_simple and is_long and len(own) <= _MAX_UNROLLED


class _GroupEmitter(CudaEmitter):
    """Emits one row. Every thread of the group runs all of the outermost block."""

    def __init__(self, kernel: Kernel, group: ThreadGroup, rows: Sequence[Var]) -> None:
        count = mul(coalescing.vectors(rows, group.lanes * group.apart), group.apart)
        together = group.threads // group.size
        super().__init__(kernel, group.threads, index.ceildiv(count, together))
        self._group = group
        self._tiles: dict[Expr, tuple[int, int]] = {}
        """The reductions over a register tile, each with that tile's rows and lanes."""
        self._reductions: list[Reduce] = []
        self._parts: dict[Expr, str] = {}
        """The source of this thread's partial result, for each reduction already emitted."""
        shape = const(group.size), const(together)
        if group.interleaved:
            rank, slot = index.unravel(self.thread, shape)
        else:
            slot, rank = index.unravel(self.thread, shape[::-1])
        self._rank = self.named("rank", rank, shape[0]) if group.size > 1 else ZERO
        number = add(mul(self.block, together), slot if together > 1 else ZERO)
        self._is_leader: Expr = TRUE
        """Whether this thread is the one that stores the row's own results."""
        if group.size == 1:
            self.exit_unless_below(number, count)
        else:  # spare groups must reach the barriers too, so they repeat the last row
            self._is_leader = build.inside([self._rank, number], [ONE, count])
            number = index.minimum(number, sub(count, 1))
        place = self._spaced if group.apart > 1 else functools.partial(self.position, "i")
        self.rows = place(rows, number, group.lanes)
        """The values of the axes that pick the row."""

    def _spaced(self, rows: Sequence[Var], number: Expr, lanes: int) -> dict[Expr, Expr]:
        """`position`, for lanes that lie a warp apart."""
        *outer, last = rows
        apart = const(self._group.apart)
        runs = Var(next(serials), index.ceildiv(last.extent, lanes * self._group.apart))
        values = self.position("i", [*outer, runs], index.floordiv(number, apart))
        first = add(mul(values.pop(runs), lanes, apart), index.mod(number, apart))
        self.exit_unless_below(first, last.extent)
        first = self.named("i", first, last.extent)
        left = index.ceildiv(sub(last.extent, first), self._group.apart)
        return values | {last: add(first, mul(self.lane(lanes, left), apart))}

    def emit_row(self, kernel: Kernel, rest: Sequence[Var]) -> None:
        """Emits the row's reductions, and then the stores along the axes `rest`."""
        kernel = kernel.with_roots(substitute(kernel.roots, self.rows))
        is_per_row = [store.index[0].free.isdisjoint(rest) for store in kernel.stores]
        if held := self._in_registers(kernel, rest):
            kernel = held
        else:
            self.expect(kernel.roots)
        self._reductions = [x for x in loops.inner_loops(kernel) if isinstance(x, Reduce)]
        self.hoist(kernel.roots)
        if once := [*itertools.compress(kernel.stores, is_per_row)]:
            with self.only_if(self._is_leader):
                self.store_all(once, {})
        others = [store for store in kernel.stores if store not in once]
        if held:
            self.store_all(others, {})
        elif others:
            along = coalescing.contiguous(coalescing.accesses(kernel), rest)
            lanes = self._lanes(kernel, along)
            nest, roots = coalescing.ending_in(along, rest), Kernel((), tuple(others)).roots
            for values, _ in self._strided_loops(nest, lanes, roots):
                self.store_all(others, values)

    def _lanes(self, kernel: Kernel, along: Var | None) -> int:
        return coalescing.store_width(kernel, along) if along and self._group.runs_along else 1

    def _in_registers(self, kernel: Kernel, rest: Sequence[Var]) -> Kernel | None:
        """Rewrites `kernel` over one register tile per thread, if it has just one short row."""
        inner, group = loops.inner_loops(kernel), self._group
        reductions = [x for x in inner if isinstance(x, Reduce) and len(x.over) == 1]
        along = [*rest, *(reduction.over[0] for reduction in reductions)]
        if group.interleaved or len(reductions) < len(inner) or len(rest) != 1:
            return None
        length = rest[0].extent
        if not isinstance(length, Const) or any(var.extent is not length for var in along):
            return None
        if not all(reduction.free.isdisjoint(along) for reduction in reductions):
            return None
        count = length.value // (lanes := self._lanes(kernel, rest[0]))
        steps = -(-count // group.size)
        if steps * lanes > _MAX_IN_REGISTERS:
            return None
        number = add(mul(self.row(steps), group.size), self._rank)
        [slot] = self.position("k", rest, index.minimum(number, const(count - 1)), lanes).values()
        real = index.at_least(const(count - 1), number)  # the others repeat the row's end
        within = tuple(variables(add(slot, number)))

        def over_tile(old: Expr, args: list[Expr]) -> Expr:
            if not isinstance(old, Reduce):
                return rebuild(old, args)
            neutral = const(identity(old.op, old.dtype), old.dtype)
            term = build.apply("where", real, args[-1], neutral)
            self._tiles[reduction := Reduce(old.op, within, term)] = steps, lanes
            return reduction

        roots = rewrite(kernel.roots, over_tile, done=dict.fromkeys(along, slot))
        self.expect(roots)
        return kernel.with_roots(roots)

    def _strided_loops(
        self, nest: Sequence[Var], lanes: int, roots: Sequence[Expr]
    ) -> Iterator[tuple[dict[Expr, Expr], int]]:
        """Loops over this thread's share of `nest`. Yields its variables' values and their rows.

        A long share is unrolled, so that several loads are in flight, and its remainder gets a
        second loop. Contiguous rows that are read in vectors have enough in flight without that.
        """
        group, count, done = self._group, coalescing.vectors(nest, lanes), ZERO
        has_few_loads = group.interleaved or lanes == 1
        if has_few_loads and _is_streamed(nest, roots, _UNROLL * group.size * lanes):
            streams = (x for x in loads(*roots) if nest[0] in x.free)
            width = lanes * group.lanes * sum(x.dtype.itemsize for x in streams)
            rows = _UNROLL if width <= VECTOR else _UNROLL // 2
            with self.steps(steps := index.floordiv(count, const(rows * group.size))) as step:
                number = mul(add(mul(step, rows), self.row(rows)), group.size)
                yield self.position("k", nest, add(number, self._rank), lanes), rows
            done = mul(steps, rows, group.size)
        if done is ZERO or done is not count:
            first = add(done, self._rank)
            with self.steps(index.ceildiv(sub(count, first), group.size)) as step:
                yield self.position("k", nest, add(mul(step, group.size), first), lanes), 1

    def _reduce(self, reduction: Reduce, own: int = 1) -> str:
        function, group = self.function, self._group
        if reduction in self._tiles:
            tile = self._broadcast(self.value(reduction.body), *self._tiles[reduction])
            part = f"{reduction.op}_lanes({tile})"
        elif len(function.blocks) > 1:
            return self._nested(reduction)
        elif self._is_plain(reduction):
            return self._sliding(reduction) or super()._reduce(reduction)
        elif all(var.extent.is_size for var in reduction.over[1:]):
            part = self._parts.get(reduction) or self._partial(reduction)
        elif reduction.over[0].extent.is_size:  # the threads share the loop around the ragged ones
            inner = Reduce(reduction.op, reduction.over[1:], reduction.body)
            part = self._partial(Reduce(reduction.op, reduction.over[:1], inner))
        else:
            return super()._reduce(reduction)
        if group.size * group.spacing > WARP and group.size > 1:
            self.shared_bytes = group.threads * group.lanes * 8
        combined = f"group_{reduction.op}({part}, {group.size}, {group.spacing})"
        return function.assign("acc", combined if group.size > 1 else part)

    def _sliding(self, reduction: Reduce) -> str | None:
        """Emits a window with its taps along the lanes unrolled, so that they share their loads."""
        lanes = self.function.lanes(reduction.free)
        tap = lanes and _is_short(reduction) and realignment.shifting_tap(reduction, lanes)
        if not tap:
            return None
        self.unroll_and_jam([reduction], [tap])
        return self.function.find(reduction)

    def _nested(self, reduction: Reduce) -> str:
        """Emits a reduction that this thread runs alone, in vectors if all its loads allow it."""
        along, function = reduction.over[-1], self.function
        found = [load for load in loads(reduction.body) if along in load.free]
        is_dense = all(stride(load.index[0], along) is ONE for load in found)
        is_free = not function.lanes(reduction.free) and function.rows(reduction.free) == 1
        is_simple = _is_short(reduction) and not loops.loops_in(reduction.body)
        lanes = coalescing.width(found, along) if is_dense and is_free and is_simple else 1
        if lanes == 1:
            return super()._reduce(reduction)
        part = function.assign("part", self._identity(reduction, lanes))
        with self.steps(coalescing.vectors(reduction.over, lanes)) as step:
            values = self.position("k", reduction.over, step, lanes)
            self.expect(body := substitute([reduction.body], values))
            self._step(Reduce(reduction.op, reduction.over, *body), part)
        return function.assign("acc", f"{reduction.op}_lanes({part})")

    def _is_plain(self, reduction: Reduce) -> bool:
        """Whether a single thread computes `reduction`, in a plain loop of its own."""
        is_fused = reduction in self._parts or (_is_short(reduction) and self._fusable(reduction))
        is_alone = self._group.interleaved and self._group.size == 1
        return is_alone and not (is_fused or _is_long_extreme(reduction))

    def _partial(self, reduction: Reduce) -> str:
        """Emits this thread's partial result, in one pass with the reductions that can share it."""
        reductions, over = [reduction, *self._fusable(reduction)], reduction.over
        bodies = [substitute([x.body], dict(zip(x.over, over, strict=True)))[0] for x in reductions]
        found = loads(*bodies)
        along = coalescing.contiguous(found, over if over[0].extent.is_size else over[-1:])
        wide = along and self._group.runs_along and has_uniform_bounds(bodies, along)
        lanes = coalescing.width(found, along) if along and wide else 1
        parts = [self.function.assign("part", self._identity(x, lanes)) for x in reductions]
        for values, rows in self._strided_loops(coalescing.ending_in(along, over), lanes, bodies):
            self.expect(terms := substitute(bodies, values))
            for each, term, part in zip(reductions, terms, parts, strict=True):
                if rows > 1:
                    term = self._over_rows(each.op, term, rows)
                self._step(Reduce(each.op, over, term), part)
                self._parts[each] = f"{each.op}_lanes({part})" if lanes > 1 else part
        return self._parts[reduction]

    def _over_rows(self, op: str, term: Expr, rows: int) -> Expr:
        """Reduces the `rows` unrolled steps of `term` to one."""
        lanes = self.function.lanes(term.free)
        tile = self._broadcast(self.value(term), rows, lanes.width if lanes else 1)
        return self.tile("v", f"{op}_rows({tile})", term.dtype, like=lanes.var if lanes else ZERO)

    def _fusable(self, reduction: Reduce) -> list[Reduce]:
        """The pending reductions that have the same loops, and depend on no other pending one."""
        lengths, written = [var.extent for var in reduction.over], self.function.find
        return [
            other
            for other in self._reductions
            if other is not reduction and other not in self._parts and not written(other)
            if other.free == reduction.free and [var.extent for var in other.over] == lengths
            if all(map(written, loops.loops_in(other.body)))
        ]
