"""Separating the merged vectors whose names the graph tells; `untying` numbers the other weights.

In an untrained network every norm's scale and variance is ones, and its shift and mean zeros.
Each needs a tensor of its own again before it can be trained.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import onnx

from jitnet.compiler.ir.dtypes import Array, is_float
from jitnet.graph.io.proto import ParsedModel
from jitnet.graph.training.infer_parameters import is_uniform

_LARGEST = 1 << 13  # elements; what starts out uniform is a bias or a norm's vector
_STATISTICS = {3: "running_mean", 4: "running_var"}  # by their slots in BatchNormalization


def separate_merged(document: ParsedModel) -> None:
    """Gives back their own tensors to the merged weights of `document`, in place."""
    graph = document.proto.graph
    uniform = {t.name: t for t in graph.initializer if _could_be_merged(document.array(t))}
    _replace_identities(graph, uniform)
    _separate_statistics(graph, uniform)


def _could_be_merged(array: Array) -> bool:
    is_vector = array.ndim == 1 and array.size <= _LARGEST
    return is_vector and is_float(array.dtype) and is_uniform(array)


def _replace_identities(graph: onnx.GraphProto, uniform: Mapping[str, onnx.TensorProto]) -> None:
    """One exporter keeps each weight's name, as the result of an Identity node."""
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        if node.op_type == "Identity" and not node.domain and "".join(node.input) in uniform:
            add_initializer(graph, uniform[node.input[0]], node.output[0], len(graph.initializer))
            del graph.node[position]


def _separate_statistics(graph: onnx.GraphProto, uniform: Mapping[str, onnx.TensorProto]) -> None:
    """Running statistics are named after their node's result."""
    readers = Counter(name for node in graph.node for name in node.input)
    for node in (node for node in graph.node if node.op_type == "BatchNormalization"):
        for slot, name in enumerate(node.input):
            if slot in _STATISTICS and name in uniform and readers[name] > 1:
                readers[name] -= 1
                node.input[slot] = f"{node.output[0]}.{_STATISTICS[slot]}"
                add_initializer(graph, uniform[name], node.input[slot], len(graph.initializer))


def add_initializer(
    graph: onnx.GraphProto, original: onnx.TensorProto, name: str, position: int
) -> onnx.TensorProto:
    """Inserts a copy of `original` under `name`, and lists it as an input if that one is."""
    for info in [info for info in graph.input if info.name == original.name]:
        graph.input.append(info)  # as files before IR version 4 must
        graph.input[-1].name = name
    graph.initializer.insert(position, original)
    copy: onnx.TensorProto = graph.initializer[position]
    copy.name = name
    return copy
