"""`TypeHelper`: conversions between the type names of a session and numpy's and torch's types."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from jitnet.compiler.ir.dtypes import as_dtype
from jitnet.errors import ArgumentError
from jitnet.ort.session import InferenceSession
from jitnet.ort.signature import NodeArg
from jitnet.utils.lazy import LazyModule

if TYPE_CHECKING:
    from jitnet.graph.io import declarations, tensors
else:
    declarations = LazyModule("jitnet.graph.io.declarations")
    tensors = LazyModule("jitnet.graph.io.tensors")


class TypeHelper:
    """An `ort_type` is a name such as "tensor(float)"."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_outputs(), name)

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        if ort_type not in declarations.TENSOR_TYPES:
            raise ArgumentError(f"{ort_type!r} is not the type of a tensor")
        return declarations.TENSOR_TYPES[ort_type]

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return np.dtype(tensors.dtype_of_code(TypeHelper.ort_type_to_onnx_type(ort_type))).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: DTypeLike) -> Any:
        import torch  # optional, and whoever asks for its types has it

        if not hasattr(torch, name := np.dtype(numpy_type).name):
            raise ArgumentError(f"torch has no type for {name}")
        return getattr(torch, name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        return as_dtype(str(torch_type).removeprefix("torch.")).type

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {x: TypeHelper.ort_type_to_onnx_type(kind) for x, kind in _types(ort_session)}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        return {x: TypeHelper.ort_type_to_numpy_type(kind) for x, kind in _types(ort_session)}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {x: TypeHelper.ort_type_to_torch_type(kind) for x, kind in _types(ort_session)}


def _types(session: InferenceSession) -> list[tuple[str, str]]:
    return [(x.name, str(x.type)) for x in (*session.get_inputs(), *session.get_outputs())]


def _type_of(arguments: list[NodeArg], name: str) -> str:
    types = {x.name: str(x.type) for x in arguments}
    if name not in types:
        raise ArgumentError(f"{name!r} is not among {list(types)}")
    return types[name]
