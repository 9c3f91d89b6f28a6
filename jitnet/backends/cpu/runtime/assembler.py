"""Assembles a command list into the plan runner's bytecode, and patches it for concrete sizes."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections import defaultdict

import numpy as np

from jitnet.backends.cpu.codegen.tasks import Axis, Grid
from jitnet.backends.cpu.runtime import opcodes as bc
from jitnet.backends.cpu.runtime.threads import Pool
from jitnet.backends.protocol import (
    ARENA,
    Address,
    CommandList,
    CommitCommand,
    KernelSpec,
    LaunchCommand,
    LoopCommand,
    Sizes,
    Steps,
)
from jitnet.compiler.ir.dtypes import Array
from jitnet.utils.memory import ALIGNMENT

_DATA_POINTER = object.__basicsize__
"""The offset of `data` in numpy's C struct. Reading it there is much faster than `.ctypes`."""


def _address(array: Array) -> int:
    return ctypes.c_int64.from_address(id(array) + _DATA_POINTER).value


if _address(_probe := np.empty(1)) != _probe.ctypes.data:
    raise ImportError("jitnet does not support the array layout of this Python or numpy")


class _Tasks:
    """A kernel's grid of tasks."""

    def __init__(self, kernel: KernelSpec) -> None:
        axes, work, is_uneven = kernel.geometry
        self.scratch, self.scalar_args = kernel.scratch, kernel.scalar_args
        self.grid = Grid(tuple(map(Axis._make, axes)), work, is_uneven)
        sized = (x for axis in self.grid.axes for x in (axis.length, axis.footprint))
        self._sizes = *self.scratch, *self.scalar_args, work, *(x for x in sized if x is not None)
        self._last: dict[tuple[int, ...], tuple[Array, int]] = {}

    def relocate(self, sizes: Sizes, threads: int) -> tuple[Array, int]:
        """Returns the values of this kernel's relocations, and its bytes of scratch per thread.

        The last result is cached, since most kernels do not depend on the size that changed.
        """
        key = (threads, *sizes.shape(self._sizes))
        if (found := self._last.get(key)) is None:
            blocks = self.grid.blocks(sizes, threads)
            ends = [0, *itertools.accumulate(_aligned(sizes[size]) for size in self.scratch)]
            tasks = math.prod(count for _, _, count in blocks)
            grid = [word for block in reversed(blocks) for word in block]
            per_slice = max(-(-tasks // self.grid.time_slices(sizes)), threads)
            words = [tasks, per_slice, *ends[:-1], *sizes.shape(self.scalar_args), *grid]
            self._last.clear()
            found = self._last[key] = np.array(words, np.int64), ends[-1]
        return found


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Bytecode:
    """An assembled command list, with relocations for the words that depend on sizes."""

    def __init__(self, commands: CommandList) -> None:
        self.commands = commands  # keeps alive the code and constants that the words point at
        self.spare, self.arguments = bc.SLOTS + commands.slots, 0
        self.errors: dict[int, tuple[str, ...]] = {}
        self._words = [0] * bc.FIRST
        self._relocations: defaultdict[_Tasks | int, list[list[int]]] = defaultdict(list)
        self._tasks: dict[KernelSpec, _Tasks] = {}
        for slot in range(bc.SLOTS + ARENA + 1, bc.SLOTS + ARENA + 1 + commands.operands):
            self._words += bc.FETCH, slot, slot, _DATA_POINTER
        for slot, offset in commands.loop_slots.items():
            self._words += bc.SET, bc.SLOTS + slot, bc.SLOTS + ARENA, offset
        self._commit = next((x for x in commands.steps if isinstance(x, CommitCommand)), None)
        self.commits = self._commit is not None
        """Whether it has a commit point. That is an `END`, after which the run is resumed."""
        self.undo = self.spare + 1
        """The slot that holds the address from which a failed run undoes its writes, or zero."""
        self._undo_entries: dict[int, int] = {}
        self._words += (bc.SET, self.undo, bc.ZERO, 0) * self.commits
        self._add(commands.steps)
        self._words += bc.END, 0, 0, 0
        if self._commit:
            self._add_undo(self._commit)
        self.words = np.array(self._words, np.int64)
        self.relocations = {owner: np.array(uses) for owner, uses in self._relocations.items()}
        """For each kernel and each loop's trip count: a row of word indices for each use."""

    def _add(self, steps: Steps) -> None:
        for step in steps:
            if isinstance(step, LaunchCommand):
                self._call(step)
                if self._commit and step.number in self._commit.saves:
                    self._words += bc.SET, self.undo, bc.ZERO, 0
                    self._undo_entries[step.number] = len(self._words) - 1
            elif isinstance(step, CommitCommand):
                self._words += bc.END, 0, 0, 0
            else:
                self._loop(step)

    def _add_undo(self, commit: CommitCommand) -> None:
        """The latest write is undone first, so each entry runs on through all earlier ones."""
        for undo, save in zip(*commit, strict=True):
            self._words[self._undo_entries[save]] = len(self._words)
            self._call(undo)
        self._words += bc.END, 0, 0, 0

    def _loop(self, loop: LoopCommand) -> None:
        words, counter = self._words, bc.SLOTS + loop.counter
        words += bc.SET, counter, bc.ZERO, 0
        top = len(words)
        exits = [self._exit_unless_below(counter, loop.limit)]
        self._add(loop.body)
        for first, second in loop.swaps:
            words += bc.SWAP, bc.SLOTS + first, bc.SLOTS + second, 0
        if loop.condition is not None:
            exits.append(self._exit_unless_below(bc.ZERO, loop.condition))
        words += bc.SET, counter, counter, 1, bc.BRANCH, bc.ZERO, bc.ZERO, top
        for target in exits:
            words[target] = len(words)

    def _exit_unless_below(self, slot: int, limit: int | Address) -> int:
        """Emits a conditional branch, and returns the index of its target, to patch later."""
        if isinstance(limit, Address):
            self._words += bc.FETCH, self.spare, bc.SLOTS + limit.slot, limit.offset
        else:
            self._words += bc.SET, self.spare, bc.ZERO, 0
            self._relocations[limit].append([len(self._words) - 1])
        self._words += bc.BRANCH, slot, self.spare, 0
        return len(self._words) - 1

    def _call(self, call: LaunchCommand) -> None:
        start = len(self._words)
        if (kernel := self._tasks.get(call.kernel)) is None:
            kernel = self._tasks[call.kernel] = _Tasks(call.kernel)
        arguments = [
            (bc.SLOTS + x.slot, x.offset) if isinstance(x, Address) else (bc.ZERO, _address(x))
            for x in call.operands
        ]
        first = start + bc.HEADER + 2 * len(arguments)
        sized = len(kernel.scratch) + len(kernel.scalar_args)
        arguments += [(bc.ZERO, 0)] * sized + [(bc.SLOTS + slot, 0) for slot in call.counters]
        arguments += [(bc.ZERO, value) for value in call.parameters]
        if call.errors:
            arguments.append((bc.FRAME, 8 * bc.ERROR))
            self.errors[call.number] = call.errors
        self.arguments, axes = max(self.arguments, len(arguments)), len(kernel.grid.axes)
        entry = call.code.functions["kernel"]
        self._words += bc.CALL, entry, call.number, len(arguments), axes, 0, 0
        self._words += [word for argument in arguments for word in argument]
        grid = range(len(self._words), len(self._words) + 3 * axes)
        self._words += [0] * len(grid)
        offsets = range(first + 1, first + 2 * sized, 2)
        self._relocations[kernel].append([start + bc.TASKS, start + bc.PER_SLICE, *offsets, *grid])


class Program:
    """Bytecode relocated for concrete sizes and one thread pool."""

    def __init__(self, bytecode: Bytecode, sizes: Sizes, pool: Pool) -> None:
        self.pool, self.table = pool, bytecode.words.copy()
        most_tasks = most_scratch = 0
        for owner, indices in bytecode.relocations.items():
            if isinstance(owner, int):
                self.table[indices] = sizes[owner]
            else:
                self.table[indices], scratch = owner.relocate(sizes, pool.threads)
                most_tasks = max(most_tasks, self.table[indices[0, 0]])
                most_scratch = max(most_scratch, scratch)
        self.parallel = bool(most_tasks > 1 and pool.threads > 1)
        arguments = _aligned(8 * (bytecode.undo + 1))
        scratch, each = arguments + _aligned(8 * bytecode.arguments), 8 * bc.BOUNDS + most_scratch
        self.table[: bc.FIRST] = arguments, scratch, each
        self.address = self.table.ctypes.data
        self.arena = scratch + each * (pool.threads if self.parallel else 1)
        """The arena's offset from the frame, in bytes."""
        self.size = self.arena + bytecode.commands.arena
