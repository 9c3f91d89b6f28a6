"""Putting a graph and its weights on disk."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping

import onnx
from onnx import helper

from jitnet.compiler.ir.dtypes import Array
from jitnet.graph.exporting.builder import OPSET, element_type
from jitnet.graph.io import external_data
from jitnet.graph.io.writer import write_model
from jitnet.utils.atomic import Sources

_IR_VERSION = 9
_ALIGNMENT = 1 << 16  # so that a runtime may map each weight


def write(
    path: str | os.PathLike[str],
    graph: onnx.GraphProto,
    arrays: Mapping[str, Array],
    sources: Sources,
) -> None:
    """Writes the model. Weights too large for one file go to another, named after its contents."""
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    model.producer_name = "jitnet"
    too_large = external_data.is_needed(model, arrays.values())
    outside = {
        name: a for name, a in arrays.items() if too_large and a.nbytes > external_data.SMALL
    }
    pending = []
    for name, array in arrays.items():
        kind = element_type(array.dtype)
        tensor = model.graph.initializer.add(name=name, data_type=kind, dims=array.shape)
        if name in outside:
            pending.append((tensor, array))
        else:
            tensor.raw_data = array.tobytes()
    write_model(path, model, sources, pending, f".{_digest(outside)}.data", _ALIGNMENT)


def _digest(arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(repr([array.nbytes for array in arrays.values()]).encode())
    for array in arrays.values():
        digest.update(external_data.bytes_of(array))
    return digest.hexdigest()[:16]
