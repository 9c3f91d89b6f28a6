"""A script as the table of words that the native runner reads."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jitnet.backends.cpu.codegen.tasks import Grid
from jitnet.backends.cpu.runtime import opcodes as w
from jitnet.backends.cpu.runtime.threads import Pool
from jitnet.backends.protocol import (
    ARENA,
    Address,
    CommandList,
    LaunchCommand,
    LoopCommand,
    ScheduledKernel,
    Steps,
)
from jitnet.compiler.constants import ALIGNMENT
from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.ir.expr import Expr
from jitnet.compiler.symbolic.shape_env import ShapeEnv

_DATA_POINTER = object.__basicsize__  # where numpy's C struct keeps it; quicker than `.ctypes`


@dataclass(frozen=True, eq=False)
class CpuRoutine(ScheduledKernel):
    """A routine, with what the host works out for it."""

    grid: Grid
    _last: dict[tuple[int, ...], tuple[Array, int]] = field(default_factory=dict)

    @cached_property
    def _sizes(self) -> tuple[Expr, ...]:
        axes = (size for axis in self.grid.axes for size in (axis.length, axis.footprint) if size)
        return *self.scratch, *self.scalar_args, self.grid.work, *axes

    def filled(self, sizes: ShapeEnv, threads: int) -> tuple[Array, int]:
        """The words for a template's blanks, and the bytes of scratch that a thread needs.

        Most kernels do not depend on the size that has changed, so the last answer is kept.
        """
        key = (threads, *sizes.shape(self._sizes))
        if (found := self._last.get(key)) is None:
            blocks = self.grid.blocks(sizes, threads)
            ends = [0, *itertools.accumulate(_rounded(sizes[size]) for size in self.scratch)]
            tasks = math.prod(count for _, _, count in blocks)
            grid = [word for block in reversed(blocks) for word in block]
            wave = max(-(-tasks // self.grid.waves(sizes)), threads)
            words = [tasks, wave, *ends[:-1], *sizes.shape(self.scalar_args), *grid]
            self._last.clear()
            found = self._last[key] = np.array(words, np.int64), ends[-1]
        return found


def _rounded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Template:
    """A script's words, with blanks for those that follow from the sizes."""

    def __init__(self, script: CommandList) -> None:
        self.script = script  # it holds the code and the constants that the words point at
        self.spare, self.arguments = w.SLOTS + script.slots, 0
        self.errors: dict[int, tuple[str, ...]] = {}
        self._words = [0] * w.FIRST
        self._blanks: defaultdict[CpuRoutine | Expr, list[list[int]]] = defaultdict(list)
        for slot in range(w.SLOTS + ARENA + 1, w.SLOTS + ARENA + 1 + script.operands):
            self._words += w.FETCH, slot, slot, _DATA_POINTER
        for slot, offset in script.loop_slots.items():
            self._words += w.SET, w.SLOTS + slot, w.SLOTS + ARENA, offset
        self._add(script.steps)
        self.words = np.array([*self._words, w.END, 0, 0, 0], np.int64)
        self.blanks = {owner: np.array(places) for owner, places in self._blanks.items()}
        """For each routine and each loop's count: a row of positions for each of its uses."""

    def _add(self, steps: Steps) -> None:
        for step in steps:
            if isinstance(step, LaunchCommand):
                self._call(step)
            else:
                self._rounds(step)

    def _rounds(self, loop: LoopCommand) -> None:
        words, counter = self._words, w.SLOTS + loop.counter
        words += w.SET, counter, w.ZERO, 0
        top = len(words)
        exits = [self._leave_unless_below(counter, loop.limit)]
        self._add(loop.body)
        for first, second in loop.swaps:
            words += w.SWAP, w.SLOTS + first, w.SLOTS + second, 0
        if loop.condition is not None:
            exits.append(self._leave_unless_below(w.ZERO, loop.condition))
        words += w.SET, counter, counter, 1, w.BRANCH, w.ZERO, w.ZERO, top
        for place in exits:
            words[place] = len(words)

    def _leave_unless_below(self, slot: int, limit: Expr | Address) -> int:
        """Adds a test, and gives the position of the word that says where it leaves to."""
        if isinstance(limit, Address):
            self._words += w.FETCH, self.spare, w.SLOTS + limit.slot, limit.offset
        else:
            self._words += w.SET, self.spare, w.ZERO, 0
            self._blanks[limit].append([len(self._words) - 1])
        self._words += w.BRANCH, slot, self.spare, 0
        return len(self._words) - 1

    def _call(self, call: LaunchCommand) -> None:
        routine, start = call.scheduled, len(self._words)
        assert isinstance(routine, CpuRoutine)
        arguments = [
            (w.SLOTS + place.slot, place.offset)
            if isinstance(place, Address)
            else (w.ZERO, ctypes.c_int64.from_address(id(place) + _DATA_POINTER).value)
            for place in call.operands
        ]
        first = start + w.HEADER + 2 * len(arguments)
        sized = len(routine.scratch) + len(routine.scalar_args)
        arguments += [(w.ZERO, 0)] * sized + [(w.SLOTS + slot, 0) for slot in call.counters]
        if routine.errors:
            arguments.append((w.FRAME, 8 * w.FAULT))
            self.errors[call.number] = call.errors
        self.arguments, axes = max(self.arguments, len(arguments)), len(routine.grid.axes)
        self._words += w.CALL, call.code["kernel"], call.number, len(arguments), axes, 0, 0
        self._words += [word for argument in arguments for word in argument]
        grid = range(len(self._words), len(self._words) + 3 * axes)
        self._words += [0] * len(grid)
        self._blanks[routine].append(
            [start + w.TASKS, start + w.WAVE, *range(first + 1, first + 2 * sized, 2), *grid]
        )


class Program:
    """A template filled in for some sizes and one pool of threads."""

    def __init__(self, template: Template, sizes: ShapeEnv, pool: Pool) -> None:
        self.pool, self.table = pool, template.words.copy()
        most_tasks = most_scratch = 0
        for owner, places in template.blanks.items():
            if isinstance(owner, Expr):
                self.table[places] = sizes[owner]
            else:
                self.table[places], scratch = owner.filled(sizes, pool.threads)
                most_tasks = max(most_tasks, self.table[places[0, 0]])
                most_scratch = max(most_scratch, scratch)
        self.parallel = bool(most_tasks > 1 and pool.threads > 1)
        arguments = _rounded(8 * (template.spare + 1))
        scratch, each = arguments + _rounded(8 * template.arguments), 8 * w.BOX + most_scratch
        self.table[: w.FIRST] = arguments, scratch, each
        self.address = self.table.ctypes.data
        self.arena = scratch + each * (pool.threads if self.parallel else 1)
        """Where the arena starts, in bytes from the frame."""
        self.size = self.arena + template.script.arena
