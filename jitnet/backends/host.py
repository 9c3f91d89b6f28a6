"""Storage for the devices that work in the host's own memory: plain numpy arrays."""

from __future__ import annotations

import math
import sys
from pathlib import Path

import numpy as np

from jitnet.backends import host_allocator
from jitnet.compiler.constants import ALIGNMENT, aligned_empty, aligned_in
from jitnet.compiler.ir.dtypes import Array, DType
from jitnet.errors import out_of_memory

_RECYCLER = host_allocator.Recycler()
_HUGE = 1 << 30


def _spelled(size: int) -> str:
    return f"{size / 2**40:#.3g} TiB" if size >> 40 else f"{size / 2**30:.1f} GiB"


def _check_room(size: int) -> None:
    """A system that always overcommits grants any size, and kills the process that uses it."""
    if (report := Path("/proc/meminfo")).exists():
        rows = map(str.split, report.read_text().splitlines())
        room = sum(int(row[1]) << 10 for row in rows if row[0] in ("MemTotal:", "SwapTotal:"))
        if size > room:
            raise MemoryError(f"{_spelled(size)} are needed, and it has {_spelled(room)} in all")


def plain(array: Array) -> Array:
    """`array` itself, unless it is strided, unaligned or byte-swapped."""
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def is_aliased(array: Array) -> bool:
    """Whether `array` is read-only, or a view of memory that something else may refer to."""
    if not array.flags.writeable or array.base is None:
        return not (array.flags.writeable and array.flags.owndata)
    if not isinstance(array.base, np.ndarray) or not array.base.flags.owndata:
        return True
    return sys.getrefcount(array.base) > 2 + _RECYCLER.holds(array.base)


class HostStorage:
    """The storage half of the backend protocol."""

    def write(self, array: Array) -> Array:
        """`array` itself, if it is plain."""
        return plain(array)

    constant = write

    def read(self, storage: Array) -> Array:
        """The array itself."""
        return storage

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Memory that nothing else refers to."""
        size = math.prod(shape) * dtype.itemsize
        try:
            if size < host_allocator.SMALLEST:
                return np.empty(shape, dtype)
            if size <= host_allocator.LARGEST:
                return aligned_in(_RECYCLER.block(size + ALIGNMENT), shape, dtype)
            if size > _HUGE:
                _check_room(size)
            return aligned_empty(shape, dtype)
        except MemoryError as error:
            raise out_of_memory(error) from None

    def trim(self) -> None:
        """What is kept for reuse here is small."""

    def synchronize(self) -> None:
        """Nothing runs in the background here."""

    check = synchronize
