"""The kernel cache: from a routine to loaded code, by way of memory, disk, or the compiler."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from jitnet.backends.protocol import Backend, ScheduledKernel
from jitnet.runtime import disk_cache
from jitnet.runtime.stats import COUNTERS
from jitnet.utils import locks
from jitnet.utils.lru import LRUCache

_LOADED: LRUCache[tuple[Backend, str], Any] = LRUCache(
    2048
)  # a plan also holds the code that it uses
_BAR = 24


def fetch(backend: Backend, routines: Sequence[ScheduledKernel]) -> list[Any]:
    """The loaded code of each routine. What is missing is compiled as one batch."""
    wanted = {routine.digest: routine for routine in routines if routine.digest}
    found = {digest: _cached(backend, routine) for digest, routine in wanted.items()}
    missing = [wanted[digest] for digest, loaded in found.items() if loaded is None]
    COUNTERS.cache_hits += sum(
        x not in backend.runtime_library for x in {*wanted.values()} - {*missing}
    )
    if missing:
        with locks.COMPILE:  # another thread may have compiled some of them meanwhile
            found |= {routine.digest: _cached(backend, routine) for routine in missing}
            missing = [routine for routine in missing if found[routine.digest] is None]
            for routine, code in _with_progress(backend.compile(missing), len(missing)):
                COUNTERS.compiles += routine not in backend.runtime_library
                disk_cache.write(routine.digest, code)
                found[routine.digest] = _load(backend, routine, code)
    return [found.get(routine.digest) for routine in routines]


def _cached(backend: Backend, routine: ScheduledKernel) -> Any:
    loaded = _LOADED.lookup((backend, routine.digest))
    if loaded is None and (code := disk_cache.read(routine.digest)) is not None:
        return _load(backend, routine, code)
    return loaded


def _load(backend: Backend, routine: ScheduledKernel, code: bytes) -> Any:
    with locks.LOAD:
        return _LOADED.put((backend, routine.digest), backend.load(routine, code))


def _with_progress(
    results: Iterator[tuple[ScheduledKernel, bytes]], total: int
) -> Iterator[tuple[ScheduledKernel, bytes]]:
    """`results`, with a bar on standard error if that is a terminal and the wait is long."""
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
