"""The ONNX importer: ModelProto to `OnnxGraph`, with functions inlined and nodes sorted."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, helper

from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import ModelError, UndefinedTensorError
from jitnet.graph.io.functions import FunctionBodies, with_gradient_bodies
from jitnet.graph.io.proto import ModelSource, ParsedModel, nested_nodes
from jitnet.graph.io.tensors import constant_array, sparse_array, tensor_info
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode, sort_nodes
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.ir.schemas import check_attribute_types, without_omitted_outputs
from jitnet.graph.ops.resolver import Converters, is_too_new

_MAX_DEPTH = 64  # levels of subgraphs and of function calls
_MAX_INLINED = 1_000_000  # nodes

_FunctionKey: TypeAlias = tuple[str, str, str]


def read_graph(
    source: ModelSource | ParsedModel, converters: Converters | None = None
) -> OnnxGraph:
    """Imports the graph of a model, given as a path, as bytes, or parsed.

    A node that `converters` do not support is replaced by its function body in the standard, if
    any.
    """
    parsed = source if isinstance(source, ParsedModel) else ParsedModel(source)
    model = parsed.proto
    functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
    if functions and _inlined_count(model.graph.node, functions, {}) > _MAX_INLINED:
        raise ModelError(f"the model's functions expand to over {_MAX_INLINED:,} nodes")
    reader = _Importer(parsed, functions, converters, FunctionBodies(lambda: model), _opsets(model))
    graph = reader.graph(model.graph)
    if graph.captured:
        names = ", ".join(map(repr, graph.captured))
        raise UndefinedTensorError(f"nothing in the model defines {names}")
    return graph


def _inlined_count(
    nodes: Iterable[onnx.NodeProto],
    functions: Mapping[_FunctionKey, onnx.FunctionProto],
    counts: dict[_FunctionKey, int],
    depth: int = 0,
) -> int:
    """How many nodes inlining the calls among `nodes` makes. A small file can make billions."""
    _check_depth(depth)
    keys = ((_domain(node.domain), node.op_type, node.overload) for node in nested_nodes(nodes))
    total = 0
    for key in filter(functions.__contains__, keys):
        if key not in counts:
            body = functions[key].node
            own = sum(1 for _ in nested_nodes(body))
            counts[key] = own + _inlined_count(body, functions, counts, depth + 1)
        total += counts[key]
    return total


def _check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise ModelError(f"functions or subgraphs nest over {_MAX_DEPTH} deep, or call themselves")


def _opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


@dataclass(frozen=True)
class _Importer:
    """Imports the model's own graph, or one call of a function."""

    parsed: ParsedModel
    functions: Mapping[_FunctionKey, onnx.FunctionProto]
    converters: Converters | None
    bodies: FunctionBodies
    opsets: Mapping[str, int]
    rename: Callable[[str], str] = str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The attributes of the function call."""
    calls: Iterator[int] = field(default_factory=itertools.count)
    depth: int = 0

    def graph(self, proto: onnx.GraphProto) -> OnnxGraph:
        constants = self._initializers(proto)
        inputs, outputs = (tuple(map(self._info, side)) for side in (proto.input, proto.output))
        if twice := [name for name, n in Counter(x.name for x in inputs).items() if n > 1]:
            raise ModelError(f"the tensor {twice[0]!r} is defined twice, as two inputs of a graph")
        inner = map(self._info, proto.value_info)
        declared = {info.name: info for info in (*inner, *outputs, *inputs)}
        inputs = tuple(info for info in inputs if info.name not in constants)
        given = {*constants, *(info.name for info in inputs)}
        nodes = []
        for node in sort_nodes([node for part in proto.node for node in self._nodes(part)], given):
            if node.kind == "Constant":
                constants[node.outputs[0]] = constant_array(node)
            else:
                nodes.append(node)
        return OnnxGraph(with_gradient_bodies(nodes), inputs, outputs, constants, declared)

    def _initializers(self, proto: onnx.GraphProto) -> dict[str, Array]:
        arrays = {tensor.name: self.parsed.array(tensor) for tensor in proto.initializer}
        for sparse in proto.sparse_initializer:
            arrays[sparse.values.name] = sparse_array(sparse, self.parsed.weights)
        return {self.rename(name): array for name, array in arrays.items()}

    def _info(self, value: onnx.ValueInfoProto) -> TensorInfo:
        return tensor_info(self.rename(value.name), value.type)

    def _deeper(self, **changes: Any) -> _Importer:
        _check_depth(self.depth + 1)
        return replace(self, depth=self.depth + 1, **changes)

    def _nodes(self, proto: onnx.NodeProto) -> list[OnnxNode]:
        """Imports one node, or the inlined body of the function that it calls."""
        node, converters = self._node(proto), self.converters
        if converters and converters.is_custom(node):
            return [node]
        if function := self.functions.get((node.domain, node.op_type, proto.overload)):
            return self._inlined(node, proto, function)
        check_attribute_types(node, proto)
        node = without_omitted_outputs(node)
        if not converters or is_too_new(node) or converters.fits(node):
            return [node]
        function = self.bodies.body(node, proto)
        body = self._inlined(node, proto, function) if function else [node]
        return body if all(map(converters.fits, body)) else [node]

    def _node(self, proto: onnx.NodeProto) -> OnnxNode:
        # Protobuf gives bytes for what is not UTF-8. Messages show these words without quotes.
        for word in (proto.op_type, proto.domain, *(x.name for x in proto.attribute)):
            if not isinstance(word, str) or not word.isprintable():
                raise ModelError(f"the node {proto.name!r} has {word!r} for a type or an attribute")
        attributes = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                attributes[attribute.name] = self._attribute(attribute)
            elif attribute.ref_attr_name in self.arguments:
                attributes[attribute.name] = self.arguments[attribute.ref_attr_name]
        inputs, outputs = (tuple(map(self.rename, names)) for names in (proto.input, proto.output))
        domain, name = _domain(proto.domain), self.rename(proto.name)
        opset = self.opsets.get(domain, 1)
        return OnnxNode(proto.op_type, inputs, outputs, attributes, name, domain, opset)

    def _inlined(
        self, call: OnnxNode, proto: onnx.NodeProto, function: onnx.FunctionProto
    ) -> list[OnnxNode]:
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise ModelError(f"{call} has more inputs or outputs than its function")
        prefix = f"{call.label}#{next(self.calls)}/"
        given = dict(itertools.zip_longest(function.input, call.inputs, fillvalue=""))
        defaults = {default.name: self._attribute(default) for default in function.attribute_proto}
        inner = self._deeper(
            opsets={**self.opsets, **_opsets(function)},
            bodies=self.bodies.within(function, proto),
            rename=lambda name: name and given.get(name, prefix + name),
            arguments={**defaults, **call.attributes},
        )
        nodes = [node for part in function.node for node in inner._nodes(part)]
        for result, output in zip(function.output, call.outputs, strict=False):
            if output:
                nodes.append(OnnxNode("Identity", (inner.rename(result),), (output,), opset=21))
        return nodes

    def _attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.TENSOR:
                return self.parsed.array(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return sparse_array(attribute.sparse_tensor, self.parsed.weights)
            case AttributeProto.GRAPH:
                return self._deeper().graph(attribute.g)
            case AttributeProto.UNDEFINED:
                raise ModelError(f"the attribute {attribute.name!r} has no type")
        return helper.get_attribute_value(attribute)
