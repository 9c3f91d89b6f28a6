"""The ONNX graph that a layer list becomes, with the shape of every tensor known as it grows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import ModelError
from jitnet.graph.io.ppljs.parsing import Shape

OPSET = 22
_IR_VERSION = 10


class Wire(NamedTuple):
    """A tensor of the graph."""

    name: str
    shape: Shape

    def axis(self, axis: int) -> int:
        """`axis` counted from the front."""
        if not -len(self.shape) <= axis < len(self.shape):
            raise ModelError(f"axis {axis} is out of range for the shape {self.shape}")
        return axis % len(self.shape)

    def sizes(self, start: int, stop: int | None = None) -> list[int]:
        """The sizes of some axes, which the layer must know."""
        sizes = self.shape[self.axis(start) : stop]
        if None in sizes:
            raise ModelError(f"the shape {self.shape} leaves open a size that the layer must know")
        return [size or 0 for size in sizes]

    @property
    def channels(self) -> int:
        """The size of axis 1."""
        return self.sizes(1, 2)[0]


class Builder:
    """Takes the nodes and weights of one layer after another."""

    def __init__(self, names: Iterable[str]) -> None:
        """No tensor that it names itself will have one of `names`."""
        self._model = helper.make_model(
            helper.make_graph([], "layers", [], []),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
            producer_name="jitnet",
        )
        self._graph, self._taken = self._model.graph, set(names)
        self._node_names: set[str] = set()
        self._types: dict[str, onnx.TypeProto] = {}
        self._settings: dict[str, onnx.TensorProto] = {}
        self._layer = ""
        self.blobs: list[tuple[str, Array]] = []
        """Those of the present layer that it has not taken yet."""
        self.outputs = 1
        """How many outputs the present layer has."""

    def begin(self, layer: str, blobs: dict[str, Array], outputs: int) -> None:
        """Starts on a layer."""
        self._layer, self.blobs, self.outputs = layer, list(blobs.items()), outputs

    def input(self, name: str, shape: Shape) -> Wire:
        """An input of the model."""
        self._graph.input.append(_declared(name, shape))
        self._types[name] = self._graph.input[-1].type
        return Wire(name, shape)

    def blob(self, role: str, *shape: int) -> Array:
        """The layer's next blob. One size may be -1."""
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

    def stored(self, role: str, array: Array) -> Wire:
        """An initializer that is named for its layer."""
        tensor = numpy_helper.from_array(array, _fresh(f"{self._layer}.{role}", self._taken))
        self._graph.initializer.append(tensor)
        self._types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, array.shape)
        if array.dtype.kind == "i":
            self._settings[tensor.name] = tensor
        return Wire(tensor.name, array.shape)

    def weight(self, role: str, *shape: int) -> Wire:
        """The layer's next blob, as an initializer."""
        return self.stored(role, self.blob(role, *shape))

    def node(self, op_type: str, *inputs: Any, **attributes: Any) -> Wire:
        """The result of a new node. Among `inputs`, a number is a float and a list holds int64."""
        return self.results(op_type, 1, *inputs, **attributes)[0]

    def results(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> list[Wire]:
        """`node`, for one with `count` outputs."""
        names = list(map(self._operand, inputs))
        outputs = [_fresh(f"{self._layer}/{op_type}", self._taken) for _ in range(count)]
        label = _fresh(self._layer, self._node_names)
        node = helper.make_node(op_type, names, outputs, label, **attributes)
        schema, types = (
            onnx.defs.get_schema(op_type, OPSET),
            {n: self._types[n] for n in names if n},
        )
        settings = {name: self._settings[name] for name in names if name in self._settings}
        try:
            self._types |= shape_inference.infer_node_outputs(schema, node, types, settings)
        except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            shapes = " and ".join(str(x.shape) for x in inputs if isinstance(x, Wire))
            raise ModelError(f"it does not fit the shapes {shapes}: {error}") from None
        self._graph.node.append(node)
        return [Wire(name, _shape_of(self._types[name])) for name in outputs]

    def _operand(self, x: Any) -> str:
        if x is None or isinstance(x, Wire):
            return "" if x is None else x.name
        return self.stored(
            "setting", np.array(x, "int64" if isinstance(x, list) else "float32")
        ).name

    def named(self, wire: Wire, name: str) -> Wire:
        """A result of the last node, under the name that the file gives it."""
        results = self._graph.node[-1].output
        results[list(results).index(wire.name)] = name
        self._types[name] = self._types.pop(wire.name)
        return wire._replace(name=name)

    def model(self, outputs: Sequence[Wire]) -> onnx.ModelProto:
        """The finished model."""
        self._graph.output.extend(itertools.starmap(_declared, outputs))
        return self._model


def _fresh(stem: str, taken: set[str]) -> str:
    names = itertools.chain([stem], (f"{stem}#{number}" for number in itertools.count(1)))
    taken.add(name := next(name for name in names if name not in taken))
    return name


def _declared(name: str, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def _shape_of(kind: onnx.TypeProto) -> Shape:
    sizes = kind.tensor_type.shape.dim
    shape = tuple(size.dim_value if size.HasField("dim_value") else None for size in sizes)
    if any(size is not None and size < 1 for size in shape):
        raise ModelError(f"its result would have the shape {shape}")
    return shape
