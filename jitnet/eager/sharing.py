"""Tensors over the memory of another library's arrays."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

import jitnet.lang as jl
from jitnet.backends.cuda import arrays
from jitnet.backends.cuda.backend import CudaBackend
from jitnet.eager.base import TensorBase
from jitnet.eager.dispatch import builtin
from jitnet.errors import DeviceError, DTypeError
from jitnet.runtime.registry import backend_of, gpu_name


def from_dlpack(source: Any) -> Any:
    """A tensor that shares the memory of another library's array, if real and row-major.

    An array on a GPU may offer the CUDA array interface instead of DLPack.
    """
    on_gpu = arrays.is_on_gpu(source)
    if not on_gpu and not hasattr(source, "__dlpack__"):
        raise DTypeError(f"a {type(source).__name__} does not offer DLPack; use jn.tensor")
    try:
        array = arrays.described(source) if on_gpu else np.from_dlpack(source)
    except (BufferError, RuntimeError) as error:
        raise DeviceError(f"cannot share this {type(source).__name__}: {error}") from None
    if isinstance(array, arrays.Foreign):
        return _on_gpu(array)
    if array.flags.c_contiguous and array.flags.aligned:
        return TensorBase._concrete._of_array(array, "cpu", shared=True)
    return TensorBase._concrete._of_array(array.copy(), "cpu")


def _on_gpu(array: arrays.Foreign) -> Any:
    backend = backend_of(device := gpu_name(array.ordinal))
    assert isinstance(backend, CudaBackend)
    if array.strides is None:
        return TensorBase._concrete(backend.adopt(array, array.shape), device, shared=True)
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    memory = backend.adopt(array, (sum(map(abs, reaches)) + 1,), -before)
    return _strided(TensorBase._concrete(memory, device), array.shape, array.strides, before)


def strided(
    flat: jl.Value, shape: tuple[int, ...], strides: tuple[int, ...], start: int
) -> jl.Value:
    """The elements of `flat` that a strided array consists of."""
    return jl.compute(shape, lambda *index: flat[start + sum(map(operator.mul, index, strides))])


_strided = builtin(strided, sizes=("shape", "strides", "start"))
