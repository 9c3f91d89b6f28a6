"""Looking up ONNX operator schemas, and validating a node's attributes against them."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import onnx

from jitnet.errors import ModelError
from jitnet.graph.ir.graph import OnnxNode


def schema_of(node: OnnxNode, opset: int | None = None) -> onnx.defs.OpSchema | None:
    """The schema of the node's type, at `opset` or else at its own; None if there is none."""
    try:
        return onnx.defs.get_schema(node.op_type, opset or node.opset, node.domain)
    except (onnx.defs.SchemaError, TypeError):  # the second is an opset beyond 32 bits
        return None


def without_omitted_outputs(node: OnnxNode) -> OnnxNode:
    """Drops the trailing optional outputs whose names are empty."""
    if not node.outputs or node.outputs[-1] or (schema := schema_of(node)) is None:
        return node
    if schema.outputs[-1].option != onnx.defs.OpSchema.FormalParameterOption.Optional:
        return node
    count = max((n for n, name in enumerate(node.outputs, 1) if name), default=1)
    return replace(node, outputs=node.outputs[:count])


def check_attribute_types(node: OnnxNode, proto: onnx.NodeProto) -> None:
    """Raises ModelError if an attribute's type is not the schema's. INT passes for FLOAT."""
    wanted = _attribute_types(node.op_type, node.domain, node.opset)
    for attribute in proto.attribute:
        expected, given = wanted.get(attribute.name), attribute.AttributeType.Name(attribute.type)
        if expected not in (None, given, given.replace("INT", "FLOAT")):
            raise ModelError(f"{attribute.name!r} of {node} must be {expected}, but it is {given}")


@functools.lru_cache(1024)
def _attribute_types(op_type: str, domain: str, opset: int) -> dict[str, str]:
    schema = schema_of(OnnxNode(op_type, (), (), domain=domain, opset=opset))
    attributes: dict[str, Any] = schema.attributes if schema else {}
    return {name: x.type.name for name, x in attributes.items()}


def attribute_mismatches(node: OnnxNode, schema: onnx.defs.OpSchema) -> list[str]:
    """Describes each attribute that is unknown to `schema`, or required and missing."""
    known, given = schema.attributes, node.attributes
    missing = (name for name in known if known[name].required and name not in given)
    return [
        *(f"with the attribute {name!r}" for name in given if name not in known),
        *(f"without its attribute {name!r}" for name in missing),
    ]
