"""Runs a command list on a GPU. Launches that are run repeatedly are captured as a CUDA graph."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jitnet.backends import cancellation
from jitnet.backends.cuda.runtime.arrays import DeviceArray
from jitnet.backends.cuda.runtime.driver import Handle, LaunchConfig
from jitnet.backends.cuda.runtime.graphs import ZERO_SLOT, Argument, CudaGraph, KernelLaunch
from jitnet.backends.cuda.runtime.memory import DeviceMemory
from jitnet.backends.cuda.targets import VECTOR
from jitnet.backends.protocol import (
    ARENA,
    Address,
    CommandList,
    CommitCommand,
    LaunchCommand,
    LoopCommand,
    Sizes,
    Steps,
)
from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import OutOfMemoryError, ShapeError

_RUNS_BEFORE_CAPTURE = 2
_LONG_TAIL = 200  # launches
_MAX_UNROLLED = 1 << 14  # launches of a loop, in one CUDA graph
_ONCE = -1  # as a loop's limit, in place of the position of a size
_MAX_BLOCKS = 2**31 - 1
_ON_SIDE_STREAM = operator.attrgetter("on_side_stream")


class Geometry(NamedTuple):
    """A kernel's launch dimensions. `blocks` and `extents` are positions in `Sizes`."""

    blocks: int
    threads: int
    shared_bytes: int
    max_blocks: int
    extents: tuple[int, ...]
    """The lengths of its loops. It is not launched if one is empty."""


class _Segment:
    """Consecutive launches with no control flow between them, which can be one CUDA graph."""

    def __init__(self, memory: DeviceMemory, launches: list[KernelLaunch], runs: int = 0) -> None:
        self._memory, self._driver, self.launches = memory, memory.driver, launches
        self._can_fail = any(launch.can_fail for launch in launches)
        self._runs = runs
        self._graph: CudaGraph | None = None

    def run(self, slots: list[int], timings: Array | None) -> int:
        if self._driver.is_capturing:
            self._start(self.launches, slots)
            return len(self.launches)
        self._runs += 1
        if timings is not None:
            self._time(slots, timings)
        elif self._runs > _RUNS_BEFORE_CAPTURE and len(self.launches) > 1:
            self._replay(slots)
        else:
            self._start(self.launches, slots)
        if self._can_fail:
            self._driver.record_event()
        return len(self.launches)

    def _start(self, launches: Sequence[KernelLaunch], slots: Sequence[int]) -> None:
        level = None
        for launch in launches:
            words = [slots[slot] + offset for slot, offset in launch.arguments]
            waits, level = launch.level != level, launch.level
            self._driver.launch(launch.code, launch.config, [*words, waits])

    def _replay(self, slots: list[int]) -> None:
        if self._graph is None or self._graph.arena != slots[ARENA]:
            try:
                self._graph = CudaGraph(self._memory, self.launches, slots[ARENA])
            except OutOfMemoryError:  # earlier segments may have overwritten inputs, so go on
                return self._start(self.launches, slots)
        self._graph.replay(slots)

    def _time(self, slots: list[int], timings: Array) -> None:
        """Runs as a graph with an event after each launch, so that host latency is not timed."""
        driver, events = self._driver, list[Handle]()

        def timed() -> None:
            events.append(driver.timing_event())
            for launch in self.launches:
                self._start([launch], slots)
                events.append(driver.timing_event())

        driver.replay(graph := driver.capture(timed))
        driver.synchronize()
        del graph
        for launch, pair in zip(self.launches, itertools.pairwise(events), strict=True):
            timings[launch.number] += driver.nanoseconds(*pair), 1


class _Loop:
    """One whose count the host knows is unrolled into a single CUDA graph once it has recurred."""

    def __init__(self, command: LoopCommand, body: list[_Segment | _Loop]) -> None:
        self._command, self._body, self._runs = command, body, 0

    def next_run(
        self, memory: DeviceMemory, sizes: Sizes
    ) -> tuple[LoopCommand, list[_Segment | _Loop]]:
        loop, self._runs = self._command, self._runs + 1
        match self._body if self._runs == _RUNS_BEFORE_CAPTURE + 1 and not loop.condition else None:
            case [_Segment(launches=body)] if isinstance(loop.limit, int):
                if 1 < (count := int(sizes[loop.limit])) <= _MAX_UNROLLED // len(body):
                    launches = [x for n in range(count) for x in _iteration(loop, body, n)]
                    self._body = [_Segment(memory, launches, _RUNS_BEFORE_CAPTURE)]
                    self._command = loop._replace(limit=_ONCE, swaps=loop.swaps * (count % 2))
        return self._command, self._body


class _Commit(NamedTuple):
    """What a run that overwrites inputs does after its steps that may fail."""

    waits: bool
    """Whether the host waits for their checks, since a failed one stops no later kernel."""
    undo: list[tuple[int, _Segment]]
    """What undoes each write, with the position of the step that fills its log."""
    rest: list[_Segment | _Loop]


class CudaExecution:
    """Runs a command list at concrete sizes. Loops that data ends run on the host."""

    def __init__(
        self, memory: DeviceMemory, pdl: bool, commands: CommandList, sizes: Sizes
    ) -> None:
        self._memory, self._pdl, self._commands, self._sizes = memory, pdl, commands, sizes
        self._bytes, self._commit = commands.arena, None
        with memory.driver:
            for point, step in enumerate(commands.steps):
                if isinstance(step, CommitCommand):
                    self._steps, self._commit = self._split_at(point, step)
                    break
            else:
                self._steps = list(self._prepared(commands.steps))

    def _split_at(
        self, point: int, commit: CommitCommand
    ) -> tuple[list[_Segment | _Loop], _Commit]:
        before, after = self._commands.steps[:point], self._commands.steps[point + 1 :]
        waits = not all(isinstance(x, LaunchCommand) and not x.errors for x in before)
        if not waits:  # it all becomes one graph
            before, after = (), (*before, *after)
        steps = list(self._prepared(before, later=len(after)))
        segments = ((n, step) for n, step in enumerate(steps) if isinstance(step, _Segment))
        positions = {launch.number: n for n, step in segments for launch in step.launches}
        undo = [
            (positions[save], _Segment(self._memory, [self._launch(call, 0, [])]))
            for call, save in zip(*commit, strict=True)
            if save in positions
        ]
        return steps, _Commit(waits, undo, list(self._prepared(after)))

    def _prepared(self, steps: Steps, later: int = 0) -> Iterator[_Segment | _Loop]:
        """`later` is the number of steps that follow these."""
        launches: list[KernelLaunch] = []
        level, scratch = 0, self._commands.arena
        for step in steps:
            if isinstance(step, LoopCommand):
                yield from self._segments(launches)
                yield _Loop(step, list(self._prepared(step.body)))
                launches = []
                continue
            assert isinstance(step, LaunchCommand)
            if not step.same_level:  # a level's launches get disjoint scratch, after the arena
                level, scratch = level + 1, self._commands.arena
            if self._has_work(call := self._select_version(step)):
                lengths = map(_padded, self._sizes.shape(call.kernel.scratch))
                *starts, scratch = itertools.accumulate(lengths, initial=scratch)
                self._bytes = max(self._bytes, scratch)
                launches.append(self._launch(call, level, starts))
        yield from self._segments(launches, later)

    def _segments(self, launches: list[KernelLaunch], later: int = 0) -> list[_Segment]:
        """Splits off a long tail after the last bounds check, which a training step waits for."""
        cut = max((n for n, launch in enumerate(launches, 1) if launch.can_fail), default=0)
        cut *= len(launches) - cut + later >= _LONG_TAIL
        return [_Segment(self._memory, part) for part in (launches[:cut], launches[cut:]) if part]

    def _select_version(self, call: LaunchCommand) -> LaunchCommand:
        if (other := call.small_version) is None:
            return call
        small = Geometry._make(other.kernel.geometry)
        return other if self._sizes[small.blocks] <= small.max_blocks else call

    def _has_work(self, call: LaunchCommand) -> bool:
        extents = Geometry._make(call.kernel.geometry).extents
        return all(self._sizes[extent] > 0 for extent in extents)

    def _launch(self, call: LaunchCommand, level: int, scratch: list[int]) -> KernelLaunch:
        kernel, sizes = Geometry._make(call.kernel.geometry), self._sizes
        arguments = [x if isinstance(x, Address) else (ZERO_SLOT, x.address) for x in call.operands]
        arguments += [(ARENA, start) for start in scratch]
        scalars = sizes.shape(call.kernel.scalar_args)
        arguments += [(ZERO_SLOT, size) for size in scalars]
        arguments += [(slot, 0) for slot in call.counters]
        arguments += [(ZERO_SLOT, 2 * value) for value in call.parameters]
        if call.errors:
            arguments.append((ZERO_SLOT, self._memory.flag(call.errors)))
        if (blocks := sizes[kernel.blocks]) > _MAX_BLOCKS:
            raise ShapeError(f"a kernel needs {blocks} blocks, and CUDA allows {_MAX_BLOCKS}")
        config = LaunchConfig(blocks, kernel.threads, kernel.shared_bytes, self._pdl)
        can_fail = bool(call.errors)
        return KernelLaunch(call.code, config, arguments, scalars, call.number, level, can_fail)

    def __call__(self, operands: Sequence[DeviceArray], timings: Array | None) -> int:
        commands, driver = self._commands, self._memory.driver
        # Only memory that is shared with another library can be unaligned.
        operands = [x.copy() if x.address % VECTOR else x for x in operands]
        with driver.fenced() if any(map(_ON_SIDE_STREAM, operands)) else driver:
            arena = self._memory.arena(self._bytes)
            slots = [arena.address, *[x.address for x in operands]]
            slots += [0] * (commands.slots + 1 - len(slots))
            for slot, offset in commands.loop_slots.items():
                slots[slot] = arena.address + offset
            if self._commit is not None:
                return self._run_atomically(self._commit, slots, timings)
            return self._run(self._steps, slots, timings)

    def _run_atomically(self, commit: _Commit, slots: list[int], timings: Array | None) -> int:
        launches = ended = 0
        try:
            for step in self._steps:
                launches += self._run([step], slots, timings)
                ended += 1
            if commit.waits:
                self._memory.check()
        except BaseException:
            for position, undo in commit.undo:
                if position < ended:
                    undo.run(slots, None)
            raise
        return launches + self._run(commit.rest, slots, timings, may_cancel=False)

    def _run(
        self,
        steps: list[_Segment | _Loop],
        slots: list[int],
        timings: Array | None,
        may_cancel: bool = True,
    ) -> int:
        launches = 0
        for step in steps:
            if isinstance(step, _Segment):
                launches += step.run(slots, timings)
                continue
            (limit, counter, swaps, condition, _), body = step.next_run(self._memory, self._sizes)
            for count in range(self._number(limit, slots)):
                if may_cancel:
                    cancellation.check()
                slots[counter] = 2 * count
                launches += self._run(body, slots, timings, may_cancel)
                for first, second in swaps:
                    slots[first], slots[second] = slots[second], slots[first]
                if condition and self._number(condition, slots) <= 0:
                    break
        return launches

    def _number(self, number: int | Address, slots: list[int]) -> int:
        if isinstance(number, int):
            return 1 if number == _ONCE else int(self._sizes[number])
        word = np.empty((), np.int64)
        self._memory.download(word.ctypes.data, slots[number.slot] + number.offset, 8)
        return int(word)


def _iteration(loop: LoopCommand, body: Sequence[KernelLaunch], number: int) -> list[KernelLaunch]:
    """`body` with its counter filled in, and its slots swapped as they would be by then."""
    swapped = {x: y for pair in loop.swaps * (number % 2) for x, y in (pair, pair[::-1])}

    def argument(slot: int, offset: int) -> Argument:
        return (
            (ZERO_SLOT, 2 * number) if slot == loop.counter else (swapped.get(slot, slot), offset)
        )

    first = number * (body[-1].level + 1)
    return [
        x._replace(arguments=[argument(*own) for own in x.arguments], level=first + x.level)
        for x in body
    ]


def _padded(size: int) -> int:
    return -(-size // VECTOR) * VECTOR
