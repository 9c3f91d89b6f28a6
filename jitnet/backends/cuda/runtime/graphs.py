"""Captures launches as a CUDA graph, in which those of one dependency level run concurrently.

The graph is linear, with programmatic dependent launch: a kernel may start as soon as the one
before it has, and only the first of a level waits for all earlier ones to end. Launches of a level
that differ only in their operands merge into one multi-tensor launch along `gridDim.y`.
"""

from __future__ import annotations

import array
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from jitnet.backends.cuda.runtime.driver import Handle, LaunchConfig
from jitnet.backends.cuda.runtime.memory import DeviceMemory
from jitnet.backends.protocol import ARENA

ZERO_SLOT = -1
"""The last slot of a run, which holds zero."""

_MAX_COPIES = 2**16 - 1

Argument: TypeAlias = tuple[int, int]
"""A slot, and an offset to add to its value."""


class KernelLaunch(NamedTuple):
    """A launch at concrete sizes."""

    code: Handle
    config: LaunchConfig
    arguments: list[Argument]
    scalar_args: tuple[int, ...]
    """The sizes among the arguments. They are passed by value, never through the table."""
    number: int
    level: int
    can_fail: bool


class CudaGraph:
    """A CUDA graph for one arena. Kernels read other addresses from a table on the device."""

    def __init__(self, memory: DeviceMemory, launches: Sequence[KernelLaunch], arena: int) -> None:
        self._memory, self.arena = memory, arena
        self._table = memory.allocate(8 * sum(len(launch.arguments) for launch in launches))
        self._entries: list[Argument] = []
        self._starts: dict[tuple[Argument, ...], int] = {}
        self._uploaded: list[int] = []
        self._graph = memory.driver.capture(lambda: self._start(launches))

    def _start(self, launches: Sequence[KernelLaunch]) -> None:
        for _, level in itertools.groupby(launches, lambda launch: launch.level):
            for n, merged in enumerate(_merge_equal(level)):
                columns = zip(*(launch.arguments for launch in merged), strict=True)
                words = [*map(self._word, columns), n == 0]
                config = merged[0].config._replace(copies=len(merged))
                self._memory.driver.launch(merged[0].code, config, words)

    def _word(self, column: tuple[Argument, ...]) -> int:
        """Encodes an argument of all copies: its value, or the address of its entries plus one."""
        slot, offset = column[0]
        if slot in (ARENA, ZERO_SLOT) and len(set(column)) == 1:
            return offset + self.arena * (slot == ARENA)
        if column not in self._starts:
            self._starts[column] = len(self._entries)
            self._entries += column
        return self._table.address + 8 * self._starts[column] + 1

    def replay(self, slots: list[int]) -> None:
        """Updates the table if `slots` have changed, and launches the graph."""
        if slots != self._uploaded:
            self._uploaded = []
            words = array.array("q", [slots[slot] + offset for slot, offset in self._entries])
            self._memory.upload(self._table.address, words.buffer_info()[0], 8 * len(words))
            self._uploaded = slots.copy()
        self._memory.driver.replay(self._graph)


def _merge_equal(level: Iterable[KernelLaunch]) -> Iterator[list[KernelLaunch]]:
    alike = defaultdict[Hashable, list[KernelLaunch]](list)
    for launch in level:
        alike[launch.code, launch.config, launch.scalar_args].append(launch)
    for group in alike.values():
        yield from (group[n : n + _MAX_COPIES] for n in range(0, len(group), _MAX_COPIES))
