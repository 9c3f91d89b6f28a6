"""Importing another library's GPU array, by DLPack or the CUDA array interface."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from jitnet.backends import dlpack
from jitnet.backends.cuda.runtime.arrays import DeviceArray, descriptor_array
from jitnet.backends.cuda.runtime.driver import DEFAULT_STREAMS, STREAM, ordinal_of
from jitnet.backends.cuda.runtime.memory import DeviceMemory
from jitnet.compiler.ir.dtypes import Array, as_dtype


class Imported(NamedTuple):
    """An array as a view of contiguous storage."""

    storage: DeviceArray
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In elements; None if `storage` is the array itself, and not a flat span around it."""
    offset: int = 0


def device_of(source: Any) -> int:
    """The ordinal of the GPU that holds `source`."""
    if hasattr(source, "__dlpack_device__"):
        return int(source.__dlpack_device__()[1])
    address = source.__cuda_array_interface__["data"][0]
    return ordinal_of(address) if address else 0


def imported(source: Any, memory: DeviceMemory) -> Imported:
    """The memory of `source`, with our stream waiting for its pending writes."""
    with memory.driver.current():  # a producer orders the current stream of the current device
        array, stream = _exported(source, memory)
    dtype, address = as_dtype(array.dtype), array.ctypes.data
    on_side_stream = stream not in DEFAULT_STREAMS
    if not array.dtype.isnative:
        raise BufferError("its elements are byte-swapped")
    if array.flags.c_contiguous:
        storage = DeviceArray(memory, array.shape, dtype, address, array, on_side_stream)
        return Imported(storage, array.shape, None)
    if any(stride % dtype.itemsize for stride in array.strides):
        raise BufferError(f"its strides {array.strides} are not multiples of its element size")
    strides = tuple(stride // dtype.itemsize for stride in array.strides)
    spans = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
    offset, length = -sum(x for x in spans if x < 0), sum(map(abs, spans)) + 1
    start = address - offset * dtype.itemsize
    span = DeviceArray(memory, (length,), dtype, start, array, on_side_stream)
    return Imported(span, array.shape, strides, offset)


def _exported(source: Any, memory: DeviceMemory) -> tuple[Array, int | None]:
    """A `descriptor_array` for `source`, and the stream that its library works on, if known."""
    torch = sys.modules.get("torch")
    if torch and isinstance(source, torch.Tensor):
        # torch keeps a current device of its own, and its array interface names no stream.
        with torch.cuda.device(source.device):
            stream = torch.cuda.current_stream().cuda_stream
            return dlpack.unpack(source, stream=STREAM), stream
    if hasattr(source, "__dlpack__"):  # which does not tell the producer's stream
        array = dlpack.unpack(source, stream=STREAM)
        return array, getattr(source, "__cuda_array_interface__", {}).get("stream")
    interface = source.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise BufferError("it has a mask")
    if (stream := interface.get("stream")) not in (None, *DEFAULT_STREAMS):
        with memory.driver:
            memory.driver.order(stream, STREAM)
    return descriptor_array(interface, source), stream
