"""Classifies Python values and code by how a guard treats them."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import operator
import sys
import sysconfig
import types
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np


class _Absent(enum.Enum):
    MISSING = enum.auto()


MISSING: Any = _Absent.MISSING
"""The value of a name, key or attribute that does not exist."""

SEQUENCES = (list, tuple, collections.deque)
CONTAINERS = (*SEQUENCES, dict, set, frozenset)
LRU_CACHE = type(functools.cache(len))

_SCALARS = frozenset({int, bool, float, complex, str, bytes, range, type(None), type(Ellipsis)})
_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    LRU_CACHE: ("__wrapped__",),
}
_DEPENDENCIES = ("jitnet", "numpy", "ml_dtypes", "numba", "llvmlite", "onnx", "google")
_STATEFUL = ("jitnet.nn.", "jitnet.optim.", "jitnet.distributed.")


class Author(enum.Enum):
    """Whose code a module is."""

    USER = enum.auto()
    """Also third-party packages. Everything that it reads is guarded."""
    LAYERS = enum.auto()
    """jitnet's modules and optimizers. What they read from the user's objects is guarded."""
    STANDARD = enum.auto()
    """Python's own library. Like `LAYERS`, where guarded code calls it."""
    CORE = enum.auto()
    """The rest of jitnet, and its dependencies. They read only their arguments."""


@functools.cache
def author_of(module: str | None) -> Author:
    """Who wrote the module of that name."""
    package = str(module).partition(".")[0]
    if package in _DEPENDENCIES:
        return Author.LAYERS if str(module).startswith(_STATEFUL) else Author.CORE
    path = getattr(sys.modules.get(package), "__file__", None)  # a user's file may take its name
    is_installed = path is None or str(path).startswith(sysconfig.get_path("stdlib"))
    return Author.STANDARD if package in sys.stdlib_module_names and is_installed else Author.USER


def is_library_module(value: Any) -> bool:
    """Whether `value` is a module that is not the user's."""
    return isinstance(value, types.ModuleType) and author_of(value.__name__) is not Author.USER


def is_constant(value: Any) -> bool:
    """Whether `value` is immutable data, which a guard compares by value."""
    kind = type(value)
    if kind in _SCALARS:
        return True
    if kind is tuple or kind is frozenset:
        return all(map(is_constant, value))
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    return issubclass(kind, np.dtype | np.generic | enum.Enum)


def constant_key(value: Any) -> tuple[Any, ...]:
    """A key that tells constants apart where `==` does not: 1 from True, and 0.0 from -0.0."""
    if isinstance(value, tuple | frozenset):
        return type(value), *map(constant_key, value)
    if isinstance(value, slice):
        return slice, constant_key((value.start, value.stop, value.step))
    if isinstance(value, float | complex | np.generic):
        return type(value), repr(value)  # a NaN is equal to itself this way
    return type(value), value


def same(value: Any, other: Any) -> bool:
    """Whether two values are one object, or equal constants."""
    if value is other:
        return True
    comparable = type(value) is type(other) and is_constant(value) and is_constant(other)
    return comparable and constant_key(value) == constant_key(other)


def same_items(items: Sequence[Any], others: Sequence[Any]) -> bool:
    """`same` for each pair of items."""
    return len(items) == len(others) and (
        all(map(operator.is_, items, others)) or all(map(same, items, others))
    )


def same_elements(array: Any, copy: np.ndarray) -> bool:
    """Whether an array, or an object that numpy reads as one, has the bits of `copy`."""
    array = np.asarray(array)
    if (array.shape, array.dtype) != (copy.shape, copy.dtype):
        return False
    if array.nbytes < 4096 or array.itemsize not in (1, 2, 4, 8) or array.dtype.hasobject:
        return bool(array.tobytes() == copy.tobytes())
    bits = f"u{array.itemsize}"
    return bool((array.view(bits) == copy.view(bits)).all())


def identity_of(value: Any) -> Hashable:
    """What tells objects apart. Arrays that view the same memory in the same way count as one."""
    if isinstance(value, np.ndarray):
        return value.ctypes.data, value.shape, value.strides, value.dtype
    return id(value)


def fields_of(value: Any) -> tuple[str, ...]:
    """The attributes of a wrapper that hold what it wraps, such as a method's function."""
    fields = _FIELDS.get(type(value)) or getattr(type(value), "_guarded_fields", ())
    return fields if fields and not _is_library_function(value) else ()


def _is_library_function(value: Any) -> bool:
    """Whether a library defines `value` at its top level, so that it holds nothing of a user's."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    is_library = module in sys.modules and author_of(module) is not Author.USER
    return is_library and vars(sys.modules[str(module)]).get(name) is value


def is_structural(value: Any) -> bool:
    """Whether another object with the same type and contents may take the place of `value`.

    All other objects are guarded by identity, since they may hold state that no guard can read.
    """
    kind = type(value)
    if kind is types.FunctionType or hasattr(kind, "_guarded_fields"):
        return not _is_library_function(value)
    if kind in (types.MethodType, types.CellType, functools.partial, types.SimpleNamespace):
        return True
    return issubclass(kind, (*CONTAINERS, np.ndarray)) or (
        dataclasses.is_dataclass(kind)
        and all(author_of(base.__module__) is Author.USER for base in kind.__mro__[:-1])
    )
