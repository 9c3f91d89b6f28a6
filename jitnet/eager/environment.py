"""Keys for what a function depends on besides its operands: statics, closures and globals."""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.identity import Identity

_PLAIN = (int, bool, str, bytes, type(None), type(Ellipsis), range)
_LIBRARIES = ("jitnet", "numpy", "math", "builtins", "functools", "itertools", "operator")
_MISSING = object()
_DEEPEST = 5
_FEW = 16


def static_key(value: Any, depth: int = _DEEPEST) -> Any:
    """A key that changes whenever `value` would make a function act otherwise."""
    kind = type(value)
    if kind in _PLAIN or isinstance(value, np.dtype | enum.Enum):
        return kind, value  # the type tells 1 from True
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)  # tells 0.0 from -0.0, and finds a NaN again
    if isinstance(value, tuple | list | set | frozenset):
        return kind, *[static_key(item, depth) for item in value]
    if isinstance(value, dict):
        return kind, *[(key, static_key(item, depth)) for key, item in value.items() if depth > 0]
    if isinstance(value, slice):
        return kind, static_key((value.start, value.stop, value.step))
    if isinstance(value, np.ndarray):  # the code may have taken a plain number out of a small one
        return Identity(value), value.shape, value.dtype, value.size <= _FEW and value.tobytes()
    value = getattr(value, "__wrapped__", value) if callable(value) else value  # a user's op
    if depth <= 0 or isinstance(value, type | types.ModuleType) or _is_library(value):
        return Identity(value)
    if isinstance(value, types.FunctionType):
        return (
            value.__code__,
            Environment(value).key(depth - 1),
        )
    if isinstance(value, types.MethodType):
        return static_key((value.__func__, value.__self__), depth)
    if isinstance(value, functools.partial):
        return static_key((value.func, value.args, value.keywords), depth)
    return Identity(value), static_key(_settings(value), depth - 1)


def _settings(value: Any) -> dict[str, Any]:
    """An object's attributes, with the numbers and strings that its classes give it."""
    classes = [kind for kind in type(value).__mro__ if not _is_library(kind)]
    names = (
        name for kind in classes for name, item in vars(kind).items() if _is_setting(name, item)
    )
    return {
        **{name: getattr(value, name, None) for name in names},
        **getattr(value, "__dict__", {}),
    }


def _is_setting(name: str, item: Any) -> bool:
    return isinstance(item, int | float | str | types.MemberDescriptorType) and name[:2] != "__"


def _is_library(value: Any) -> bool:
    name = (
        value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", "")
    )
    own = isinstance(name, str) and name.partition(".")[0] in _LIBRARIES
    return own and not isinstance(value, functools.partial)


@dataclass(frozen=True)
class _Path:
    """A name that code reads from outside, with the attributes that it then takes."""

    name: str
    is_global: bool
    attributes: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join((self.name, *self.attributes))


@functools.lru_cache(maxsize=1024)
def _paths(code: types.CodeType) -> tuple[_Path, ...]:
    found = (p for p in _reads(code) if p.is_global or p.name in code.co_freevars)
    return tuple(dict.fromkeys(found))


def _reads(code: types.CodeType) -> Iterator[_Path]:
    path = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "EXTENDED_ARG":
            continue
        if path and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path = _Path(path.name, path.is_global, (*path.attributes, instruction.argval))
            continue
        if path:
            yield path
        outside = instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
        path = (
            _Path(instruction.argval, instruction.opname == "LOAD_GLOBAL", ()) if outside else None
        )
    for nested in code.co_consts:
        if isinstance(nested, types.CodeType):
            yield from _reads(nested)


class Environment:
    """What one function reads from its closure and its module, and from those that it calls."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._readers: dict[str, Callable[[], Any]] = {}
        if not isinstance(function, types.FunctionType):
            self._readers["self"] = lambda: function
            return
        if vars(sys.modules["jitnet"]).get(function.__name__) is function:
            return  # one of our own operations holds nothing of the user's
        if function.__defaults__ or function.__kwdefaults__:
            self._readers["defaults"] = lambda: (function.__defaults__, function.__kwdefaults__)
        for path in _paths(function.__code__):
            root = _read(function, _Path(path.name, path.is_global, ()))
            builtin = root is _MISSING and hasattr(builtins, path.name)
            if not builtin and not (isinstance(root, types.ModuleType) and _is_library(root)):
                self._readers[str(path)] = functools.partial(_read, function, path)

    def key(self, depth: int = _DEEPEST) -> tuple[tuple[str, Hashable], ...]:
        """The present value of each name."""
        return tuple([(name, static_key(read(), depth)) for name, read in self._readers.items()])

    def ignore_changes_since(self, before: tuple[tuple[str, Hashable], ...]) -> None:
        """Stops watching what the function itself changes, such as a count of its calls."""
        changed = {name for name, _ in set(before) ^ set(self.key())}
        self._readers = {name: read for name, read in self._readers.items() if name not in changed}


def _read(function: types.FunctionType, path: _Path) -> Any:
    try:
        if path.is_global:
            value = function.__globals__[path.name]
        else:
            cells = function.__closure__ or ()
            value = cells[function.__code__.co_freevars.index(path.name)].cell_contents
    except (KeyError, ValueError):  # not assigned yet
        return _MISSING
    for attribute in path.attributes:
        if hasattr(value, "shape"):  # an attribute of an array or a tensor is no new dependency
            break
        inner = getattr(value, attribute, _MISSING)
        if isinstance(inner, types.BuiltinMethodType):
            break
        value = inner
    return value
