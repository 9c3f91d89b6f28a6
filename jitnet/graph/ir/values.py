"""Run-time values passed between graph partitions, and their transfer between devices.

A value is a device tensor, a list of them (a sequence), None (an empty optional), a `ShapeTensor`
or a `MapSequence`. String tensors are numpy object arrays, and always stay on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.ir.dtypes import PART_TYPES, TYPE_NAMES, Array, DType

STRING: DType = np.dtype(object)


class ShapeTensor(NamedTuple):
    """An integer tensor computed from shapes, kept on the host to give later plans sizes."""

    dtype: DType
    shape: tuple[int, ...]
    numbers: tuple[int, ...]


@dataclass(frozen=True)
class MapSequence:
    """ZipMap's result: a sequence of maps that share `keys`, with one row of `values` each."""

    keys: Sequence[int | str]
    values: Array
    dtype = STRING
    shape = ()


def is_supported(dtype: DType) -> bool:
    """Whether a model may hold tensors of `dtype`."""
    return dtype.name in TYPE_NAMES or dtype in PART_TYPES or dtype == STRING


def has_strings(value: Any) -> bool:
    """Whether a run-time or traced value holds strings or maps."""
    if type(value) is list:
        return any(map(has_strings, value))
    return value is not None and bool(value.dtype.hasobject)


def map_elements(function: Callable[..., Any], *arrays: Array, dtype: DTypeLike = STRING) -> Array:
    """Applies a Python function elementwise, with broadcasting."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype)


def to_host(value: Any, backend: Backend) -> Any:
    """Converts a run-time value to numpy arrays, which may alias its storage."""
    if value is None:
        return None
    if type(value) is list:
        return [to_host(item, backend) for item in value]
    if type(value) is ShapeTensor:
        return np.array(value.numbers, value.dtype).reshape(value.shape)
    if type(value) is MapSequence:
        return [dict(zip(value.keys, row, strict=True)) for row in value.values.tolist()]
    return value if has_strings(value) else backend.read(value)


def to_device(value: Any, backend: Backend) -> Any:
    """The inverse of `to_host`."""
    if isinstance(value, list):
        return [to_device(item, backend) for item in value]
    return value if value is None or has_strings(value) else backend.write(value)


def transfer(value: Any, source: Backend, target: Backend) -> Any:
    """Copies `value` from one backend to another, unless it is host-side."""
    if source is target or type(value) in (ShapeTensor, MapSequence):
        return value
    if type(value) is list:
        return [transfer(item, source, target) for item in value]
    return to_device(to_host(value, source), target)


def flatten(value: Any, operands: list[Storage], sizes: list[int]) -> Hashable:
    """Collect the operands and sizes in `value`, and return its cache key."""
    if value is None:
        return None
    if type(value) is list:
        return list, *[flatten(item, operands, sizes) for item in value]
    if type(value) is ShapeTensor:
        sizes += value.numbers
        return ShapeTensor, value.dtype, value.shape
    operands.append(value)
    return len(value.shape), value.dtype


def owned(value: Any, taken: set[int], finish: Callable[[Storage], Any], backend: Backend) -> Any:
    """`value` for the caller, copied wherever it is an input, a constant or a repeat."""
    if value is None or type(value) is MapSequence:
        return to_host(value, backend)
    if type(value) is list:
        return [owned(item, taken, finish, backend) for item in value]
    if type(value) is ShapeTensor:
        return finish(backend.write(to_host(value, backend)))
    shared = id(value) in taken or (isinstance(value, np.ndarray) and not value.flags.writeable)
    taken.add(id(value))
    value = value.copy() if shared else value
    return value if has_strings(value) else finish(value)
