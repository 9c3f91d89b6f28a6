"""Arrays on a GPU, and their export by DLPack and the CUDA array interface."""

from __future__ import annotations

import math
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from jitnet.backends import dlpack
from jitnet.backends.cuda.runtime.driver import DEFAULT_STREAMS, STREAM
from jitnet.backends.cuda.runtime.memory import Allocation, DeviceMemory
from jitnet.compiler.ir.dtypes import Array, DType

_NO_SYNCHRONIZATION = -1  # as a consumer's stream, in DLPack


class DeviceArray:
    """A row-major array in device memory, which `owner` keeps alive."""

    __slots__ = (
        "__weakref__", "address", "dtype", "memory", "nbytes", "on_side_stream", "owner", "shape",
    )  # fmt: skip

    def __init__(
        self,
        memory: DeviceMemory,
        shape: tuple[int, ...],
        dtype: DType,
        address: int = 0,
        owner: object = None,
        on_side_stream: bool = False,
    ) -> None:
        """Without an `owner`, it gets fresh memory."""
        self.memory, self.shape, self.dtype = memory, shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        if owner is None:
            owner = memory.allocate(self.nbytes)
            address = owner.address
        self.address, self.owner = address, owner
        self.on_side_stream = on_side_stream
        """Whether another library may use it outside our stream, so that each use needs a fence."""

    def reshape(self, shape: tuple[int, ...]) -> DeviceArray:
        """The same memory under another shape."""
        shared = self.address, self.owner, self.on_side_stream
        return DeviceArray(self.memory, tuple(shape), self.dtype, *shared)

    def copy(self) -> DeviceArray:
        """The same elements in fresh memory."""
        return self.copy_to(DeviceArray(self.memory, self.shape, self.dtype))

    def copy_to(self, target: DeviceArray) -> DeviceArray:
        """`target`, overwritten with these elements."""
        driver = self.memory.driver
        with driver.fenced() if self.on_side_stream or target.on_side_stream else driver:
            driver.copy(target.address, self.address, self.nbytes)
        return target

    def is_aliased(self) -> bool:
        """Whether another array, of any library, may refer to the same memory."""
        return not isinstance(self.owner, Allocation) or sys.getrefcount(self.owner) > 2

    def _lend(self, stream: int | None) -> dict[str, Any]:
        """Marks it as exported to `stream` (None if unknown), and returns its array interface."""
        with self.memory.driver:
            self.memory.check()  # the consumer would never learn that an index was out of range
        self.on_side_stream |= stream not in DEFAULT_STREAMS
        if isinstance(self.owner, Allocation):
            self.memory.lend(self.owner)
        data = self.address, False
        return {"shape": self.shape, "typestr": self.dtype.str, "strides": None, "data": data}

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        empty = {} if self.nbytes else {"data": (0, False)}
        return self._lend(None) | empty | {"version": 3, "stream": STREAM}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.memory.driver.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError("this tensor is on a GPU; move it with .to() first")
        array, driver, stream = self.copy() if copy else self, self.memory.driver, stream or STREAM
        if stream not in (STREAM, _NO_SYNCHRONIZATION):
            with driver:
                driver.order(STREAM, stream)
        interface = array._lend(stream) | {"typestr": f"<u{self.dtype.itemsize}"}
        described = descriptor_array(interface, array).view(self.dtype)
        return dlpack.pack(described, self.__dlpack_device__(), max_version=max_version)


def descriptor_array(interface: dict[str, Any], owner: object) -> Array:
    """A numpy array that describes device memory and holds `owner`. It must never be read."""
    described = {key: interface.get(key) for key in ("shape", "typestr", "strides", "data")}
    return np.asarray(SimpleNamespace(__array_interface__=described | {"version": 3}, owner=owner))


def is_on_gpu(source: Any) -> bool:
    """Whether `source` exports device memory or managed memory."""
    if hasattr(source, "__dlpack_device__"):
        return source.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    return hasattr(source, "__cuda_array_interface__")
