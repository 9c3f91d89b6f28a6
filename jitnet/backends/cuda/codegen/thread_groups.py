"""Chooses how many threads reduce one row, and their layout in the block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.backends.codegen.vectorization import can_vectorize
from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.coalescing import is_gathered
from jitnet.backends.cuda.targets import WARP
from jitnet.compiler.analysis.loops import inner_loops, stride_hint, trip_count
from jitnet.compiler.ir.expr import Const, Fold, Load, Reduce, Var, While
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.powers import floor_power_of_two

_BLOCK, _LARGEST_BLOCK = 256, 1024
_ENOUGH = 1024  # threads per SM that hide the latency of memory
_STEPS = 4  # loads that each thread should have in flight
_SECTOR = 32  # bytes that the cache reads at once
_LONG = 1024  # row length from which even a short run (a group's channels) is vectorized
_LASTING = 256  # row length from which too few blocks cost more than a group reduction
_RAGGED = 16  # threads for a range that data bounds, whose long rows a pass has split

_MAX_STATES = 68  # registers for the states of a serial loop, in all of its lanes
_SHORTEST_RUN = 8  # the shortest unit-stride loop worth spreading over threads


class ThreadGroup(NamedTuple):
    """The `size` threads that share a row, in a block of `threads`."""

    size: int
    threads: int
    interleaved: bool = True
    """Whether adjacent threads have adjacent rows, rather than parts of the same row."""
    across: Var | None = None
    """The axis along which a thread takes `lanes` rows at once."""
    lanes: int = 1
    apart: int = 1
    """The distance between those rows. Where no vector is aligned, a warp's loads coalesce."""

    @property
    def runs_along(self) -> bool:
        """Whether a thread's lanes are free to vectorize along its row."""
        return not self.interleaved or (self.size > 1 and self.across is None)

    @property
    def spacing(self) -> int:
        """The difference in thread index between consecutive threads of a group."""
        return self.threads // self.size if self.interleaved else 1


def _block(threads: int, sm_count: int) -> int:
    """Smaller blocks spread a small kernel over more of the GPU."""
    return _BLOCK if threads >= sm_count * _BLOCK else _BLOCK // 2


def choose_group(kernel: Kernel, rows: Sequence[Var], sm_count: int) -> ThreadGroup:
    """Returns the group for each of `rows` that makes the accesses coalesce."""
    found, shares = coalescing.accesses(kernel), _shareable(kernel, rows)
    across = coalescing.contiguous(found, [axis for axis in rows if can_vectorize(kernel, axis)])
    count, by_rows = trip_count(rows), coalescing.traffic(found, across)
    runs = [var for loops in shares for var in loops if _is_run(var, loops, count, sm_count)]
    along, length = coalescing.contiguous(found, runs), max(map(trip_count, shares), default=1)
    is_along = (
        coalescing.traffic(found, along) > by_rows if along else _is_nearer(found, runs, rows)
    )
    if shares and (not rows or is_along):
        lanes = coalescing.width(found, along) if along else 1
        least = max(_threads_for(kernel, loops, lanes) for loops in shares)
        varies = not all(isinstance(var.extent, Const) for var in runs)
        least = max(least, _BLOCK) if varies and count < sm_count else least
        return _contiguous_group(count, length // lanes, least, sm_count)
    short = coalescing.contiguous(found, [var for loops in shares for var in loops])
    if length >= _LONG and coalescing.traffic(found, short) > by_rows:
        return _interleaved(count, length, coalescing.vector_bytes(found, short), sm_count)
    folds = (len(loop.states) for loop in inner_loops(kernel) if isinstance(loop, Fold))
    states = max([len(kernel.stores) if kernel.sequential else 0, *folds])
    has_few_rows = 2 * count < sm_count * _ENOUGH
    diverges = any(isinstance(loop, While) for loop in inner_loops(kernel))
    if across is None or diverges or (states and (has_few_rows or is_gathered(found, across))):
        lanes = 1
    else:
        lanes = coalescing.width(found, across, ragged=len(kernel.axes) == 1 and not shares)
        lanes = min(lanes, floor_power_of_two(_MAX_STATES // max(states, 1)))
    vector = coalescing.vector_bytes(found, across)
    group = _interleaved(-(-count // lanes), length, vector, sm_count)
    is_map = not (inner_loops(kernel) or kernel.sequential)
    if is_map and across and group.size == lanes == 1 and count >= OPTIONS.min_streamed:
        lanes = coalescing.width(found, across, ragged=True)
        if isinstance(across.extent, Const) and across.extent.value >= 4 * lanes * WARP:
            return group._replace(across=across, lanes=lanes, apart=WARP)
        lanes = 1
    return group._replace(across=across, lanes=lanes)


def _is_run(var: Var, loops: Sequence[Var], rows: int, sm_count: int) -> bool:
    """Whether threads may spread along `var`. Many small windows are better off with one each."""
    length = trip_count([var])
    is_window = len(loops) > 1 and length < 2 * _SHORTEST_RUN and length % _SHORTEST_RUN
    return length >= _SHORTEST_RUN and not (is_window and rows >= sm_count * _ENOUGH)


def _is_nearer(found: Sequence[Load], runs: Sequence[Var], rows: Sequence[Var]) -> bool:
    """Whether the largest access steps by little along one of `runs`, and far along all `rows`,
    as under a short inner loop."""
    if not runs:
        return False
    [offset], size = (largest := max(found, key=coalescing.bytes_of)).index, largest.dtype.itemsize
    along, across = (
        min((stride_hint(offset, x) * size for x in own if x in offset.free), default=0)
        for own in (runs, rows)
    )
    return 0 < along <= 2 * _SECTOR and 8 * along <= across


def _interleaved(rows: int, steps: int, vector: int, sm_count: int) -> ThreadGroup:
    """A group for rows that lie `vector` bytes apart. A block's rows fill at least a sector."""
    together = max(_SECTOR // vector, 1)
    most = max(WARP, min(steps // (2 * _STEPS), 2 * _BLOCK // together))
    size = floor_power_of_two(min(sm_count * _ENOUGH // rows, steps // _STEPS, most))
    if size == 2 and steps >= _LASTING:
        size = 4
    if size <= 2:
        return ThreadGroup(1, _block(rows, sm_count))
    return ThreadGroup(size, max(_BLOCK, size * together) if size > WARP else _BLOCK)


def _shareable(kernel: Kernel, rows: Sequence[Var]) -> list[Sequence[Var]]:
    """The loop nests that a row's threads could divide among them."""
    if kernel.sequential or any(store.combine for store in kernel.stores):
        return []
    outside = {*rows, *kernel.counters}
    reductions = [x for x in inner_loops(kernel) if isinstance(x, Reduce) and x.free <= outside]
    rest = [axis for axis in kernel.axes if axis not in rows]
    return [*(reduction.over for reduction in reductions), *([rest] if rest else [])]


def _threads_for(kernel: Kernel, loops: Sequence[Var], lanes: int) -> int:
    """The threads that should share `loops`: one for each vector if that runs a loop of its own."""
    vectors = trip_count(loops) // lanes
    threads = -(-vectors // _STEPS)
    if any(var.extent.reads for var in loops):
        threads = min(threads, _RAGGED)
    elif loops[0] in kernel.axes and any(x.free & {*loops} for x in inner_loops(kernel)):
        threads = max(threads, min(vectors, _BLOCK))
    return floor_power_of_two(2 * threads - 1)


def _contiguous_group(rows: int, steps: int, least: int, sm_count: int) -> ThreadGroup:
    """A group of at `least` that many adjacent threads, for rows of `steps` vectors."""
    filling = min(sm_count * _ENOUGH // rows, steps)
    size = max(least, floor_power_of_two(filling), floor_power_of_two(min(steps, _SHORTEST_RUN)))
    size = min(size, _LARGEST_BLOCK)
    return ThreadGroup(size, max(size, _block(rows * size, sm_count)), interleaved=False)
