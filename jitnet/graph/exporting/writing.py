"""Putting a graph and its weights on disk, by rename."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import onnx
from onnx import helper

from jitnet.atomic import replacing
from jitnet.compiler.dtypes import Array
from jitnet.graph import external
from jitnet.graph.exporting.builder import OPSET, element_type

_IR_VERSION = 9
_ALIGNMENT = 1 << 16  # so that a runtime may map each weight


def write(
    path: str | os.PathLike[str], graph: onnx.GraphProto, arrays: Mapping[str, Array]
) -> None:
    """Writes the model. Weights too large for one file go to another beside it.

    That one is named after its contents, so the old model keeps its own until it is replaced.
    """
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    model.producer_name = "jitnet"
    too_large = external.is_needed(model, arrays.values())
    outside = {name: a for name, a in arrays.items() if too_large and a.nbytes > external.SMALL}
    for name, array in arrays.items():
        if name not in outside:
            kind = element_type(array.dtype)
            tensor = helper.make_tensor(name, kind, array.shape, array.tobytes(), raw=True)
            model.graph.initializer.append(tensor)
    target = Path(os.path.realpath(path))
    data = target.with_name(f"{target.name}.{_digest(outside)}.data")
    with replacing(path) as partial, replacing(data) if outside else nullcontext() as weights:
        if weights:
            _write_outside(model.graph, outside, weights, data.name)
        partial.write_bytes(model.SerializeToString())
    _remove_older_data(target, data)


def _remove_older_data(model: Path, present: Path) -> None:
    own = re.compile(re.escape(model.name) + r"\.[0-9a-f]{16}\.data")
    for file in model.parent.iterdir():
        if own.fullmatch(file.name) and file != present:
            file.unlink(missing_ok=True)


def _digest(arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(repr([array.nbytes for array in arrays.values()]).encode())
    for array in arrays.values():
        digest.update(external.bytes_of(array))
    return digest.hexdigest()[:16]


def _write_outside(
    graph: onnx.GraphProto, arrays: Mapping[str, Array], path: Path, location: str
) -> None:
    with path.open("wb") as file:
        for name, array in arrays.items():
            tensor = graph.initializer.add(name=name, data_type=element_type(array.dtype))
            tensor.dims.extend(array.shape)
            external.append(tensor, array, file, location, _ALIGNMENT)
