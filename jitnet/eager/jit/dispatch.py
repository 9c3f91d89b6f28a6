"""Calling a traced function: `op`, `jit`, and the built-in operations all come through here."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jitnet.backends.protocol import Storage
from jitnet.compiler.ir.dtypes import as_dtype
from jitnet.compiler.ir.graph import Origin, Precision
from jitnet.eager.autograd.custom_vjp import with_gradient
from jitnet.eager.autograd.tape import RECORDING
from jitnet.eager.base import OPERAND, RetraceOnDevice, RetraceWithVariables, TensorBase
from jitnet.eager.guards.observer import observing
from jitnet.eager.jit.cache_key import (
    SCALAR,
    SIZE,
    STATIC,
    Arguments,
    fast_path_key,
    is_operand,
    positional_names,
    restore,
    roles_by_place,
)
from jitnet.eager.jit.commits import now, overtaken
from jitnet.eager.jit.entries import Numbers, assemble
from jitnet.eager.jit.epilogue import finish
from jitnet.eager.jit.retraces import Retraces
from jitnet.eager.jit.specialization import Body, Family, Guarded
from jitnet.errors import ArgumentError, DeviceError, GradientError
from jitnet.lang.complexes import as_complex
from jitnet.lang.tracing import ACTIVE, OpCall, current, name_scope
from jitnet.lang.values import Value, as_value, node_of
from jitnet.runtime.devices import backend_of, canonical_device
from jitnet.runtime.plan import Executable, Plan
from jitnet.runtime.stats import COUNTERS
from jitnet.utils import locks, pytree
from jitnet.utils.lru import LRUCache

F = TypeVar("F", bound=Callable[..., Any])

_MOST_FAMILIES = 512
_MOST_REPLAYS = 256


class _Key(NamedTuple):
    """All that sets a call apart from others, but for its numbers."""

    device: str
    recording: bool
    """For a user's function: whether gradients are recorded."""
    tracked: tuple[int, ...]
    positional: tuple[Hashable, ...]
    keywords: tuple[tuple[str, Hashable], ...]


class Op:
    """A function of whole values that runs as a plan. It is traced once for each kind of call."""

    _guarded_fields = ("_function", "_gradient", "_precision")
    _precision: Precision = None

    def __init__(self, function: Callable[..., Any], roles: dict[str, str] | None = None) -> None:
        """Only the library's own functions have `roles`, and they read nothing from outside."""
        if not callable(function):
            raise ArgumentError(f"expected a function, but got a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name: str = getattr(function, "__name__", type(function).__name__)
        self._families: LRUCache[Hashable, Family] = LRUCache(_MOST_FAMILIES)
        self._is_users = roles is None
        self._roles = roles_by_place(function, roles or {})
        self._gradient: Callable[..., Any] | None = None
        self._pins = False
        self._as_variables: set[int] = set()
        """The positions of the operands that a trace would treat otherwise as Variables."""
        self._replays: LRUCache[Hashable, tuple[Executable, Any, str, Any]] = LRUCache(
            _MOST_REPLAYS
        )
        """The short way for calls that pass nothing but operands, and get one result."""
        self._retraces = Retraces(self._name)
        self._home = "cpu"
        """The device for a call that is given no tensor."""

    def gradient(self, rule: F) -> F:
        """Replaces the derived gradient by `rule(grad, out, *inputs, **statics)`.

        It is written in `jitnet.lang`, and returns a gradient, or None, for each operand.
        """
        self._gradient = rule
        self._families.clear()
        self._replays.clear()
        return rule

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A function is saved by name. A method or a module is saved, or copied, with its state."""
        if not self._is_users or isinstance(self._function, types.FunctionType):
            return self._name
        state = {"_gradient": self._gradient, "_precision": self._precision}
        return type(self), (self._function,), state

    def __repr__(self) -> str:
        return f"<jitnet {type(self).__name__.lower()} {self._name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get() is not None:
            return self._nested(args, kwargs)
        tensor, form = TensorBase._concrete, None if kwargs else fast_path_key(args)
        if form is not None and self._is_users:
            form += (RECORDING.get(),)
        if replay := self._replays.get(form):
            binding, write, device, check = replay
            if check is None or type(check(self._function)) is tuple:
                COUNTERS.cache_hits += 1
                inputs = [x._data if type(x) is tensor else write(np.asarray(x)) for x in args]
                return tensor(binding(inputs)[0], device)
        return self._call(args, kwargs, form)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], form: Hashable) -> Any:
        began = now()
        call, family, numbers, inputs, body = self._resolve(args, kwargs)
        try:
            variant, binding, outputs, found = family.run(numbers, inputs, body, call.statics or ())
            if variant.writes and {id(x) for x, _, _ in variant.writes} & {*map(id, call.operands)}:
                raise RetraceWithVariables  # it wrote to an operand under another name
            if self._as_variables and call.has_variable_at(self._as_variables):
                raise RetraceWithVariables
        except (RetraceWithVariables, RetraceOnDevice) as need:
            self._adapt(need)
            return self(*args, **kwargs)
        device = call.device or self._home
        if variant.writes:
            with locks.STATE:  # a step that has to be redone cannot be overtaken again
                written = (variable for variable, _, _ in variant.writes)
                if not variant.compiled.legs and overtaken(
                    written, began
                ):  # a call of the host is final
                    return self._call(args, kwargs, form)
                return finish(variant, binding, call, outputs, found, device)
        if variant.has_effects:
            return finish(variant, binding, call, outputs, found, device)
        direct = form and len(inputs) == len(args) and variant in family.variants
        if direct and variant.is_plain:
            check = variant.guard and (variant.accept if variant.program else variant.guard.check)
            self._replays.put(form, (binding, family.backend.write, device, check))
        return assemble(variant, binding, [TensorBase._concrete(x, device) for x in outputs])

    def _plans(self, /, *args: Any, **kwargs: Any) -> list[Plan]:
        """The plans that a call with these arguments would run."""
        call, family, numbers, inputs, body = self._resolve(args, kwargs)
        try:
            return family.plans(numbers, inputs, body, call.statics or ())
        except (RetraceWithVariables, RetraceOnDevice) as need:
            self._adapt(need)
            return self._plans(*args, **kwargs)

    def _adapt(self, need: RetraceWithVariables | RetraceOnDevice) -> None:
        """Changes how the function is called, so that its next trace gets further."""
        if isinstance(need, RetraceOnDevice):
            self._home = need.device
            return
        if self._pins:
            raise GradientError(
                f"{self._name} uses an operand as a Variable (its .grad, a write to it, or a "
                "backward() that reaches it), but that operand is not one"
            ) from None
        self._pins = True

    def _resolve(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Arguments, Family, Numbers, list[Storage], Body]:
        is_users, roles = self._is_users, self._roles
        call = Arguments(self._pins, [self._function] if is_users else None)
        if kwargs and not is_users:
            call.device = canonical_device(kwargs.pop("device", None))
        take, other = call.take, roles.get("*", STATIC)
        positional = tuple([take(value, roles.get(n, other)) for n, value in enumerate(args)])
        keywords = (
            tuple([(k, take(v, roles.get(k, STATIC))) for k, v in kwargs.items()]) if kwargs else ()
        )
        recording = is_users and RECORDING.get()
        key = call.device or self._home, recording, call.tracked, positional, keywords
        family = self._families.lookup(key) or self._new_family(_Key(*key), call, args, kwargs)
        numbers: Numbers = ()
        inputs, write = [], family.backend.write
        for operand in call.operands:
            inputs.append(
                storage := operand._data if isinstance(operand, TensorBase) else write(operand)
            )
            numbers += storage.shape

        def body(values: list[Value], sizes: list[int]) -> Any:
            result = self._trace(args, kwargs, _Key(*key), values, sizes)
            _check_device(current().source_devices, key[0], given=call.device is not None)
            return result

        return call, family, (*numbers, *call.sizes), inputs, body

    def _new_family(
        self, key: _Key, call: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Family:
        operands = [(as_dtype(x.dtype), len(x.shape)) for x in call.operands]
        axes = sum(rank for _, rank in operands)
        together = frozenset(range(axes, axes + len(call.sizes)))
        guarded = None
        if call.statics is not None:
            names = positional_names(self._function, len(args))
            for name, part in (*zip(names, key.positional, strict=True), *key.keywords):
                if not is_operand(part):
                    self._retraces.count(name, part)
            named = (*zip(names, args, strict=True), *kwargs.items())
            spelled = {id(leaf): name for name, x in named for leaf in pytree.flatten(x)[0]}
            roots = tuple(spelled.get(id(x), self._name) for x in call.statics)
            guarded = Guarded(roots, self._retraces.count_change)
        family = Family(backend_of(key.device), operands, len(call.sizes), together, guarded)
        return self._families.put(key, family)

    def _trace(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        key: _Key,
        values: list[Value],
        sizes: list[int],
    ) -> Any:
        trace = current()
        trace.device = key.device
        trace.leaves.update({node_of(values[n]): OPERAND for n in key.tracked})
        pending = map(self._operand, values), iter(sizes)
        args = tuple(restore(*pair, *pending) for pair in zip(args, key.positional, strict=True))
        kwargs = {name: restore(kwargs[name], part, *pending) for name, part in key.keywords}
        result = self._invoke(args, kwargs)
        self._as_variables |= {n for n, x in enumerate(values) if node_of(x) in trace.as_variables}
        return result

    def _operand(self, x: Any) -> Any:
        """A tensor, array or value as this function sees its operands."""
        return as_value(x)

    def _invoke(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with name_scope(Origin(self._name)):
            result = self._function(*args, **kwargs)
            if self._gradient is not None:
                call = inspect.signature(self._function).bind(*args, **kwargs)
                result = with_gradient(self._gradient, call, result, self._name)
        if self._is_users:
            current().calls.append(OpCall(self, args, kwargs, result))
        return result

    def _nested(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call inside a trace. Under `jit` it gives tensors, and inside an op values."""
        if not self._is_users:
            kwargs.pop("device", None)
        with observing(self._is_users):
            return _for_whole(for_caller, self._invoke(*_for_whole(self._operand, (args, kwargs))))


def _for_whole(function: Callable[[Any], Any], tree: Any) -> Any:
    def changed(x: Any) -> Any:
        if isinstance(x, np.ndarray) and x.dtype.kind == "c":
            return as_complex(function(x.real), function(x.imag))
        return function(x) if isinstance(x, TensorBase | np.ndarray | Value) else x

    return pytree.map_leaves(changed, tree)


def for_caller(x: Any) -> Any:
    """`x` as a value inside an op, and elsewhere in a trace as a tensor."""
    trace = current()
    if trace.origin:
        return as_value(x)
    return x if isinstance(x, TensorBase) else TensorBase._concrete(as_value(x), trace.device)


def _check_device(homes: set[str], device: str, given: bool) -> None:
    """Makes sure that a trace for `device` has read nothing that lives on another."""
    if len(involved := homes | {device} if given else homes) > 1:
        raise DeviceError(
            "a function's operands and the Variables or models that it uses are on different "
            f"devices, {' and '.join(sorted(involved))}; move some with .to()"
        )
    if homes - {device}:
        raise RetraceOnDevice(*homes)


def op(function: Callable[..., Any]) -> Op:
    """Makes an op of a function written in `jitnet.lang`.

    Tensors and numpy arrays are its operands, and every other argument is a static. The op is
    traced and compiled for its operands' device when first called, and cached.
    """
    return Op(function)


def builtin(
    function: Callable[..., Any], *, sizes: Collection[str] = (), scalars: Collection[str] = ()
) -> Op:
    """Makes an op of one of the library's own functions, which also takes `device=`.

    Integers in the parameters `sizes` turn symbolic once they have changed, and numbers in the
    parameters `scalars` are passed at run time, so that neither compiles for each new value.
    """
    return Op(function, dict.fromkeys(sizes, SIZE) | dict.fromkeys(scalars, SCALAR))
