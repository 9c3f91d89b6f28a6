"""ONNX external data: locating and writing the tensors stored in a file beside the model."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx

from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import ModelError
from jitnet.graph.io import file_formats
from jitnet.graph.io.snapshots import ByteRange

SMALL = 1024
"""Tensors under this many bytes stay inline, so that shapes and axes need no data file."""

_LARGEST_FILE = 2**31 - 2**20  # protobuf stops at 2 GiB, and the weights' names need room too
_CONTENTS = (
    "raw_data",
    "float_data",
    "double_data",
    "int32_data",
    "int64_data",
    "uint64_data",
    "external_data",
)


class Reference(NamedTuple):
    """A tensor's `external_data` entries."""

    location: str
    offset: str
    length: str
    needed: int
    """An upper bound on the tensor's bytes, from its shape, whatever `length` says."""


def reference(tensor: onnx.TensorProto) -> Reference:
    entries = {entry.key: str(entry.value) for entry in tensor.external_data}
    known = tensor.data_type in onnx.helper.get_all_tensor_dtypes()
    width = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize if known else 0
    location, offset, length = (entries.get(key, "") for key in ("location", "offset", "length"))
    return Reference(location, offset, length, max(0, math.prod(tensor.dims) * width))


def _all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from _in_graph(model.graph)
    for function in model.functions:
        yield from _in_attributes(function.attribute_proto)
        for node in function.node:
            yield from _in_attributes(node.attribute)
    for info in model.training_info:
        yield from (*_in_graph(info.initialization), *_in_graph(info.algorithm))


def _in_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    yield from (part for x in graph.sparse_initializer for part in (x.values, x.indices))
    yield from _in_attributes(attribute for node in graph.node for attribute in node.attribute)


def _in_attributes(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for x in attributes:
        if x.type == x.INT or x.type == x.INTS:  # nearly all are, so this saves most of the time
            continue
        yield from [x.t] if x.HasField("t") else x.tensors
        for sparse in [x.sparse_tensor] if x.HasField("sparse_tensor") else x.sparse_tensors:
            yield from (sparse.values, sparse.indices)
        for graph in [x.g] if x.HasField("g") else x.graphs:
            yield from _in_graph(graph)


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (tensor for tensor in _all_tensors(model) if tensor.data_location == tensor.EXTERNAL)


def byte_range(
    path: Path, entries: Reference, name: str, copy: BinaryIO | None = None
) -> ByteRange:
    """The validated byte range of the tensor `name` in the data file at `path`, or its `copy`."""
    try:
        with nullcontext(copy) if copy else path.open("rb") as file:
            file.seek(0)
            head, size = file.read(file_formats.HEAD), file.seek(0, os.SEEK_END)
        start = int(entries.offset or 0)
        stop = start + int(entries.length) if entries.length else size
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the external data of {name!r}: {error}") from None
    if pointer := file_formats.pointer_in(head):
        raise ModelError(f"{path.name!r}, the external data of {name!r}, is {pointer}")
    if not 0 <= start <= stop <= size:
        raise ModelError(
            f"the external data of {name!r} lies at bytes {start} to {stop}, "
            f"but {path.name!r} has {size}; is it truncated?"
        )
    return ByteRange(copy or path, start, min(stop - start, entries.needed))


def is_needed(model: onnx.ModelProto | onnx.GraphProto, arrays: Iterable[Array]) -> bool:
    """Whether `model` would exceed protobuf's size limit once it held `arrays` as well."""
    size: int = model.ByteSize() + sum(array.nbytes for array in arrays)
    return size > _LARGEST_FILE


def bytes_of(array: Array) -> memoryview:
    """The bytes of `array` in row-major order, with no copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def clear(tensor: onnx.TensorProto) -> None:
    """Removes the data of `tensor`, keeping its name, type and shape."""
    for name in (*_CONTENTS, "data_location"):
        tensor.ClearField(name)


def set_external(tensor: onnx.TensorProto, **entries: object) -> None:
    clear(tensor)
    tensor.data_location = tensor.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
