"""Runs bytecode on the native plan runner, which returns to Python between time slices."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitnet.backends import cancellation
from jitnet.backends.cpu.runtime import denormals, threads
from jitnet.backends.cpu.runtime import opcodes as bc
from jitnet.backends.cpu.runtime.assembler import Bytecode, Program
from jitnet.backends.protocol import ARENA, Sizes
from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import BoundsError
from jitnet.utils.memory import aligned_empty

_POLL = 0.05  # seconds between checks for cancellation
_STATE = struct.Struct(f"{bc.ERROR + 1}q")


class _Workspace:
    """The memory of one run: its frame, its threads' scratch, and its arena."""

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, aligned_empty((size,), np.dtype(np.uint8))
        self.address, self.view = self.memory.ctypes.data, self.memory.data


IDLE: list[_Workspace] = []
"""Free workspaces. All plans share them, so memory use follows the largest plan."""


@functools.cache  # which also keeps the code loaded for as long as a thread may be inside it
def _entries(runner: Any) -> tuple[Any, Any]:
    word = ctypes.c_int64
    run, serve = ctypes.CFUNCTYPE(word, word), ctypes.CFUNCTYPE(word, word, word)
    return run(runner.functions["jitnet_run"]), serve(runner.functions["jitnet_serve"])


def _watched(run: Callable[[int], int], space: _Workspace, joins: bool) -> int:
    """Runs a time slice on another thread, so that this one can handle signals and stop it.

    If it `joins`, that thread has ended by the time an exception leaves.
    """
    statuses, done = list[int](), threading.Lock()

    def work() -> None:
        statuses.append(run(space.address))
        done.release()

    done.acquire()
    try:
        threading.Thread(target=work, daemon=True).start()
        while not done.acquire(timeout=_POLL):
            cancellation.check()
    except BaseException:
        struct.pack_into("q", space.view, 8 * bc.ERROR, 1)
        done.acquire(timeout=-1 if joins else _POLL)  # the thread keeps its memory alive
        raise
    return statuses[0]


class CpuRunner:
    """Runs one command list at concrete sizes. Each call has its own workspace."""

    def __init__(self, bytecode: Bytecode, sizes: Sizes) -> None:
        self._bytecode, self._sizes, commands = bytecode, sizes, bytecode.commands
        self._run, self._serve = _entries(commands.runtime_library[0])
        self._program = Program(bytecode, sizes, threads.pool())
        errors = (x for own in bytecode.errors.values() for x in own)
        self._may_never_end = any(x.endswith(cancellation.INTERRUPTED) for x in errors)
        self._fill = struct.Struct(f"{bc.SLOTS + ARENA + 1 + commands.operands}q").pack_into

    def __call__(self, operands: Sequence[Array], timings: Array | None) -> int:
        program = self._program
        if program.pool is not (wanted := threads.pool()):
            program = self._program = Program(self._bytecode, self._sizes, wanted)
        try:
            space = IDLE.pop()
        except IndexError:
            space = _Workspace(program.size)
        if space.size < program.size:
            del space  # before the larger one is made
            space = _Workspace(program.size)
        frame, pool = space.address, program.pool.address * program.parallel
        table = 0 if timings is None else timings.ctypes.data
        header = pool, program.address, bc.FIRST, 0, 0, table, 0, 0, 0, frame, 0
        self._fill(space.view, 0, *header, frame + program.arena, *map(id, operands))
        run = self._run
        if wanted.flushes_denormals:
            run = functools.partial(denormals.flushed, run)
        commits = self._bytecode.commits
        try:
            while True:
                if pool:
                    program.pool.wake(self._serve)
                is_watched = self._may_never_end
                status = _watched(run, space, commits) if is_watched else run(frame)
                if status != bc.PAUSED:
                    break
                cancellation.check()
            if status == bc.FAILED:
                _, _, counter, _, error = _STATE.unpack_from(space.view)
                raise BoundsError(self._bytecode.errors[counter][error - 1])
        except BaseException:
            if commits:
                self._undo(program, space)
            raise
        if commits:
            self._finish(run, program, space)
        launches: int = _STATE.unpack_from(space.view)[bc.LAUNCHES]
        IDLE.append(space)
        return launches

    def _finish(self, run: Callable[[int], int], program: Program, space: _Workspace) -> None:
        """Runs on to the next `END`, whatever signals come."""
        while True:
            if program.parallel:
                program.pool.wake(self._serve)
            if run(space.address) != bc.PAUSED:
                return

    def _undo(self, program: Program, space: _Workspace) -> None:
        words = space.view[: 8 * (self._bytecode.undo + 1)].cast("q")
        if entry := words[self._bytecode.undo]:
            words[bc.COUNTER], words[bc.ERROR], words[bc.TASK] = entry, 0, 0
            self._finish(self._run, program, space)
