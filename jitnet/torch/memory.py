"""Runs an executable on the memory of torch's tensors, in order with torch's current stream."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from jitnet.backends.cuda.backend import CudaBackend
from jitnet.backends.cuda.runtime.arrays import DeviceArray
from jitnet.backends.cuda.targets import VECTOR
from jitnet.backends.protocol import Storage
from jitnet.compiler.ir.dtypes import DType
from jitnet.runtime.devices import gpu_name
from jitnet.runtime.plan import Executable

_LARGE = 1 << 22  # bytes
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)
_data_ptr = torch.Tensor.data_ptr
_BORROWED = object()  # the owner of memory that its tensor keeps alive for the length of a call
_IN_GRAPHS: list[object] = []  # torch's CUDA graphs use these kernels and constants, and own none


def device_name(device: Any) -> str:
    """jitnet's name for one of torch's devices."""
    return gpu_name(device.index or 0) if device.type == "cuda" else "cpu"


def random_seed(device: Any) -> Any:
    """A 0-d tensor from torch's generator, so that random ops follow `torch.manual_seed`."""
    return torch.randint(1 << 62, (), device=device)


def empty(shape: Sequence[int], strides: Sequence[int], dtype: Any, device: Any) -> Any:
    """A new tensor. A large one on the CPU gets huge pages, which take far fewer faults."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if (size := tensor.nbytes) >= _LARGE and tensor.is_cpu:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skipped, size - skipped, mmap.MADV_HUGEPAGE)
    return tensor


class Launcher:
    """An executable whose inputs and outputs are given as addresses.

    Only addresses are read, since `Tensor.numpy` would forbid the resizing that FSDP relies on.
    Most are the same at each call, so the storage that describes each is kept until it moves.
    """

    def __init__(self, executable: Executable, device: Any) -> None:
        graph, sizes = executable.plan.graph, executable.sizes
        self.executable, self._device, self._backend = executable, device, executable.plan.backend
        nodes = [*graph.inputs, *(node for node, _ in graph.outputs)]
        self._is_on_gpu = device.type == "cuda"
        self._forms = [(sizes.shape(node.shape), node.dtype) for node in nodes]
        self._last: tuple[list[int], list[Storage]] = [-1] * len(nodes), [None] * len(nodes)

    def __call__(self, captured: list[Storage], tensors: Sequence[Any]) -> None:
        """`captured` are the first inputs, and `tensors` the others and then the outputs."""
        if self._is_on_gpu and torch._C._cuda_getCurrentRawStream(self._device.index):
            self._run_on_side_stream(captured, tensors)
        else:
            self._run(captured, tensors)

    def _run(self, captured: list[Storage], tensors: Sequence[Any]) -> None:
        addresses, (known, storages) = [*map(_data_ptr, tensors)], self._last
        if addresses != known:
            slots = zip(addresses, known, storages, self._forms[len(captured) :], strict=False)
            storages = [
                x if new == old else self._storage(new, *form) for new, old, x, form in slots
            ]
            self._last = addresses, storages
        if isinstance(self._backend, CudaBackend):  # torch reads results without asking for errors
            self._backend.memory.raise_errors()
        self.executable.run(captured + storages)

    def _storage(self, address: int, shape: tuple[int, ...], dtype: DType) -> Storage:
        if isinstance(self._backend, CudaBackend):
            return DeviceArray(self._backend.memory, shape, dtype, address, _BORROWED)
        if not (size := math.prod(shape) * dtype.itemsize):
            return np.empty(shape, dtype)
        memory: Any = (ctypes.c_char * size).from_address(address)
        return np.ndarray(shape, dtype, memory)

    def _run_on_side_stream(self, captured: list[Storage], tensors: Sequence[Any]) -> None:
        """jitnet's kernels are on the default stream, which any other waits for and vice versa."""
        stream = torch.cuda.current_stream(self._device)
        if torch.cuda.is_current_stream_capturing():
            return self._record(stream, captured, tensors)
        default = torch.cuda.default_stream(self._device)
        default.wait_stream(stream)
        self._run(captured, tensors)
        stream.wait_stream(default)

    def _record(self, stream: Any, captured: list[Storage], tensors: Sequence[Any]) -> None:
        """Launches into torch's CUDA graph, with all temporary memory from that graph's pool."""
        assert isinstance(self._backend, CudaBackend)
        tensors = [_aligned(x) for x in tensors]

        def pool(size: int) -> int:
            return int(torch.empty(size, dtype=torch.uint8, device=self._device).data_ptr())

        _IN_GRAPHS.append((self.executable, [*captured]))
        with self._backend.memory.captured_by(stream.cuda_stream, pool):
            self._run(captured, tensors)


def _aligned(x: Any) -> Any:
    """`x`, or an aligned copy of the memory from its first element to its last."""
    if not x.data_ptr() % VECTOR:
        return x
    span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((span,), (1,)).clone()
