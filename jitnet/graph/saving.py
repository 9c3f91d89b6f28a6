"""Writing a model's file again, with the weights that it has now."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper

from jitnet.atomic import replacing
from jitnet.compiler.constants import ALIGNMENT
from jitnet.compiler.dtypes import Array
from jitnet.errors import UnsupportedError
from jitnet.graph.decoding import as_stored
from jitnet.graph.document import copied, nested_nodes, stored_tensors, subgraphs
from jitnet.graph.parameters import Store
from jitnet.graph.structure import Graph

_MOST_INLINE = 2**31 - 2**26  # bytes; protobuf stops at 2 GiB, and the nodes need room too
_LEAST_EXTERNAL = 1024  # bytes; onnx's shape inference cannot read a shape from outside
_CONTENTS = ("raw_data", "float_data", "double_data", "int32_data", "external_data")


def save(path: str | os.PathLike[str], store: Store, part: Graph | None = None) -> None:
    """Writes the file of `store`, or only the `part` of it that is left after pruning.

    Weights go to `<path>.data` if the file kept them outside, or if they are too large for it.
    """
    model, arrays = copied(store.document.proto), list[Array]()
    external = False
    for old, new in zip(stored_tensors(store.document.proto), stored_tensors(model), strict=True):
        array = store.document.array(old)
        weight = store.weight(array)
        outside = old.data_location == old.EXTERNAL
        if weight or outside or (old.HasField("raw_data") and array.nbytes >= _LEAST_EXTERNAL):
            external |= outside
            _defer(new, as_stored(weight.array() if weight else array), arrays)
    if part is not None:
        _prune(model, part)
    pending = [(t, arrays[int(t.external_data[0].value)]) for t in _deferred(model)]
    with replacing(path) as partial:
        if not external and sum(array.nbytes for _, array in pending) <= _MOST_INLINE:
            for tensor, array in pending:
                _fill(tensor, array)
            partial.write_bytes(model.SerializeToString())
            return
        beside = Path(f"{os.fspath(path)}.data")
        # Both files are complete before either takes the place of an old one.
        with replacing(beside) as data, data.open("wb") as weights, partial.open("wb") as file:
            for tensor, array in pending:
                _append(tensor, array, weights, beside.name)
            file.write(model.SerializeToString())
            file.flush()
            os.fsync(file.fileno())


def _defer(tensor: onnx.TensorProto, array: Array, arrays: list[Array]) -> None:
    """Makes `tensor` hold `array`; if that is large, only its number among `arrays` for now."""
    if array.nbytes < _LEAST_EXTERNAL:
        _fill(tensor, array)
    else:
        _point(tensor, number=len(arrays))
        arrays.append(array)


def _deferred(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (tensor for tensor in stored_tensors(model) if tensor.external_data)


def _empty(tensor: onnx.TensorProto) -> None:
    for name in (*_CONTENTS, "data_location"):
        tensor.ClearField(name)


def _fill(tensor: onnx.TensorProto, array: Array) -> None:
    _empty(tensor)
    tensor.raw_data = array.tobytes()


def _point(tensor: onnx.TensorProto, **place: object) -> None:
    _empty(tensor)
    tensor.data_location = tensor.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))


def _append(tensor: onnx.TensorProto, array: Array, file: BinaryIO, location: str) -> None:
    file.write(bytes(-file.tell() % ALIGNMENT))
    _point(tensor, location=location, offset=file.tell(), length=array.nbytes)
    file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _prune(model: onnx.ModelProto, part: Graph) -> None:
    """Cuts `model` down to what lies between the inputs and the outputs of `part`."""
    graph = model.graph
    fed, fetched = ([info.name for info in side] for side in (part.inputs, part.outputs))
    inputs, outputs = _declarations(model, fed), _declarations(model, fetched)
    makers = {name: node for node in graph.node for name in node.output if name}
    needed, pending = set(fed), list(fetched)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += _reads(makers[name]) if name in makers else ()
    inner = needed.difference(fed, [""])
    _keep(graph.node, lambda node: not inner.isdisjoint(node.output))
    _keep(graph.initializer, lambda tensor: tensor.name in inner)
    _keep(graph.sparse_initializer, lambda sparse: sparse.values.name in inner)
    _keep(graph.value_info, lambda info: info.name in inner and info.name not in fetched)
    for node in graph.node:  # one that makes several tensors may have had some of them fed
        node.output[:] = [f"{name}#unused" if name in fed else name for name in node.output]
    defaults = [info for info in graph.input if info.name in inner]  # old files list their weights
    for side, infos in ((graph.input, [*inputs, *defaults]), (graph.output, outputs)):
        del side[:]
        side.extend(infos)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    for inner in nested_nodes([node]):
        yield from inner.input
        yield from (info.name for graph in subgraphs(inner) for info in graph.output)


def _keep(items: Any, wanted: Callable[[Any], bool]) -> None:
    for position in reversed(range(len(items))):
        if not wanted(items[position]):
            del items[position]


def _declarations(model: onnx.ModelProto, names: Sequence[str]) -> list[onnx.ValueInfoProto]:
    """The types of tensors. Those of inner ones are inferred, as exporters leave stale shapes."""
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
