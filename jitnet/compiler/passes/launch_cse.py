"""Common-subexpression elimination on flat launches, for the temporaries that passes have added.

    t = pack(x); y = f(t); u = pack(x); z = g(u)    ->    t = pack(x); y = f(t); z = g(t)

Passes rewrite one launch at a time, so each packs, sorts or summarizes its operands anew.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from jitnet.compiler.analysis.loops import asserts_in
from jitnet.compiler.ir.expr import Expr
from jitnet.compiler.ir.graph import Node, Temporary
from jitnet.compiler.ir.kernel import HostLoop, Launch, Step, Steps, launches
from jitnet.compiler.passes.hoist_checks import without_asserts

_MAX_DISTANCE = 48  # launches; a buffer that lived longer would raise the peak of memory


class _Filled(NamedTuple):
    number: int
    nodes: list[Node]
    checks: set[Expr]


def merge_duplicate_launches(steps: Steps) -> Steps:
    """Drops each launch that fills its temporaries as a recent one has."""
    writers = Counter(node for launch in launches(steps) for node in {*_written(launch)})
    writers.update(_used_by_loops(steps))
    aliases: dict[Node, Node] = {}

    def merged(steps: Steps) -> Iterator[Step]:
        recent: dict[Hashable, _Filled] = {}
        versions: dict[Node, int] = {}
        kept = 0
        for step in steps:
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
                checks = {check.holds for check in asserts_in(step.kernel)}
                key = (
                    without_asserts(step.kernel) if checks else step.kernel,
                    step.counters,
                    *operands,
                )
                if (earlier := recent.get(key)) and kept - earlier.number <= _MAX_DISTANCE:
                    aliases.update(zip(written, earlier.nodes, strict=True))
                    if checks <= earlier.checks:  # or else it runs only for those
                        continue
                else:
                    recent[key] = _Filled(kept, written, checks)
            versions.update(dict.fromkeys(written, kept := kept + 1))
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
