"""Reading and writing .npz files, with no pickle in either direction.

A sequence `s` is kept as the arrays `s/0`, `s/1` and so on, and an empty optional is left out.
"""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jitnet.cli import files
from jitnet.compiler.ir.dtypes import Array, arithmetic_type, sub_byte_format
from jitnet.errors import ArgumentError, InputError

# What zipfile and numpy raise for a file that is damaged, encrypted or of another format.
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError)


def read(path: Path, lone: str | None = None) -> dict[str, Array]:
    """The arrays in an .npz file, by name. The one array of an .npy file is named `lone`."""
    try:
        with path.open("rb") as file:
            if lone is not None and file.peek().startswith(np.lib.format.MAGIC_PREFIX):
                return {lone: np.lib.format.read_array(file, allow_pickle=False)}
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy"): _array(archive, name) for name in archive.namelist()}
    except OSError as error:
        raise InputError(f"cannot read the inputs {path}: {error.strerror or error}") from None
    except _UNREADABLE as error:
        raise InputError(
            f"{path} is not an .npz file of numeric arrays, as `numpy.savez` writes: {error}"
        ) from None


def _array(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def flattened(values: Mapping[str, Any]) -> dict[str, Array]:
    """The arrays in `values` by their names in an archive, with sequences flattened."""
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    for name, value in values.items():
        for number, item in enumerate(value if isinstance(value, list) else ()):
            if arrays.setdefault(f"{name}/{number}", item) is not item:
                raise ArgumentError(f"item {number} of {name!r} has the name of another tensor")
    return arrays


def take_sequence(arrays: dict[str, Any], name: str) -> list[Array]:
    """Removes the items of the sequence `name` from `arrays`, and returns them."""
    items: list[Array] = []
    while (key := f"{name}/{len(items)}") in arrays:
        items.append(arrays.pop(key))
    return items


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    """Save `arrays`. `numpy.savez` would mistake a name such as "file" for its own keyword."""
    if cut := [name for name in arrays if "\0" in name]:
        raise ArgumentError(f"an .npz file cannot hold the name {cut[0]!r}")
    with files.created(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _storable(array), allow_pickle=False)


def _storable(item: Array | dict[Any, float]) -> Array:
    """Convert `item` to a dtype that .npy supports. A map becomes its values, in order."""
    if isinstance(item, dict):
        return np.array(list(item.values()), np.float32)
    if item.dtype.hasobject:
        return item.astype(str)
    is_foreign = item.dtype.name == "bfloat16" or sub_byte_format(item.dtype)
    return item.astype(arithmetic_type(item.dtype)) if is_foreign else item
