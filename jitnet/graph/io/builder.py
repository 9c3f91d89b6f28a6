"""Building an ONNX model node by node: the base of the exporter and of the ppljs importer."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable

import onnx
from onnx import helper

from jitnet.compiler.ir.dtypes import Array, DType, sub_byte_format
from jitnet.errors import UnsupportedError


class OnnxBuilder:
    """Collects nodes and initializers. Subclasses add the type or shape of each tensor."""

    opset: int
    ir_version: int

    def __init__(self, reserved: Iterable[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.arrays: dict[str, Array] = {}
        self._names = set(reserved)

    def fresh_name(self, stem: str) -> str:
        return unique_name(stem, self._names, "#")

    def model(self, graph: onnx.GraphProto, external: Collection[str] = ()) -> onnx.ModelProto:
        """Makes a model of `graph` and `arrays`. The initializers `external` get no data yet."""
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=self.ir_version)
        model.producer_name = "jitnet"
        for name, array in self.arrays.items():
            kind = element_type(array.dtype)
            tensor = model.graph.initializer.add(name=name, data_type=kind, dims=array.shape)
            if name not in external:
                tensor.raw_data = array.tobytes()
        return model


def element_type(dtype: DType) -> int:
    """The TensorProto.DataType of `dtype`."""
    if sub_byte_format(dtype):
        raise UnsupportedError(f"export does not write {dtype}; a loaded model has `save` for that")
    return helper.np_dtype_to_tensor_dtype(dtype)


def unique_name(stem: str, taken: set[str], separator: str) -> str:
    """Returns `stem`, with a number appended if it is in `taken`, and adds the result to that."""
    names = itertools.chain([stem], (f"{stem}{separator}{n}" for n in itertools.count(1)))
    taken.add(name := next(name for name in names if name not in taken))
    return name
