"""Sorting a call's arguments into operands, sizes, and a key for all the rest; and back again."""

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
from jitnet.eager.base import TensorBase
from jitnet.eager.guards.kinds import constant_key, is_constant, is_structural
from jitnet.errors import DeviceError
from jitnet.lang.complexes import PlanarComplex, as_complex
from jitnet.lang.promotion import Type
from jitnet.lang.scalars import Scalar
from jitnet.utils import pytree
from jitnet.utils.identity import IdentityKey

STATIC, SIZE, SCALAR = "static", "size", "scalar"
"""What a number in an argument can be taken as."""


class Arguments:
    """What one call passes."""

    __slots__ = ("_pins", "device", "operands", "sizes", "statics", "tracked")

    def __init__(self, pins: bool, statics: list[Any] | None = None) -> None:
        """With `pins`, a Variable is no operand: the trace captures that very one."""
        self._pins = pins
        self.statics = statics
        """For a user's function: the objects among its arguments, which its guards take."""
        self.operands: list[Any] = []
        self.sizes: list[int] = []
        self.tracked: tuple[int, ...] = ()
        """The operands that need gradients."""
        self.device: str | None = None

    def take(self, value: Any, role: str) -> Any:
        """Notes the operands and sizes in one argument, and returns the key for what is left."""
        if isinstance(value, TensorBase):
            if isinstance(value, PlanarComplex):
                return self._take_parts(value, role)
            if value.device != (self.device or value.device):
                raise DeviceError(
                    f"operands are on different devices, {self.device} and {value.device}; "
                    "move one with .to()"
                )
            self.device, storage = value.device, value._storage()
            if self._pins and hasattr(value, "_version"):
                return IdentityKey(value)
            if value._tracked and RECORDING.get():
                self.tracked += (len(self.operands),)
            self.operands.append(value)
            return storage.dtype, len(storage.shape)
        if isinstance(value, np.ndarray):
            if value.dtype.kind == "c":
                return self._take_parts(value, role)
            self.operands.append(value)
            return as_dtype(value.dtype), value.ndim
        if isinstance(value, tuple | list):
            return type(value), *[self.take(item, role) for item in value]
        if isinstance(value, dict):
            return dict, *[(name, self.take(item, role)) for name, item in value.items()]
        if role is SIZE and isinstance(value, int | np.integer) and not isinstance(value, bool):
            self.sizes.append(int(value))
            return SIZE
        if role is SCALAR and self._is_scalar(value):
            self.operands.append(np.array(value))
            return SCALAR, type(value)
        if role is SCALAR and type(value) is complex:
            return self._take_parts(value, role)
        if not isinstance(value, type) and is_on_gpu(value):
            return self.take(TensorBase._concrete._sharing(value), role)
        if hasattr(value, "__dlpack__") and not isinstance(value, type):
            return self.take(dlpack.unpack(value), role)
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

    def _take_parts(self, value: Any, role: str) -> Any:
        return PlanarComplex, self.take(value.real, role), self.take(value.imag, role)

    def _is_scalar(self, value: Any) -> bool:
        """Whether a number can be passed at run time. One that overflows is left to be refused."""
        if type(value) is not int:
            return isinstance(value, float)
        dtypes = [INT64, *(x.dtype for x in self.operands if is_integer(x.dtype))]
        return all(limits(dtype)[0] <= value <= limits(dtype)[1] for dtype in dtypes)


def fast_path_key(args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A quick key for arguments that are all floats, arrays, or tensors with no history."""
    form: tuple[Any, ...] = ()
    for x in args:
        kind = type(x)
        if kind is TensorBase._concrete and not x._tracked:
            data = x._data
            form += (type(data), x.device, data.shape, data.dtype)
        elif kind is np.ndarray:
            form += (kind, x.shape, x.dtype)
        elif kind is float:
            form += (kind,)
        else:
            return None
    return form


def is_operand(key: Any) -> bool:
    """Whether `Arguments.take` made `key` of a tensor or an array."""
    return isinstance(key, tuple) and (isinstance(key[0], np.dtype) or key[0] is PlanarComplex)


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


def roles_by_place(function: Callable[..., Any], roles: dict[str, str]) -> dict[Any, str]:
    """`roles` by name and by position, with that of `*args` under "*"."""
    places: dict[Any, str] = dict(roles)
    parameters = inspect.signature(function).parameters.values() if roles else ()
    for place, parameter in enumerate(parameters):
        role = roles.get(parameter.name, STATIC)
        if parameter.kind == parameter.VAR_POSITIONAL:
            places["*"] = role
        elif parameter.kind != parameter.KEYWORD_ONLY:
            places[place] = role
    return places
