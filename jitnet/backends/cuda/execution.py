"""Running a script on a GPU. Launches that keep coming back are replayed as one graph."""

from __future__ import annotations

import array
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jitnet.backends import interruption
from jitnet.backends.cuda.arrays import DeviceArray
from jitnet.backends.cuda.driver import Handle, Shape
from jitnet.backends.cuda.memory import Block, Memory
from jitnet.backends.cuda.targets import VECTOR
from jitnet.backends.protocol import ARENA, Address, Call, Rounds, Routine, Script, Steps
from jitnet.compiler.dtypes import Array
from jitnet.compiler.ir import Expr
from jitnet.compiler.sizes import Sizes
from jitnet.errors import ShapeError

_ZERO = -1  # the last slot of a run, which holds zero
_RUNS_BEFORE_RECORDING = 2
_LONG_REST = 200  # launches
_MOST_BLOCKS = 2**31 - 1


@dataclass(frozen=True, eq=False)
class CudaRoutine(Routine):
    """A routine, with what the host works out for it."""

    blocks: Expr
    threads: int
    shared_bytes: int


class _Launch(NamedTuple):
    code: Handle
    shape: Shape
    arguments: list[tuple[int, int]]
    """For each: a slot, and what is added to it."""
    number: int
    can_fail: bool


class _Stretch:
    """Launches that follow each other with no decision between them."""

    def __init__(self, memory: Memory, launches: list[_Launch]) -> None:
        self._memory, self._driver, self._launches = memory, memory.driver, launches
        self._can_fail = any(launch.can_fail for launch in launches)
        self._runs = 0
        self._graph: tuple[int, Handle, Block] | None = None
        """The arena that it was recorded for, the graph, and its table of slots."""
        self._uploaded: list[int] = []

    def run(self, slots: list[int], timings: Array | None) -> int:
        self._runs += 1
        if timings is not None:
            self._time(slots, timings)
        elif self._runs > _RUNS_BEFORE_RECORDING and len(self._launches) > 1:
            self._replay(slots)
        else:
            self._start(self._launches, slots)
        if self._can_fail:
            self._driver.note()
        return len(self._launches)

    def _start(self, launches: Sequence[_Launch], slots: Sequence[int]) -> None:
        for launch in launches:
            words = [slots[slot] + offset for slot, offset in launch.arguments]
            self._driver.launch(launch.code, launch.shape, words)

    def _replay(self, slots: list[int]) -> None:
        if self._graph is None or self._graph[0] != slots[ARENA]:
            table, self._uploaded = self._memory.block(8 * len(slots)), []
            # An odd word tells a kernel where to look its argument up.
            fixed = [slots[ARENA], *range(table.address + 9, table.address + 8 * len(slots), 8)]
            fixed[_ZERO] = 0
            graph = self._driver.record(lambda: self._start(self._launches, fixed))
            self._graph = slots[ARENA], graph, table
        _, graph, table = self._graph
        if slots != self._uploaded:
            words, self._uploaded = array.array("q", slots), []
            self._memory.upload(table.address, words.buffer_info()[0], 8 * len(slots))
            self._uploaded = slots.copy()
        self._driver.replay(graph)

    def _time(self, slots: list[int], timings: Array) -> None:
        """Runs as a graph with an event after each launch, so that no wait for the host counts."""
        driver, marks = self._driver, list[Handle]()

        def marked() -> None:
            marks.append(driver.mark())
            for launch in self._launches:
                self._start([launch], slots)
                marks.append(driver.mark())

        driver.replay(graph := driver.record(marked))
        driver.synchronize()
        del graph
        for launch, pair in zip(self._launches, itertools.pairwise(marks), strict=True):
            timings[launch.number] += driver.nanoseconds(*pair), 1


class _Loop(NamedTuple):
    rounds: Rounds
    body: list[_Stretch | _Loop]


class Execution:
    """Runs one script at definite sizes. Loops are counted on the host."""

    def __init__(self, memory: Memory, overlaps: bool, script: Script, sizes: Sizes) -> None:
        self._memory, self._overlaps, self._script, self._sizes = memory, overlaps, script, sizes
        self._bytes = script.arena
        with memory.driver:
            self._steps = list(self._prepared(script.steps))

    def _prepared(self, steps: Steps) -> Iterator[_Stretch | _Loop]:
        launches: list[_Launch] = []
        for step in steps:
            if isinstance(step, Rounds):
                yield from self._stretches(launches)
                yield _Loop(step, list(self._prepared(step.body)))
                launches = []
            elif self._has_work(step):
                launches.append(self._launch(step))
        yield from self._stretches(launches)

    def _stretches(self, launches: list[_Launch]) -> list[_Stretch]:
        """A training step waits for its last range check, so a long rest goes apart from that."""
        cut = max((n for n, launch in enumerate(launches, 1) if launch.can_fail), default=0)
        cut *= len(launches) - cut >= _LONG_REST
        return [_Stretch(self._memory, part) for part in (launches[:cut], launches[cut:]) if part]

    def _has_work(self, call: Call) -> bool:
        return all(self._sizes[axis.extent] > 0 for axis in call.routine.kernel.axes)

    def _launch(self, call: Call) -> _Launch:
        routine, sizes, end = call.routine, self._sizes, self._script.arena
        assert isinstance(routine, CudaRoutine)
        arguments = [x if isinstance(x, Address) else (_ZERO, x.address) for x in call.operands]
        for size in routine.scratch:  # it lies behind the inner buffers
            arguments.append((ARENA, end))
            end += -(-sizes[size] // VECTOR) * VECTOR
        self._bytes = max(self._bytes, end)
        arguments += [(_ZERO, sizes[size]) for size in routine.uniforms]
        arguments += [(slot, 0) for slot in call.counters]
        if call.faults:
            arguments.append((_ZERO, self._memory.flag(call.faults)))
        if (blocks := sizes[routine.blocks]) > _MOST_BLOCKS:
            raise ShapeError(f"a kernel needs {blocks} blocks, and CUDA allows {_MOST_BLOCKS}")
        shape = Shape(blocks, routine.threads, routine.shared_bytes, self._overlaps)
        return _Launch(call.code, shape, arguments, call.number, bool(call.faults))

    def __call__(self, operands: Sequence[DeviceArray], timings: Array | None) -> int:
        script = self._script
        # Only memory that is shared with another library can be unaligned.
        operands = [x.copy() if x.address % VECTOR else x for x in operands]
        with self._memory.driver:
            arena = self._memory.arena(self._bytes)
            slots = [arena.address, *[x.address for x in operands]]
            slots += [0] * (script.slots + 1 - len(slots))
            for slot, offset in script.movable.items():
                slots[slot] = arena.address + offset
            return self._run(self._steps, slots, timings)

    def _run(self, steps: list[_Stretch | _Loop], slots: list[int], timings: Array | None) -> int:
        launches = 0
        for step in steps:
            if isinstance(step, _Stretch):
                launches += step.run(slots, timings)
                continue
            limit, counter, swaps, proceed, _ = step.rounds
            for count in range(self._number(limit, slots)):
                interruption.check()
                slots[counter] = 2 * count
                launches += self._run(step.body, slots, timings)
                for first, second in swaps:
                    slots[first], slots[second] = slots[second], slots[first]
                if proceed and self._number(proceed, slots) <= 0:
                    break
        return launches

    def _number(self, number: Expr | Address, slots: list[int]) -> int:
        if isinstance(number, Expr):
            return int(self._sizes[number])
        word = np.empty((), np.int64)
        self._memory.download(word.ctypes.data, slots[number.slot] + number.offset, 8)
        return int(word)
