"""Changes to a model as it is read: sizes for its dynamic axes, and other weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jitnet.backends.host import plain
from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import ArgumentError, ModelError
from jitnet.utils.lazy import LazyModule

if TYPE_CHECKING:
    import onnx

    from jitnet.graph.io import external_data, proto
    from jitnet.graph.io import tensors as stored
    from jitnet.graph.io.loader import Weights
else:
    onnx = LazyModule("onnx")
    external_data = LazyModule("jitnet.graph.io.external_data")
    proto = LazyModule("jitnet.graph.io.proto")
    stored = LazyModule("jitnet.graph.io.tensors")


@dataclass
class Overrides:
    """What to change. `apply` is a `loader.Edit`."""

    sizes: dict[str, int] = field(default_factory=dict)
    """By the name of an input's axis."""
    denoted_sizes: dict[str, int] = field(default_factory=dict)
    """By the denotation of an input's axis, in lower case."""
    initializers: dict[str, Array] = field(default_factory=dict)
    """One that the model lacks is ignored, so that one set can serve several models."""
    external_initializers: dict[str, Array] = field(default_factory=dict)
    """Each must be external data in the model."""
    files: dict[str, Array] = field(default_factory=dict)
    """The bytes of external data files, by location."""
    folder: str = ""
    """Where a model that is given as bytes has its external data."""

    def only_sizes(self) -> Overrides | None:
        """A copy, if it changes nothing but sizes."""
        if self.initializers or self.external_initializers or self.files or self.folder:
            return None
        return Overrides(dict(self.sizes), dict(self.denoted_sizes))

    def apply(self, model: onnx.ModelProto, weights: Weights) -> None:
        for value in model.graph.input:
            for axis in value.type.tensor_type.shape.dim:
                self._fix(axis, value.name)
        if self.initializers or self.external_initializers:
            self._replace_initializers(model, weights)
        for tensor in list(external_data.external_tensors(model)) if self.files else ():
            self._read_from_memory(tensor, weights)
        if self.folder:
            weights.read_external(model, Path(self.folder, "model.onnx"))

    def _fix(self, axis: onnx.TensorShapeProto.Dimension, owner: str) -> None:
        denoted = self.denoted_sizes.get(axis.denotation.lower())
        for size in denoted, self.sizes.get(axis.dim_param):
            if size is None:
                continue
            if axis.HasField("dim_value") and 0 <= axis.dim_value != size:
                raise ArgumentError(
                    f"an axis of the input {owner!r} has the size {axis.dim_value}, "
                    f"which cannot be overridden by {size}"
                )
            axis.dim_value = size

    def _replace_initializers(self, model: onnx.ModelProto, weights: Weights) -> None:
        inner = (
            graph
            for node in proto.nested_nodes(model.graph.node)
            for graph in proto.subgraphs(node)
        )
        tensors = [tensor for graph in (model.graph, *inner) for tensor in graph.initializer]
        external = {x.name for x in tensors if x.data_location == x.EXTERNAL}
        if unknown := sorted(self.external_initializers.keys() - external):
            raise ModelError(f"the model has no initializer {unknown[0]!r} in external data")
        arrays = self.external_initializers | self.initializers
        for tensor in tensors:
            if (array := arrays.get(tensor.name)) is None:
                continue
            if (stored.code_of_dtype(array.dtype), array.shape) != (
                tensor.data_type,
                tuple(tensor.dims),
            ):
                dtype = stored.dtype_of_code(tensor.data_type)
                raise ArgumentError(
                    f"the initializer {tensor.name!r} is {dtype} of "
                    f"shape {tuple(tensor.dims)}, and cannot be replaced by {array.dtype} of "
                    f"shape {array.shape}"
                )
            weights.store(tensor, stored.as_stored(plain(array)))

    def _read_from_memory(self, tensor: onnx.TensorProto, weights: Weights) -> None:
        entries = external_data.reference(tensor)
        if (file := self.files.get(entries.location.removeprefix("./"))) is None:
            return
        numbers = entries.offset or "0", entries.length or str(entries.needed)
        if not all(map(str.isdecimal, numbers)) or sum(map(int, numbers)) > file.size:
            raise ModelError(
                f"the external data of {tensor.name!r} is {numbers[1]} bytes from byte "
                f"{numbers[0]}, but the buffer for {entries.location!r} has {file.size}"
            )
        start, length = map(int, numbers)
        weights.store(tensor, np.asarray(file[start : start + min(length, entries.needed)]))
