"""The memory planner: when each inner buffer is alive, and where in the arena it lies."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence

from jitnet.compiler.constants import ALIGNMENT
from jitnet.compiler.ir.graph import Node, Temporary
from jitnet.compiler.ir.kernel import Launch, Step

Lifetime = tuple[int, int]
"""The first and the last moment that needs a buffer. The launches of a wave share one."""

_MOST_NEIGHBOURS = 256  # a buffer that meets more than this gets memory of its own


def lifetimes(steps: Sequence[Step], joiners: Collection[Launch]) -> dict[Node, Lifetime]:
    """The lifetime of every node that `steps` touch. `joiners` run beside the launch before."""
    spans: dict[Node, Lifetime] = {}
    pairs: list[tuple[Node, Node]] = []

    def touch(node: Node, first: int, last: int) -> None:
        start, stop = spans.get(node, (first, last))
        spans[node] = min(start, first), max(stop, last)

    def visit(steps: Sequence[Step], now: int) -> tuple[int, set[Node]]:
        touched: set[Node] = set()
        for step in steps:
            start = now = now - (step in joiners)
            if isinstance(step, Launch):
                used = list(step.operands)
            else:
                loop = step.loop
                now, inner = visit(step.steps, now)
                pairs.extend(zip(loop.carried, loop.yields, strict=True))
                outer = (node for node in inner if node.scope is not loop.body)
                used = [node for node in outer if not isinstance(node, Temporary)]
                used += [*loop.carried, *loop.yields]
                used += [node for node in (loop.count, loop.condition) if isinstance(node, Node)]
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
    """Each buffer's offset, and the arena's size.

    Filling from both ends keeps the free room in one piece, and from one end fills more holes.
    """
    sizes = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes]
    offsets, total = min((_filled(sizes, met, ends) for ends in (1, 2)), key=lambda way: way[1])
    for buffer in (b for b, others in enumerate(met) if others is None):
        offsets[buffer], total = total, total + sizes[buffer]
    return offsets, total


def _filled(sizes: list[int], met: Sequence[list[int] | None], ends: int) -> tuple[list[int], int]:
    """Places the buffers that share: the largest first, each as near to an end as it fits."""
    bottom, top, total = dict[int, int](), dict[int, int](), 0
    for buffer in sorted(range(len(sizes)), key=lambda b: -sizes[b]):
        if (others := met[buffer]) is None:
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


def suits(rooms: Sequence[int], needs: Sequence[int]) -> bool:
    """Whether buffers that were given `rooms` bytes hold `needs`, with little to spare."""
    return all(need <= room <= need + need // 6 for room, need in zip(rooms, needs, strict=True))
