"""Tensor deserialization: TensorProto to a read-only array, and TypeProto to `TensorInfo`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jitnet.compiler.ir.dtypes import FLOAT32, INT64, Array, DType, bit_width
from jitnet.errors import ModelError, UnsupportedError, out_of_memory
from jitnet.graph.io import snapshots
from jitnet.graph.io.loader import Weights
from jitnet.graph.ir.graph import OnnxNode
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.ir.values import STRING, is_supported
from jitnet.utils.memory import drop_pages

_UNNAMED = ("", "?", "None", "-1")  # how exporters write a dynamic axis that has no name
_MIN_MAPPED = 1 << 13  # sub-byte elements; fewer would free hardly a page
_UNPACKED_CHUNK = 1 << 18  # elements; a multiple of eight, so that each chunk starts on a byte
_CONSTANT_TYPES = {
    "value": None,
    "sparse_value": None,
    "value_float": FLOAT32,
    "value_floats": FLOAT32,
    "value_int": INT64,
    "value_ints": INT64,
    "value_string": STRING,
    "value_strings": STRING,
}


def zeros(shape: Sequence[int], dtype: DType) -> Array:
    """Zeros, or empty strings."""
    return np.full(shape, "", dtype) if dtype == STRING else np.zeros(shape, dtype)


def empty_stack(declared: TensorInfo) -> Array:
    """The scan output of a loop with no iterations, shaped by the declaration of one element."""
    shape = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
    return np.empty((0, *shape), declared.dtype or FLOAT32)


def _dtype(code: int, owner: str) -> DType:
    try:
        return helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise ModelError(f"{owner!r} has the unknown element type {code}") from None


def dtype_of_code(code: int) -> DType | None:
    """The element type that TensorProto.DataType numbers `code`, if there is one."""
    return _dtype(code, "") if code in helper.get_all_tensor_dtypes() else None


def code_of_dtype(dtype: DType) -> int:
    """The number of an element type in TensorProto.DataType."""
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def tensor_info(name: str, kind: onnx.TypeProto) -> TensorInfo:
    if optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    tensor = kind.sparse_tensor_type if kind.HasField("sparse_tensor_type") else kind.tensor_type
    dtype = _dtype(tensor.elem_type, name) if tensor.elem_type else None
    shape = tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorInfo(name, dtype, shape, sequence, optional)


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    name = str(dim.dim_param)
    return None if name in _UNNAMED else name if name.isprintable() else repr(name)


def dense_array(tensor: onnx.TensorProto, weights: Weights) -> Array:
    """Deserializes `tensor`, without a copy where possible."""
    dtype, shape = _dtype(tensor.data_type, tensor.name), tuple(tensor.dims)
    raw = weights.raw(tensor)
    if not is_supported(dtype):
        return np.empty(0, dtype)  # only its type is needed, to refuse the model by
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a size is negative")
        array = _elements(tensor, dtype, raw)
        return _read_only(np.require(array.reshape(shape), requirements="A"))
    except ValueError as error:
        message = f"{tensor.name!r} is no {dtype} tensor of shape {shape}: {error}"
        raise ModelError(message) from None


def _elements(tensor: onnx.TensorProto, dtype: DType, raw: Array | None) -> Array:
    if dtype == STRING:
        return np.array([text.decode() for text in tensor.string_data], STRING)
    if raw is None:
        return numpy_helper.to_array(tensor)
    size = -(-math.prod(tensor.dims) * bit_width(dtype) // 8)
    raw = raw[:size] if tensor.data_location == tensor.EXTERNAL else raw
    if raw.size != size:
        raise ValueError(f"it holds {raw.size} bytes")
    if bit_width(dtype) >= 8:
        return raw.view(dtype)
    return _unpacked(raw, dtype, math.prod(tensor.dims))


def _unpacked(raw: Array, dtype: DType, count: int) -> Array:
    packed = onnx.TensorProto(data_type=code_of_dtype(dtype), dims=[count], raw_data=raw.tobytes())
    return numpy_helper.to_array(packed)


def grows_when_read(tensor: onnx.TensorProto) -> bool:
    """Whether `tensor` is large and has a sub-byte type, which takes a byte an element in numpy."""
    if min(tensor.dims, default=0) < 0 or math.prod(tensor.dims) < _MIN_MAPPED:
        return False
    dtype = dtype_of_code(tensor.data_type)
    return dtype is not None and is_supported(dtype) and bit_width(dtype) < 8


def mapped_arrays(tensors: Iterable[onnx.TensorProto], weights: Weights) -> dict[int, Array]:
    """Unpacks sub-byte tensors into one snapshot, from which the OS can evict them.

    The arrays are keyed by their tensors' ids. There are none if there is no room for the file.
    """
    listed = list(tensors)
    contents = snapshots.mapped(_unpacked_chunks(tensor, weights) for tensor in listed)
    return {
        id(tensor): data.view(_dtype(tensor.data_type, tensor.name)).reshape(tuple(tensor.dims))
        for tensor, data in zip(listed, contents or (), strict=False)
    }


def _unpacked_chunks(tensor: onnx.TensorProto, weights: Weights) -> Iterator[bytes]:
    dtype, count = _dtype(tensor.data_type, tensor.name), math.prod(tensor.dims)
    raw, bits = weights.raw(tensor), bit_width(dtype)
    if raw is None or raw.size != -(-count * bits // 8):  # in a typed field, padded, or malformed
        yield dense_array(tensor, weights).tobytes()
    else:
        for start in range(0, count, _UNPACKED_CHUNK):
            part = raw[start * bits // 8 : (start + _UNPACKED_CHUNK) * bits // 8]
            yield _unpacked(part, dtype, min(_UNPACKED_CHUNK, count - start)).tobytes()
    if raw is not None:
        drop_pages(raw)


def as_stored(array: Array) -> Array:
    """The serialized form of `array`, in which sub-byte types are packed."""
    if bit_width(array.dtype) >= 8:
        return array
    return np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)


def sparse_array(sparse: onnx.SparseTensorProto, weights: Weights) -> Array:
    """Deserializes `sparse` to a dense array. Duplicates add up."""
    values = dense_array(sparse.values, weights)
    if not is_supported(values.dtype):
        return values  # only its type is needed, to refuse the model by
    has_indices = sparse.HasField("indices")  # one with no values may leave them out
    positions = dense_array(sparse.indices, weights) if has_indices else np.empty(0, INT64)
    try:
        dense = zeros(tuple(sparse.dims), values.dtype)
        if values.size or positions.size:
            np.add.at(dense.reshape(-1), _flat_positions(positions, values, dense), values)
    except (IndexError, TypeError, ValueError) as error:
        raise ModelError(
            f"the sparse tensor {sparse.values.name!r} is malformed: {error}"
        ) from None
    except MemoryError as error:
        raise out_of_memory(error) from None
    return _read_only(dense)


def _flat_positions(positions: Array, values: Array, dense: Array) -> Array:
    """The checked flat index of each value, from flat indices or from rows of coordinates."""
    count = values.size
    if values.ndim != 1 or positions.shape not in ((count,), (count, dense.ndim)):
        raise ValueError(
            f"indices of shape {positions.shape} do not place values of shape {values.shape} "
            f"in the shape {dense.shape}"
        )
    shape = dense.shape if positions.ndim == 2 else (dense.size,)
    rows = positions.reshape(count, len(shape))
    if (rows < 0).any() or (rows >= shape).any():
        raise IndexError(f"an index is out of range for the shape {dense.shape}")
    return np.asarray(np.ravel_multi_index(tuple(rows.T), shape))


def constant_array(node: OnnxNode) -> Array:
    if len(node.attributes) != 1 or len(node.outputs) != 1:
        raise ModelError(
            f"{node} must have one value and one output; it has {list(node.attributes)}"
        )
    [(kind, value)] = node.attributes.items()
    if kind not in _CONSTANT_TYPES:
        raise UnsupportedError(f"{node} has the unknown attribute {kind!r}")
    return _read_only(np.asarray(value, _CONSTANT_TYPES[kind]))
