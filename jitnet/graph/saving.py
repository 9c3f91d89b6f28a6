"""Writing a model's file again, with the weights that it has now."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import onnx

from jitnet.atomic import replacing
from jitnet.compiler.constants import ALIGNMENT
from jitnet.compiler.dtypes import Array
from jitnet.graph import external
from jitnet.graph.decoding import as_stored
from jitnet.graph.document import copied, stored_tensors
from jitnet.graph.parameters import Store
from jitnet.graph.structure import Graph
from jitnet.graph.trimming import trim

_Pending: TypeAlias = tuple[onnx.TensorProto, Array]
"""A tensor whose elements are still to be written."""


def save(path: str | os.PathLike[str], store: Store, part: Graph | None = None) -> None:
    """Writes the file of `store`, or only the `part` of it that is left after pruning.

    Weights go to `<path>.data` if the file kept them outside, or if they are too large for it.
    """
    model, arrays = copied(store.document.proto), list[Array]()
    kept_outside = False
    for old, new in zip(stored_tensors(store.document.proto), stored_tensors(model), strict=True):
        array = store.document.array(old)
        weight, outside = store.weight(array), old.data_location == old.EXTERNAL
        if weight or outside or (old.HasField("raw_data") and array.nbytes >= external.SMALL):
            kept_outside |= outside
            _defer(new, as_stored(weight.array() if weight else array), arrays)
    if part is not None:
        trim(model, part)
    pending = list(_deferred(model, arrays))
    if kept_outside or external.is_needed(model, (array for _, array in pending)):
        _write_with_data(path, model, pending)
        return
    with replacing(path) as partial:
        for tensor, array in pending:
            _fill(tensor, array)
        partial.write_bytes(model.SerializeToString())


def _write_with_data(
    path: str | os.PathLike[str], model: onnx.ModelProto, pending: Sequence[_Pending]
) -> None:
    """Both files are complete before either takes the place of an old one."""
    beside = Path(f"{os.fspath(path)}.data")
    with (
        replacing(path) as partial,
        replacing(beside) as data,
        data.open("wb") as weights,
        partial.open("wb") as file,
    ):
        for tensor, array in pending:
            external.append(tensor, array, weights, beside.name, ALIGNMENT)
        file.write(model.SerializeToString())
        file.flush()
        os.fsync(file.fileno())


def _defer(tensor: onnx.TensorProto, array: Array, arrays: list[Array]) -> None:
    """Makes `tensor` hold `array`; if that is large, only its number among `arrays` for now."""
    if array.nbytes < external.SMALL:
        _fill(tensor, array)
    else:
        external.point(tensor, number=len(arrays))
        arrays.append(array)


def _deferred(model: onnx.ModelProto, arrays: Sequence[Array]) -> Iterator[_Pending]:
    for tensor in stored_tensors(model):
        if tensor.external_data:
            yield tensor, arrays[int(tensor.external_data[0].value)]


def _fill(tensor: onnx.TensorProto, array: Array) -> None:
    external.clear(tensor)
    tensor.raw_data = array.tobytes()
