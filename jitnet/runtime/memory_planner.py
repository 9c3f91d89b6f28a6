"""Buffer assignment: places a plan's intermediate buffers in the arena, by their lifetimes."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from operator import itemgetter

from jitnet.utils.memory import ALIGNMENT

Lifetime = tuple[int, int]
"""The first and last time step that use a buffer. One dependency level is one time step."""
Span = tuple[int, int]
"""Where a buffer starts and ends, in bytes from one end of the arena."""

_MAX_DEGREE = 256  # a buffer that overlaps more others than this gets memory of its own
_SMALL_ARENA = 1 << 20  # bytes; a second packing could save too few to be worth its time


def interference(spans: Sequence[Lifetime]) -> list[list[int] | None]:
    """The interference graph: each buffer's overlapping buffers, or None if it shares no memory."""
    found: list[list[int] | None] = [[] for _ in spans]
    alive: list[tuple[int, int]] = []
    for buffer in sorted(range(len(spans)), key=spans.__getitem__):
        first, last = spans[buffer]
        while alive and alive[0][0] < first:
            heapq.heappop(alive)
        if len(alive) >= _MAX_DEGREE:
            found[buffer] = None
            continue
        found[buffer] = [other for _, other in alive]
        for _, other in alive:
            edges = found[other]
            assert edges is not None
            edges.append(buffer)
        heapq.heappush(alive, (last, buffer))
    return found


def assign_offsets(
    sizes: Sequence[int], graph: Sequence[list[int] | None]
) -> tuple[list[int], int]:
    """Returns each buffer's offset, and the arena's size.

    It takes the better of two greedy packings. Filling from both ends keeps the free space in one
    piece, and filling from one end reuses more holes.
    """
    sizes = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes]
    offsets, total = _pack(sizes, graph, 1)
    if total > _SMALL_ARENA:
        offsets, total = min((offsets, total), _pack(sizes, graph, 2), key=itemgetter(1))
    for buffer in (b for b, others in enumerate(graph) if others is None):
        offsets[buffer], total = total, total + sizes[buffer]
    return offsets, total


def _pack(sizes: list[int], graph: Sequence[list[int] | None], ends: int) -> tuple[list[int], int]:
    """Places the buffers that may share memory, largest first, as near to an end as each fits."""
    bottom, top, total = dict[int, Span](), dict[int, Span](), 0
    for buffer in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        if (others := graph[buffer]) is None:
            continue
        size, choices = sizes[buffer], []
        low, high = ([*filter(None, map(side.get, others))] for side in (bottom, top))
        for side, near, far in ((bottom, low, high), (top, high, low))[:ends]:
            start, facing = _first_fit(size, near), max((end for _, end in far), default=0)
            choices.append((max(total, start + size + facing), start, side))
        total, start, side = min(choices, key=itemgetter(0, 1))
        side[buffer] = start, start + size
    offsets = {x: start for x, (start, _) in bottom.items()}
    offsets |= {x: total - end for x, (_, end) in top.items()}
    return [offsets.get(buffer, 0) for buffer in range(len(sizes))], total


def _first_fit(size: int, taken: list[Span]) -> int:
    """The least offset at which `size` bytes overlap none of `taken`."""
    free = 0
    for start, end in sorted(taken):
        if free + size <= start:
            break
        if end > free:
            free = end
    return free


def suits(capacities: Sequence[int], needs: Sequence[int]) -> bool:
    """Whether buffers of `capacities` bytes hold `needs`, with little to spare."""
    return all(n <= size <= n + n // 6 for size, n in zip(capacities, needs, strict=True))
