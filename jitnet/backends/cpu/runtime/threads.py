"""The thread pool. Workers sleep on a semaphore in Python, and spin in native code when awake."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar

from jitnet.backends.cores import cores
from jitnet.backends.cpu.runtime import denormals, opcodes
from jitnet.compiler.ir.dtypes import INT64
from jitnet.errors import ArgumentError
from jitnet.utils.memory import aligned_empty

_MAX_THREADS = 1024
_POOLS: weakref.WeakSet[Pool] = weakref.WeakSet()


def _checked(count: object, of: str) -> int:
    if not str(count).isdecimal() or not 1 <= int(str(count)) <= _MAX_THREADS:
        raise ArgumentError(f"{of} must be a whole number from 1 to {_MAX_THREADS}, not {count!r}")
    return int(str(count))


class Pool:
    """A pool of `threads` threads, counting the caller's. Workers start on first use."""

    def __init__(self, threads: int, flushes_denormals: bool = False) -> None:
        self.threads, self.flushes_denormals = threads, flushes_denormals
        self._table = aligned_empty((opcodes.QUEUES + threads * opcodes.PADDING,), INT64)
        self.address, self.retired = self._table.ctypes.data, False
        self._reset()
        _POOLS.add(self)

    def _reset(self) -> None:
        self._table[:] = 0
        self._table[opcodes.THREADS] = self.threads
        self._semaphores: list[threading.Lock] = []
        self._starting = threading.Lock()

    def wake(self, serve: Callable[[int, int], int]) -> None:
        """Makes every worker look for tasks. One that is already awake looks once more."""
        if not self._semaphores:
            self._start(serve)
        for semaphore in self._semaphores:
            if semaphore.locked():
                with contextlib.suppress(RuntimeError):  # another caller released it first
                    semaphore.release()

    def _start(self, serve: Callable[[int, int], int]) -> None:
        def live(semaphore: threading.Lock, number: int) -> None:
            while semaphore.acquire() and not self.retired:
                if self.flushes_denormals:
                    denormals.flushed(serve, self.address, number)
                else:
                    serve(self.address, number)

        with self._starting, contextlib.suppress(RuntimeError):  # fewer threads also work
            for number in range(len(self._semaphores) + 1, self.threads):
                semaphore = threading.Lock()
                threading.Thread(None, live, "jitnet", (semaphore, number), daemon=True).start()
                self._semaphores.append(semaphore)

    def retire(self) -> None:
        """Stops the workers."""
        self.retired = True
        if self._semaphores:
            self.wake(lambda *_: 0)


_pool: Pool | None = None

PRIVATE: ContextVar[Pool | None] = ContextVar("pool", default=None)
"""The pool that runs in this context use instead of the process's."""


def private_pool(threads: int, owner: object, flushes_denormals: bool = False) -> Pool:
    """A pool for `PRIVATE`, whose workers stop when `owner` is collected."""
    private = Pool(_checked(threads, "the number of threads"), flushes_denormals)
    weakref.finalize(owner, private.retire).atexit = False
    return private


def pool() -> Pool:
    """The pool in use."""
    return PRIVATE.get() or _pool or _process_pool()


def _process_pool() -> Pool:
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
    for inherited in _POOLS:  # a child has none of its parent's threads
        inherited._reset()


os.register_at_fork(after_in_child=_after_fork)
