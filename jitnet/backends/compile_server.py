"""A process that imports numba once, and forks the workers that compile kernels in parallel.

It never imports the user's script. It may be started before the kernels are known, and be sent
each one before its code is needed, so that it works while the client traces, schedules and packs.
It then waits a few seconds for a further batch.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Hashable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, Protocol

from jitnet.errors import JitnetError

_IDLE_SECONDS = 3.0
_SUBMITTED_SECONDS = 30.0  # for code that is not claimed yet, while the client packs its weights
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_BROKEN_PIPES = OSError, EOFError, pickle.UnpicklingError
_IDLE: dict[Compiler, CompileServer] = {}
"""The servers that wait for a batch. Whoever pops one owns it."""


class Compiler(Hashable, Protocol):
    """What a server runs. It is pickled."""

    def load(self) -> object:
        """Imports all that compiling needs."""

    def object_code(self, source: str) -> bytes:
        """Compiles `source`."""


class CompileServer:
    """The client's end. If the server breaks, the kernels that are left get no result."""

    def __init__(self, compiler: Compiler, workers: int, warm_up: Sequence[str] = ()) -> None:
        """The server compiles the sources `warm_up` first, and keeps their code for a request."""
        home = Path(__file__).parents[__name__.count(".")]  # a folder or a zip archive
        self._compiler, self._has_workers = compiler, False
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", _START, str(home), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            process_group=0,
        )
        self._send((compiler, workers, warm_up))

    @staticmethod
    def idle(compiler: Compiler) -> CompileServer | None:
        """Takes the server that is waiting, if there is one."""
        if server := _IDLE.pop(compiler, None):
            server._timer.cancel()
        return server

    def release(self, seconds: float | None = None) -> None:
        """Lets it wait for another batch, for a while."""
        self._timer = threading.Timer(seconds or _IDLE_SECONDS, _stop_idle, [self._compiler])
        self._timer.daemon = True
        if _IDLE.setdefault(self._compiler, self) is self:
            self._timer.start()
        else:
            self.stop()

    def submit(self, sources: Sequence[str]) -> None:
        """Starts on `sources`, whose code a later `compile` claims. Then it is released."""
        self._has_workers = True
        self._send((sources, False))
        self.release(_SUBMITTED_SECONDS)

    def compile(self, sources: Sequence[str]) -> Iterator[tuple[int, bytes | None]]:
        """Yields each source's position and code, or None if it failed. Then it is released."""
        self._has_workers, left = True, len(sources)
        try:
            self._send((sources, True))
            while left:
                result, left = pickle.load(self._process.stdout), left - 1
                yield result
        except _BROKEN_PIPES:
            pass
        finally:
            self.stop(at_once=True) if left else self.release()

    def stop(self, at_once: bool = False) -> None:
        """Ends the server and its workers. Unless it is killed, the server reaps them itself."""
        with contextlib.suppress(OSError), self._process:
            if at_once or not self._has_workers:
                os.killpg(self._process.pid, signal.SIGKILL)

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # reading the reply will fail too
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()


def _stop_idle(*compilers: Compiler) -> None:
    for server in filter(None, map(CompileServer.idle, compilers or [*_IDLE])):
        server.stop()


def _disown() -> None:
    """Closes a forked child's copies of the pipes. It has no such child to wait for."""
    while _IDLE:
        with contextlib.suppress(OSError), _IDLE.popitem()[1]._process:
            pass


atexit.register(_stop_idle)
os.register_at_fork(after_in_child=_disown)


def serve() -> None:
    """The server's end: answers the batches on stdin, until it is closed."""
    gc.set_threshold(100_000)  # numba makes many objects, and little garbage
    requests, replies, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    compiler, workers, warm_up = pickle.load(requests)
    compiler.load()
    for source in warm_up:
        _attempt(compiler, source)
    gc.freeze()  # so that the workers share its pages
    pool = futures.ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
    submitted: dict[str, futures.Future[bytes | None]] = {}
    while requests.peek(1):  # type: ignore[union-attr]
        sources, is_claimed = pickle.load(requests)
        numbers = {}
        for number, source in enumerate(sources):
            if source not in submitted:
                submitted[source] = pool.submit(_attempt, compiler, source)
            if is_claimed:
                numbers[submitted.pop(source)] = number
        for task in futures.as_completed(numbers):
            pickle.dump((numbers[task], task.result()), replies)
            replies.flush()
    pool.shutdown(cancel_futures=True)
    os._exit(0)  # the client is waiting


@functools.lru_cache(4)
def _attempt(compiler: Compiler, source: str) -> bytes | None:
    try:
        return compiler.object_code(source)
    except JitnetError:  # the client compiles it again, to raise this
        return None
