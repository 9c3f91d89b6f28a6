"""Compiles kernel source to object code, in this process or in a pool of worker processes."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import os
import pickle
import selectors
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jitnet.backends.cores import cores
from jitnet.backends.fingerprint import generator_digest
from jitnet.backends.protocol import Compiled, ScheduledKernel
from jitnet.errors import CompileError, JitnetError

_KERNELS_PER_WORKER = 4  # fewer would not pay for starting a process
_MAX_WORKERS = 16
_START = "import sys; sys.path[:] = sys.argv[1:]; from jitnet.backends.worker import main; main()"
_BROKEN_PIPES = OSError, EOFError, pickle.UnpicklingError


@dataclass(frozen=True)
class Toolchain:
    """A target, and a module with `object_code(source, target)` and `assembly(source, target)`.

    The module is imported lazily because it imports numba, which a warm start never needs.
    """

    module: str
    target: tuple[Any, ...]
    tools: str = ""
    """Identifies the external tools that the module runs."""

    def digest(self, source: str) -> str:
        """The cache key of `source`, which changes whenever its object code could."""
        text = repr((source, self)).encode()
        return hashlib.sha256(generator_digest() + text).hexdigest()[:32]

    def assembly(self, source: str) -> str:
        """The assembly text of `source`."""
        return str(importlib.import_module(self.module).assembly(source, self.target))

    def compile(self, kernels: Sequence[ScheduledKernel]) -> Compiled:
        """Compiles `kernels`, in worker processes if there are enough of them."""
        pending = dict(enumerate(sorted(kernels, key=lambda kernel: len(kernel.source))))
        workers = min(cores(), len(kernels) // _KERNELS_PER_WORKER, _MAX_WORKERS)
        if workers > 1 and sys.executable and not getattr(sys, "frozen", False):
            yield from _in_workers(self, pending, workers)
        for kernel in pending.values():  # includes what failed in a worker, to raise its error
            yield kernel, self.object_code(kernel.source)

    def object_code(self, source: str) -> bytes:
        """Compiles `source` in this process."""
        try:
            return bytes(importlib.import_module(self.module).object_code(source, self.target))
        except JitnetError:
            raise
        except Exception as error:
            raise CompileError(f"this kernel did not compile: {error}\n{source}") from error


def _in_workers(toolchain: Toolchain, pending: dict[int, ScheduledKernel], count: int) -> Compiled:
    """Compiles and pops `pending`, last first, in interpreters that never import `__main__`."""
    home = Path(__file__).parents[__name__.count(".")]  # a folder or a zip archive
    command = [sys.executable, "-c", _START, str(home), *map(str, sys.path)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    queue = list(pending)

    def assign(worker: Any) -> None:
        if queue:
            pickle.dump((toolchain, pending[queue[-1]].source), worker.stdin)
            worker.stdin.flush()
            busy.register(worker.stdout, selectors.EVENT_READ, (worker, queue.pop()))

    with contextlib.suppress(*_BROKEN_PIPES), contextlib.ExitStack() as stack:
        busy = stack.enter_context(selectors.DefaultSelector())
        for _ in range(count):
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            worker = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL, **pipes)
            stack.enter_context(worker)
            stack.callback(worker.kill)
            assign(worker)
        while busy.get_map():
            for key, _ in busy.select():
                worker, number = busy.unregister(key.fileobj).data
                code = pickle.load(worker.stdout)
                assign(worker)
                if code is not None:
                    yield pending.pop(number), code
