"""Buffer assignment: places a plan's intermediate buffers in the arena, by their lifetimes."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from jitnet.utils.memory import ALIGNMENT

Lifetime = tuple[int, int]
"""The first and last time step that use a buffer. One dependency level is one time step."""

_MAX_DEGREE = 256  # a buffer that overlaps more others than this gets memory of its own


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
    offsets, total = min((_pack(sizes, graph, ends) for ends in (1, 2)), key=lambda x: x[1])
    for buffer in (b for b, others in enumerate(graph) if others is None):
        offsets[buffer], total = total, total + sizes[buffer]
    return offsets, total


def _pack(sizes: list[int], graph: Sequence[list[int] | None], ends: int) -> tuple[list[int], int]:
    """Places the buffers that may share memory, largest first, as near to an end as each fits."""
    bottom, top, total = dict[int, int](), dict[int, int](), 0
    for buffer in sorted(range(len(sizes)), key=lambda b: -sizes[b]):
        if (others := graph[buffer]) is None:
            continue
        choices = []
        for near, far in ((bottom, top), (top, bottom))[:ends]:
            start = 0
            for offset, size in sorted((near[b], sizes[b]) for b in others if b in near):
                if start + sizes[buffer] <= offset:
                    break
                start = max(start, offset + size)
            facing = max((far[b] + sizes[b] for b in others if b in far), default=0)
            choices.append((max(total, start + sizes[buffer] + facing), start, near))
        total, start, near = min(choices, key=lambda choice: choice[:2])
        near[buffer] = start
    bottom |= {buffer: total - start - sizes[buffer] for buffer, start in top.items()}
    return [bottom.get(buffer, 0) for buffer in range(len(sizes))], total


def suits(capacities: Sequence[int], needs: Sequence[int]) -> bool:
    """Whether buffers of `capacities` bytes hold `needs`, with little to spare."""
    return all(n <= size <= n + n // 6 for size, n in zip(capacities, needs, strict=True))
