"""Exporting a tensor's memory to a library that may write to it, without changing other tensors."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from jitnet.backends import dlpack, host
from jitnet.backends.cuda.runtime.arrays import DeviceArray
from jitnet.backends.protocol import Storage
from jitnet.utils import locks


def lent(tensor: Any) -> Storage:
    """The tensor's storage, marked as shared. It is copied first if anything else can see it.

    Reshapes, snapshots, the tape and compiled constants all hold storage without a copy, so
    reference counts decide.
    """
    tensor._storage()
    with locks.BIND:
        if not tensor._shared and (sys.getrefcount(tensor._data) > 2 or is_aliased(tensor._data)):
            tensor._data = tensor._data.copy()
        tensor._shared = True
        return tensor._data


def is_aliased(storage: Storage) -> bool:
    """Whether another object may refer to its memory. Of a custom backend's, that is unknown."""
    if isinstance(storage, np.ndarray):
        return host.is_aliased(storage)
    return not isinstance(storage, DeviceArray) or storage.is_aliased()


def capsule(tensor: Any, **options: Any) -> Any:
    """The tensor's `__dlpack__`."""
    storage = tensor._storage() if options.get("copy") else lent(tensor)
    if isinstance(storage, np.ndarray):
        return dlpack.pack(storage, **options)
    return storage.__dlpack__(**options)


def cuda_array_interface(tensor: Any) -> dict[str, Any]:
    """The tensor's `__cuda_array_interface__`.

    A consumer holds only the tensor, so the tensor keeps the memory even once it is assigned to or
    disposed of. A Variable that is exported again moves back into that memory, which bounds it.
    """
    if not isinstance(tensor._data, DeviceArray):
        raise AttributeError("only a tensor on a GPU has __cuda_array_interface__")
    with locks.BIND:
        tensor._loans = getattr(tensor, "_loans", set())
        earlier = [loan for loan in tensor._loans if loan.memory is tensor._data.memory]
        if earlier and not tensor._shared:
            tensor._data, tensor._shared = tensor._data.copy_to(earlier[0]), True
        storage: DeviceArray = lent(tensor)
        tensor._loans.add(storage)
    return storage.__cuda_array_interface__
