"""Tensors over the memory of another library's arrays."""

from __future__ import annotations

import operator
from typing import Any

import jitnet.lang as jl
from jitnet.backends import dlpack
from jitnet.backends.cuda.backend import CudaBackend
from jitnet.backends.cuda.runtime import external_arrays
from jitnet.backends.cuda.runtime.arrays import is_on_gpu
from jitnet.eager.base import TensorBase
from jitnet.eager.interop.exporting import lent
from jitnet.eager.jit.dispatch import builtin
from jitnet.errors import DeviceError, DTypeError, JitnetError
from jitnet.runtime.devices import backend_of, gpu_name


def from_dlpack(source: Any) -> Any:
    """A tensor that shares the memory of another library's array, if real and row-major.

    An array on a GPU may offer the CUDA array interface instead of DLPack.
    """
    on_gpu = is_on_gpu(source)
    if not on_gpu and not hasattr(source, "__dlpack__"):
        raise DTypeError(f"a {type(source).__name__} does not offer DLPack; use jn.tensor")
    try:
        return _on_gpu(source) if on_gpu else _on_cpu(source)
    except (BufferError, RuntimeError) as error:
        if isinstance(error, JitnetError):
            raise
        raise DeviceError(f"cannot share this {type(source).__name__}: {error}") from None


def _on_cpu(source: Any) -> Any:
    array = dlpack.unpack(source)
    if array.flags.c_contiguous and array.flags.aligned:
        return TensorBase._concrete._of_array(array, "cpu", shared=True)
    return TensorBase._concrete._of_array(array.copy(), "cpu")


def _on_gpu(source: Any) -> Any:
    if isinstance(source, TensorBase):
        return TensorBase._concrete(lent(source), source.device, shared=True)
    backend = backend_of(device := gpu_name(external_arrays.device_of(source)))
    assert isinstance(backend, CudaBackend)
    storage, shape, strides, offset = external_arrays.imported(source, backend.memory)
    if strides is None:
        return TensorBase._concrete(storage, device, shared=True)
    return _strided(TensorBase._concrete(storage, device), shape, strides, offset)


def strided(
    flat: jl.Value, shape: tuple[int, ...], strides: tuple[int, ...], start: int
) -> jl.Value:
    """The elements of `flat` that a strided array consists of."""
    return jl.compute(shape, lambda *index: flat[start + sum(map(operator.mul, index, strides))])


_strided = builtin(strided, sizes=("shape", "strides", "start"))
