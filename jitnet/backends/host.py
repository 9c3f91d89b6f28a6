"""Storage for the devices that use host memory: row-major numpy arrays."""

from __future__ import annotations

import math
import sys
from pathlib import Path

import numpy as np

from jitnet.backends import host_allocator
from jitnet.compiler.ir.dtypes import Array, DType
from jitnet.errors import out_of_memory
from jitnet.utils.memory import aligned_empty

_ALLOCATOR = host_allocator.CachingAllocator()
_HUGE = 1 << 30


def _format(size: int) -> str:
    return f"{size / 2**40:#.3g} TiB" if size >> 40 else f"{size / 2**30:.1f} GiB"


def _check_capacity(size: int) -> None:
    """Refuses an impossible size. With overcommit it would be granted, and the process killed."""
    if (report := Path("/proc/meminfo")).exists():
        rows = map(str.split, report.read_text().splitlines())
        total = sum(int(row[1]) << 10 for row in rows if row[0] in ("MemTotal:", "SwapTotal:"))
        if size > total:
            raise MemoryError(f"{_format(size)} are needed, and it has {_format(total)} in all")


def plain(array: Array) -> Array:
    """`array`, or a contiguous copy if it is strided, unaligned or byte-swapped."""
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def is_aliased(array: Array) -> bool:
    """Whether `array` is read-only, or its memory may be reachable other than through it."""
    if not array.flags.writeable or _owns_memory(array):
        return not array.flags.writeable
    return not _owns_memory(array.base) or sys.getrefcount(array.base) > 2


def _owns_memory(array: object) -> bool:
    """Whether it is an array that every view of its memory has as its `base`."""
    if not isinstance(array, np.ndarray):
        return False
    return array.flags.owndata or isinstance(array.base, host_allocator.CachedBlock)


class HostStorage:
    """The storage methods of the backend protocol."""

    def write(self, array: Array) -> Array:
        return plain(array)

    constant = write

    def read(self, storage: Array) -> Array:
        return storage

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Allocates memory that nothing else refers to."""
        size = math.prod(shape) * dtype.itemsize
        try:
            if size < host_allocator.SMALLEST:
                return np.empty(shape, dtype)
            if size <= host_allocator.LARGEST:
                return _ALLOCATOR.empty(shape, dtype, size)
            if size > _HUGE:
                _check_capacity(size)
            return aligned_empty(shape, dtype)
        except MemoryError as error:
            raise out_of_memory(error) from None

    def trim(self) -> None:
        """Does nothing, since the allocator caches little."""

    def synchronize(self) -> None:
        """Nothing runs in the background here."""

    check = synchronize
