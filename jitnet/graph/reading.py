"""From ONNX's protobuf to a `Graph`: tensors decoded, local functions inlined, nodes sorted."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from jitnet.compiler.dtypes import SHORT_NAMES, Array, DType
from jitnet.errors import ArgumentError, ModelError, UnsupportedError
from jitnet.graph import files
from jitnet.graph.scans import as_loops
from jitnet.graph.structure import Graph, Node, TensorInfo, sort_nodes

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"

_DEEPEST = 64  # levels of subgraphs and of function calls
_CONSTANT_TYPES = {"value_float": "float32", "value_floats": "float32"}


def read_graph(source: ModelSource) -> Graph:
    """The graph of a model that is given as a path, as bytes, or parsed."""
    if isinstance(source, str | os.PathLike):
        model, weights = files.read_file(Path(source))
    elif isinstance(source, bytes | bytearray | memoryview):
        model, weights = files.parse(bytes(source), "the buffer"), files.Weights()
    elif isinstance(source, onnx.ModelProto):
        model, weights = source, files.Weights()
    else:
        raise ArgumentError(
            f"a model is a path, bytes or a ModelProto, not {type(source).__name__}"
        )
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    graph = _Reader(weights, functions, _opsets(model)).graph(model.graph, outermost=True)
    if graph.captured:
        raise ModelError(f"nothing in the model defines {', '.join(map(repr, graph.captured))}")
    return graph


def _opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _dtype(code: int, owner: str) -> DType:
    try:
        return helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise ModelError(f"{owner!r} has the unknown element type {code}") from None


@dataclass(frozen=True)
class _Reader:
    """Reads the model's own graph, or one call of a local function."""

    weights: files.Weights
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
    opsets: Mapping[str, int]
    rename: Callable[[str], str] = str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The attributes of the function call."""
    calls: Iterator[int] = field(default_factory=itertools.count)
    depth: int = 0

    def graph(self, proto: onnx.GraphProto, outermost: bool = False) -> Graph:
        constants = {self.rename(tensor.name): self._array(tensor) for tensor in proto.initializer}
        constants |= {self.rename(s.values.name): self._dense(s) for s in proto.sparse_initializer}
        inputs = [self._info(value) for value in proto.input]
        declared = {info.name: info for info in (*map(self._info, proto.value_info), *inputs)}
        if outermost:  # an input with an initializer need not be fed
            inputs = [info for info in inputs if info.name not in constants]
        nodes = []
        for node in (node for part in proto.node for node in self._nodes(part)):
            if (node.domain, node.op_type) == ("", "Constant"):
                constants[node.outputs[0]] = _constant(node)
            else:
                nodes += as_loops(node)
        ordered = sort_nodes(nodes, {*constants, *(info.name for info in inputs)})
        outputs = tuple(map(self._info, proto.output))
        declared |= {info.name: info for info in outputs}
        return Graph(ordered, tuple(inputs), outputs, constants, declared)

    def _deeper(self, **changes: Any) -> _Reader:
        if self.depth >= _DEEPEST:
            raise ModelError(
                f"functions or subgraphs nest over {_DEEPEST} deep, or call themselves"
            )
        return replace(self, depth=self.depth + 1, **changes)

    def _nodes(self, proto: onnx.NodeProto) -> Iterator[Node]:
        attributes = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                attributes[attribute.name] = self._attribute(attribute)
            elif attribute.ref_attr_name in self.arguments:
                attributes[attribute.name] = self.arguments[attribute.ref_attr_name]
        inputs, outputs = (tuple(map(self.rename, names)) for names in (proto.input, proto.output))
        domain, name = _domain(proto.domain), self.rename(proto.name)
        node = Node(
            proto.op_type, inputs, outputs, attributes, name, domain, self.opsets.get(domain, 0)
        )
        function = self.functions.get((proto.domain, proto.op_type, proto.overload))
        return iter([node]) if function is None else self._inlined(node, function)

    def _inlined(self, call: Node, function: onnx.FunctionProto) -> Iterator[Node]:
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise ModelError(f"{call} has more inputs or outputs than its function")
        prefix = f"{call.label}#{next(self.calls)}/"
        given = dict(itertools.zip_longest(function.input, call.inputs, fillvalue=""))
        defaults = {default.name: self._attribute(default) for default in function.attribute_proto}
        inner = self._deeper(
            opsets={**self.opsets, **_opsets(function)},
            rename=lambda name: name and given.get(name, prefix + name),
            arguments={**defaults, **call.attributes},
        )
        for proto in function.node:
            yield from inner._nodes(proto)
        for result, output in zip(function.output, call.outputs, strict=False):
            if output:
                yield Node("Identity", (inner.rename(result),), (output,), opset=21)

    def _attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.TENSOR:
                return self._array(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._dense(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                return self._deeper().graph(attribute.g)
        return helper.get_attribute_value(attribute)

    def _info(self, value: onnx.ValueInfoProto) -> TensorInfo:
        kind, name = value.type, self.rename(value.name)
        if optional := kind.HasField("optional_type"):
            kind = kind.optional_type.elem_type
        if sequence := kind.HasField("sequence_type"):
            kind = kind.sequence_type.elem_type
        tensor = kind.tensor_type
        dtype = _dtype(tensor.elem_type, name) if tensor.elem_type else None
        shape = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or None
            for dim in tensor.shape.dim
        )
        return TensorInfo(
            name, dtype, shape if tensor.HasField("shape") else None, sequence, optional
        )

    def _array(self, tensor: onnx.TensorProto) -> Array:
        dtype, shape = _dtype(tensor.data_type, tensor.name), tuple(tensor.dims)
        raw = self.weights.raw(tensor)
        if dtype.name not in SHORT_NAMES:
            return np.empty(0, dtype)  # only its type is needed, to refuse the model by
        size = math.prod(shape) * dtype.itemsize
        if raw is not None and tensor.data_location == tensor.EXTERNAL:
            raw = raw[:size]
        try:
            array = numpy_helper.to_array(tensor) if raw is None else raw.view(dtype)
            if min(shape, default=0) < 0 or array.nbytes != size:
                raise ValueError(f"it holds {array.nbytes} bytes")
            array = np.require(array.reshape(shape), requirements="A")
        except ValueError as error:
            raise ModelError(
                f"{tensor.name!r} is no {dtype} tensor of shape {shape}: {error}"
            ) from None
        array.flags.writeable = False
        return array

    def _dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, positions = self._array(sparse.values), self._array(sparse.indices)
        try:
            dense = np.zeros(tuple(sparse.dims), values.dtype)
            if positions.ndim == 1:
                dense.reshape(-1)[positions] = values
            else:
                dense[tuple(positions.T)] = values
        except (IndexError, ValueError) as error:
            raise ModelError(
                f"the sparse tensor {sparse.values.name!r} is malformed: {error}"
            ) from None
        return dense


def _constant(node: Node) -> Array:
    known = {"value", "sparse_value", "value_int", "value_ints", "value_string", "value_strings"}
    if len(node.attributes) != 1 or len(node.outputs) != 1:
        raise ModelError(
            f"{node} must have one value and one output; it has {list(node.attributes)}"
        )
    [(kind, value)] = node.attributes.items()
    if kind not in known and kind not in _CONSTANT_TYPES:
        raise UnsupportedError(f"{node} has the unknown attribute {kind!r}")
    return np.asarray(value, _CONSTANT_TYPES.get(kind, "int64" if "int" in kind else None))
