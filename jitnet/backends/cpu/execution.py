"""A script as a program for the native runner, and the running of it."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.backends import interruption
from jitnet.backends.cpu import threads
from jitnet.backends.cpu import words as w
from jitnet.backends.cpu.grids import Grid
from jitnet.backends.protocol import ARENA, Address, Call, Fault, Rounds, Routine, Script
from jitnet.compiler.constants import ALIGNMENT, aligned_empty
from jitnet.compiler.dtypes import Array
from jitnet.compiler.ir import Expr

_DATA_POINTER = object.__basicsize__  # where numpy's C struct keeps it; quicker than `.ctypes`
_word_at = ctypes.c_int64.from_address
_STATE = struct.Struct(f"{w.FAULT + 1}q")


@dataclass(frozen=True, eq=False)
class CpuRoutine(Routine):
    """A routine, with what the host works out for it."""

    scratch: tuple[Expr, ...]
    """The bytes of each temporary."""
    uniforms: tuple[Expr, ...]
    grid: Grid


class _Workspace:
    """The memory of one run: its frame, its threads' scratch, and its arena."""

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, aligned_empty((size,), np.dtype(np.uint8))
        self.address, self.view = self.memory.ctypes.data, self.memory.data


IDLE: list[_Workspace] = []
"""Workspaces that no run is using. All plans share them, so memory follows the largest."""


def _rounded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class _Program:
    """The words of a script, for one pool of threads."""

    def __init__(self, script: Script, pool: threads.Pool) -> None:
        self.pool, self.parallel = pool, False
        self.faults: dict[int, tuple[str, ...]] = {}
        self._sized: dict[Routine, tuple[list[int], list[int], int]] = {}
        self._sizes, self._spare = script.sizes, w.SLOTS + script.slots
        self._words, self._arguments, self._scratch = [0] * w.FIRST, 0, 0
        for slot in range(w.SLOTS + ARENA + 1, w.SLOTS + ARENA + 1 + script.operands):
            self._words += w.FETCH, slot, slot, _DATA_POINTER
        for slot, offset in script.movable.items():
            self._words += w.SET, w.SLOTS + slot, w.SLOTS + ARENA, offset
        self._steps(script.steps)
        self._words += w.END, 0, 0, 0
        arguments = _rounded(8 * (self._spare + 1))
        scratch, each = arguments + _rounded(8 * self._arguments), 8 * w.BOX + self._scratch
        self._words[: w.FIRST] = arguments, scratch, each
        self.arena = scratch + each * (pool.threads if self.parallel else 1)
        self.size = self.arena + script.arena
        self.table = np.array(self._words, np.int64)
        self.address = self.table.ctypes.data
        del self._words, self._sized

    def _steps(self, steps: Sequence[Call | Rounds]) -> None:
        for step in steps:
            if isinstance(step, Call):
                self._call(step)
            else:
                self._rounds(step)

    def _rounds(self, loop: Rounds) -> None:
        words, counter = self._words, w.SLOTS + loop.counter

        def leave_unless_below(slot: int, limit: int | Address) -> int:
            if isinstance(limit, Address):
                words.extend((w.FETCH, self._spare, w.SLOTS + limit.slot, limit.offset))
            else:
                words.extend((w.SET, self._spare, w.ZERO, limit))
            words.extend((w.BRANCH, slot, self._spare, 0))
            return len(words) - 1

        words += w.SET, counter, w.ZERO, 0
        top = len(words)
        exits = [leave_unless_below(counter, loop.limit)]
        self._steps(loop.body)
        for first, second in loop.swaps:
            words += w.SWAP, w.SLOTS + first, w.SLOTS + second, 0
        if loop.proceed is not None:
            exits.append(leave_unless_below(w.ZERO, loop.proceed))
        words += w.SET, counter, counter, 1, w.BRANCH, w.ZERO, w.ZERO, top
        for place in exits:
            words[place] = len(words)

    def _call(self, call: Call) -> None:
        routine, words = call.routine, self._words
        assert isinstance(routine, CpuRoutine)
        sized = self._sized.get(routine) or self._sized.setdefault(routine, self._size(routine))
        arguments, grid, tasks = sized
        count = len(call.operands) + len(arguments) // 2 + len(call.counters) + bool(routine.faults)
        self._arguments = max(self._arguments, count)
        words += w.CALL, call.code["kernel"], call.number, count, len(grid) // 3, tasks
        for place in call.operands:
            if type(place) is Address:
                words += w.SLOTS + place.slot, place.offset
            else:
                words += w.ZERO, _word_at(id(place) + _DATA_POINTER).value
        words += arguments
        for slot in call.counters:
            words += w.SLOTS + slot, 0
        if routine.faults:
            words += w.FRAME, 8 * w.FAULT
            self.faults[call.number] = routine.faults
        words += grid

    def _size(self, routine: CpuRoutine) -> tuple[list[int], list[int], int]:
        """What all launches of a routine share: its scratch and uniforms, its grid, its tasks."""
        arguments, used = [], 0
        for size in routine.scratch:
            arguments += [w.ZERO, used]
            used += _rounded(self._sizes[size])
        for size in routine.uniforms:
            arguments += [w.ZERO, self._sizes[size]]
        blocks = routine.grid.blocks(self._sizes, self.pool.threads)
        tasks = math.prod(count for _, _, count in blocks)
        self._scratch = max(self._scratch, used)
        self.parallel |= tasks > 1 and self.pool.threads > 1
        return arguments, [word for block in reversed(blocks) for word in block], tasks


@functools.cache  # which also keeps the code loaded for as long as a thread may be inside it
def _entries(runner: Any) -> tuple[Any, Any]:
    word = ctypes.c_int64
    run, serve = ctypes.CFUNCTYPE(word, word), ctypes.CFUNCTYPE(word, word, word)
    return run(runner["jitnet_run"]), serve(runner["jitnet_serve"])


class Execution:
    """Runs one script. Each call has a workspace to itself."""

    def __init__(self, script: Script) -> None:
        self._script = script  # it holds the code and the constants that the program points at
        self._run, self._serve = _entries(script.support[0])
        self._program = _Program(script, threads.pool())
        self._fill = struct.Struct(f"{w.SLOTS + ARENA + 1 + script.operands}q").pack_into

    def __call__(self, operands: Sequence[Array], timings: Array | None) -> int:
        program = self._program
        if program.pool.retired:
            program = self._program = _Program(self._script, threads.pool())
        try:
            space = IDLE.pop()
        except IndexError:
            space = _Workspace(program.size)
        if space.size < program.size:
            del space  # before the larger one is made
            space = _Workspace(program.size)
        frame, pool = space.address, program.pool.address * program.parallel
        table = 0 if timings is None else timings.ctypes.data
        header = pool, program.address, w.FIRST, 0, 0, table, 0, 0, frame, 0, frame + program.arena
        self._fill(space.view, 0, *header, *map(id, operands))
        while True:
            if pool:
                program.pool.wake(self._serve)
            if (status := self._run(frame)) != w.PAUSED:
                break
            interruption.check()
        _, _, counter, launches, fault = _STATE.unpack_from(space.view)
        IDLE.append(space)
        if status == w.FAULTED:
            raise Fault(counter, program.faults[counter][fault - 1])
        return launches  # type: ignore[no-any-return]
