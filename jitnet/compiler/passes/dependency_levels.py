"""Sorting launches into waves. Those of one wave need nothing of each other, and run together."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from jitnet.compiler.ir.expr import Const
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.ir.kernel import HostLoop, Launch, Step
from jitnet.compiler.passes.horizontal_fusion import merged
from jitnet.compiler.symbolic.polynomials import product

_OPEN = 4  # the last waves, which a launch may still join
_ROOM = 1 << 26  # bytes of inner buffers that those who join a wave may write
_UNKNOWN = _ROOM // 4  # what a buffer of a symbolic size counts as


@dataclass
class _Wave:
    room: int
    launches: list[Launch] = field(default_factory=list)


def in_waves(
    steps: Sequence[Step], results: Collection[Node]
) -> tuple[tuple[Step, ...], set[Launch]]:
    """`steps` wave by wave, and the launches that are in the same wave as the one before them."""
    joiners: set[Launch] = set()

    def arranged(steps: Sequence[Step]) -> Iterator[Step]:
        for _, group in itertools.groupby(steps, type):  # nothing moves past a loop
            run = list(group)
            yield from (
                HostLoop(x.loop, (*arranged(x.steps),)) for x in run if isinstance(x, HostLoop)
            )
            for wave in _waves((x for x in run if isinstance(x, Launch)), results):
                joiners.update((distinct := merged(wave))[1:])
                yield from distinct

    return tuple(arranged(steps)), joiners


def _waves(launches: Iterable[Launch], results: Collection[Node]) -> list[list[Launch]]:
    """Each launch joins the first wave that it can. Limits keep the arena from growing much."""
    waves: list[_Wave] = []
    last_write, last_use = dict[Node, int](), dict[Node, int]()
    for launch in launches:
        written = {launch.operands[store.target.serial] for store in launch.kernel.stores}
        awaited = [(last_use if x in written else last_write).get(x, -1) for x in launch.operands]
        size = sum(_bytes(node) for node in written if node not in results)
        first = max(max(awaited) + 1, len(waves) - _OPEN)
        number = next((n for n in range(first, len(waves)) if size <= waves[n].room), len(waves))
        if number == len(waves):
            waves.append(_Wave(_ROOM + size))
        waves[number].room -= size
        waves[number].launches.append(launch)
        last_write |= dict.fromkeys(written, number)
        last_use |= {node: max(number, last_use.get(node, 0)) for node in launch.operands}
    return [wave.launches for wave in waves]


def _bytes(node: Node) -> int:
    length = product(node.shape)
    return int(length.value) * node.dtype.itemsize if isinstance(length, Const) else _UNKNOWN
