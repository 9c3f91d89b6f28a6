"""Writing a model's file again, with the weights that it has now."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import onnx

from jitnet.compiler.constants import ALIGNMENT
from jitnet.compiler.ir.dtypes import Array
from jitnet.graph.io import external_data
from jitnet.graph.io.proto import copied, stored_tensors
from jitnet.graph.io.proto_subgraph import trim
from jitnet.graph.io.tensors import as_stored, dense_array
from jitnet.graph.io.writer import check_target, write_model
from jitnet.graph.ir.graph import OnnxGraph
from jitnet.graph.training.parameters import ParameterStore

_Pending: TypeAlias = tuple[onnx.TensorProto, Array]
"""A tensor whose elements are still to be written."""


def save(
    path: str | os.PathLike[str], store: ParameterStore, part: OnnxGraph | None = None
) -> None:
    """Writes the file of `store`, or only the `part` of it that is left after pruning.

    Weights go to a data file if the file kept them outside, or if they are too large for it.
    """
    document = store.document
    check_target(path, document.sources)
    model, arrays = copied(document.proto), list[Array]()
    kept_outside = False
    # Other tools look for external data only in initializers and in the attributes of nodes.
    stored = {id(tensor): tensor for tensor in stored_tensors(model)}
    for tensor in external_data.external_tensors(model):
        if id(tensor) not in stored:
            _fill(tensor, as_stored(dense_array(tensor, document.weights)))
    for old, new in zip(stored_tensors(document.proto), stored_tensors(model), strict=True):
        array = document.array(old)
        weight, outside = store.weight(array), old.data_location == old.EXTERNAL
        if weight or outside or (old.HasField("raw_data") and array.nbytes >= external_data.SMALL):
            kept_outside |= outside
            _defer(new, as_stored(weight.array() if weight else array), arrays)
    if part is not None:
        trim(model, part)
    pending = list(_deferred(model, arrays))
    if not kept_outside and not external_data.is_needed(model, (array for _, array in pending)):
        while pending:
            _fill(*pending.pop())
    write_model(path, model, document.sources, pending, alignment=ALIGNMENT)


def _defer(tensor: onnx.TensorProto, array: Array, arrays: list[Array]) -> None:
    """Makes `tensor` hold `array`; if that is large, only its number among `arrays` for now."""
    if array.nbytes < external_data.SMALL:
        _fill(tensor, array)
    else:
        external_data.point(tensor, number=len(arrays))
        arrays.append(array)


def _deferred(model: onnx.ModelProto, arrays: Sequence[Array]) -> Iterator[_Pending]:
    for tensor in external_data.external_tensors(model):
        yield tensor, arrays[int(tensor.external_data[0].value)]


def _fill(tensor: onnx.TensorProto, array: Array) -> None:
    external_data.clear(tensor)
    tensor.raw_data = array.tobytes()
