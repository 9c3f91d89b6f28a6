"""A graph as it acts in training: BatchNormalization measures its batch, and Dropout drops."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jitnet.lang as jl
from jitnet.eager.tensors import Tensor
from jitnet.eager.variables import Variable
from jitnet.errors import TraceError, UnsupportedError
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode, with_subgraphs
from jitnet.graph.ops.normalization import batch_normalization
from jitnet.graph.ops.registry import converts
from jitnet.graph.ops.resolver import Converters
from jitnet.graph.ops.scan import as_loops
from jitnet.graph.ops.scan_steps import DOMAIN
from jitnet.lang.tracing import current

SWITCHED = ("BatchNormalization", "Dropout")


def in_training(
    graph: OnnxGraph, variables: Mapping[str, Variable], converters: Converters
) -> OnnxGraph:
    """`graph` with its nodes switched. `variables` are the inputs that they may write to."""
    own, nodes = dict(variables), []
    for node in (part for whole in graph.nodes for part in as_loops(whole)):
        if node.kind == "Identity" and node.inputs[0] in own:
            own[node.outputs[0]] = own[node.inputs[0]]
        nodes.append(_switched(node, own, converters))
    return replace(graph, nodes=tuple(nodes))


def _switched(
    node: OnnxNode, variables: Mapping[str, Variable], converters: Converters
) -> OnnxNode:
    if node.kind not in SWITCHED or converters.is_custom(node):
        return with_subgraphs(node, lambda graph: in_training(graph, variables, converters))
    if node.kind == "BatchNormalization":
        running = [variables.get(name) for name in node.inputs[3:]]
        return replace(node, domain=DOMAIN, attributes={**node.attributes, "running": running})
    settings = {"ratio": node.attributes.get("ratio", 0.5), "boolean": node.opset >= 10}
    return OnnxNode("Dropping", node.inputs[:2], node.outputs, settings, node.name, DOMAIN)


def in_evaluation(graph: OnnxGraph) -> OnnxGraph:
    """`graph` with the nodes switched back that were exported in training mode."""
    read = {*graph.consumers, *(info.name for info in graph.outputs)}

    def switched(node: OnnxNode) -> OnnxNode:
        if node.kind == "BatchNormalization" and read.isdisjoint(node.outputs[1:]):
            attributes = {**node.attributes, "training_mode": 0}
            return replace(node, outputs=node.outputs[:1], attributes=attributes)
        if node.kind == "Dropout" and node.inputs[2:] and node.inputs[2] in graph.constants:
            return replace(node, inputs=node.inputs[:2])
        return with_subgraphs(node, in_evaluation)

    return replace(graph, nodes=tuple(map(switched, graph.nodes)))


@converts("BatchNormalization", domain=DOMAIN)
def updating_batch_normalization(
    *inputs: jl.Value, running: list[Variable | None], outputs: int, **attributes: Any
) -> tuple[jl.Value, ...]:
    """Normalises by the batch, and moves the `running` mean and variance towards its own."""
    if current().scope is not None:
        raise TraceError("running statistics cannot be updated inside a native loop")
    mean, variance = running
    if mean is None or variance is None:
        raise UnsupportedError(
            "its running statistics are not stored tensors, so they cannot be updated; "
            "keep this model in eval()"
        )
    # An earlier node, or an earlier round of this one, may have moved them already.
    x, scale, bias, *_ = inputs
    present = jl.as_value(mean), jl.as_value(variance)
    results = batch_normalization(x, scale, bias, *present, **attributes, outputs=5)
    assert isinstance(results, tuple)
    for variable, value in zip((mean, variance), results[1:], strict=False):
        variable.assign(Tensor(value, variable.device))
    return results[:outputs]
