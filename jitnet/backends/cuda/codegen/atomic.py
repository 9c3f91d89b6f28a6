"""The schedule for a scatter of integers, whose updates are applied atomically.

A thread loads several updates before it applies any, which hides their latency. A sum into a small
target is privatized: each block counts in shared memory, and adds its counts at the end.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.targets import Target
from jitnet.compiler.analysis.scatters import MAX_PRIVATE, is_atomic, is_scatter
from jitnet.compiler.ir.expr import TRUE, Const, Expr, Fold, Load, Reduce, Var, const, loads, walk
from jitnet.compiler.ir.kernel import Kernel, Store
from jitnet.compiler.symbolic import build, index, intervals
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import substitute

_THREADS, _UNROLL = 256, 4
_BLOCKS_PER_SM = 6  # that fit there with the largest private target
_MIN_PRIVATE_UPDATES = 8  # for each of a block's counts


def schedule(kernel: Kernel, target: Target) -> CudaEmitter | None:
    """Emits the kernel, if it is such a scatter. A thread loops over a ragged range by itself."""
    if not (is_scatter(kernel) and is_atomic(kernel)):
        return None
    axes = [axis for axis in kernel.axes if axis not in kernel.ragged]
    axes = coalescing.ending_in(coalescing.contiguous(loads(*kernel.roots), axes), axes)
    [store], count = kernel.stores, coalescing.vectors(axes)
    low, high = intervals.interval(store.index[0])
    if store.combine == "add" and low >= 0 and high < MAX_PRIVATE:
        share = max(_MIN_PRIVATE_UPDATES * int(high + 1), _THREADS * _UNROLL)
        if not isinstance(count, Const) or count.value > share:
            blocks = index.minimum(
                index.ceildiv(count, share), const(target.sm_count * _BLOCKS_PER_SM)
            )
            return _privatized(_Updates(kernel, axes, blocks, is_private=True), int(high + 1))
    emitter = _Updates(kernel, axes, index.ceildiv(count, _THREADS * _unroll(kernel)))
    emitter.apply(emitter.block)
    return emitter


def _unroll(kernel: Kernel) -> int:
    """The updates that a thread has in flight. Each takes registers for its loads."""
    return 1 if kernel.ragged else _UNROLL if len(loads(*kernel.roots)) <= 2 else _UNROLL // 2


def _changes(store: Store) -> Expr:
    """False if an extreme is sure to stay as it is. That plain load spares most atomics."""
    if store.combine == "add":
        return TRUE
    pair = build.load(store.target, store.index, store.mask), store.value
    return build.apply("lt", *(pair if store.combine == "maximum" else pair[::-1]))


def _outermost_loads(updates: Sequence[Sequence[Expr]]) -> list[Load]:
    roots = [part for update in updates for part in update]
    parts = walk(roots, lambda part: () if isinstance(part, Reduce | Fold) else part.args)
    return [part for part in parts if isinstance(part, Load)]


class _Updates(CudaEmitter):
    """Emits the updates of `kernel`, in tiles of a few for each thread."""

    def __init__(
        self, kernel: Kernel, axes: Sequence[Var], blocks: Expr, is_private: bool = False
    ) -> None:
        super().__init__(kernel, _THREADS, blocks)
        self._scatter, self._axes, self._is_private = kernel, axes, is_private
        self._count = coalescing.vectors(axes)
        self.tiles = index.ceildiv(self._count, _THREADS * _unroll(kernel))
        self.target = self.pointer(kernel.stores[0].target)

    def apply(self, tile: Expr) -> None:
        """Emits this thread's part of one tile."""
        unroll, last, updates = _unroll(self._scatter), sub(self._count, 1), list[list[Expr]]()
        with ExitStack() as nest:
            for n in range(unroll):
                number = add(mul(add(mul(tile, unroll), n), _THREADS), self.thread)
                values = self.position("i", self._axes, index.minimum(number, last))
                kernel = self._scatter.with_roots(substitute(self._scatter.roots, values))
                for var in kernel.ragged:
                    nest.enter_context(self.loop(var, self.function.fresh("k")))
                [store] = kernel.stores
                mask = build.all_of([store.mask, index.at_least(last, number), _changes(store)])
                updates.append([*store.index, store.value, mask])
            self.expect([part for update in updates for part in update] * 2)
            for load in sorted(_outermost_loads(updates), key=lambda load: load.weight):
                self.value(load)
            texts = [[*map(self.value, update)] for update in updates]  # checks run under any mask
            for (offset, value, _), (*_, mask) in zip(texts, updates, strict=True):
                with self.only_if(mask):
                    self.function.line(self._statement(offset, value))

    def _statement(self, offset: str, update: str) -> str:
        if self._is_private:
            return f"add_shared({offset}, {update})"
        return f"atomic_{self._scatter.stores[0].combine}(at({self.target}, {offset}), {update})"


def _privatized(emitter: _Updates, size: int) -> CudaEmitter:
    function, emitter.shared_bytes = emitter.function, 8 * size
    with function.block(f"for slot in range(thread, {2 * size}, THREADS)"):
        function.line("store_shared(slot, 0)")
    function.line("barrier()")
    tiles, blocks = emitter.value(emitter.tiles), emitter.value(emitter.blocks)
    with function.block(f"for number in range(block, {tiles}, {blocks})"):
        emitter.apply(emitter.bound("number", emitter.tiles))
    function.line("barrier()")
    with function.block(f"for slot in range(thread, {size}, THREADS)"):
        function.line("total = load_shared(2 * slot) | load_shared(2 * slot + 1) << 32")
        function.line(f"atomic_add(at({emitter.target}, slot), total)")
    return emitter
