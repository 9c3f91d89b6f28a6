"""Scan and SequenceMap, rewritten as Loop, so that one loop is traced and one is interpreted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitnet.errors import ModelError
from jitnet.graph.structure import Graph, Node, TensorInfo

_AXES = ("scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions")


def as_loops(node: Node) -> list[Node]:
    """The nodes that stand for `node`. One that cannot be rewritten stays, and is then refused."""
    extra, body = set(node.attributes) - {"body"}, node.attributes.get("body")
    if node.domain or not isinstance(body, Graph):
        return [node]
    if node.op_type == "SequenceMap" and not extra and node.inputs:
        return _sequence_map(node, body)
    if node.op_type != "Scan" or "num_scan_inputs" not in extra:
        return [node]
    if node.opset >= 9:
        return _scan(node, body) if extra <= {"num_scan_inputs", *_AXES} else [node]
    plain = extra <= {"num_scan_inputs", "directions"} and node.inputs[:1] == ("",)
    return _batched_scan(node, body) if plain else [node]


class _Nodes(list[Node]):
    """Nodes that are being written, with fresh names for their results."""

    def __init__(self, origin: Node, part: str) -> None:
        self._name, self._prefix = origin.label, f"{origin.label}#{origin.op_type}/{part}"

    def add(self, op_type: str, *inputs: str, to: str = "", **attributes: Any) -> str:
        output = to or f"{self._prefix}{len(self)}"
        domain, _, op_type = op_type.rpartition("::")
        self.append(Node(op_type, inputs, (output,), attributes, self._name, domain, opset=21))
        return output

    def loop(self, count: str, initial: Sequence[str], outputs: Sequence[str], body: Graph) -> None:
        self.append(Node("Loop", (count, "", *initial), (*outputs,), {"body": body}, self._name))

    def body(self, counter: str, inner: Graph, states: Sequence[TensorInfo], *after: Node) -> Graph:
        going = TensorInfo(f"{self._prefix}going")
        inputs, nodes = (TensorInfo(counter), going, *states), (*self, *inner.nodes, *after)
        return Graph(nodes, inputs, (going, *inner.outputs), inner.constants)


def _scan(node: Node, body: Graph) -> list[Node]:
    scanned = node.attributes["num_scan_inputs"]
    states = len(node.inputs) - scanned
    stacked = len(node.outputs) - states
    in_axes, in_ways, out_axes, out_ways = (
        node.attributes.get(name, [0] * (scanned if "input" in name else stacked)) for name in _AXES
    )
    sizes = len(in_axes), len(in_ways), len(out_axes), len(out_ways), len(body.inputs)
    if min(scanned - 1, states, stacked) < 0 or sizes != (
        *[scanned] * 2,
        *[stacked] * 2,
        len(node.inputs),
    ):
        raise ModelError(f"the inputs, outputs and attributes of {node} do not agree in number")
    outer, inner, counter = _Nodes(node, "outer"), _Nodes(node, "inner"), f"{node.label}#Scan/step"
    lines = [
        outer.add("jitnet::ToSteps", name, axis=axis, reverse=way)
        for name, axis, way in zip(node.inputs[states:], in_axes, in_ways, strict=True)
    ]
    for line, element in zip(lines, body.inputs[states:], strict=True):
        inner.add("jitnet::Step", line, counter, to=element.name)
    stacks = [f"{node.label}#Scan/stack{number}" for number in range(stacked)]
    loop_body = inner.body(counter, body, body.inputs[:states])
    count = outer.add("jitnet::StepCount", *lines)
    outer.loop(count, node.inputs[:states], [*node.outputs[:states], *stacks], loop_body)
    for stack, name, axis, way in zip(
        stacks, node.outputs[states:], out_axes, out_ways, strict=True
    ):
        outer.add("jitnet::FromSteps", stack, to=name, axis=axis, reverse=way)
    return outer


def _batched_scan(node: Node, body: Graph) -> list[Node]:
    """Opset 8's Scan, whose operands all have a batch axis: a scan inside a scan over it."""
    inputs = tuple(f"{node.label}#batch/in{n}" for n in range(len(node.inputs) - 1))
    outputs = tuple(f"{node.label}#batch/out{n}" for n in range(len(node.outputs)))
    attributes = {name.replace("directions", _AXES[1]): v for name, v in node.attributes.items()}
    each = _scan(Node("Scan", inputs, outputs, attributes, f"{node.label}#batch"), body)
    one = Graph(tuple(each), tuple(map(TensorInfo, inputs)), tuple(map(TensorInfo, outputs)))
    whole = Node("Scan", node.inputs[1:], node.outputs, {"num_scan_inputs": len(inputs)}, node.name)
    return _scan(whole, one)


def _sequence_map(node: Node, body: Graph) -> list[Node]:
    if (len(body.inputs), len(body.outputs)) != (len(node.inputs), len(node.outputs)):
        raise ModelError(f"{node} and its body do not have the same inputs and outputs")
    outer, inner, after = _Nodes(node, "outer"), _Nodes(node, "inner"), _Nodes(node, "after")
    counter = f"{node.label}#SequenceMap/step"
    for name, element in zip(node.inputs, body.inputs, strict=True):
        inner.add("jitnet::Item", name, counter, to=element.name)
    lists = [TensorInfo(f"{node.label}#SequenceMap/list{n}") for n in range(len(body.outputs))]
    pairs = zip(lists, body.outputs, strict=True)
    longer = tuple(TensorInfo(after.add("SequenceInsert", a.name, b.name)) for a, b in pairs)
    loop_body = inner.body(counter, Graph(body.nodes, (), longer, body.constants), lists, *after)
    empty = [outer.add("jitnet::NoItems") for _ in lists]
    outer.loop(outer.add("SequenceLength", node.inputs[0]), empty, node.outputs, loop_body)
    return outer
