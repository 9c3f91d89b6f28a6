"""Train/eval rewrites of a graph's BatchNormalization and Dropout nodes.

In training, BatchNormalization uses the batch's statistics and updates the running ones, and
Dropout drops. Nodes for which the user gave a custom op are left alone.
"""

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

MODE_DEPENDENT = ("BatchNormalization", "Dropout")


def for_training(
    graph: OnnxGraph, variables: Mapping[str, Variable], converters: Converters
) -> OnnxGraph:
    """Rewrites `graph` for training. `variables` are the inputs that its nodes may update."""
    aliases, nodes = dict(variables), []
    for node in (part for original in graph.nodes for part in as_loops(original)):
        if node.kind == "Identity" and node.inputs[0] in aliases:
            aliases[node.outputs[0]] = aliases[node.inputs[0]]
        nodes.append(_train(node, aliases, converters))
    return replace(graph, nodes=tuple(nodes))


def _train(node: OnnxNode, variables: Mapping[str, Variable], converters: Converters) -> OnnxNode:
    if node.kind not in MODE_DEPENDENT or converters.is_custom(node):
        return with_subgraphs(node, lambda graph: for_training(graph, variables, converters))
    if node.kind == "BatchNormalization":
        running = [variables.get(name) for name in node.inputs[3:]]
        return replace(node, domain=DOMAIN, attributes={**node.attributes, "running": running})
    settings = {"ratio": node.attributes.get("ratio", 0.5), "boolean": node.opset >= 10}
    return OnnxNode("Dropping", node.inputs[:2], node.outputs, settings, node.name, DOMAIN)


def for_evaluation(graph: OnnxGraph) -> OnnxGraph:
    """Rewrites to eval mode the nodes that were exported in training mode."""
    read = {*graph.consumers, *(info.name for info in graph.outputs)}

    def rewritten(node: OnnxNode) -> OnnxNode:
        if node.kind == "BatchNormalization" and read.isdisjoint(node.outputs[1:]):
            attributes = {**node.attributes, "training_mode": 0}
            return replace(node, outputs=node.outputs[:1], attributes=attributes)
        if node.kind == "Dropout" and node.inputs[2:] and node.inputs[2] in graph.constants:
            return replace(node, inputs=node.inputs[:2])
        return with_subgraphs(node, for_evaluation)

    return replace(graph, nodes=tuple(map(rewritten, graph.nodes)))


@converts("BatchNormalization", domain=DOMAIN)
def updating_batch_normalization(
    *inputs: jl.Value, running: list[Variable | None], outputs: int, **attributes: Any
) -> tuple[jl.Value, ...]:
    """Normalises by the batch's statistics, and updates the `running` mean and variance."""
    if current().scope is not None:
        raise TraceError("running statistics cannot be updated inside a native loop")
    mean, variance = running
    if mean is None or variance is None:
        raise UnsupportedError(
            "its running statistics are not stored tensors, so they cannot be updated; "
            "keep this model in eval()"
        )
    # An earlier node, or an earlier iteration of this one, may have updated them already.
    x, scale, bias, *_ = inputs
    running_values = jl.as_value(mean), jl.as_value(variance)
    results = batch_normalization(x, scale, bias, *running_values, **attributes, outputs=5)
    assert isinstance(results, tuple)
    for variable, value in zip((mean, variance), results[1:], strict=False):
        variable.assign(Tensor(value, variable.device))
    return results[:outputs]
