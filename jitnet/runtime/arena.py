"""The memory planner: when each inner buffer is alive, and where in the arena it lies."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from jitnet.compiler.constants import ALIGNMENT
from jitnet.compiler.nodes import Node
from jitnet.compiler.program import Launch, Step

Lifetime = tuple[int, int]
"""The first and the last launch that needs a buffer."""

_MOST_NEIGHBOURS = 256  # a buffer that meets more than this gets memory of its own


def lifetimes(steps: Sequence[Step]) -> dict[Node, Lifetime]:
    """The lifetime of every node that `steps` touch."""
    spans: dict[Node, Lifetime] = {}
    pairs: list[tuple[Node, Node]] = []

    def touch(node: Node, first: int, last: int) -> None:
        start, stop = spans.get(node, (first, last))
        spans[node] = min(start, first), max(stop, last)

    def visit(steps: Sequence[Step], now: int) -> tuple[int, set[Node]]:
        touched: set[Node] = set()
        for step in steps:
            start = now
            if isinstance(step, Launch):
                used = list(step.operands)
            else:
                loop = step.loop
                now, inner = visit(step.steps, now)
                pairs.extend(zip(loop.carried, loop.following, strict=True))
                used = [node for node in inner if node.scope is not loop.body]
                used += [*loop.carried, *loop.following]
                used += [node for node in (loop.count, loop.proceed) if isinstance(node, Node)]
            for node in used:
                touch(node, start, now)
            touched.update(used)
            now += 1
        return now, touched

    visit(steps, 0)
    for state, following in reversed(pairs):  # they trade places, so both must outlast either
        touch(following, *spans[state])
        touch(state, *spans[following])
    return spans


def neighbours(spans: Sequence[Lifetime]) -> list[list[int] | None]:
    """For each buffer, those alive at the same time; None where it is to share with none."""
    found: list[list[int] | None] = [[] for _ in spans]
    alive: list[tuple[int, int]] = []
    for buffer in sorted(range(len(spans)), key=spans.__getitem__):
        first, last = spans[buffer]
        while alive and alive[0][0] < first:
            heapq.heappop(alive)
        if len(alive) >= _MOST_NEIGHBOURS:
            found[buffer] = None
            continue
        found[buffer] = [other for _, other in alive]
        for _, other in alive:
            met = found[other]
            assert met is not None
            met.append(buffer)
        heapq.heappush(alive, (last, buffer))
    return found


def place(sizes: Sequence[int], met: Sequence[list[int] | None]) -> tuple[list[int], int]:
    """Each buffer's offset, and the arena's size: the largest first, each as low as it fits."""
    sizes = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes]
    offsets, total = [-1] * len(sizes), 0
    for buffer in sorted(range(len(sizes)), key=lambda b: (met[b] is None, -sizes[b])):
        others = met[buffer]
        start = total if others is None else 0
        for offset, size in sorted((offsets[b], sizes[b]) for b in others or () if offsets[b] >= 0):
            if start + sizes[buffer] <= offset:
                break
            start = max(start, offset + size)
        offsets[buffer], total = start, max(total, start + sizes[buffer])
    return offsets, total


def suits(rooms: Sequence[int], needs: Sequence[int]) -> bool:
    """Whether buffers that were given `rooms` bytes hold `needs`, with little to spare."""
    return all(need <= room <= need + need // 6 for room, need in zip(rooms, needs, strict=True))
