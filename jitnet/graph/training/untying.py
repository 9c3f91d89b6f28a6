"""Untying the weights that an exporter deduplicated because their elements are all equal.

Untrained norms are all ones and fresh LoRA matrices all zeros, so exporters store each such tensor
once, and training it would tie unrelated layers. Each reader gets its own copy, in the protobuf, so
that it is saved too. `untie_named` restores the original names, and `untie` numbers the rest:

    Mul(a, w), Mul(b, w)  ->  Mul(a, w), Mul(b, w.1)
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import onnx

from jitnet.compiler.ir.dtypes import Array, is_float
from jitnet.graph.io.builder import unique_name
from jitnet.graph.io.proto import ParsedModel, nested_nodes, subgraphs
from jitnet.graph.ir.graph import OnnxGraph
from jitnet.graph.training.infer_parameters import is_parameter, is_uniform, uses_of_constants
from jitnet.utils.identity import IdentityKey

_Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto

_VIEWS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
"""Nodes between a weight and its layer, which an exporter deduplicates along with the weight."""
_SHAPE_READERS = ("Shape", "Size")
_LONGEST_VECTOR = 1 << 13  # elements; what starts out uniform is a bias or a norm's vector
_STATISTICS = {3: "running_mean", 4: "running_var"}  # by input position in BatchNormalization


class Untied(NamedTuple):
    """A new tensor, and the one that it is a copy of."""

    copy: onnx.TensorProto
    origin: onnx.TensorProto


class _Use(NamedTuple):
    """The inputs of a node that read one tensor as one weight."""

    node: onnx.NodeProto
    slots: list[int]


def untie(parsed: ParsedModel, graph: OnnxGraph) -> list[Untied]:
    """Unties the uniform parameters of `parsed`, in place. `graph` is its import so far."""
    roles, untied = uses_of_constants(graph), list[Untied]()
    tops: list[_Body] = [parsed.proto.graph, *parsed.proto.functions]
    bodies = [body for top in tops for body in _within(top)]
    names = {name for body in bodies for name in _defined(body)}
    names |= {node.name for body in bodies for node in body.node}
    for body in bodies:
        editor = _Editor(body, names)
        for name, tensor, constant in list(_stored(body)):
            if not editor.is_shared(name):
                continue
            array = parsed.array(tensor)
            role = roles[IdentityKey(array)].role
            if is_parameter(array, role, constant is None) and is_uniform(array):
                untied += (Untied(copy, tensor) for copy in editor.untie(name, tensor, constant))
    return untied


def untie_named(parsed: ParsedModel) -> None:
    """Unties, in place, the uniform vectors whose original names can be told from the graph."""
    graph = parsed.proto.graph
    uniform = {t.name: t for t in graph.initializer if _is_uniform_vector(parsed.array(t))}
    # One exporter keeps each merged weight's name as the output of an Identity node.
    for position, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Identity" and not node.domain and "".join(node.input) in uniform:
            _add_initializer(graph, uniform[node.input[0]], node.output[0], len(graph.initializer))
            del graph.node[position]
    # Running statistics are named after their node's output.
    readers = Counter(name for node in graph.node for name in node.input)
    for node in (node for node in graph.node if node.op_type == "BatchNormalization"):
        for slot, name in enumerate(node.input):
            if slot in _STATISTICS and name in uniform and readers[name] > 1:
                readers[name] -= 1
                node.input[slot] = f"{node.output[0]}.{_STATISTICS[slot]}"
                _add_initializer(graph, uniform[name], node.input[slot], len(graph.initializer))


def _is_uniform_vector(array: Array) -> bool:
    is_vector = array.ndim == 1 and array.size <= _LONGEST_VECTOR
    return is_vector and is_float(array.dtype) and is_uniform(array)


def _add_initializer(
    graph: onnx.GraphProto, original: onnx.TensorProto, name: str, position: int
) -> onnx.TensorProto:
    """Inserts a copy of `original` under `name`, and lists it as an input if `original` is."""
    for info in [info for info in graph.input if info.name == original.name]:
        graph.input.append(info)  # as files before IR version 4 must
        graph.input[-1].name = name
    graph.initializer.insert(position, original)
    copy: onnx.TensorProto = graph.initializer[position]
    copy.name = name
    return copy


class _Editor:
    def __init__(self, body: _Body, names: set[str]) -> None:
        self._body, self._names, self._uses = body, names, _uses(body)

    def is_shared(self, name: str) -> bool:
        """Whether several nodes read `name`, directly or through views."""
        uses = self._uses[name]
        return len(uses) > 1 or any(self.is_shared(v.output[0]) for v in self._views(name))

    def untie(
        self, name: str, tensor: onnx.TensorProto, constant: onnx.NodeProto | None
    ) -> Iterator[onnx.TensorProto]:
        """Yields new copies of `tensor`, an initializer or the value of the node `constant`.

        They are inserted right after it, so that a checkpoint of the tied form has the same order.
        """
        for new in reversed(list(map(self._absorb_identity, self._separate(name)))):
            if constant is not None:
                yield _value(self._insert_copy(self._body, constant, new))
            else:
                assert isinstance(self._body, onnx.GraphProto)
                position = _position(self._body.initializer, tensor) + 1
                yield _add_initializer(self._body, tensor, new, position)

    def _views(self, name: str) -> list[onnx.NodeProto]:
        return [node for node, slots in self._uses[name] if node.op_type in _VIEWS and slots == [0]]

    def _separate(self, name: str) -> list[str]:
        """Points all uses of `name` but the first at new names, which the caller must define."""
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
        """Returns the final name of the copy `name`: that of an Identity that reads it, if any."""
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
        return unique_name(name, self._names, ".")


def _uses(body: _Body) -> defaultdict[str, list[_Use]]:
    """The uses of each name in `body`, and in the subgraphs that do not shadow it."""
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
