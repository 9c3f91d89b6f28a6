"""Turns a long scatter into a gather: sorts its updates by their target, and reduces each bucket.

    for e, c: y[to[e], c] += x[e, c]    ->    for r, c: y[r, c] += add(x[e, c] for e in bucket(r))

The sort is stable and nothing is atomic, so every run gives the same bits. Where one bucket fills
whole chunks of the sorted updates, those are reduced first, so a popular target costs no more.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jitnet.compiler.analysis.loops import asserts_in, trip_count
from jitnet.compiler.analysis.scatters import WIDE, columns_of, is_atomic, is_long, is_scatter
from jitnet.compiler.ir.dtypes import arithmetic_type
from jitnet.compiler.ir.expr import TRUE, ZERO, Expr, Var, const
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.ir.kernel import Kernel, Launch, Step, Steps, Store
from jitnet.compiler.normalize.builder import masked
from jitnet.compiler.normalize.stages import outermost_loops
from jitnet.compiler.passes.hoist_checks import without_asserts
from jitnet.compiler.passes.launch_builder import LaunchBuilder, expand_launches, over
from jitnet.compiler.passes.parallel.primitives import ROW_BITS
from jitnet.compiler.passes.parallel.sorts import radix_sort
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, product, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute, substitute_where
from jitnet.compiler.symbolic.shape_env import estimate

_CHUNK = 128  # updates


def stage_updates(steps: Steps) -> Steps:
    """Computes the inner loops of each long scatter first, where a group of threads shares each."""
    return expand_launches(_staged, steps)


def _staged(launch: Launch) -> list[Step] | None:
    if not (is_scatter(kernel := launch.kernel) and is_long(kernel)) or kernel.ragged:
        return None
    launches, done = LaunchBuilder(launch.origins, "a scatter reads it"), dict[Expr, Expr]()
    wide = {var for var in columns_of(kernel).values() if trip_count([var]) >= WIDE}
    for loop in outermost_loops(kernel.stores[0].value):
        if loop.free.isdisjoint(wide):  # or else the threads of the columns would each have one
            axes = tuple(axis for axis in kernel.axes if axis in loop.free)
            done[loop] = build.load(launches.stored(axes, loop), axes)
    staged = kernel.with_roots(rewrite(kernel.roots, done=done))
    return [*launches.steps, replace(launch, kernel=staged)] if launches.steps else None


def sort_scatters(steps: Steps) -> Steps:
    """Replaces each long scatter over a rectangular domain, unless atomics can apply it."""
    return expand_launches(_as_gather, steps)


def _as_gather(launch: Launch) -> list[Step] | None:
    if not is_scatter(kernel := launch.kernel) or kernel.ragged or is_atomic(kernel):
        return None
    target, columns = kernel.stores[0].target, columns_of(kernel)
    assert isinstance(target, Node)
    updates = [axis for axis in kernel.axes if axis not in columns.values()]
    shape = [size for axis, size in enumerate(target.shape) if axis not in columns]
    fits = max(trip_count(updates), estimate(*shape)) < 2 ** (ROW_BITS - 1)
    if not (fits and is_long(kernel)):
        return None
    launches = LaunchBuilder(launch.origins, "it sorts a scatter's updates by their target")
    buckets = _Buckets(launches, kernel, updates, columns, shape)
    launches.add(replace(launch, kernel=buckets.gather()))
    return launches.steps


class _Buckets:
    """The updates of a scatter, sorted by the row of the target that they go to."""

    def __init__(
        self,
        launches: LaunchBuilder,
        kernel: Kernel,
        updates: Sequence[Var],
        columns: dict[int, Var],
        shape: Sequence[Expr],
    ) -> None:
        self._launches, self._updates, self._columns = launches, updates, columns
        self._shape, self._height = shape, product(shape)
        self._store = store = without_asserts(kernel).stores[0]
        row = [i for axis, i in enumerate(store.index) if axis not in columns]
        key = build.apply(
            "where", store.mask, index.offset(row, index.strides(shape)), self._height
        )
        for check in asserts_in(kernel):
            key = build.asserted(check.holds, key, check.message)
        number = index.variable(product(var.extent for var in updates))
        [key] = substitute([key], self._unraveled(number))
        self._sorted = radix_sort(launches, (), number, key, self._height)
        bucket = index.variable(add(self._height, 1))
        self._starts = launches.stored((bucket,), self._sorted.first_slot(bucket))

    def _unraveled(self, number: Expr) -> dict[Expr, Expr]:
        position = index.unravel(number, [var.extent for var in self._updates])
        return dict(zip(self._updates, position, strict=True))

    def _update(self, slot: Expr, exists: Expr = TRUE) -> Expr:
        """The value of the update in `slot`, in the type that it is combined in."""
        value = build.cast(self._store.value, arithmetic_type(self._store.value.dtype))
        return substitute_where(value, self._unraveled(self._sorted.position(slot)), exists)

    def gather(self) -> Kernel:
        """The kernel that applies each bucket to its row."""
        store, rows = self._store, [*map(index.variable, self._shape)]
        others = iter(rows)
        position = tuple(self._columns.get(n) or next(others) for n in range(len(store.index)))
        start, stop = (build.load(self._starts, (add(index.ravel(rows), n),)) for n in (0, 1))
        has_updates = index.at_least(stop, add(start, 1))
        if store.combine is None:
            value = self._update(index.maximum(sub(stop, 1), ZERO), has_updates)
        else:
            value = self._total(store.combine, start, stop)
            # Threads can then share a narrow bucket, and read a wide one along its columns.
            if trip_count(self._columns.values()) < WIDE or len(position) - 1 not in self._columns:
                value = build.load(self._launches.stored(position, value), position)
        value = build.cast(value, store.value.dtype)
        return over(position, Store(store.target, position, value, has_updates, store.combine))

    def _total(self, op: str, start: Expr, stop: Expr) -> Expr:
        """The updates from `start` to `stop`: those outside whole chunks, and then the chunks."""
        first = index.floordiv(add(start, _CHUNK - 1), const(_CHUNK))
        chunks = index.maximum(sub(index.floordiv(stop, const(_CHUNK)), first), ZERO)
        slot = add(start, step := index.variable(sub(sub(stop, start), mul(chunks, _CHUNK))))
        skipped = masked(index.at_least(slot, mul(first, _CHUNK)), mul(chunks, _CHUNK))
        loose = build.reduce(op, [step], self._update(add(slot, skipped)))
        chunk = index.variable(chunks)
        partial = build.load(self._partials(op), (add(first, chunk), *self._columns.values()))
        return build.apply(op, loose, build.reduce(op, [chunk], partial))

    def _partials(self, op: str) -> Node:
        """The total of each chunk that lies within one bucket."""
        chunk = index.variable(index.floordiv(self._sorted.entries.shape[0], const(_CHUNK)))
        first, last = (self._sorted.key(add(mul(chunk, _CHUNK), n)) for n in (0, _CHUNK - 1))
        is_whole = build.all_of(
            [build.apply("eq", first, last), build.apply("lt", last, self._height)]
        )
        step = index.variable(masked(is_whole, const(_CHUNK)))
        total = build.reduce(op, [step], self._update(add(mul(chunk, _CHUNK), step)))
        return self._launches.stored((chunk, *self._columns.values()), total)
