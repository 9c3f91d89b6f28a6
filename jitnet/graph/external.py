"""Writing tensors to a data file beside a model, as ONNX's external data."""

from __future__ import annotations

from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
import onnx

from jitnet.compiler.dtypes import Array

SMALL = 1024
"""Bytes of a tensor that stays inside: shapes and axes are read from the model alone."""

_LARGEST_FILE = 2**31 - 2**20  # protobuf stops at 2 GiB, and the weights' names need room too
_CONTENTS = ("raw_data", "float_data", "double_data", "int32_data", "external_data")


def is_needed(model: onnx.ModelProto, arrays: Iterable[Array]) -> bool:
    """Whether `model` would be too large for one file once it held `arrays` as well."""
    size: int = model.ByteSize() + sum(array.nbytes for array in arrays)
    return size > _LARGEST_FILE


def bytes_of(array: Array) -> memoryview:
    """The elements of `array` in row-major order, with no copy if they lie so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def clear(tensor: onnx.TensorProto) -> None:
    """Leaves `tensor` its name, type and shape, and no elements."""
    for name in (*_CONTENTS, "data_location"):
        tensor.ClearField(name)


def point(tensor: onnx.TensorProto, **place: object) -> None:
    """Makes `tensor` say that its elements lie at `place`."""
    clear(tensor)
    tensor.data_location = tensor.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))


def append(
    tensor: onnx.TensorProto, array: Array, file: BinaryIO, location: str, alignment: int
) -> None:
    """Writes `array` at the end of `file`, which the model knows as `location`, for `tensor`."""
    file.write(bytes(-file.tell() % alignment))
    point(tensor, location=location, offset=file.tell(), length=array.nbytes)
    file.write(bytes_of(array))
