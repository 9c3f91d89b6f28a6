"""`OrtValue`: a buffer on a device that a program may write to, or any other value of a model."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from jitnet.backends import dlpack, host
from jitnet.backends.protocol import Storage
from jitnet.compiler.ir.dtypes import Array, DType, as_dtype, bit_width
from jitnet.errors import DTypeError
from jitnet.ort.errors import misuse, refusal, translated
from jitnet.ort.providers import device_name
from jitnet.runtime.devices import backend_of
from jitnet.utils.lazy import LazyModule

if TYPE_CHECKING:
    from jitnet.backends.cuda import backend as cuda
    from jitnet.backends.cuda.runtime import arrays
    from jitnet.eager import tensors
    from jitnet.eager.interop import importing
    from jitnet.graph.io import declarations
    from jitnet.graph.io import tensors as stored
else:
    cuda = LazyModule("jitnet.backends.cuda.backend")
    arrays = LazyModule("jitnet.backends.cuda.runtime.arrays")
    importing = LazyModule("jitnet.eager.interop.importing")
    tensors = LazyModule("jitnet.eager.tensors")
    declarations = LazyModule("jitnet.graph.io.declarations")
    stored = LazyModule("jitnet.graph.io.tensors")

ElementType: TypeAlias = DTypeLike | int
"""A numpy type, or a number of TensorProto.DataType."""


class OrtValue:
    """A tensor on the CPU or a GPU. A run may also give a sequence or an empty optional as one.

    The constructor is not public.
    """

    def __init__(self, data: Storage | list[Any] | None, device: str = "cpu") -> None:
        self._data: Any = data
        self._device = device

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the CPU it shares the array's memory, if that is contiguous. A GPU gets a copy."""
        if not isinstance(numpy_obj, np.ndarray):
            raise misuse(f"expected a numpy array, not {type(numpy_obj).__name__}")
        _dtype(numpy_obj.dtype.newbyteorder("="))
        device = device_name(device_type, device_id)
        return cls(backend_of(device).write(numpy_obj), device)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        """The array's memory as elements of another type of the same width, such as bfloat16."""
        if (dtype := _raw_dtype(onnx_element_type)).itemsize != data.itemsize:
            raise misuse(f"an array of {data.dtype} cannot hold the elements of {dtype}")
        return cls(host.plain(data).view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """A tensor whose elements are not initialized."""
        device = device_name(device_type, device_id)
        return cls(backend_of(device).empty(_shape(shape), _dtype(element_type)), device)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Shares the memory of a contiguous array of another library, or of a DLPack capsule."""
        capsule = dlpack.Capsule(data) if type(data).__name__ == "PyCapsule" else None
        tensor = importing.from_dlpack(capsule or data)
        if not isinstance(tensor, tensors.Tensor) or not tensor._shared:
            raise misuse("an OrtValue can share only a contiguous array of real numbers")
        if capsule and not capsule.has_flags and tensor.device == "cpu":
            return cls(_writable(tensor._data))  # numpy takes such memory to be read-only
        return cls(tensor._data, tensor.device)

    def __dlpack__(self, **options: Any) -> Any:
        if isinstance(storage := self._storage, np.ndarray):
            return dlpack.pack(storage, **options)
        return storage.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._storage.__dlpack_device__()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    @property
    def _storage(self) -> Storage:
        if not self.is_tensor():
            raise misuse(f"this OrtValue holds {'a sequence' if self.has_value() else 'nothing'}")
        return self._data

    def numpy(self) -> Array:
        """The elements. On the CPU the array shares their memory."""
        return backend_of(self._device).read(self._storage)

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Overwrites the elements with as many others of the same type. The address stays."""
        source = data if isinstance(data, OrtValue) else OrtValue.ortvalue_from_numpy(data)
        target, given = self._storage, source._storage
        if given.dtype != target.dtype or given.nbytes != target.nbytes:
            raise misuse(
                f"an OrtValue of {target.dtype} and shape {self.shape()} cannot be updated with "
                f"{given.dtype} of shape {source.shape()}"
            )
        if isinstance(target, np.ndarray):
            if not target.flags.writeable:
                raise misuse("this OrtValue shares the memory of a read-only array")
            np.copyto(target, source.numpy().reshape(target.shape))
        elif target.nbytes:
            source._on(self._device)._storage.copy_to(target)

    def data_ptr(self) -> int:
        """The address of the first element."""
        if isinstance(storage := self._storage, np.ndarray):
            return storage.ctypes.data
        return int(storage.__cuda_array_interface__["data"][0])

    def device_name(self) -> str:
        """Returns "cpu" or "cuda"."""
        return self._device.partition(":")[0]

    def shape(self) -> list[int]:
        """The length of each axis."""
        return list(self._storage.shape)

    def element_type(self) -> int:
        """The element type's number in TensorProto.DataType."""
        is_filled = self.is_tensor_sequence() and self._data
        return stored.code_of_dtype((self._data[0] if is_filled else self._storage).dtype)

    def data_type(self) -> str:
        """Such as "tensor(float)"."""
        name = f"tensor({declarations.element_name(self.element_type())})"
        return name if self.is_tensor() else f"seq({name})"

    def tensor_size_in_bytes(self) -> int:
        """The memory that the elements take."""
        return int(self._storage.nbytes)

    def has_value(self) -> bool:
        """False for an empty optional, and for a bound output that no run has computed."""
        return self._data is not None

    def is_tensor(self) -> bool:
        """Whether it holds one dense tensor."""
        return self.has_value() and not isinstance(self._data, list)

    def is_tensor_sequence(self) -> bool:
        """Whether it holds a sequence of tensors."""
        return isinstance(self._data, list) and not any(type(x) is dict for x in self._data)

    def is_sparse_tensor(self) -> bool:
        """Never: a model's sparse tensors are made dense."""
        return False

    def _on(self, device: str) -> OrtValue:
        """Itself, or a copy on `device`. Only tensors of numbers ever leave the host."""
        if device == self._device or not self.is_tensor() or self._data.dtype.kind in "Oc":
            return self
        return OrtValue(backend_of(device).write(self.numpy()), device)

    def _feed(self) -> Any:
        """The value as a model takes it."""
        return (
            self._data if self._device == "cpu" else tensors.Tensor(self._data, self._device, True)
        )

    def _fetch(self) -> Any:
        """The value as `InferenceSession.run` gives it, in memory of its own."""
        if isinstance(self._data, list):
            return [item.copy() for item in self._data]
        if self._device == "cpu":
            return None if self._data is None else self._data.copy()
        return self.numpy()


def of_result(result: Any) -> OrtValue:
    """Takes over an output of a model that was asked for tensors."""
    if type(result) is tensors.Tensor:
        return OrtValue(result._data, result.device)
    if isinstance(result, list):
        return OrtValue([x if type(x) is dict else np.array(x) for x in result])
    return OrtValue(None if result is None else np.asarray(result))


def at_address(
    address: int, shape: Sequence[int], element_type: ElementType, device: str
) -> OrtValue:
    """A tensor over memory that the caller owns, and keeps alive."""
    backend, sizes, dtype = backend_of(device), _shape(shape), _raw_dtype(element_type)
    if not (size := math.prod(sizes) * dtype.itemsize):  # its address may be anything
        return OrtValue(backend.empty(sizes, dtype), device)
    if (address := operator.index(address)) <= 0 or address % dtype.itemsize:
        raise misuse(f"a buffer of {dtype} cannot be at the address {address:#x}")
    if isinstance(backend, cuda.CudaBackend):  # the stream that its owner works on is unknown
        storage = arrays.DeviceArray(
            backend.memory, sizes, dtype, address, object(), on_side_stream=True
        )
        return OrtValue(storage, device)
    memory = (ctypes.c_byte * size).from_address(address)
    return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(sizes))


def _writable(array: Array) -> Array:
    data = array.ctypes.data, False
    interface = {"shape": array.shape, "typestr": f"<u{array.itemsize}", "data": data}
    return arrays.descriptor_array(interface, array).view(array.dtype)


def _shape(shape: Sequence[int]) -> tuple[int, ...]:
    if min(sizes := tuple(map(operator.index, shape)), default=0) < 0:
        raise misuse(f"the shape {list(sizes)} has a negative size")
    return sizes


def _dtype(element_type: ElementType) -> DType:
    dtype = stored.dtype_of_code(element_type) if isinstance(element_type, int) else element_type
    if dtype is None:
        raise misuse(f"{element_type} is not an element type")
    try:
        return as_dtype(dtype)
    except DTypeError as error:
        raise translated(error, RuntimeError) from None


def _raw_dtype(element_type: ElementType) -> DType:
    """The type of memory that the caller laid out. jitnet keeps each element in a whole byte."""
    if bit_width(dtype := _dtype(element_type)) < 8:
        raise refusal(f"buffers of packed {dtype} elements; pass an array of that type")
    return dtype
