"""What the executor holds between plans: a storage, a list of them, None, `Counts` or `Maps`.

Strings are numpy arrays of Python objects. They stay on the host, whatever the device is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jitnet.backends.protocol import Backend
from jitnet.compiler.ir.dtypes import Array, DType

STRING: DType = np.dtype(object)


class Counts(NamedTuple):
    """Integers that follow from shapes. They stay on the host, for later plans to take as sizes."""

    dtype: DType
    shape: tuple[int, ...]
    numbers: tuple[int, ...]


@dataclass(frozen=True)
class Maps:
    """A sequence of maps with the same keys, and a row of `values` for each."""

    keys: Sequence[int | str]
    values: Array
    dtype = STRING
    shape = ()


def is_text(value: Any) -> bool:
    """Whether `value`, be it held or traced, has strings or maps in it."""
    if type(value) is list:
        return any(map(is_text, value))
    return value is not None and bool(value.dtype.hasobject)


def mapped(function: Callable[..., Any], *arrays: Array, dtype: DTypeLike = STRING) -> Array:
    """`function` of the arrays' elements as Python objects, with broadcasting."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), dtype)


def on_host(value: Any, backend: Backend) -> Any:
    """`value` as numpy arrays, which may be shared."""
    if value is None:
        return None
    if type(value) is list:
        return [on_host(item, backend) for item in value]
    if type(value) is Counts:
        return np.array(value.numbers, value.dtype).reshape(value.shape)
    if type(value) is Maps:
        return [dict(zip(value.keys, row, strict=True)) for row in value.values.tolist()]
    return value if is_text(value) else backend.read(value)


def on_device(value: Any, backend: Backend) -> Any:
    """The inverse of `on_host`."""
    if isinstance(value, list):
        return [on_device(item, backend) for item in value]
    return value if value is None or is_text(value) else backend.write(value)


def moved(value: Any, source: Backend, target: Backend) -> Any:
    """`value`, which is on `source`, on `target`."""
    if source is target or type(value) in (Counts, Maps):
        return value
    if type(value) is list:
        return [moved(item, source, target) for item in value]
    return on_device(on_host(value, source), target)
