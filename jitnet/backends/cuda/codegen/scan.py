"""A thread's loop over the steps of a scan, with the states in registers.

It takes several steps at a time, and stores their results last, so all their loads are in flight
together. Where the steps are contiguous in memory, those loads and stores are vectors.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.recurrence import carried_values
from jitnet.compiler.ir.expr import ONE, ZERO, Expr, const, loads
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.symbolic import index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_MAX_UNROLLED = 320  # expressions; compile time grows with them
_AT_ONCE = 8, 4, 2


def can_emit(kernel: Kernel) -> bool:
    """Whether `kernel` is a scan that reads only its previous step."""
    targets = {store.target for store in kernel.stores}
    own = {load for load in loads(*kernel.roots) if load.source in targets}
    return bool(own) and own == loops.carried_states(kernel).keys()


def emit(emitter: CudaEmitter, kernel: Kernel, row: Mapping[Expr, Expr]) -> None:
    """Emits the scan of the thread's `row`."""
    carried = {x: kernel.stores.index(store) for x, store in carried_values(kernel).items()}
    size = sum(part.reads for part in loops.subexpressions(kernel.roots))
    fitting = (n for n in _AT_ONCE if n * size <= _MAX_UNROLLED and not loops.inner_loops(kernel))
    [length] = substitute([kernel.sequential[0].extent], row)
    length, count = index.maximum(length, ZERO), next(fitting, 1)
    scan = _Scan(emitter, kernel, row, carried)
    groups, rest = index.floordiv(length, const(count)), index.mod(length, const(count))
    scan.loop(ZERO, groups, count)
    scan.loop(mul(groups, count), rest, 1)


class _Scan:
    def __init__(
        self,
        emitter: CudaEmitter,
        kernel: Kernel,
        row: Mapping[Expr, Expr],
        carried: dict[Expr, int],
    ) -> None:
        self._emitter, self._kernel, self._row, self._carried = emitter, kernel, dict(row), carried
        [self._along] = kernel.sequential
        self._like = add(*row.values())
        lanes = emitter.function.lanes(self._like.free)
        self._width = lanes.width if lanes else 1
        initial = substitute(carried, self._row | {self._along: ZERO})
        self._states = [emitter.function.assign("state", self._as_tile(x)) for x in initial]

    def _as_tile(self, value: Expr) -> str:
        text = self._emitter.value(value)
        return text if self._width == 1 else f"tile({text}, 1, {self._width})"

    def loop(self, start: Expr, groups: Expr, count: int) -> None:
        """Emits a loop of `groups` iterations, each of `count` steps."""
        if groups is ZERO:
            return
        emitter, kernel = self._emitter, self._kernel
        with emitter.steps(groups) as group:
            first = add(start, mul(group, count))
            names = zip(self._states, self._carried, strict=True)
            states: list[Expr] = [emitter.tile(None, x, y.dtype, self._like) for x, y in names]
            steps = []
            for n in range(count):
                done = self._at(add(first, n)) | dict(zip(self._carried, states, strict=True))
                steps.append(kernel.with_roots(rewrite(kernel.roots, done=done)).stores)
                states = [steps[-1][number].value for number in self._carried.values()]
            emitter.expect(values := [*states, *(x.value for stores in steps for x in stores)])
            emitter.prefetch(values, group)
            steps = [tuple(store for store in own if not store.is_private) for own in steps]
            is_vector = count > 1 and self._width == 1
            stores = self._joined(first, steps) if is_vector else [x for own in steps for x in own]
            for store in stores:
                emitter.value(store.value)
            updates = [emitter.function.assign("v", self._as_tile(x)) for x in states]
            emitter.store_all(stores, {})
            emitter.function.line(f"{', '.join(self._states)} = {', '.join(updates)}")

    def _at(self, step: Expr) -> dict[Expr, Expr]:
        return self._row | {self._along: step}

    def _is_contiguous(self, offset: Expr) -> bool:
        return polynomials.stride(offset, self._along) is ONE

    def _joined(self, first: Expr, steps: Sequence[Sequence[Store]]) -> list[Store]:
        """The stores of `steps`. Those that are contiguous are joined."""
        emitter = self._emitter
        lane = emitter.lane(len(steps))
        joined: list[Store] = []
        stores = (store for store in self._kernel.stores if not store.is_private)
        for store, *each in zip(stores, *steps, strict=True):
            if not self._is_contiguous(store.index[0]):
                joined += each
                continue
            text = f"join_lanes({', '.join(emitter.value(x.value) for x in each)})"
            position = substitute(store.index, self._at(add(first, lane)))
            value = emitter.tile("v", text, store.value.dtype, lane)
            joined.append(replace(store, index=tuple(position), value=value))
        return joined
