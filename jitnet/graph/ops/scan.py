"""Desugaring of Scan and SequenceMap to Loop, so that only Loop is traced or interpreted."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from jitnet.errors import ModelError
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode
from jitnet.graph.ir.interface import TensorInfo

_SERIALS = itertools.count()  # a node's own name need not be unique


def as_loops(node: OnnxNode) -> list[OnnxNode]:
    """Rewrite a Scan or a SequenceMap as a Loop and its helper nodes. Other nodes are unchanged."""
    if node.kind == "SequenceMap":
        return _sequence_map(node, node.attributes["body"])
    if node.kind == "Scan":
        return (_scan if node.opset >= 9 else _batched_scan)(node, node.attributes["body"])
    return [node]


class _Builder(list[OnnxNode]):
    """Builds a list of nodes that carry the label of `origin`, with fresh output names."""

    def __init__(self, origin: OnnxNode) -> None:
        self._name = origin.label

    def fresh(self) -> str:
        return f"{self._name}#step{next(_SERIALS)}"

    def add(self, kind: str, *inputs: str, to: str = "", **attributes: Any) -> str:
        output = to or self.fresh()
        self.add_node(kind, inputs, [output], **attributes)
        return output

    def add_node(
        self, kind: str, inputs: Iterable[str], outputs: Iterable[str], **attributes: Any
    ) -> None:
        domain, _, op_type = kind.rpartition("::")
        self.append(OnnxNode(op_type, (*inputs,), (*outputs,), attributes, self._name, domain, 21))

    def as_body(
        self,
        counter: str,
        states: Sequence[TensorInfo],
        results: Iterable[TensorInfo],
        like: OnnxGraph,
    ) -> OnnxGraph:
        """These nodes as the body of a loop with no condition, and with the constants of `like`."""
        condition = TensorInfo(self.fresh())
        inputs = TensorInfo(counter), condition, *states
        return OnnxGraph(tuple(self), inputs, (condition, *results), like.constants)


def _axes(node: OnnxNode, side: str, count: int) -> list[dict[str, int]]:
    """The axis and the direction of each scan input or scan output."""
    axes = node.attributes.get(f"scan_{side}_axes", [0] * count)
    directions = node.attributes.get(f"scan_{side}_directions", [0] * count)
    if not len(axes) == len(directions) == count:
        raise ModelError(f"{node} needs {count} scan_{side}_axes, and as many directions")
    return [{"axis": axis, "reverse": way} for axis, way in zip(axes, directions, strict=True)]


def _miscounted(node: OnnxNode) -> ModelError:
    return ModelError(f"the inputs and outputs of {node} and its body do not agree in number")


def _count_states(node: OnnxNode, inputs: Sequence[str], body: OnnxGraph) -> int:
    scanned: int = node.attributes["num_scan_inputs"]
    states = len(inputs) - scanned
    fits = len(body.inputs) == len(inputs) and len(body.outputs) == len(node.outputs)
    if not fits or scanned < 1 or not 0 <= states <= len(node.outputs):
        raise _miscounted(node)
    return states


def _scan(node: OnnxNode, body: OnnxGraph) -> list[OnnxNode]:
    states = _count_states(node, node.inputs, body)
    scanned, stacked = node.inputs[states:], node.outputs[states:]
    outer, inner = _Builder(node), _Builder(node)
    pairs = zip(scanned, _axes(node, "input", len(scanned)), strict=True)
    sequences = [outer.add("jitnet::ToSteps", name, to="", **way) for name, way in pairs]
    counter, stacks = inner.fresh(), [outer.fresh() for _ in stacked]
    for sequence, element in zip(sequences, body.inputs[states:], strict=True):
        inner.add("jitnet::Step", sequence, counter, to=element.name)
    inner += body.nodes
    outer.add_node(
        "Loop",
        [outer.add("jitnet::StepCount", *sequences), "", *node.inputs[:states]],
        [*node.outputs[:states], *stacks],
        body=inner.as_body(counter, body.inputs[:states], body.outputs, body),
    )
    for stack, name, way in zip(stacks, stacked, _axes(node, "output", len(stacked)), strict=True):
        outer.add("jitnet::FromSteps", stack, to=name, **way)
    return outer


def _batched_scan(node: OnnxNode, body: OnnxGraph) -> list[OnnxNode]:
    """Opset 8's Scan, whose operands have a batch axis: nest it in a scan over that axis."""
    lengths, *operands = node.inputs or [""]
    states, entry = _count_states(node, operands, body), _Builder(node)
    inputs, length = [entry.fresh() for _ in operands], entry.fresh()
    scanned, outputs = inputs[states:], [entry.fresh() for _ in node.outputs]
    if lengths:
        scanned = [entry.add("jitnet::FirstSteps", name, length) for name in scanned]
    directions = node.attributes.get("directions", [0] * len(scanned))
    settings = {"num_scan_inputs": len(scanned), "scan_input_directions": directions}
    entry.add_node("Scan", [*inputs[:states], *scanned], outputs, body=body, **settings)
    if lengths:
        outputs[states:] = [entry.add("jitnet::AllSteps", x, inputs[-1]) for x in outputs[states:]]
        operands, inputs = [*operands, lengths], [*inputs, length]
    one = OnnxGraph(tuple(entry), tuple(map(TensorInfo, inputs)), tuple(map(TensorInfo, outputs)))
    settings = {"num_scan_inputs": len(inputs)}
    return _scan(OnnxNode("Scan", (*operands,), node.outputs, settings, node.label), one)


def _sequence_map(node: OnnxNode, body: OnnxGraph) -> list[OnnxNode]:
    fits = len(body.inputs) == len(node.inputs) and len(body.outputs) == len(node.outputs)
    if not fits or not node.inputs:
        raise _miscounted(node)
    outer, inner = _Builder(node), _Builder(node)
    counter, lists = inner.fresh(), [TensorInfo(inner.fresh()) for _ in body.outputs]
    for name, element in zip(node.inputs, body.inputs, strict=True):
        inner.add("jitnet::Item", name, counter, to=element.name)
    inner += body.nodes
    pairs = zip(lists, body.outputs, strict=True)
    longer = [TensorInfo(inner.add("SequenceInsert", old.name, item.name)) for old, item in pairs]
    count = outer.add("SequenceLength", node.inputs[0])
    empty = [outer.add("SequenceEmpty") for _ in lists]
    loop_body = inner.as_body(counter, lists, longer, body)
    outer.add_node("Loop", [count, "", *empty], node.outputs, body=loop_body)
    return outer
