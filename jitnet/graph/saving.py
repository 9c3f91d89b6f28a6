"""`Model.save`: rewriting a loaded model's file with its current weights."""

from __future__ import annotations

import os

import onnx

from jitnet.compiler.ir.dtypes import Array
from jitnet.graph.io import external_data
from jitnet.graph.io.external_data import external_tensors
from jitnet.graph.io.proto import copied, stored_tensors
from jitnet.graph.io.proto_subgraph import trim
from jitnet.graph.io.tensors import as_stored, dense_array
from jitnet.graph.io.writer import check_target, write_model
from jitnet.graph.ir.graph import OnnxGraph
from jitnet.graph.training.parameters import ParameterStore
from jitnet.utils.memory import ALIGNMENT


def save(path: str | os.PathLike[str], store: ParameterStore, part: OnnxGraph | None) -> None:
    """Writes the file of `store`, or only the subgraph `part` of it.

    Weights go to external data if the original kept them there, or if they exceed protobuf's limit.
    """
    parsed = store.parsed
    check_target(path, parsed.sources)
    model, arrays = copied(parsed.proto), list[Array]()
    was_external = False
    # Other tools look for external data only in initializers and in the attributes of nodes.
    stored = {id(tensor): tensor for tensor in stored_tensors(model)}
    for tensor in external_tensors(model):
        if id(tensor) not in stored:
            _fill(tensor, as_stored(dense_array(tensor, parsed.weights)))
    for old, new in zip(stored_tensors(parsed.proto), stored_tensors(model), strict=True):
        array = parsed.array(old)
        weight, is_external = store.weight(array), old.data_location == old.EXTERNAL
        is_large = old.HasField("raw_data") and array.nbytes >= external_data.SMALL
        if weight or is_external or is_large:
            was_external |= is_external
            array = as_stored(weight.array() if weight else array)
            if array.nbytes < external_data.SMALL:
                _fill(new, array)
            else:  # it stays out of the proto for now, which holds only its index
                external_data.set_external(new, number=len(arrays))
                arrays.append(array)
    if part is not None:
        trim(model, part)
    pending = [(x, arrays[int(x.external_data[0].value)]) for x in external_tensors(model)]
    if not was_external and not external_data.is_needed(model, (array for _, array in pending)):
        while pending:
            _fill(*pending.pop())
    write_model(path, model, parsed.sources, pending, alignment=ALIGNMENT)


def _fill(tensor: onnx.TensorProto, array: Array) -> None:
    external_data.clear(tensor)
    tensor.raw_data = array.tobytes()
