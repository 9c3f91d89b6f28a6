"""The ppljs importer's graph builder, which infers each tensor's shape as nodes are added."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import ModelError
from jitnet.graph.io.builder import OnnxBuilder, element_type, unique_name
from jitnet.graph.io.ppljs.parsing import Shape


class Shaped(NamedTuple):
    """A float32 tensor of the graph, with its inferred shape."""

    name: str
    shape: Shape

    def axis(self, axis: int) -> int:
        """Normalizes a possibly negative `axis`."""
        if not -len(self.shape) <= axis < len(self.shape):
            raise ModelError(f"axis {axis} is out of range for the shape {self.shape}")
        return axis % len(self.shape)

    def sizes(self, start: int, stop: int | None = None) -> list[int]:
        """The sizes of a range of axes, which must be static."""
        sizes = self.shape[self.axis(start) : stop]
        if None in sizes:
            raise ModelError(f"the shape {self.shape} leaves open a size that the layer must know")
        return [size or 0 for size in sizes]

    @property
    def channels(self) -> int:
        """The size of axis 1."""
        return self.sizes(1, 2)[0]


class Net(OnnxBuilder):
    """The graph under construction. Names derive from the current layer's."""

    opset, ir_version = 22, 10

    def __init__(self, reserved: Iterable[str]) -> None:
        super().__init__(reserved)
        self._inputs: list[onnx.ValueInfoProto] = []
        self._node_names: set[str] = set()
        self._types: dict[str, onnx.TypeProto] = {}
        self._layer = ""
        self.blobs: list[tuple[str, Array]] = []
        """The current layer's blobs that it has not consumed yet."""
        self.outputs = 1
        """How many outputs the current layer has."""

    def begin(self, layer: str, blobs: dict[str, Array], outputs: int) -> None:
        self._layer, self.blobs, self.outputs = layer, list(blobs.items()), outputs

    def input(self, name: str, shape: Shape) -> Shaped:
        self._inputs.append(_declared(name, shape))
        self._types[name] = self._inputs[-1].type
        return Shaped(name, shape)

    def blob(self, role: str, *shape: int) -> Array:
        """Consumes the layer's next blob. One size may be -1."""
        if not self.blobs:
            raise ModelError(f"its data has no blob for the {role}")
        name, array = self.blobs.pop(0)
        count = abs(math.prod(shape))
        if array.size % count if -1 in shape else array.size != count:
            raise ModelError(
                f"the blob {name!r} has {array.size} numbers, but the {role} needs "
                f"{'a multiple of ' * (-1 in shape)}{count}, for the shape {shape}"
            )
        return array.reshape(shape)

    def stored(self, role: str, array: Array) -> Shaped:
        """Adds an initializer that is named after its layer."""
        self.arrays[name := self.fresh_name(f"{self._layer}.{role}")] = array
        self._types[name] = helper.make_tensor_type_proto(element_type(array.dtype), array.shape)
        return Shaped(name, array.shape)

    def weight(self, role: str, *shape: int) -> Shaped:
        """Consumes the layer's next blob, as an initializer."""
        return self.stored(role, self.blob(role, *shape))

    def node(self, op_type: str, *inputs: Any, **attributes: Any) -> Shaped:
        """Adds a node. Among `inputs`, a number becomes float32, and a list int64."""
        return self.results(op_type, 1, *inputs, **attributes)[0]

    def results(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> list[Shaped]:
        names = list(map(self._operand, inputs))
        outputs = [self.fresh_name(f"{self._layer}/{op_type}") for _ in range(count)]
        label = unique_name(self._layer, self._node_names, "#")
        node = helper.make_node(op_type, names, outputs, label, **attributes)
        schema = onnx.defs.get_schema(op_type, self.opset)
        types = {name: self._types[name] for name in names if name}
        integers = (n for n in names if n in self.arrays and self.arrays[n].dtype.kind == "i")
        settings = {name: numpy_helper.from_array(self.arrays[name], name) for name in integers}
        try:
            self._types |= shape_inference.infer_node_outputs(schema, node, types, settings)
        except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            shapes = " and ".join(str(x.shape) for x in inputs if isinstance(x, Shaped))
            raise ModelError(f"it does not fit the shapes {shapes}: {error}") from None
        self.nodes.append(node)
        return [Shaped(name, _shape_of(self._types[name])) for name in outputs]

    def _operand(self, x: Any) -> str:
        if x is None or isinstance(x, Shaped):
            return "" if x is None else x.name
        dtype = "int64" if isinstance(x, list) else "float32"
        return self.stored("setting", np.array(x, dtype)).name

    def named(self, value: Shaped, name: str) -> Shaped:
        """Renames an output of the last node."""
        results = self.nodes[-1].output
        results[list(results).index(value.name)] = name
        self._types[name] = self._types.pop(value.name)
        return value._replace(name=name)

    def finish(self, outputs: Sequence[Shaped]) -> onnx.ModelProto:
        declared = [_declared(*output) for output in outputs]
        return self.model(helper.make_graph(self.nodes, "layers", self._inputs, declared))


def _declared(name: str, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def _shape_of(kind: onnx.TypeProto) -> Shape:
    sizes = kind.tensor_type.shape.dim
    shape = tuple(size.dim_value if size.HasField("dim_value") else None for size in sizes)
    if any(size is not None and size < 1 for size in shape):
        raise ModelError(f"its result would have the shape {shape}")
    return shape
