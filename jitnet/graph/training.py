"""A graph as it acts in training: BatchNormalization measures its batch, and Dropout drops."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jitnet.lang as jl
from jitnet.eager.tensors import Tensor
from jitnet.eager.variables import Variable
from jitnet.errors import TraceError, UnsupportedError
from jitnet.graph.ops.normalization import batch_normalization
from jitnet.graph.ops.registry import converts
from jitnet.graph.ops.steps import DOMAIN
from jitnet.graph.scans import as_loops
from jitnet.graph.structure import Graph, Node, TensorInfo
from jitnet.graph.support import Converters
from jitnet.kernels import random
from jitnet.lang.shapes import element
from jitnet.lang.tracing import current

KEY = "jitnet#key"
"""The input that a graph in training takes its random key by."""
SWITCHED = ("BatchNormalization", "Dropout")

_SPREAD = 0x5851F42D4C957F2D  # odd, so that keys that differ still do once multiplied by it


def in_training(graph: Graph, variables: Mapping[str, Variable], converters: Converters) -> Graph:
    """`graph` with its nodes switched. `variables` are the inputs that they may write to."""
    switched = _Switch(converters).graph(graph, variables, ())
    return replace(switched, inputs=(*graph.inputs, TensorInfo(KEY)))


def in_evaluation(graph: Graph) -> Graph:
    """`graph` with the nodes switched back that were exported in training mode."""
    read = {*graph.consumers, *(info.name for info in graph.outputs)}

    def switched(node: Node) -> Node:
        if node.kind == "BatchNormalization" and read.isdisjoint(node.outputs[1:]):
            attributes = {**node.attributes, "training_mode": 0}
            return replace(node, outputs=node.outputs[:1], attributes=attributes)
        if node.kind == "Dropout" and node.inputs[2:] and node.inputs[2] in graph.constants:
            return replace(node, inputs=node.inputs[:2])
        return node.with_subgraphs(in_evaluation)

    return replace(graph, nodes=tuple(map(switched, graph.nodes)))


@dataclass(frozen=True)
class _Switch:
    converters: Converters
    sites: Iterator[int] = field(default_factory=itertools.count)

    def graph(
        self, graph: Graph, outer: Mapping[str, Variable], counters: tuple[str, ...]
    ) -> Graph:
        """`counters` name the rounds of the loops around `graph`."""
        variables, nodes = dict(outer), []
        for node in (part for whole in graph.nodes for part in as_loops(whole)):
            if node.kind == "Identity" and node.inputs[0] in variables:
                variables[node.outputs[0]] = variables[node.inputs[0]]
            nodes.append(self._node(node, variables, counters))
        return replace(graph, nodes=tuple(nodes))

    def _node(
        self, node: Node, variables: Mapping[str, Variable], counters: tuple[str, ...]
    ) -> Node:
        def inner(graph: Graph) -> Graph:
            counter = [info.name for info in graph.inputs[:1]]  # a branch has no inputs
            return self.graph(graph, variables, (*counters, *counter))

        if node.kind not in SWITCHED or self.converters.is_custom(node):
            return node.with_subgraphs(inner)
        if node.kind == "BatchNormalization":
            running = [variables.get(name) for name in node.inputs[3:]]
            return replace(node, domain=DOMAIN, attributes={**node.attributes, "running": running})
        x, ratio = (*node.inputs, "")[:2]
        settings = {"ratio": node.attributes.get("ratio", 0.5), "site": next(self.sites)}
        settings["boolean_mask"] = node.opset >= 10
        return replace(node, domain=DOMAIN, inputs=(x, ratio, KEY, *counters), attributes=settings)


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


@converts("Dropout", domain=DOMAIN)
def dropping(
    x: jl.Value,
    given_ratio: jl.Value | None,
    key: jl.Value,
    *counters: jl.Value,
    ratio: float,
    site: int,
    boolean_mask: bool,
) -> tuple[jl.Value, jl.Value]:
    """Drops elements, with a mask of its own for each node and each round of a loop."""
    for number in (site, *map(element, counters)):
        key = key * _SPREAD + number
    share = ratio if given_ratio is None else jl.stop_gradient(given_ratio)
    kept = random.dropout_mask(key, x.shape, share)
    return random.dropout(x, key, share), kept if boolean_mask else jl.cast(kept, x.dtype)
