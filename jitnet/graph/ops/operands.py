"""Node inputs and attributes in the forms that kernels take."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto

import jitnet.lang as jl
from jitnet.errors import ShapeError
from jitnet.kernels.movement import reshape
from jitnet.lang import Value

ELEMENT_TYPES: dict[int, str] = {
    TensorProto.BOOL: "bool",
    TensorProto.INT8: "int8",
    TensorProto.INT16: "int16",
    TensorProto.INT32: "int32",
    TensorProto.INT64: "int64",
    TensorProto.UINT8: "uint8",
    TensorProto.UINT16: "uint16",
    TensorProto.UINT32: "uint32",
    TensorProto.UINT64: "uint64",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
}
"""The element types that an attribute may name."""


def single(x: Value) -> Value:
    """An input of one element, with no axes. Exporters often give it one."""
    if x.size != 1:
        raise ShapeError(f"expected a single number, but got a tensor of shape {x.shape}")
    return reshape(x, ()) if x.ndim else x


def number(x: Value) -> Any:
    """The one element of an input, on the host."""
    return jl.known(single(x))[0]


def numbers(x: Value | None) -> list[Any] | None:
    """The elements of an optional input, on the host."""
    return None if x is None else jl.known(x)
