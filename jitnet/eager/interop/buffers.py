"""Tensors from raw bytes and from files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitnet.compiler.ir.dtypes import as_dtype, complex_type, part_type
from jitnet.eager.tensors import Tensor, tensor
from jitnet.errors import InputError, ShapeError

_CONTAINERS = (".npz", ".safetensors", ".pt", ".pth", ".pb", ".onnx", ".h5", ".gz", ".zip")


def frombuffer(
    buffer: Any, dtype: DTypeLike = "float32", shape: Sequence[int] = (-1,), device: str = "cpu"
) -> Tensor:
    """A copy of the row-major elements in a bytes-like object, in the byte order of `dtype`."""
    part = part_type(dtype)
    native = complex_type(part) if part else as_dtype(dtype)
    stored = np.dtype(dtype) if native.isbuiltin == 1 else native  # numpy cannot spell the others
    try:
        array = np.frombuffer(buffer, native.newbyteorder(stored.byteorder)).reshape(shape)
    except ValueError:
        size = memoryview(buffer).nbytes
        raise ShapeError(f"{size} bytes are no {native} tensor of shape {tuple(shape)}") from None
    return tensor(array, device=device)


def fromfile(
    path: str | os.PathLike[str],
    dtype: DTypeLike = "float32",
    shape: Sequence[int] = (-1,),
    device: str = "cpu",
) -> Tensor:
    """The tensor in a `.npy` file, which says its own type and shape, or in a file of raw bytes."""
    suffix = Path(path).suffix.lower()
    try:
        with open(path, "rb") as file:
            if suffix == ".npy" or file.peek().startswith(np.lib.format.MAGIC_PREFIX):
                return tensor(np.lib.format.read_array(file, allow_pickle=False), device=device)
            content = file.read()
    except (OSError, EOFError, ValueError) as error:
        raise InputError(f"cannot read a tensor from {path}: {error}") from None
    if suffix in _CONTAINERS and (part_type(dtype) or as_dtype(dtype).itemsize > 1):
        raise InputError(
            f"cannot read a tensor from {path}: a {suffix} file is neither .npy nor raw elements"
        )
    return frombuffer(content, dtype, shape, device)
