"""Arrays on a GPU, and sharing them with other libraries without a copy.

numpy packs and unpacks the DLPack capsules, around an array whose memory it never touches. All
that is left to do here is to change the device that a capsule names.
"""

from __future__ import annotations

import ctypes
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from jitnet.backends.cuda.driver import STREAM, ordinal_of
from jitnet.backends.cuda.memory import Memory
from jitnet.compiler.dtypes import DType, as_dtype
from jitnet.errors import DeviceError

HOST, CUDA = 1, 2
"""Kinds of device, in DLPack."""
_UNSIGNED, _BFLOAT = 1, 4  # kinds of element


class DeviceArray:
    """Row-major elements in memory that `owner` keeps alive."""

    __slots__ = ("__weakref__", "address", "dtype", "memory", "nbytes", "owner", "shape")

    def __init__(
        self,
        memory: Memory,
        shape: tuple[int, ...],
        dtype: DType,
        address: int = 0,
        owner: object = None,
    ) -> None:
        """Without an `owner`, it gets fresh memory."""
        self.memory, self.shape, self.dtype = memory, shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        if owner is None:
            owner = memory.block(self.nbytes)
            address = owner.address
        self.address, self.owner = address, owner

    def reshape(self, shape: tuple[int, ...]) -> DeviceArray:
        """The same memory under another shape."""
        return DeviceArray(self.memory, tuple(shape), self.dtype, self.address, self.owner)

    def copy(self) -> DeviceArray:
        """The same elements in fresh memory."""
        fresh = DeviceArray(self.memory, self.shape, self.dtype)
        with self.memory.driver:
            self.memory.driver.copy(fresh.address, self.address, self.nbytes)
        return fresh

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        interface = {"shape": self.shape, "typestr": self.dtype.str, "strides": None}
        return interface | {"data": (self.address, False), "version": 3, "stream": STREAM}

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.memory.driver.ordinal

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
        array, driver = self.copy() if copy else self, self.memory.driver
        if stream not in (None, -1, 0, STREAM):
            with driver:
                driver.order(STREAM, stream)
        interface = array.__cuda_array_interface__
        if is_bfloat := self.dtype.name == "bfloat16":  # which numpy does not know
            interface["typestr"] = "<u2"
        options = {} if max_version is None else {"max_version": max_version}
        capsule = _stand_in(interface, array).__dlpack__(**options)
        header = _header(capsule)
        header.device[:] = self.__dlpack_device__()
        header.kind = _BFLOAT if is_bfloat else header.kind
        return capsule


class _Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
    )


def _header(capsule: Any) -> _Header:
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    label = name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    start = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, label)
    return _Header.from_address(start + 32 * label.endswith(b"versioned"))


def _stand_in(interface: dict[str, Any], owner: object) -> Any:
    """A numpy array that describes device memory. It must never be read."""
    described = {key: interface.get(key) for key in ("shape", "typestr", "strides", "data")}
    return np.asarray(SimpleNamespace(__array_interface__=described | {"version": 3}, owner=owner))


def is_on_gpu(source: Any) -> bool:
    """Whether `source` offers memory on a GPU."""
    if hasattr(source, "__dlpack_device__"):
        return bool(source.__dlpack_device__()[0] == CUDA)
    return hasattr(source, "__cuda_array_interface__")


class Foreign(NamedTuple):
    """Another library's array, for as long as `owner` is held."""

    ordinal: int
    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In elements; None if it is row-major."""
    stream: int | None
    """The stream that may still be writing it."""
    owner: object


def described(source: Any) -> Foreign:
    """What `source` offers, by DLPack or else by the CUDA array interface."""
    if hasattr(source, "__dlpack__"):
        capsule, stream = source.__dlpack__(stream=STREAM), None
        header = _header(capsule)
        ordinal, kind = header.device[1], header.kind
        header.device[:], header.kind = (HOST, 0), _UNSIGNED if kind == _BFLOAT else kind
        try:
            array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
        finally:
            header.device[:], header.kind = (CUDA, ordinal), kind
        dtype = as_dtype("bfloat16" if kind == _BFLOAT else array.dtype)
    else:
        interface = source.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise DeviceError("a masked array cannot be shared")
        array, stream = _stand_in(interface, source), interface.get("stream")
        ordinal, dtype = ordinal_of(array.ctypes.data) if array.size else 0, as_dtype(array.dtype)
    strides = (
        None if array.flags.c_contiguous else tuple(n // dtype.itemsize for n in array.strides)
    )
    return Foreign(ordinal, array.ctypes.data, dtype, array.shape, strides, stream, array)
