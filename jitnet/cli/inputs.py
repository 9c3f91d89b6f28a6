"""A model's inputs on the command line: read from a file, or generated at random."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jitnet.cli import archives
from jitnet.compiler.ir.dtypes import FLOAT32, Array, DType, is_float
from jitnet.errors import InputError
from jitnet.graph import Model, TensorInfo

Shape = tuple[int, ...]

SEED = 0
_BATCH, _LENGTH = 1, 32  # most image networks halve their input five times
_MOST_ELEMENTS = 1 << 47


def from_file(model: Model, path: Path) -> dict[str, Any]:
    """The inputs that an .npz file holds, or the only one in an .npy file."""
    infos = model.inputs
    arrays: dict[str, Any] = archives.read(path, infos[0].name if len(infos) == 1 else None)
    for info in infos:
        if info.sequence and info.name not in arrays:
            items = archives.take_sequence(arrays, info.name)
            arrays[info.name] = items or (None if info.optional else [])
    if missing := [info.name for info in infos if info.name not in arrays and not info.optional]:
        raise InputError(
            f"{path} lacks the input{'s' * (len(missing) > 1)} {_listed(missing)}; "
            f"it holds {_listed(list(arrays))}"
        )
    # Refuse other names: a run would substitute them for intermediate tensors.
    names = [info.name for info in infos]
    defaults = model.graph.constants.keys() - {info.name for info in model.outputs}
    if extra := [name for name in arrays if name not in names and name not in defaults]:
        raise InputError(
            f"{path} holds {_listed(extra)}, which the model does not take; "
            f"its inputs are {_listed(names)}"
        )
    return arrays


def at_random(infos: Sequence[TensorInfo], shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """Seeded random inputs. Dynamic axes of one name share a size, from `shapes` if it has one."""
    names = [info.name for info in infos]
    if unknown := [name for name in shapes if name not in names]:
        raise InputError(f"--shape names {_listed(unknown)}, but the inputs are {_listed(names)}")
    sizes = {
        axis: size
        for info in infos
        for axis, size in zip(info.shape or (), shapes.get(info.name, ()), strict=False)
        if isinstance(axis, str) and axis != "?"
    }
    generator, inputs = np.random.default_rng(SEED), dict[str, Any]()
    for info in infos:
        shape = shapes[info.name] if info.name in shapes else _declared_shape(info, sizes)
        if math.prod(size or 1 for size in shape) > _MOST_ELEMENTS:
            raise InputError(f"the input {info.name!r} is too large to hold: {list(shape)}")
        array = _draw(generator, shape, info.dtype or FLOAT32)
        inputs[info.name] = [array] if info.sequence else array
    return inputs


def _declared_shape(info: TensorInfo, sizes: dict[str, int]) -> Shape:
    if info.shape is None:
        raise InputError(
            f"the model declares no shape for the input {info.name!r}: "
            f"give one, as in --shape {info.name}=2x3, or give --inputs"
        )

    def size(position: int, axis: int | str | None) -> int:
        if isinstance(axis, int):
            return axis
        default = _LENGTH if position else _BATCH
        return default if axis is None or axis == "?" else sizes.setdefault(axis, default)

    return tuple(size(*pair) for pair in enumerate(info.shape))


def _draw(generator: np.random.Generator, shape: Shape, dtype: DType) -> Array:
    if is_float(dtype):
        return np.asarray(generator.standard_normal(shape, np.float32), dtype)
    # Integers are mostly tokens, masks or segment numbers, and 0 and 1 are valid as all three.
    array = np.asarray(generator.integers(0, 2, shape), dtype)
    array.flat[:1] = 1  # a mask that hides everything makes no sense
    return array.astype(str) if dtype.hasobject else array


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "nothing"
