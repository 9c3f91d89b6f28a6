"""What the executor holds between plans: a storage, a list of them, None, or `Counts`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jitnet.backends.protocol import Backend
from jitnet.compiler.dtypes import Array, DType


class Counts(NamedTuple):
    """Integers that follow from shapes. They stay on the host, for later plans to take as sizes."""

    dtype: DType
    shape: tuple[int, ...]
    numbers: tuple[int, ...]


def on_host(value: Any, backend: Backend) -> Any:
    """`value` as numpy arrays, which may be shared."""
    if value is None:
        return None
    if type(value) is list:
        return [on_host(item, backend) for item in value]
    if type(value) is Counts:
        return np.array(value.numbers, value.dtype).reshape(value.shape)
    return backend.read(value)


def on_device(value: Array | list[Any] | None, backend: Backend) -> Any:
    """The inverse of `on_host`."""
    if isinstance(value, list):
        return [on_device(item, backend) for item in value]
    return None if value is None else backend.write(value)


def moved(value: Any, source: Backend, target: Backend) -> Any:
    """`value`, which is on `source`, on `target`."""
    if source is target or type(value) is Counts:
        return value
    if type(value) is list:
        return [moved(item, source, target) for item in value]
    return on_device(on_host(value, source), target)
