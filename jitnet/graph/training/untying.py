"""Untying the weights that an exporter merged because their elements are all equal.

Fresh norms are all ones and fresh LoRA matrices all zeros, so exporters store each kind once. Every
node that reads such a weight gets a copy of its own, in the protobuf, so that it is saved too.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import onnx

from jitnet.graph.io.proto import ParsedModel, nested_nodes, subgraphs
from jitnet.graph.ir.graph import OnnxGraph
from jitnet.graph.training.infer_parameters import is_parameter, is_uniform, uses_of_constants
from jitnet.graph.training.named_copies import add_initializer
from jitnet.utils.identity import IdentityKey

_Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto

_VIEWS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
"""The nodes between a weight and its layer, which an exporter merges along with the weight."""
_SHAPE_READERS = ("Shape", "Size")


class Untied(NamedTuple):
    """A new tensor, and the one that it is a copy of."""

    copy: onnx.TensorProto
    origin: onnx.TensorProto


class _Use(NamedTuple):
    """The inputs of a node that read one tensor as one weight."""

    node: onnx.NodeProto
    slots: list[int]


def untie(document: ParsedModel, graph: OnnxGraph) -> list[Untied]:
    """Unties the uniform parameters of `document`, in place. `graph` is what it reads as now."""
    roles, untied = uses_of_constants(graph), list[Untied]()
    bodies = list(_bodies(document.proto))
    names = {name for body in bodies for name in _defined(body)}
    names |= {node.name for body in bodies for node in body.node}
    for body in bodies:
        editor = _Editor(body, names)
        for name, tensor, constant in list(_stored(body)):
            if not editor.is_shared(name):
                continue
            array = document.array(tensor)
            role = roles[IdentityKey(array)].role
            if is_parameter(array, role, constant is None) and is_uniform(array):
                untied += (Untied(copy, tensor) for copy in editor.untie(name, tensor, constant))
    return untied


class _Editor:
    """Gives each use of a tensor of one graph or function a tensor of its own."""

    def __init__(self, body: _Body, names: set[str]) -> None:
        self._body, self._names, self._uses = body, names, _uses(body)

    def is_shared(self, name: str) -> bool:
        """Whether several nodes read `name`, directly or through views."""
        uses = self._uses[name]
        return len(uses) > 1 or any(self.is_shared(v.output[0]) for v in self._views(name))

    def untie(
        self, name: str, tensor: onnx.TensorProto, constant: onnx.NodeProto | None
    ) -> Iterator[onnx.TensorProto]:
        """The copies of `tensor`, an initializer or the value of the node `constant`.

        They follow it directly, so that a checkpoint of the tied form has the same order.
        """
        for new in reversed(list(map(self._absorb_identity, self._separate(name)))):
            if constant is not None:
                yield _value(self._insert_copy(self._body, constant, new))
            else:
                assert isinstance(self._body, onnx.GraphProto)
                position = _position(self._body.initializer, tensor) + 1
                yield add_initializer(self._body, tensor, new, position)

    def _views(self, name: str) -> list[onnx.NodeProto]:
        return [node for node, slots in self._uses[name] if node.op_type in _VIEWS and slots == [0]]

    def _separate(self, name: str) -> list[str]:
        """Has all uses of `name` but the first read new names, which are still to be defined."""
        for view in self._views(name):
            for output in self._separate(view.output[0]):
                owner = next(b for b in _within(self._body) if any(n is view for n in b.node))
                self._uses[name].append(_Use(self._insert_copy(owner, view, output), [0]))
        names = []
        for use in sorted(self._uses[name], key=lambda use: use.node.op_type == "Identity")[1:]:
            names.append(fresh := self._fresh(name))
            self._uses[fresh].append(use)
            for slot in use.slots:
                use.node.input[slot] = fresh
        return names

    def _absorb_identity(self, name: str) -> str:
        """The name for the copy `name`. An Identity node that reads it knows the weight's own."""
        [(node, _)] = self._uses[name]
        if node.op_type != "Identity" or not any(node is other for other in self._body.node):
            return name
        output: str = node.output[0]
        del self._body.node[_position(self._body.node, node)]
        return output

    def _insert_copy(self, body: _Body, node: onnx.NodeProto, output: str) -> onnx.NodeProto:
        position = _position(body.node, node) + 1
        body.node.insert(position, node)
        copy: onnx.NodeProto = body.node[position]
        copy.name, copy.output[0] = node.name and self._fresh(node.name), output
        return copy

    def _fresh(self, name: str) -> str:
        numbered = (f"{name}.{number}" for number in itertools.count(1))
        self._names.add(fresh := next(n for n in numbered if n not in self._names))
        return fresh


def _uses(body: _Body) -> defaultdict[str, list[_Use]]:
    """The uses of each name in `body`, and in the subgraphs that do not define it again."""
    uses = defaultdict[str, list[_Use]](list)
    for node in (node for node in body.node if node.op_type not in _SHAPE_READERS):
        if len(node.input) == 2 and len(set(node.input)) == 1 and node.op_type != "Concat":
            uses[node.input[0]].append(_Use(node, [0, 1]))  # as in `w * w`
        else:
            for slot, name in enumerate(node.input):
                uses[name].append(_Use(node, [slot]))
        for graph in subgraphs(node):
            inner = _uses(graph)
            for name in inner.keys() - _defined(graph):
                uses[name] += inner[name]
    return uses


def _bodies(model: onnx.ModelProto) -> Iterator[_Body]:
    return itertools.chain(_within(model.graph), *map(_within, model.functions))


def _within(body: _Body) -> list[_Body]:
    return [body, *(graph for node in nested_nodes(body.node) for graph in subgraphs(node))]


def _defined(body: _Body) -> set[str]:
    names = {name for node in body.node for name in node.output}
    if isinstance(body, onnx.FunctionProto):
        return names.union(body.input)
    sparse = (tensor.values for tensor in body.sparse_initializer)
    return names.union(*([x.name for x in xs] for xs in (body.input, body.initializer, sparse)))


def _stored(body: _Body) -> Iterator[tuple[str, onnx.TensorProto, onnx.NodeProto | None]]:
    """The name of each dense constant, its tensor, and its Constant node if it has one."""
    if isinstance(body, onnx.GraphProto):
        yield from ((tensor.name, tensor, None) for tensor in body.initializer)
    for node in body.node:
        if node.op_type == "Constant" and any(x.HasField("t") for x in node.attribute):
            yield node.output[0], _value(node), node


def _value(constant: onnx.NodeProto) -> onnx.TensorProto:
    return next(attribute.t for attribute in constant.attribute if attribute.HasField("t"))


def _position(items: Iterable[object], item: object) -> int:
    return next(k for k, other in enumerate(items) if other is item)
