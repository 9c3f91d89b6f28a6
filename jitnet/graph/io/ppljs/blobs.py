"""Finding a layer list's weights file, and each layer's blobs (float32 arrays) in it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jitnet.compiler.ir.dtypes import Array
from jitnet.errors import MissingModelError, ModelError
from jitnet.graph.io import file_formats
from jitnet.graph.io.ppljs.parsing import Layer, in_role_order

_SUFFIXES = (".bin", ".dat", ".data", ".weights")
_FLOAT = np.dtype("<f4")
_UNITS = ((4, 4), (1, 4), (1, 1))
"""Candidate units, in bytes, of (offset, size). Only one pair can end where the file does."""


def read_blobs(source: Path | None, path: Path, layers: Sequence[Layer]) -> list[dict[str, Array]]:
    """Reads each layer's blobs from `source`, as flat arrays. `path` is the layer list's."""
    if source is None:
        return [{} for _ in layers]
    try:
        content = source.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read the weights of {path}: {error}") from None
    if pointer := file_formats.pointer_in(content):
        raise ModelError(f"{source}, the weights of {path.name}, is {pointer}")
    offset_unit, size_unit = _units(layers, len(content), source)

    def blobs(layer: Layer) -> dict[str, Array]:
        arrays, start = {}, layer.offset * offset_unit
        for name, size in layer.blobs.items():
            if (start | size * size_unit) % _FLOAT.itemsize:
                raise ModelError(f"the blob {name!r} of the {layer} does not lie on whole floats")
            arrays[name] = np.frombuffer(content, _FLOAT, size * size_unit // 4, start)
            start += arrays[name].nbytes
        return in_role_order(arrays)

    return list(map(blobs, layers))


def weights_beside(path: Path) -> Path:
    """Finds the weights file named like the list; or else the only one that no other model owns."""
    neighbours = sorted(filter(os.path.isfile, path.parent.iterdir()))
    models = [file for file in neighbours if file.suffix.lower() in (".json", ".onnx")]
    owned = {file.name for file in models} | {f.stem for f in models if f.suffix.lower() == ".json"}
    files = [file for file in neighbours if file.suffix.lower() in _SUFFIXES]
    found = [file for file in files if file.stem in (path.stem, path.name)]
    found = found or [file for file in files if file.stem not in owned]
    if not found:
        expected = path.with_suffix(_SUFFIXES[0])
        raise MissingModelError(f"the weights of {path.name} are missing: there is no {expected}")
    if len(found) > 1:
        names = " or ".join(file.name for file in found)
        raise ModelError(f"the weights of {path} could be {names}; keep one, as {path.stem}.bin")
    return found[0]


def _units(layers: Sequence[Layer], length: int, source: Path) -> tuple[int, int]:
    def end(offset_unit: int, size_unit: int) -> int:
        return max(x.offset * offset_unit + sum(x.blobs.values()) * size_unit for x in layers)

    for units in _UNITS:
        if end(*units) == length:
            return units
    raise ModelError(
        f"the layers' blobs end at byte {end(*_UNITS[0])}, but {source} has {length} bytes; "
        "is it truncated, or another model's?"
    )
