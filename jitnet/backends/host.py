"""Storage for the devices that work in the host's own memory: plain numpy arrays."""

from __future__ import annotations

import math

import numpy as np

from jitnet.backends import recycling
from jitnet.compiler.dtypes import Array, DType
from jitnet.errors import out_of_memory

_RECYCLER = recycling.Recycler()


def plain(array: Array) -> Array:
    """`array` itself, unless it is strided, unaligned or byte-swapped."""
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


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
            if recycling.SMALLEST <= size <= recycling.LARGEST:
                return np.ndarray(shape, dtype, _RECYCLER.block(size))
            return np.empty(shape, dtype)
        except MemoryError as error:
            raise out_of_memory(error) from None

    def trim(self) -> None:
        """What is kept for reuse here is small."""

    def synchronize(self) -> None:
        """Nothing runs in the background here."""

    check = synchronize
