"""The kernel cache: finds a kernel's code by its digest in memory or on disk, or compiles it."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import Any

from jitnet.backends.protocol import Backend, Compiled, KernelSpec, ScheduledKernel
from jitnet.runtime import disk_cache
from jitnet.runtime.stats import COUNTERS
from jitnet.utils import locks
from jitnet.utils.lru import LRUCache

_BAR = 24
_PATIENCE = 2.0  # seconds


class Code:
    """A kernel's object code. It is loaded when a plan first runs it."""

    def __init__(self, object_code: bytes) -> None:
        self.object_code = object_code
        self._loaded: Any = None

    def loaded(self, backend: Backend, kernel: KernelSpec) -> Any:
        """The result of `backend.load`; None if there is no code."""
        if self._loaded is None and self.object_code:
            with locks.LOAD:
                if self._loaded is None:
                    self._loaded = backend.load(kernel, self.object_code)
        return self._loaded


_NO_CODE = Code(b"")
_LOADED: LRUCache[tuple[Backend, str], Code] = LRUCache(2048)  # a plan also holds its own code


def fetch(backend: Backend, kernels: Sequence[ScheduledKernel]) -> list[Code]:
    """Returns the code of each kernel. Those not cached are compiled as one batch."""
    wanted = {kernel.digest: kernel for kernel in kernels if kernel.digest}
    found = {digest: _cached(backend, digest) for digest in wanted}
    missing = [wanted[digest] for digest, code in found.items() if code is None]
    COUNTERS.cache_hits += len({*wanted.values()} - {*missing, *backend.runtime_library})
    if missing:
        with locks.COMPILE:  # another thread may have compiled some of them meanwhile
            found |= {kernel.digest: _cached(backend, kernel.digest) for kernel in missing}
            missing = [kernel for kernel in missing if found[kernel.digest] is None]
            for kernel, code in _with_progress(backend.compile(missing), len(missing)):
                COUNTERS.compiles += kernel not in backend.runtime_library
                disk_cache.write(kernel.digest, code)
                found[kernel.digest] = shared(backend, kernel.digest, code)
    return [found.get(kernel.digest) or _NO_CODE for kernel in kernels]


def warm_up(backend: Backend) -> None:
    """Lets the compiler start while a large graph that has no saved plan is traced and lowered."""
    backend.warm_up([x for x in backend.runtime_library if not _cached(backend, x.digest)])


def submit(backend: Backend, kernel: ScheduledKernel) -> None:
    """Lets a compiler that is waiting start on `kernel`, ahead of its `fetch`."""
    backend.submit(x for x in [kernel] if not _cached(backend, x.digest))


def shared(backend: Backend, digest: str, object_code: bytes) -> Code:
    """The one `Code` that all plans have for the kernel `digest`."""
    return _LOADED.lookup((backend, digest)) or _LOADED.put((backend, digest), Code(object_code))


def _cached(backend: Backend, digest: str) -> Code | None:
    code = _LOADED.lookup((backend, digest))
    if code is None and (object_code := disk_cache.read(digest)) is not None:
        return shared(backend, digest, object_code)
    return code


class _Streak:
    """Times a series of batches with short pauses between, as a model of many plans compiles."""

    start = end = -_PATIENCE

    def is_long(self) -> bool:
        if (now := time.monotonic()) - self.end > _PATIENCE / 2:
            self.start = now
        return now - self.start > _PATIENCE


_STREAK = _Streak()


def _with_progress(results: Compiled, total: int) -> Compiled:
    """Yields `results`, with a progress bar on a terminal if the wait is long."""
    is_long = _STREAK.is_long() or total >= 4
    if not (is_long and total and sys.stderr and sys.stderr.isatty()):
        yield from results
        _STREAK.end = time.monotonic()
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
        _STREAK.end = time.monotonic()
        print("\r\033[K", end="", file=sys.stderr, flush=True)
