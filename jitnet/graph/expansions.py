"""The function bodies by which the ONNX standard defines some node types in terms of others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import onnx
from onnx import helper

from jitnet.graph.structure import Node
from jitnet.graph.support import attribute_mismatches, schema_of

Schema: TypeAlias = Any  # onnx's type stubs leave out an OpSchema's function bodies


class Expansions:
    """Finds the bodies for the nodes of one model. Most models need none, so it is lazy."""

    def __init__(self, model: Callable[[], onnx.ModelProto]) -> None:
        self._model = model

    def body(self, node: Node, proto: onnx.NodeProto) -> onnx.FunctionProto | None:
        """The standard's function for `node`, which was read from `proto`, if it has one."""
        schema = schema_of(node)
        if schema is None or attribute_mismatches(node, schema):
            return None
        encoded = _fixed(schema, node.opset) or self._tailored(schema, node, proto.input)
        if not encoded:
            return None
        function: onnx.FunctionProto = onnx.FunctionProto.FromString(encoded)
        defaults = (attribute.default_value for attribute in schema.attributes.values())
        function.attribute_proto.extend(default for default in defaults if default.name)
        return function

    def within(self, function: onnx.FunctionProto, call: onnx.NodeProto) -> Expansions:
        """The expansions for the nodes of `function`, where `call` calls it."""

        def model() -> onnx.ModelProto:
            names = zip(function.input, call.input, strict=False)
            known = ((own, self._types[outer]) for own, outer in names if outer in self._types)
            inputs = [helper.make_value_info(name, kind) for name, kind in known]
            graph = helper.make_graph(function.node, function.name, inputs, [])
            return helper.make_model(graph, opset_imports=function.opset_import)

        return Expansions(model)

    def _tailored(self, schema: Schema, node: Node, inputs: Sequence[str]) -> bytes:
        """A body that is built for the node's attributes and types; empty if a type is unknown."""
        versions = [n for n in schema.context_dependent_function_opset_versions if n <= node.opset]
        if not versions or not all(name in self._types for name in inputs):
            return b""
        types = [self._types[name].SerializeToString() for name in inputs]
        build = schema.get_context_dependent_function_with_opset_version
        try:
            proto = helper.make_node(node.op_type, inputs, node.outputs, **node.attributes)
            return bytes(build(max(versions), proto.SerializeToString(), types))
        except (RuntimeError, TypeError, ValueError):  # it has no body for such a node
            return b""

    @cached_property
    def _types(self) -> dict[str, onnx.TypeProto]:
        """The types in the outermost graph that are declared, or that onnx can infer."""
        model = self._model()
        try:
            graph = onnx.shape_inference.infer_shapes(model).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            graph = model.graph
        values = (*graph.input, *graph.value_info, *graph.output)
        types = {value.name: value.type for value in values if value.type.tensor_type.elem_type}
        for tensor in graph.initializer:
            types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        return types | {"": onnx.TypeProto()}


def _fixed(schema: Schema, opset: int) -> bytes:
    versions = [version for version in schema.function_opset_versions if version <= opset]
    return schema.get_function_with_opset_version(max(versions)) if versions else b""
