"""Subgraph extraction on a ModelProto, so that a pruned model can be saved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx
from onnx import helper

from jitnet.errors import UnsupportedError
from jitnet.graph.io.proto import copied, needed_tensors
from jitnet.graph.ir.graph import OnnxGraph


def trim(model: onnx.ModelProto, part: OnnxGraph) -> None:
    """Cuts `model` down, in place, to the nodes between the inputs and the outputs of `part`."""
    graph = model.graph
    fed, fetched = ([info.name for info in side] for side in (part.inputs, part.outputs))
    inputs, outputs = _declarations(model, fed), _declarations(model, fetched)
    inner = needed_tensors(graph.node, fetched, fed)
    _keep(graph.node, lambda node: not inner.isdisjoint(node.output))
    _keep(graph.initializer, lambda tensor: tensor.name in inner)
    _keep(graph.sparse_initializer, lambda sparse: sparse.values.name in inner)
    _keep(graph.value_info, lambda info: info.name in inner and info.name not in fetched)
    for node in graph.node:  # some outputs of a multi-output node may now be fed
        node.output[:] = [f"{name}#unused" if name in fed else name for name in node.output]
    defaults = [info for info in graph.input if info.name in inner]  # old files list their weights
    for side, infos in ((graph.input, [*inputs, *defaults]), (graph.output, outputs)):
        del side[:]
        side.extend(infos)


def _keep(items: Any, wanted: Callable[[Any], bool]) -> None:
    for position in reversed(range(len(items))):
        if not wanted(items[position]):
            del items[position]


def _declarations(model: onnx.ModelProto, names: Sequence[str]) -> list[onnx.ValueInfoProto]:
    """The types of `names`. Intermediate ones are inferred again: exporters leave stale shapes."""
    fresh, graph = copied(model), model.graph
    del fresh.graph.value_info[:]
    inferred = onnx.shape_inference.infer_shapes(fresh, data_prop=True).graph.value_info
    stored = (helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer)
    every = (*stored, *graph.value_info, *inferred, *graph.output, *graph.input)
    ranked = sorted(every, key=lambda info: info.type.tensor_type.HasField("shape"))
    known = {info.name: info for info in ranked if info.type.WhichOneof("value")}
    if unknown := [name for name in names if name not in known]:
        raise UnsupportedError(
            f"cannot save a model that is cut at {unknown[0]!r}: the tensor lies inside a "
            "function, or its type is neither declared nor inferred; cut at another"
        )
    return [known[name] for name in names]
