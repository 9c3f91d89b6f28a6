"""Function bodies to inline: those by which ONNX defines an op, and the subgraph of a Gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, TypeAlias

import onnx
from onnx import helper
from onnx.shape_inference import InferenceError

from jitnet.errors import ModelError
from jitnet.graph.io.proto import subgraphs
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode, sort_nodes
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.ir.schemas import attribute_mismatches, schema_of
from jitnet.graph.ir.subgraph import backward_slice
from jitnet.graph.ops.optimizers import TRAINING

Schema: TypeAlias = Any  # onnx's type stubs leave out an OpSchema's function bodies
_GRADIENT = f"{TRAINING}::Gradient"
_HIGHEST_ORDER = 8  # each order of a derivative multiplies the work


class FunctionBodies:
    """Finds the standard's function bodies for one model, running type inference only if needed."""

    def __init__(self, model: Callable[[], onnx.ModelProto]) -> None:
        self._model = model

    def body(self, node: OnnxNode, proto: onnx.NodeProto) -> onnx.FunctionProto | None:
        """The standard's function for `node`, which was read from `proto`, if it has one."""
        schema = schema_of(node)
        if schema is None or attribute_mismatches(node, schema):
            return None
        encoded = _generic(schema, node.opset) or self._specialized(schema, node, proto.input)
        if not encoded:
            return None
        function: onnx.FunctionProto = onnx.FunctionProto.FromString(encoded)
        defaults = (attribute.default_value for attribute in schema.attributes.values())
        function.attribute_proto.extend(default for default in defaults if default.name)
        return function

    def within(self, function: onnx.FunctionProto, call: onnx.NodeProto) -> FunctionBodies:
        """The finder for the nodes of `function`, typed by its call site `call`."""

        def model() -> onnx.ModelProto:
            names = zip(function.input, call.input, strict=False)
            known = ((own, self._types[outer]) for own, outer in names if outer in self._types)
            inputs = [helper.make_value_info(name, kind) for name, kind in known]
            graph = helper.make_graph(function.node, function.name, inputs, [])
            return helper.make_model(graph, opset_imports=function.opset_import)

        return FunctionBodies(model)

    def _specialized(self, schema: Schema, node: OnnxNode, inputs: Sequence[str]) -> bytes:
        """The body built for the node's attributes and input types; empty if a type is unknown."""
        versions = [n for n in schema.context_dependent_function_opset_versions if n <= node.opset]
        if not versions or not all(name in self._types for name in inputs):
            return b""
        types = [self._types[name].SerializeToString() for name in inputs]
        build = schema.get_context_dependent_function_with_opset_version
        try:
            proto = helper.make_node(node.op_type, inputs, node.outputs, **node.attributes)
            return bytes(build(max(versions), proto.SerializeToString(), types))
        except (RuntimeError, TypeError, ValueError, InferenceError):  # it has no such body
            return b""

    @cached_property
    def _types(self) -> dict[str, onnx.TypeProto]:
        """The types that are declared, or that onnx can infer. A name with two types has none."""
        model = self._model()
        try:
            graph = onnx.shape_inference.infer_shapes(model).graph
        except (InferenceError, onnx.checker.ValidationError, ValueError):
            graph = model.graph
        types = dict(typed := list(_typed(graph)))
        mixed = {name for name, kind in typed if _element_type(kind) != _element_type(types[name])}
        return {name: types[name] for name in types.keys() - mixed} | {"": onnx.TypeProto()}


def _typed(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TypeProto]]:
    """Yields the names and known types of the tensors of `graph` and its subgraphs."""
    values = (*graph.input, *graph.value_info, *graph.output)
    yield from ((value.name, value.type) for value in values if _element_type(value.type))
    for tensor in graph.initializer:
        yield tensor.name, helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _typed(inner)


def _element_type(kind: onnx.TypeProto) -> int:
    return kind.tensor_type.elem_type


def _generic(schema: Schema, opset: int) -> bytes:
    versions = [version for version in schema.function_opset_versions if version <= opset]
    return schema.get_function_with_opset_version(max(versions)) if versions else b""


def with_gradient_bodies(nodes: Sequence[OnnxNode]) -> tuple[OnnxNode, ...]:
    """Gives each Gradient node the subgraph that it differentiates, as the attribute "body"."""
    if all(node.kind != _GRADIENT for node in nodes):
        return tuple(nodes)
    producers = {name: node for node in nodes for name in node.outputs if name}
    return sort_nodes([_with_body(node, producers, enclosing=()) for node in nodes])


def _with_body(
    node: OnnxNode, producers: Mapping[str, OnnxNode], enclosing: tuple[OnnxNode, ...]
) -> OnnxNode:
    """`enclosing` are the enclosing Gradient nodes."""
    if node.kind != _GRADIENT or not {"xs", "y"} <= node.attributes.keys():
        return node
    given, y = [*node.attributes["xs"], *node.attributes.get("zs", ())], node.attributes["y"]
    if node in enclosing or len(given) != len(node.inputs):
        raise ModelError(f"{node} needs an input for each of {given}, and a y that precedes it")
    if len(enclosing) >= _HIGHEST_ORDER:
        raise ModelError(f"Gradient nodes nest over {_HIGHEST_ORDER} deep, down to {node}")
    expanded = cache(lambda inner: _with_body(inner, producers, (*enclosing, node)))
    needed = backward_slice([y], given, producers, lambda inner: expanded(inner).reads)
    nodes = sort_nodes([expanded(inner) for inner in dict.fromkeys(needed.values()) if inner])
    body = OnnxGraph(nodes, tuple(map(TensorInfo, given)), (TensorInfo(y),))
    return replace(node, attributes={**node.attributes, "body": body})
