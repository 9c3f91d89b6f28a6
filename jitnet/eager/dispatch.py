"""Calling a traced function: `op`, `jit`, and the built-in operations all come through here."""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import numpy as np

from jitnet import trees
from jitnet.backends.protocol import Storage
from jitnet.compiler.dtypes import FLOAT32, INT64, as_dtype, is_integer, limits
from jitnet.compiler.nodes import Origin
from jitnet.eager.base import TensorBase
from jitnet.eager.environment import Environment, static_key
from jitnet.eager.specialization import Body, Family, Numbers, Result, assemble
from jitnet.errors import ArgumentError, DeviceError
from jitnet.lang.promotion import Type
from jitnet.lang.scalars import Scalar
from jitnet.lang.tracing import ACTIVE, attributed
from jitnet.lang.values import Value, as_value
from jitnet.runtime.bounded import Bounded
from jitnet.runtime.plans import Plan
from jitnet.runtime.registry import backend_of

_STATIC, _SIZE, _SCALAR = "static", "size", "scalar"
_MOST_FAMILIES = 512
_MOST_RETRACES = 8


class Arguments:
    """A call's arguments, sorted into operands, sizes, and a key for all the rest."""

    __slots__ = ("device", "operands", "sizes")

    def __init__(self) -> None:
        self.operands: list[Any] = []
        self.sizes: list[int] = []
        self.device: str | None = None

    def take(self, value: Any, role: str) -> Hashable:
        """Notes the operands and sizes in one argument, and returns the key for what is left."""
        if isinstance(value, TensorBase):
            if value.device != (self.device or value.device):
                raise DeviceError(
                    f"operands are on different devices, {self.device} and {value.device}; "
                    "move one with .to()"
                )
            self.device, value = value.device, value._storage()
            self.operands.append(value)
            return value.dtype, len(value.shape)
        if isinstance(value, np.ndarray):
            self.operands.append(_Host(value))
            return as_dtype(value.dtype), value.ndim
        if isinstance(value, tuple | list):
            return type(value), *[self.take(item, role) for item in value]
        if isinstance(value, dict):
            return dict, *[(name, self.take(item, role)) for name, item in value.items()]
        if role is _SIZE and _is_size(value):
            self.sizes.append(int(value))
            return _SIZE
        if role is _SCALAR and self._is_scalar(value):
            self.operands.append(_Host(np.array(value)))
            return _SCALAR, type(value)
        if hasattr(value, "__dlpack__") and not isinstance(value, type):
            return self.take(np.from_dlpack(value), role)
        return static_key(value)

    def _is_scalar(self, value: Any) -> bool:
        """Whether a number can be passed at run time. One that overflows is left to be refused."""
        if type(value) is not int:
            return isinstance(value, float)
        types = [INT64, *(x.dtype for x in self.operands if is_integer(x.dtype))]
        return all(limits(dtype)[0] <= value <= limits(dtype)[1] for dtype in types)


class _Host:
    """A numpy operand, which is still to be put on the call's device."""

    __slots__ = ("array", "dtype", "shape")

    def __init__(self, array: Any) -> None:
        self.array, self.dtype, self.shape = array, array.dtype, array.shape


def _is_size(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _restore(value: Any, key: Any, operands: Iterator[Any], sizes: Iterator[int]) -> Any:
    """An argument as the traced function sees it, given the key that `Arguments.take` made."""
    if isinstance(value, tuple | list | dict):
        keys = [k[1] for k in key[1:]] if isinstance(value, dict) else key[1:]
        items = value.values() if isinstance(value, dict) else value
        restored = [_restore(v, k, operands, sizes) for v, k in zip(items, keys, strict=True)]
        names = tuple(value) if isinstance(value, dict) else None
        return trees.unflatten((type(value), names, (None,) * len(restored)), restored)
    if key is _SIZE:
        return next(sizes)
    if isinstance(key, tuple) and key[0] is _SCALAR:
        return Scalar(next(operands)[()].expr, Type(INT64 if key[1] is int else FLOAT32, weak=True))
    is_operand = hasattr(value, "__dlpack__") and not isinstance(value, type)
    return next(operands) if is_operand else value


class Op:
    """A function of whole values that runs as a plan. It is traced once for each kind of call."""

    def __init__(self, function: Callable[..., Any], roles: dict[str, str] | None = None) -> None:
        if not callable(function):
            raise ArgumentError(f"expected a function, but got a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name: str = getattr(function, "__name__", type(function).__name__)
        self._families: Bounded[Hashable, Family] = Bounded(_MOST_FAMILIES)
        self._environment = Environment(function) if roles is None else None
        self._roles = _roles_by_place(function, roles or {})
        self._seen: dict[str, set[Hashable]] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"<jitnet {type(self).__name__.lower()} {self._name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get() is not None:
            return self._nested(args, kwargs)
        family, numbers, inputs, body, device = self._resolve(args, kwargs)
        variant, binding, outputs = family.run(numbers, inputs, body)
        tensor = TensorBase.concrete
        if variant.structure is None and type(variant.leaves[0]) is Result:
            return tensor(outputs[0], device)
        return assemble(variant, binding, [tensor(output, device) for output in outputs])

    def plans(self, *args: Any, **kwargs: Any) -> list[Plan]:
        """The plans that a call with these arguments would run."""
        family, numbers, inputs, body, _ = self._resolve(args, kwargs)
        return family.plans(numbers, inputs, body)

    def _resolve(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Family, Numbers, list[Storage], Body, str]:
        """Everything that running a call needs."""
        call, roles = Arguments(), self._roles
        if kwargs and self._environment is None:
            call.device = kwargs.pop("device", None)
        other = roles.get("*", _STATIC)
        keys = [call.take(value, roles.get(place, other)) for place, value in enumerate(args)]
        for name, value in kwargs.items():
            keys.append((name, call.take(value, roles.get(name, _STATIC))))
        device = call.device or "cpu"
        key = (device, self._environment and self._environment.key(), *keys)
        family = self._families.recall(key) or self._new_family(key, call, len(args))
        numbers: Numbers = ()
        inputs = []
        for operand in call.operands:
            numbers += operand.shape
            inputs.append(
                family.backend.write(operand.array) if type(operand) is _Host else operand
            )

        def body(values: list[Value], sizes: list[int]) -> Any:
            return self._trace(args, kwargs, key, iter(self._operands(values, device)), iter(sizes))

        return family, (*numbers, *call.sizes), inputs, body, device

    def _new_family(self, key: tuple[Any, ...], call: Arguments, positional: int) -> Family:
        operands = [(as_dtype(x.dtype), len(x.shape)) for x in call.operands]
        axes = sum(rank for _, rank in operands)
        together = frozenset(range(axes, axes + len(call.sizes)))
        if self._environment is not None:
            self._watch_retraces(key, positional)
        family = Family(backend_of(key[0]), operands, len(call.sizes), together)
        return self._families.remember(key, family)

    def _watch_retraces(self, key: tuple[Any, ...], positional: int) -> None:
        names = [*_positional_names(self._function), *(f"#{n + 1}" for n in range(positional))]
        named = [
            *key[1],
            *zip(names, key[2 : 2 + positional], strict=False),
            *key[2 + positional :],
        ]
        for name, part in named:
            seen = self._seen.setdefault(name, set())
            is_operand = isinstance(part[0], np.dtype) if isinstance(part, tuple) else False
            if len(seen) <= _MOST_RETRACES and not is_operand and part not in seen:
                seen.add(part)
                if len(seen) > _MOST_RETRACES:
                    warnings.warn(
                        f"{self._name} was traced again {_MOST_RETRACES} times because `{name}` "
                        "changed; pass a number that changes often as a 0-d tensor",
                        RuntimeWarning,
                        stacklevel=5,
                    )

    def _trace(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        key: tuple[Any, ...],
        operands: Iterator[Any],
        sizes: Iterator[int],
    ) -> Any:
        keys = iter(key[2:])
        args = tuple(_restore(value, next(keys), operands, sizes) for value in args)
        kwargs = {n: _restore(v, next(keys)[1], operands, sizes) for n, v in kwargs.items()}
        result = self._invoke(args, kwargs)
        if self._environment is not None:
            self._environment.ignore_changes_since(key[1])
            if (settled := self._environment.key()) != key[1] and key in self._families:
                self._families.remember((key[0], settled, *key[2:]), self._families.pop(key))
        return result

    def _operands(self, values: list[Value], device: str) -> list[Any]:
        return values

    def _invoke(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with attributed(Origin(self._name)):
            return self._function(*args, **kwargs)

    def _nested(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call inside a trace. Under `jit` it gives tensors, and inside an op values."""
        trace = ACTIVE.get()
        assert trace is not None
        if self._environment is None:
            kwargs.pop("device", None)
        whole = TensorBase | np.ndarray | Value
        leaves, structure = trees.flatten((args, kwargs))
        device = trace.device
        operands = iter(
            self._operands([as_value(x) for x in leaves if isinstance(x, whole)], device)
        )
        inner = (next(operands) if isinstance(leaf, whole) else leaf for leaf in leaves)
        result = self._invoke(*trees.unflatten(structure, inner))

        def converted(leaf: Any) -> Any:
            if not isinstance(leaf, TensorBase | Value):
                return leaf
            return as_value(leaf) if trace.origin else TensorBase.concrete(as_value(leaf), device)

        return trees.map_leaves(converted, result)


class Jit(Op):
    """A function of tensors, fused as a whole."""

    def _operands(self, values: list[Value], device: str) -> list[Any]:
        trace = ACTIVE.get()
        assert trace is not None
        trace.device = device
        return values if trace.origin else [TensorBase.concrete(value, device) for value in values]

    def _invoke(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._function(*args, **kwargs)


def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _roles_by_place(function: Callable[..., Any], roles: dict[str, str]) -> dict[Any, str]:
    """`roles` by name and by position, with that of `*args` under "*"."""
    places: dict[Any, str] = dict(roles)
    for place, parameter in enumerate(
        inspect.signature(function).parameters.values() if roles else ()
    ):
        role = roles.get(parameter.name, _STATIC)
        if parameter.kind == parameter.VAR_POSITIONAL:
            places["*"] = role
        elif parameter.kind != parameter.KEYWORD_ONLY:
            places[place] = role
    return places


def op(function: Callable[..., Any]) -> Op:
    """Makes an op of a function written in `jitnet.lang`.

    Tensors and numpy arrays are its operands, and every other argument is a static. The op is
    traced and compiled for its operands' device when first called, and cached.
    """
    return Op(function)


def jit(function: Callable[..., Any]) -> Jit:
    """Fuses a whole function of tensors. Its Python side effects happen only while it is traced."""
    return Jit(function)


def builtin(
    function: Callable[..., Any], *, sizes: Collection[str] = (), scalars: Collection[str] = ()
) -> Op:
    """Makes an op of one of the library's own functions, which also takes `device=`.

    Integers in the parameters `sizes` turn symbolic once they have changed, and numbers in the
    parameters `scalars` are passed at run time, so that neither compiles for each new value.
    """
    return Op(function, dict.fromkeys(sizes, _SIZE) | dict.fromkeys(scalars, _SCALAR))
