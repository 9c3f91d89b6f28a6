"""The kernel cache: finds a kernel's code by its digest in memory or on disk, or compiles it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from jitnet.backends.protocol import Backend, Compiled, ScheduledKernel
from jitnet.runtime import disk_cache
from jitnet.runtime.stats import COUNTERS
from jitnet.utils import locks
from jitnet.utils.lru import LRUCache

_LOADED: LRUCache[tuple[Backend, str], Any] = LRUCache(2048)  # a plan also holds its own code
_BAR = 24


def fetch(backend: Backend, kernels: Sequence[ScheduledKernel]) -> list[Any]:
    """Returns the loaded code of each kernel. Those not cached are compiled as one batch."""
    wanted = {kernel.digest: kernel for kernel in kernels if kernel.digest}
    found = {digest: _cached(backend, kernel) for digest, kernel in wanted.items()}
    missing = [wanted[digest] for digest, loaded in found.items() if loaded is None]
    COUNTERS.cache_hits += len({*wanted.values()} - {*missing, *backend.runtime_library})
    if missing:
        with locks.COMPILE:  # another thread may have compiled some of them meanwhile
            found |= {kernel.digest: _cached(backend, kernel) for kernel in missing}
            missing = [kernel for kernel in missing if found[kernel.digest] is None]
            for kernel, code in _with_progress(backend.compile(missing), len(missing)):
                COUNTERS.compiles += kernel not in backend.runtime_library
                disk_cache.write(kernel.digest, code)
                found[kernel.digest] = _load(backend, kernel, code)
    return [found.get(kernel.digest) for kernel in kernels]


def _cached(backend: Backend, kernel: ScheduledKernel) -> Any:
    loaded = _LOADED.lookup((backend, kernel.digest))
    if loaded is None and (code := disk_cache.read(kernel.digest)) is not None:
        return _load(backend, kernel, code)
    return loaded


def _load(backend: Backend, kernel: ScheduledKernel, code: bytes) -> Any:
    with locks.LOAD:
        return _LOADED.put((backend, kernel.digest), backend.load(kernel, code))


def _with_progress(results: Compiled, total: int) -> Compiled:
    """Yields `results`, with a progress bar if standard error is a terminal and there are many."""
    if total < 4 or not (sys.stderr and sys.stderr.isatty()):
        yield from results
        return

    def draw(done: int) -> None:
        bar = ("#" * (done * _BAR // total)).ljust(_BAR, ".")
        print(f"\rjitnet: compiling [{bar}] {done}/{total}", end="", file=sys.stderr, flush=True)

    try:
        draw(0)
        for done, result in enumerate(results, 1):
            draw(done)
            yield result
    finally:
        print("\r\033[K", end="", file=sys.stderr, flush=True)
