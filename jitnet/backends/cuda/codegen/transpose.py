"""The schedule for a pointwise kernel that loads along one axis and stores along another.

A block takes a tile of those two. It loads the tile into shared memory with its threads along the
first, and then runs the kernel's formula with its threads along the second, so both coalesce.
"""

from __future__ import annotations

from collections.abc import Sequence, Set

from jitnet.backends.codegen.vectorization import can_vectorize
from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.codegen.gemm.shared_tiles import TileRange
from jitnet.compiler.analysis.loops import inner_loops, is_recurrent, stride_hint, trip_count
from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import ONE, Expr, Load, Var, const, loads, walk
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic import index
from jitnet.compiler.symbolic.polynomials import add, mul, stride, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_THREADS, _ELEMENTS = 256, 4096  # of a block
_SIDE, _SHORTEST = 64, 16  # of a tile
_FAR = 8  # elements between the loads of adjacent threads, from which the cache no longer hides it
_MAX_TILES = 2
_WORD = 4  # bytes of shared memory for an element


def schedule(kernel: Kernel) -> CudaEmitter | None:
    """Emits the kernel, or returns None unless it is a large transpose."""
    is_plain = not (kernel.sequential or inner_loops(kernel) or is_recurrent(kernel))
    if not is_plain or any(store.combine for store in kernel.stores):
        return None
    stored = coalescing.contiguous(coalescing.accesses(kernel)[: len(kernel.stores)], kernel.axes)
    if stored is None or trip_count(kernel.axes) < OPTIONS.min_shared_transpose:
        return None
    strided = [x for x in loads(*kernel.roots) if _is_strided(x, stored)]
    if (read := coalescing.contiguous(strided, kernel.axes)) is None:
        return None
    streamed = {x for x in strided if stride(x.index[0], read) is ONE and x.free >= {*kernel.axes}}
    staged = [*streamed] if len(streamed) == 1 else _combined(kernel, streamed, stored)
    is_long = trip_count([stored]) > _SHORTEST and trip_count([read]) >= _FAR
    if not (is_long and 0 < len(staged) <= _MAX_TILES):
        return None
    return _TransposeEmitter(kernel, staged, read, stored)


def _combined(kernel: Kernel, streamed: Set[Expr], stored: Var) -> list[Expr]:
    """The largest values that read some of `streamed`, and nothing else along `stored`."""

    def is_staged(part: Expr) -> bool:
        own = {x for x in loads(part) if stored in x.free}
        return bool(own) and own <= streamed and _fits(part)

    found = walk(kernel.roots, lambda part: () if is_staged(part) else part.args)
    return [*filter(is_staged, found)]


def _fits(value: Expr) -> bool:
    return value.dtype.itemsize <= _WORD and value.dtype != BOOL


def _is_strided(load: Load, along: Var) -> bool:
    is_direct = not any(part.reads for part in load.args)
    return _fits(load) and is_direct and _FAR <= stride_hint(load.index[0], along) < float("inf")


def _covering(var: Var) -> int:
    """The shortest side of a tile that covers `var`."""
    return max(1 << (trip_count([var]) - 1).bit_length(), _SHORTEST)


class _TransposeEmitter(CudaEmitter):
    def __init__(self, kernel: Kernel, staged: Sequence[Expr], read: Var, stored: Var) -> None:
        columns = min(_ELEMENTS // min(_covering(read), _SIDE), _covering(stored))
        rows = _ELEMENTS // columns
        others = coalescing.ending_in(read, [axis for axis in kernel.axes if axis is not stored])
        down = index.ceildiv(coalescing.vectors(others), rows)
        across = index.ceildiv(stored.extent, columns)
        super().__init__(kernel, _THREADS, mul(down, across))
        order = 1 if trip_count([stored]) <= trip_count([read]) else -1
        row, column = index.unravel(self.block, [down, across][::order])[::order]
        reading = TileRange(others, mul(self.named("tile", row, down), rows), rows)
        storing = TileRange([stored], mul(self.named("tile", column, across), columns), columns)
        pitch = rows + 1  # odd, against bank conflicts
        self.shared_bytes = len(staged) * columns * pitch * _WORD
        starts = {load: n * columns * pitch for n, load in enumerate(staged)}

        lanes = coalescing.aligned_width(loads(*staged), read)
        values, line, place = self._share(storing, reading, lanes)
        self.expect(tiles := substitute(staged, values))
        for start, tile in zip(starts.values(), [*map(self.value, tiles)], strict=True):
            self.function.line(f"stage({self.value(add(mul(line, pitch), place, start))}, {tile})")
        self.function.line("barrier()")

        written = coalescing.accesses(kernel)[: len(kernel.stores)]
        lanes = coalescing.aligned_width(written, stored) if can_vectorize(kernel, stored) else 1
        values, line, place = self._share(reading, storing, lanes, is_last=True)
        done = dict[Expr, Expr]()
        for load, start in starts.items():
            slot = add(mul(place, pitch), line, start)
            text = f"unstage({self.value(slot)}, {self.value(const(0, load.dtype))})"
            done[load] = self.tile("v", text, load.dtype, add(*values.values()))
        self.store_all(kernel.with_roots(rewrite(kernel.roots, done=done)).stores, values)

    def _share(
        self, lines: TileRange, along: TileRange, lanes: int, is_last: bool = False
    ) -> tuple[dict[Expr, Expr], Expr, Expr]:
        """The thread's elements of the tile: a vector `along` it in each of a few `lines`.

        Returns the loops' values, the lines, and the vector's place in a line. Past the edges,
        the last line repeats. So does the last vector, unless the thread `is_last` and may exit.
        """
        width = along.size // lanes
        line, chunk = index.unravel(self.thread, [const(_THREADS // width), const(width)])
        line = add(mul(self.row(lines.size * width // _THREADS), _THREADS // width), line)
        first = index.floordiv(along.first, const(lanes))
        number, count = add(first, chunk), coalescing.vectors(along.loops, lanes)
        if is_last:
            self.exit_unless_below(number, count)
        else:
            number = index.minimum(number, sub(count, 1))
        own = index.minimum(add(lines.first, line), sub(coalescing.vectors(lines.loops), 1))
        values = self.position("j", along.loops, number, lanes)
        values |= self.position("i", lines.loops, own)
        vector = self.function.lanes(values[along.loops[-1]].free)
        place = add(mul(chunk, lanes), vector.var if vector else 0)
        return values, sub(own, lines.first) if is_last else line, place
