"""Running a script: a workspace for each call, and returns to Python for signals."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.backends import cancellation
from jitnet.backends.cpu.runtime import opcodes as w
from jitnet.backends.cpu.runtime import threads
from jitnet.backends.cpu.runtime.assembler import Program, Template
from jitnet.backends.protocol import ARENA
from jitnet.compiler.constants import aligned_empty
from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.errors import BoundsError

_STATE = struct.Struct(f"{w.FAULT + 1}q")


class _Workspace:
    """The memory of one run: its frame, its threads' scratch, and its arena."""

    def __init__(self, size: int) -> None:
        self.size, self.memory = size, aligned_empty((size,), np.dtype(np.uint8))
        self.address, self.view = self.memory.ctypes.data, self.memory.data


IDLE: list[_Workspace] = []
"""Workspaces that no run is using. All plans share them, so memory follows the largest."""


@functools.cache  # which also keeps the code loaded for as long as a thread may be inside it
def _entries(runner: Any) -> tuple[Any, Any]:
    word = ctypes.c_int64
    run, serve = ctypes.CFUNCTYPE(word, word), ctypes.CFUNCTYPE(word, word, word)
    return run(runner["jitnet_run"]), serve(runner["jitnet_serve"])


class Execution:
    """Runs one script. Each call has a workspace to itself."""

    def __init__(self, template: Template, sizes: ShapeEnv) -> None:
        self._template, self._sizes, script = template, sizes, template.script
        self._run, self._serve = _entries(script.runtime_library[0])
        self._program = Program(template, sizes, threads.pool())
        self._fill = struct.Struct(f"{w.SLOTS + ARENA + 1 + script.operands}q").pack_into

    def __call__(self, operands: Sequence[Array], timings: Array | None) -> int:
        program = self._program
        if program.pool.retired:
            program = self._program = Program(self._template, self._sizes, threads.pool())
        try:
            space = IDLE.pop()
        except IndexError:
            space = _Workspace(program.size)
        if space.size < program.size:
            del space  # before the larger one is made
            space = _Workspace(program.size)
        frame, pool = space.address, program.pool.address * program.parallel
        table = 0 if timings is None else timings.ctypes.data
        header = pool, program.address, w.FIRST, 0, 0, table, 0, 0, 0, frame, 0
        self._fill(space.view, 0, *header, frame + program.arena, *map(id, operands))
        while True:
            if pool:
                program.pool.wake(self._serve)
            if (status := self._run(frame)) != w.PAUSED:
                break
            cancellation.check()
        _, _, counter, launches, fault = _STATE.unpack_from(space.view)
        IDLE.append(space)
        if status == w.FAULTED:
            raise BoundsError(self._template.errors[counter][fault - 1])
        return launches  # type: ignore[no-any-return]
