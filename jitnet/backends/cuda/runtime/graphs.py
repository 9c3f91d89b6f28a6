"""Launches as one CUDA graph, in which those of a wave run side by side.

The graph is a chain. A kernel may start as soon as the one before it has, and only the first of a
wave waits for all earlier ones to end. Launches of a wave that differ in their operands alone are
one launch, over copies of their grid.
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
WAITS = True
"""A kernel's last argument, if it must wait for the kernels before it."""

_MAX_COPIES = 2**16 - 1

Argument: TypeAlias = tuple[int, int]
"""A slot, and what is added to it."""


class KernelLaunch(NamedTuple):
    """A kernel at definite sizes."""

    code: Handle
    shape: LaunchConfig
    arguments: list[Argument]
    scalar_args: tuple[int, ...]
    """The sizes among the arguments, which a kernel cannot look up."""
    number: int
    level: int
    can_fail: bool


class CudaGraph:
    """A graph for one arena. What else may move, its kernels look up in a table."""

    def __init__(self, memory: DeviceMemory, launches: Sequence[KernelLaunch], arena: int) -> None:
        self._memory, self.arena = memory, arena
        self._table = memory.block(8 * sum(len(launch.arguments) for launch in launches))
        self._entries: list[Argument] = []
        self._starts: dict[tuple[Argument, ...], int] = {}
        self._uploaded: list[int] = []
        self._graph = memory.driver.capture(lambda: self._start(launches))

    def _start(self, launches: Sequence[KernelLaunch]) -> None:
        for _, level in itertools.groupby(launches, lambda launch: launch.level):
            for n, merged in enumerate(_merge_equal(level)):
                columns = zip(*(launch.arguments for launch in merged), strict=True)
                words = [*map(self._word, columns), n == 0]
                shape = merged[0].shape._replace(copies=len(merged))
                self._memory.driver.launch(merged[0].code, shape, words)

    def _word(self, column: tuple[Argument, ...]) -> int:
        """What stands for an argument of all copies: itself, or its place in the table plus one."""
        slot, offset = column[0]
        if slot in (ARENA, ZERO_SLOT) and len(set(column)) == 1:
            return offset + self.arena * (slot == ARENA)
        if column not in self._starts:
            self._starts[column] = len(self._entries)
            self._entries += column
        return self._table.address + 8 * self._starts[column] + 1

    def replay(self, slots: list[int]) -> None:
        """Starts the graph."""
        if slots != self._uploaded:
            self._uploaded = []
            words = array.array("q", [slots[slot] + offset for slot, offset in self._entries])
            self._memory.upload(self._table.address, words.buffer_info()[0], 8 * len(words))
            self._uploaded = slots.copy()
        self._memory.driver.replay(self._graph)


def _merge_equal(level: Iterable[KernelLaunch]) -> Iterator[list[KernelLaunch]]:
    alike = defaultdict[Hashable, list[KernelLaunch]](list)
    for launch in level:
        alike[launch.code, launch.shape, launch.scalar_args].append(launch)
    for group in alike.values():
        yield from (group[n : n + _MAX_COPIES] for n in range(0, len(group), _MAX_COPIES))
