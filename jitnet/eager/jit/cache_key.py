"""Flattens a call's arguments into operands, size arguments and a cache key, and restores them."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jitnet.backends import dlpack
from jitnet.backends.cuda.runtime.arrays import is_on_gpu
from jitnet.compiler.ir.dtypes import FLOAT32, INT64, as_dtype, is_integer, limits
from jitnet.eager.autograd.tape import RECORDING
from jitnet.eager.base import Composite, TensorBase
from jitnet.eager.guards.kinds import constant_key, is_constant, is_structural
from jitnet.errors import DeviceError
from jitnet.lang.complexes import PlanarComplex, as_complex
from jitnet.lang.promotion import Type
from jitnet.lang.scalars import Scalar
from jitnet.utils import pytree
from jitnet.utils.identity import IdentityKey

STATIC, SIZE, SCALAR = "static", "size", "scalar"
"""The kinds of a numeric argument: part of the key, a size that may be symbolic, or an operand."""


class Arguments:
    """The operands, sizes and static objects of one call."""

    __slots__ = ("_captures_variables", "device", "operands", "sizes", "statics", "tracked")

    def __init__(self, captures_variables: bool, statics: list[Any] | None = None) -> None:
        """With `captures_variables`, a Variable is part of the key, and is no operand."""
        self._captures_variables = captures_variables
        self.statics = statics
        """For a user's function: the objects among its arguments, which its guards take."""
        self.operands: list[Any] = []
        self.sizes: list[int] = []
        self.tracked: tuple[int, ...] = ()
        """The operands that need gradients."""
        self.device: str | None = None

    def take(self, value: Any, kind: str) -> Any:
        """Collect the operands and sizes in one argument, and return its cache key."""
        if isinstance(value, TensorBase):
            if isinstance(value, pytree.CustomNode):
                if isinstance(value, Composite):
                    return Composite, self.take(value._parts(), kind)
                return self._take_parts(value, kind)
            if value.device != (self.device or value.device):
                raise DeviceError(
                    f"operands are on different devices, {self.device} and {value.device}; "
                    "move one with .to()"
                )
            self.device, storage = value.device, value._storage()
            if self._captures_variables and hasattr(value, "_version"):
                return IdentityKey(value)
            if value._tracked and RECORDING.get():
                self.tracked += (len(self.operands),)
            self.operands.append(value)
            return storage.dtype, len(storage.shape)
        if isinstance(value, np.ndarray):
            if value.dtype.kind == "c":
                return self._take_parts(value, kind)
            self.operands.append(value)
            return as_dtype(value.dtype), value.ndim
        if isinstance(value, tuple | list):
            return type(value), *[self.take(item, kind) for item in value]
        if isinstance(value, dict):
            return dict, *[(name, self.take(item, kind)) for name, item in value.items()]
        if kind is SIZE and isinstance(value, int | np.integer) and not isinstance(value, bool):
            self.sizes.append(int(value))
            return SIZE
        if kind is SCALAR and self._is_scalar(value):
            self.operands.append(np.array(value))
            return SCALAR, type(value)
        if kind is SCALAR and type(value) is complex:
            return self._take_parts(value, kind)
        if not isinstance(value, type) and is_on_gpu(value):
            return self.take(TensorBase._concrete._sharing(value), kind)
        if hasattr(value, "__dlpack__") and not isinstance(value, type):
            return self.take(dlpack.unpack(value), kind)
        return self._take_static(value)

    def _take_static(self, value: Any) -> Any:
        if is_constant(value):
            return constant_key(value)
        if self.statics is None:
            return IdentityKey(value)
        self.statics.append(value)  # a key would keep it alive, and could not see into it
        if isinstance(value, types.FunctionType):
            return value.__code__
        return STATIC, type(value) if is_structural(value) else id(value)

    def has_variable_at(self, positions: set[int]) -> bool:
        """Whether a Variable is among the operands at `positions`."""
        return any(n in positions and hasattr(x, "_version") for n, x in enumerate(self.operands))

    def _take_parts(self, value: Any, kind: str) -> Any:
        return PlanarComplex, self.take(value.real, kind), self.take(value.imag, kind)

    def _is_scalar(self, value: Any) -> bool:
        """Whether a number can be passed at run time. One that overflows is left to be refused."""
        if type(value) is not int:
            return isinstance(value, float)
        dtypes = [INT64, *(x.dtype for x in self.operands if is_integer(x.dtype))]
        return all(limits(dtype)[0] <= value <= limits(dtype)[1] for dtype in dtypes)


def fast_path_key(args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The fast path's key, if the arguments are all floats, arrays, or tensors with no history."""
    key: tuple[Any, ...] = ()
    for x in args:
        cls = type(x)
        if cls is TensorBase._concrete and not x._tracked:
            data = x._data
            key += (type(data), x.device, data.shape, data.dtype)
        elif cls is np.ndarray:
            key += (cls, x.shape, x.dtype)
        elif cls is float:
            key += (cls,)
        else:
            return None
    return key


def is_operand(key: Any) -> bool:
    """Whether `Arguments.take` made `key` of a tensor or an array."""
    return isinstance(key, tuple) and (
        isinstance(key[0], np.dtype) or key[0] is PlanarComplex or key[0] is Composite
    )


def restore(value: Any, key: Any, operands: Iterator[Any], sizes: Iterator[int]) -> Any:
    """An argument as the traced function sees it, given the key that `Arguments.take` made."""
    if isinstance(value, tuple | list | dict):
        keys = [k[1] for k in key[1:]] if isinstance(value, dict) else key[1:]
        items = value.values() if isinstance(value, dict) else value
        restored = [restore(v, k, operands, sizes) for v, k in zip(items, keys, strict=True)]
        names = tuple(value) if isinstance(value, dict) else None
        return pytree.unflatten((type(value), names, (None,) * len(restored)), restored)
    if isinstance(key, tuple) and key[0] is PlanarComplex:
        return as_complex(*(restore(None, part, operands, sizes) for part in key[1:]))
    if isinstance(value, Composite):
        return type(value)(*restore(value._parts(), key[1], operands, sizes))
    if key is SIZE:
        return next(sizes)
    if isinstance(key, tuple) and key[0] is SCALAR:
        weak = Type(INT64 if key[1] is int else FLOAT32, weak=True)
        return Scalar(next(operands)[()]._expr, weak)
    return next(operands) if is_operand(key) else value


def positional_names(function: Callable[..., Any], count: int) -> list[str]:
    """What to call each of `count` positional arguments."""
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    return names + [f"argument {n + 1}" for n in range(len(names), count)]


def kinds_by_position(function: Callable[..., Any], kinds: dict[str, str]) -> dict[Any, str]:
    """`kinds` by name and by position, with that of `*args` under "*"."""
    by_position: dict[Any, str] = dict(kinds)
    parameters = inspect.signature(function).parameters.values() if kinds else ()
    for position, parameter in enumerate(parameters):
        kind = kinds.get(parameter.name, STATIC)
        if parameter.kind == parameter.VAR_POSITIONAL:
            by_position["*"] = kind
        elif parameter.kind != parameter.KEYWORD_ONLY:
            by_position[position] = kind
    return by_position
