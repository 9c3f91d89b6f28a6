"""A model's parsed ModelProto, kept so that it can be saved again, and traversals of protos."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import Error as ProtobufError

from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import ArgumentError, ModelError
from jitnet.graph.io import loader, ppljs
from jitnet.graph.io.model_files import DATA_FILE, MODEL_FILE, ModelFiles
from jitnet.graph.io.tensors import dense_array, grows_when_read, mapped_arrays
from jitnet.graph.ir.subgraph import backward_slice
from jitnet.utils.atomic import Sources

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


class ParsedModel:
    """A ModelProto with its weights. Each tensor maps to one array, however often it is read."""

    def __init__(
        self,
        source: ModelSource | ModelFiles,
        outline: bool = False,
        edit: loader.Edit | None = None,
    ) -> None:
        """With `outline`, only names, types and shapes are valid: large tensors may be zeros."""
        self.proto, self.weights, self.sources = _opened(source, outline, edit)
        # Holding a tensor keeps protobuf from making another Python object for it.
        self._arrays: dict[int, tuple[onnx.TensorProto, weakref.ref[Array]]] = {}
        self._packed = [] if outline else [*filter(grows_when_read, stored_tensors(self.proto))]
        self._unpacked = mapped_arrays(self._packed, self.weights) if self._packed else {}

    def array(self, tensor: onnx.TensorProto) -> Array:
        if id(tensor) in self._unpacked:
            return self._unpacked[id(tensor)]
        array = self._arrays[id(tensor)][1]() if id(tensor) in self._arrays else None
        if array is None:
            array = dense_array(tensor, self.weights)
            self._arrays[id(tensor)] = tensor, weakref.ref(array)
        return array


def is_in_memory(source: object) -> bool:
    """Whether `source` is a model's bytes or a ModelProto."""
    return isinstance(source, bytes | bytearray | memoryview | onnx.ModelProto)


def is_layer_list(path: Path) -> bool:
    """Whether the file at `path` is read as a layer list, and not as ONNX."""
    return path.suffix.lower() == ".json"


def _opened(
    source: ModelSource | ModelFiles, outline: bool, edit: loader.Edit | None
) -> tuple[onnx.ModelProto, loader.Weights, Sources]:
    if isinstance(source, ModelFiles):
        return *loader.read_copies(source, edit), source.sources
    if not isinstance(source, str | os.PathLike):
        return *_edited(*_in_memory(source), edit), {}
    path = Path(os.fsdecode(source))
    if "\0" in str(path) or (os.path.exists(path) and path.is_char_device()):
        raise ModelError(f"cannot read the model {str(path)!r}: that is no file")
    real = Path(os.path.realpath(path))
    if is_layer_list(path):
        translated, blobs = ppljs.translate(path)
        roles = {blobs.resolve(): "the layer list's weights"} if blobs else {}
        return *_edited(*_in_memory(translated), edit), {real: "the model's layer list", **roles}
    model, weights = loader.read_file(path, outline, edit)
    roles = dict.fromkeys(weights.data_files, DATA_FILE)
    return model, weights, {real: MODEL_FILE, **roles}


def _edited(
    model: onnx.ModelProto, weights: loader.Weights, edit: loader.Edit | None
) -> tuple[onnx.ModelProto, loader.Weights]:
    if edit:
        edit(model, weights)
    return model, weights


def _in_memory(source: bytes | onnx.ModelProto) -> tuple[onnx.ModelProto, loader.Weights]:
    if isinstance(source, bytes | bytearray | memoryview):
        return loader.read_buffer(bytes(source))
    if not isinstance(source, onnx.ModelProto):
        raise ArgumentError(
            f"a model is a path, bytes or a ModelProto, not {type(source).__name__}"
        )
    try:
        return loader.read_buffer(source.SerializeToString())
    except (ProtobufError, ValueError):  # too large or too deep to encode and parse again
        return copied(source), loader.Weights()


def copied(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """`nodes`, and those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The branches or the body of a node."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def needed_tensors(
    nodes: Iterable[onnx.NodeProto], outputs: Iterable[str], inputs: Iterable[str] = ()
) -> set[str]:
    """The names of `outputs` and of all that they depend on, stopping short of `inputs`."""

    def reads(node: onnx.NodeProto) -> Iterator[str]:
        for inner in nested_nodes([node]):
            yield from inner.input
            yield from (info.name for graph in subgraphs(inner) for info in graph.output)

    producers = {name: node for node in nodes for name in node.output}
    return set(backward_slice(outputs, {"", *inputs}, producers, reads))


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The dense tensors of all graphs and functions, in the same order for a copy."""
    yield from model.graph.initializer
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        for node in nested_nodes(nodes):
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
            yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)
