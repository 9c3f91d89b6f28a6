"""Reads what a model's file says of itself: its inputs, outputs and metadata."""

from __future__ import annotations

from typing import Literal

import onnx
from onnx import checker, shape_inference

from jitnet.graph.io.proto import nested_nodes, subgraphs
from jitnet.graph.io.tensors import tensor_info
from jitnet.graph.ir.interface import Declaration, Declarations, ModelMetadata, Shape
from jitnet.graph.ops.contrib.fused import MICROSOFT
from jitnet.graph.ops.resolver import NEWEST_OPSETS

_FIRST_WITH_DEFAULTS = 4  # before this IR version, every initializer had to be listed as an input


def declarations(model: onnx.ModelProto) -> Declarations:
    """The interface that `model` declares."""
    graph = model.graph
    stored = {x.name for x in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
    has_defaults = model.ir_version >= _FIRST_WITH_DEFAULTS
    feedable = [_declaration(x) for x in graph.input if has_defaults or x.name not in stored]
    metadata = ModelMetadata(
        model.producer_name,
        graph.name,
        graph.doc_string,
        model.domain,
        model.doc_string,
        model.model_version if model.HasField("model_version") else 2**63 - 1,
        {entry.key: entry.value for entry in model.metadata_props},
    )
    return Declarations(
        [x for x in feedable if x.info.name not in stored],
        [x for x in feedable if x.info.name in stored],
        [x.info for x in feedable],
        list(map(_declaration, graph.output)),
        metadata,
    )


def _declaration(value: onnx.ValueInfoProto) -> Declaration:
    return Declaration(tensor_info(value.name, value.type), _type(value.type), _shape(value.type))


def _shape(kind: onnx.TypeProto) -> Shape:
    if kind.HasField("optional_type"):
        return _shape(kind.optional_type.elem_type)
    return list(map(_size, kind.tensor_type.shape.dim))


def _size(axis: onnx.TensorShapeProto.Dimension) -> int | str | None:
    is_fixed = axis.HasField("dim_value") and axis.dim_value >= 0
    return int(axis.dim_value) if is_fixed else str(axis.dim_param) or None


def element_name(code: int) -> str:
    """The name in ONNX's schemas of the element type numbered `code`."""
    return str(onnx.TensorProto.DataType.Name(code).lower())


TENSOR_TYPES = {f"tensor({element_name(n)})": n for n in onnx.helper.get_all_tensor_dtypes()}
"""The number of each tensor type's elements, by the type's name."""


def _type(kind: onnx.TypeProto) -> str | None:
    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({element_name(kind.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element_name(kind.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_type(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element_name(kind.map_type.key_type)},{_type(kind.map_type.value_type)})"
    return None


def output_shapes(model: onnx.ModelProto) -> dict[str, Shape]:
    """The outputs' declared shapes, with what ONNX's shape inference adds to them."""
    shapes = {x.name: _shape(x.type) for x in model.graph.output}
    known = {size for x in model.graph.input for size in _shape(x.type) if isinstance(size, str)}
    try:
        inferred = shape_inference.infer_shapes(model, data_prop=True)
    except (shape_inference.InferenceError, checker.ValidationError, ValueError):
        return shapes  # jitnet runs some files that ONNX's own tools refuse
    for value in inferred.graph.output:
        found, declared = _shape(value.type), shapes[value.name]
        if len(declared) in (0, len(found)):
            pairs = zip(found, declared or [None] * len(found), strict=True)
            shapes[value.name] = [x if type(x) is int or x in known else own for x, own in pairs]
    return shapes


def judge_nodes(model: onnx.ModelProto) -> Literal["valid", "invalid", "unknown"]:
    """Whether the nodes follow their schemas; "unknown" if a domain or an opset is not known."""
    opsets = {x.domain.removeprefix("ai.onnx") and x.domain: x.version for x in model.opset_import}
    if any(version > NEWEST_OPSETS.get(domain, version) for domain, version in opsets.items()):
        return "unknown"
    context = checker.C.CheckerContext()
    context.ir_version, context.opset_imports = model.ir_version, opsets
    local = {function.domain for function in model.functions}
    nodes = [x for x in nested_nodes(model.graph.node) if x.domain not in {*local, MICROSOFT}]
    try:
        for node in nodes:
            if not subgraphs(node):  # whose names the checker could not resolve
                checker.check_node(node, context)
    except (checker.ValidationError, ValueError):
        return "invalid"
    return "valid" if all(node.domain in NEWEST_OPSETS for node in nodes) else "unknown"
