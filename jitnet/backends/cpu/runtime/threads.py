"""The pool: threads that sleep in Python, and while awake spin in the native runner."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable

from jitnet.backends.cores import cores
from jitnet.backends.cpu.runtime import opcodes
from jitnet.compiler.constants import aligned_empty
from jitnet.compiler.ir.dtypes import INT64
from jitnet.errors import ArgumentError

_MOST_THREADS = 1024


def _checked(count: object, what: str) -> int:
    if not str(count).isdecimal() or not 1 <= int(str(count)) <= _MOST_THREADS:
        raise ArgumentError(
            f"{what} must be a whole number from 1 to {_MOST_THREADS}, not {count!r}"
        )
    return int(str(count))


class Pool:
    """A number of threads, counting the caller's. They start when they are first needed."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._table = aligned_empty((opcodes.SHARES + threads * opcodes.LINE,), INT64)
        self._table[:] = 0
        self._table[opcodes.THREADS] = threads
        self.address = self._table.ctypes.data
        self._bells: list[threading.Lock] = []
        self._starting = threading.Lock()
        self.retired = False

    def wake(self, serve: Callable[[int, int], int]) -> None:
        """Has every thread look for work. One that is awake already will look once more."""
        if not self._bells:
            self._start(serve)
        for bell in self._bells:
            if bell.locked():
                with contextlib.suppress(RuntimeError):  # another caller rang it first
                    bell.release()

    def _start(self, serve: Callable[[int, int], int]) -> None:
        def live(bell: threading.Lock, number: int) -> None:
            while bell.acquire() and not self.retired:
                serve(self.address, number)

        with self._starting, contextlib.suppress(RuntimeError):  # fewer threads do as well
            for number in range(len(self._bells) + 1, self.threads):
                bell = threading.Lock()
                threading.Thread(
                    target=live, args=(bell, number), name="jitnet", daemon=True
                ).start()
                self._bells.append(bell)

    def retire(self) -> None:
        """Ends the threads."""
        self.retired = True
        if self._bells:
            self.wake(lambda *_: 0)


_pool: Pool | None = None


def pool() -> Pool:
    """The pool in use."""
    global _pool
    if _pool is None:
        wanted = os.environ.get("JITNET_THREADS")
        _pool = Pool(_checked(wanted, "JITNET_THREADS") if wanted else cores())
    return _pool


def set_threads(n: int) -> None:
    """Sets how many threads the CPU's kernels use. No result depends on it."""
    global _pool
    old, _pool = _pool, Pool(_checked(n, "the number of threads"))
    if old is not None:
        old.retire()


def get_threads() -> int:
    """How many threads the CPU's kernels use."""
    return pool().threads


def _after_fork() -> None:
    global _pool
    if _pool is not None:  # a child has none of its parent's threads
        _pool.retired, _pool = True, Pool(_pool.threads)


os.register_at_fork(after_in_child=_after_fork)
