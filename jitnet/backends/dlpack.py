"""Packs and unpacks DLPack capsules, for memory on any device.

numpy builds and reads the capsules, without touching the memory. This module only rewrites the two
fields that numpy would refuse: the device, and a dtype such as bfloat16.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from jitnet.compiler.ir.dtypes import Array, as_dtype
from jitnet.errors import ArgumentError

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
"""Values of DLDeviceType."""

_UNSIGNED = 1
_TYPE_CODES = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
"""The DLDataTypeCode of each dtype that numpy lacks."""
_TYPE_NAMES = {code: name for name, code in _TYPE_CODES.items()}
_VERSIONED_PREFIX = 32  # the bytes before the DLTensor in a DLManagedTensorVersioned

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The first fields of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def _header(capsule: Any) -> _Header:
    name = _capsule_name(capsule)
    offset = _VERSIONED_PREFIX if name.endswith(b"versioned") else 0
    return _Header.from_address(_capsule_pointer(capsule, name) + offset)


def pack(array: Array, device: tuple[int, int] = (CPU, 0), **options: Any) -> Any:
    """A capsule for `array`, whose memory is on `device`. `options` are those of `__dlpack__`."""
    code = _TYPE_CODES.get(array.dtype.name)
    capsule = (array.view(f"u{array.itemsize}") if code else array).__dlpack__(**options)
    header = _header(capsule)
    header.device[:], header.type_code = device, code or header.type_code
    return capsule


class Capsule:
    """A DLPack producer of one capsule that exists already."""

    def __init__(self, capsule: Any) -> None:
        if (name := _capsule_name(capsule)) not in (b"dltensor", b"dltensor_versioned"):
            raise ArgumentError("this capsule is not DLPack's, or it has been consumed")
        self._capsule, self.has_flags = capsule, name.endswith(b"versioned")

    def __dlpack__(self, **request: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, ...]:
        return tuple(_header(self._capsule).device)


class _AsHostArray:
    """A DLPack producer that presents another's capsule as one that numpy accepts."""

    def __init__(self, source: Any, options: dict[str, Any]) -> None:
        self._source, self._options = source, options

    def __dlpack__(self, **request: Any) -> Any:
        # `request` holds numpy's version; it asks again without one if that raises TypeError.
        self._capsule = self._source.__dlpack__(**request | self._options)
        self.header = header = _header(self._capsule)
        self.original = _Header.from_buffer_copy(header)
        if header.device[0] in (CUDA, CUDA_MANAGED):
            header.device[:] = CPU, 0
        if header.type_code in _TYPE_NAMES:
            header.type_code = _UNSIGNED
        return self._capsule


def unpack(source: Any, **options: Any) -> Array:
    """An array over the memory that `source` exports. If that is on a GPU, it must not be read."""
    if hasattr(source, "resolve_neg"):  # torch exports a lazily negated view without its sign
        source = source.resolve_neg()
    producer = _AsHostArray(source, options)
    array = np.from_dlpack(producer)
    header, original = producer.header, producer.original
    header.device[:], header.type_code = original.device, original.type_code  # for the deleter
    name = _TYPE_NAMES.get(original.type_code)
    return array.view(as_dtype(name)) if name else array
