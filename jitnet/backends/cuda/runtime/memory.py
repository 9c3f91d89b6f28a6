"""A GPU's caching allocator, transfers through pinned memory, and the kernels' error flags.

All work is in one stream, so an allocation can be reused as soon as Python drops it. One that was
lent to another library may still be in use on any stream, and first needs a fence.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from jitnet.backends.cuda.runtime.driver import Driver
from jitnet.errors import BoundsError, DeviceError, OutOfMemoryError

_GRAIN = 512
_STAGING = 1 << 24  # bytes
_CHUNK = _STAGING // 8  # the GPU copies one chunk while the host fills the next
_FLAGS = 4096


@functools.lru_cache(maxsize=4096)
def _rounded(size: int) -> int:
    grain = max(_GRAIN, 1 << size.bit_length() >> 4)
    return -(-size // grain) * grain or _GRAIN


class Allocation:
    """Device memory that goes back to its pool when it is dropped."""

    __slots__ = ("address", "pool", "size")

    def __init__(self, address: int, size: int, pool: list[int]) -> None:
        self.address, self.size, self.pool = address, size, pool

    def __del__(self) -> None:
        self.pool.append(self.address)


class DeviceMemory:
    """One GPU's memory. Call all but `allocate` and `lend` inside `with driver:`."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._returned: defaultdict[int, list[int]] = defaultdict(list)
        """Allocations that were lent and have been dropped, by size."""
        self._arena: Allocation | None = None
        self._graph_pool: Callable[[int], int] | None = None
        with driver:
            self._staging, self._staged = driver.pinned(_STAGING), 0
            self._flags_at = driver.pinned(8 * _FLAGS)
        self._flags = np.asarray((ctypes.c_int64 * _FLAGS).from_address(self._flags_at))
        self._flags[:] = 0
        self._checks: dict[tuple[str, ...], int] = {}

    def allocate(self, size: int) -> Allocation:
        """At least `size` bytes, and at most an eighth more."""
        idle = self._idle[size := _rounded(size)]
        try:
            return Allocation(idle.pop(), size, idle)
        except IndexError:
            with self.driver:
                if not (returned := self._returned[size]):
                    return Allocation(self._fresh(size), size, idle)
                address, *others = [returned.pop() for _ in range(len(returned))]
                self.driver.wait_for_others()
                idle += others
                return Allocation(address, size, idle)

    def lend(self, allocation: Allocation) -> None:
        """Marks `allocation` as used by another library."""
        allocation.pool = self._returned[allocation.size]

    def _fresh(self, size: int) -> int:
        try:
            return self.driver.allocate(size)
        except OutOfMemoryError:
            gc.collect()
            self.release()
        try:
            return self.driver.allocate(size)
        except OutOfMemoryError:
            free, total = (f"{n / 2**30:.2f}" for n in self.driver.memory())
            raise OutOfMemoryError(
                f"the GPU is out of memory: {size / 2**30:.2f} GiB more are needed, "
                f"and {free} of its {total} GiB are free"
            ) from None

    def release(self) -> None:
        """Gives the driver all memory that is not in use."""
        self._arena = None
        if any(self._returned.values()):
            self.driver.wait_for_others()
        self.driver.synchronize()
        for idle in [*self._idle.values(), *self._returned.values()]:
            while idle:
                self.driver.free(idle.pop())

    def arena(self, size: int) -> Allocation:
        """The memory for a run's intermediates. All plans share it, so it grows to the largest."""
        if self._graph_pool is not None:
            return Allocation(self._graph_pool(size), size, [])
        if self._arena is None or self._arena.size < size:
            if self._arena is not None:
                self.release()
            self._arena = self.allocate(size)
        return self._arena

    @contextlib.contextmanager
    def captured_by(self, stream: int, pool: Callable[[int], int]) -> Iterator[None]:
        """Records runs in another library's CUDA graph. `pool(size)` gives memory that it owns."""
        with self.driver, self.driver.capturing_on(stream):
            self._graph_pool = pool
            try:
                yield
            finally:
                self._graph_pool = None

    def _stage(self, size: int) -> int:
        if self.driver.is_capturing:
            raise DeviceError("a CUDA graph cannot capture a copy to or from the host")
        if self._staged + size > _STAGING:
            self.driver.synchronize()
            self._staged = 0
        start, self._staged = self._staged, self._staged + -(-size // 64) * 64
        return self._staging + start

    def upload(self, target: int, source: int, size: int) -> None:
        """Starts a copy from host memory, which may change as soon as this returns."""
        for start in range(0, size, _CHUNK):
            length = min(size - start, _CHUNK)
            ctypes.memmove(staged := self._stage(length), source + start, length)
            self.driver.copy(target + start, staged, length)

    def download(self, target: int, source: int, size: int) -> None:
        """Copies to host memory."""
        for start in range(0, size, _STAGING):
            length = min(size - start, _STAGING)
            self.driver.copy(staged := self._stage(length), source + start, length)
            self.synchronize()
            ctypes.memmove(target + start, staged, length)

    def flag(self, messages: tuple[str, ...]) -> int:
        """The address at which a kernel writes which of `messages` to raise."""
        return self._flags_at + 8 * (self._checks.setdefault(messages, len(self._checks)) % _FLAGS)

    def synchronize(self) -> None:
        """Waits for all work, and raises if a bounds check has failed since the last time."""
        self.driver.synchronize()
        self._staged = 0
        self.raise_errors()

    def check(self) -> None:
        """Like `synchronize`, but waits only for the driver's last `record_event`."""
        self.driver.wait_event()
        self.raise_errors()

    def raise_errors(self) -> None:
        """Raises for the bounds checks that have failed by now, without waiting."""
        flags = self._flags[: len(self._checks)]
        if flags.any():
            raised = ((flags[n % _FLAGS], messages) for messages, n in self._checks.items())
            found = [messages[k - 1] for k, messages in raised if 0 < k <= len(messages)]
            flags[:] = 0
            raise BoundsError("; or ".join(found))
