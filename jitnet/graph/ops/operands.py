"""Helpers that convert node inputs and attributes to the forms that kernels take."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto, helper

import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import TYPE_NAMES
from jitnet.errors import ShapeError
from jitnet.kernels.movement import reshape
from jitnet.lang import Value

ELEMENT_TYPES: dict[int, str] = {
    code: name
    for code in helper.get_all_tensor_dtypes()
    if (name := helper.tensor_dtype_to_np_dtype(code).name) in TYPE_NAMES
}
"""The numeric types that an attribute may name."""

FLOAT_TYPES: dict[int, str] = {
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
}
"""The float types that a node may compute in."""


def single(x: Value) -> Value:
    """A one-element input as a 0-d value. Exporters often give such inputs the shape (1,)."""
    if x.size != 1:
        raise ShapeError(f"expected a single number, but got a tensor of shape {x.shape}")
    return reshape(x, ()) if x.ndim else x


def single_or(x: Value | None, default: Any) -> Any:
    """`single` of an optional input, or `default` if it is omitted."""
    return default if x is None else single(x)


def number(x: Value) -> Any:
    """Read a one-element input as a Python number or a symbolic size."""
    return jl.known(single(x))[0]


def numbers(x: Value | None) -> list[Any] | None:
    """Read an optional input as a list of Python numbers or symbolic sizes."""
    return None if x is None else jl.known(x)
