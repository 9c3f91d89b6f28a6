"""Sorts launches into dependency levels. Those of one level are independent, and may overlap.

    a = f(x); b = g(a); c = h(x)    ->    a = f(x), c = h(x); b = g(a)

A launch stays behind every launch that writes what it uses, or uses what it writes.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from jitnet.compiler.ir.expr import Const
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Launch, Step, Steps, launches
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic.polynomials import product

_OPEN_LEVELS = 4  # the last ones, which a launch may still join
_TINY = 256  # bytes of intermediates that may live for the whole plan
_SYMBOLIC_BYTES = 1 << 24  # what a buffer of a symbolic size counts as


@dataclass
class _Level:
    free_bytes: int
    launches: list[Launch] = field(default_factory=list)


def schedule_levels(steps: Steps, outputs: Collection[Node]) -> Steps:
    """Reorders `steps` level by level, and sets `Launch.is_concurrent`."""
    found: list[Step] = []
    for is_loop, run in itertools.groupby(steps, lambda step: isinstance(step, HostLoop)):
        if is_loop:  # nothing moves past it
            loops = (x for x in run if isinstance(x, HostLoop))
            found += (HostLoop(x.loop, tuple(schedule_levels(x.steps, outputs))) for x in loops)
        else:
            for first, *others in _levels(launches(list(run)), outputs):
                found += first, *(replace(launch, is_concurrent=True) for launch in others)
    return found


def _levels(run: Iterable[Launch], outputs: Collection[Node]) -> list[list[Launch]]:
    """Each launch joins the first level that it can. The limits keep the arena from growing."""
    levels: list[_Level] = []
    last_write, last_use = dict[Node, int](), dict[Node, int]()
    twins: dict[Kernel, int] = {}
    for launch in run:
        written = {launch.operands[store.target.serial] for store in launch.kernel.stores}
        awaited = [(last_use if x in written else last_write).get(x, -1) for x in launch.operands]
        size = sum(_bytes(node) for node in written if node not in outputs)
        allowed = [*range(max(max(awaited) + 1, len(levels) - _OPEN_LEVELS), len(levels))]
        if size <= _TINY and (twin := twins.get(launch.kernel, -1)) > max(awaited):
            allowed.insert(0, twin)  # however far back, since the two become one launch
        number = next((n for n in allowed if size <= levels[n].free_bytes), len(levels))
        if number == len(levels):
            levels.append(_Level(OPTIONS.level_bytes + size))
        levels[number].free_bytes -= size
        twins[launch.kernel] = number
        levels[number].launches.append(launch)
        last_write |= dict.fromkeys(written, number)
        last_use |= {node: max(number, last_use.get(node, 0)) for node in launch.operands}
    return [level.launches for level in levels]


def _bytes(node: Node) -> int:
    length = product(node.shape)
    return int(length.value) * node.dtype.itemsize if isinstance(length, Const) else _SYMBOLIC_BYTES
