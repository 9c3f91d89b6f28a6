"""Common-subexpression elimination on flat launches, for the temporaries that passes have added.

    t = pack(x); y = f(t); u = pack(x); z = g(u)    ->    t = pack(x); y = f(t); z = g(t)

Passes rewrite one launch at a time, so each packs, sorts or summarizes its operands anew.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace

from jitnet.compiler.ir.graph import Node, Temporary
from jitnet.compiler.ir.kernel import HostLoop, Launch, Step, Steps, launches

_MAX_DISTANCE = 48  # launches; a buffer that lived longer would raise the peak of memory


def merge_duplicate_launches(steps: Steps) -> Steps:
    """Drops each launch that fills its temporaries as a recent one has."""
    writers = Counter(node for launch in launches(steps) for node in {*_written(launch)})
    writers.update(_used_by_loops(steps))
    aliases: dict[Node, Node] = {}

    def merged(steps: Steps) -> Iterator[Step]:
        recent: dict[Hashable, tuple[int, list[Node]]] = {}
        versions: dict[Node, int] = {}
        for number, step in enumerate(steps):
            if isinstance(step, HostLoop):
                recent.clear()
                yield replace(step, steps=tuple(merged(step.steps)))
                continue
            step = replace(step, operands=tuple(aliases.get(x, x) for x in step.operands))
            written = _written(step)
            if all(isinstance(x, Temporary) and writers[x] == 1 for x in written):
                operands = (
                    x.shape if x in written else (x, versions.get(x)) for x in step.operands
                )
                key = step.kernel, step.counters, *operands
                if key in recent and number - recent[key][0] <= _MAX_DISTANCE:
                    aliases.update(zip(written, recent[key][1], strict=True))
                    continue
                recent[key] = number, written
            versions.update(dict.fromkeys(written, number))
            yield step

    return list(merged(steps))


def _written(launch: Launch) -> list[Node]:
    return [launch.operands[store.target.serial] for store in launch.kernel.stores]


def _used_by_loops(steps: Steps) -> Iterator[Node]:
    """The buffers that host loops themselves read or swap."""
    for step in steps:
        if isinstance(step, HostLoop):
            yield from (*step.loop.sources, *step.loop.carried, *step.sizes.values())
            yield from _used_by_loops(step.steps)
