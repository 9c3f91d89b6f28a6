"""`Op`: calls a compiled function on tensors. It serves `op`, `jit` and the built-in operations."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from jitnet.backends.protocol import Storage
from jitnet.compiler.ir.dtypes import as_dtype
from jitnet.compiler.ir.graph import Origin, Precision
from jitnet.eager.autograd.custom_vjp import with_gradient
from jitnet.eager.autograd.tape import RECORDING
from jitnet.eager.base import (
    OPERAND,
    RetraceOnDevice,
    RetraceWithVariables,
    TensorBase,
    composite_among,
)
from jitnet.eager.guards.observer import observing
from jitnet.eager.jit.cache_key import (
    SCALAR,
    SIZE,
    STATIC,
    Arguments,
    fast_path_key,
    is_operand,
    kinds_by_position,
    positional_names,
    restore,
)
from jitnet.eager.jit.commits import now
from jitnet.eager.jit.compiled import CompiledFunction, FastPath
from jitnet.eager.jit.entries import Numbers
from jitnet.eager.jit.retraces import Retraces
from jitnet.eager.jit.side_effects import CONFLICT, finish, transact
from jitnet.eager.jit.specialization import Signature, SizeHint
from jitnet.errors import ArgumentError, DeviceError, GradientError
from jitnet.lang.complexes import as_complex
from jitnet.lang.tracing import ACTIVE, OpCall, current, name_scope
from jitnet.lang.values import Value, as_value, node_of
from jitnet.runtime.devices import backend_of, canonical_device
from jitnet.runtime.plan import Plans
from jitnet.utils import locks, pytree
from jitnet.utils.lru import LRUCache

F = TypeVar("F", bound=Callable[..., Any])

_MOST_FAST_PATHS = 256


class _OpCall(Arguments):
    """One call of an op, flattened for its `CompiledFunction`."""

    __slots__ = ("args", "inputs", "key", "kwargs", "numbers", "op", "roots")

    def __init__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_users, kinds = op._is_users, op._argument_kinds
        super().__init__(op._captures_variables, [op._function] if is_users else None)
        if kwargs and not is_users:
            self.device = canonical_device(kwargs.pop("device", None))
        take, other = self.take, kinds.get("*", STATIC)
        positional = tuple([take(value, kinds.get(n, other)) for n, value in enumerate(args)])
        named = (
            tuple([(k, take(v, kinds.get(k, STATIC))) for k, v in kwargs.items()]) if kwargs else ()
        )
        device = self.device or op._default_device
        self.key: Any = device, positional, named, self.tracked, is_users and RECORDING.get()
        self.op, self.args, self.kwargs = op, args, kwargs
        self.roots: Sequence[Any] = self.statics or ()
        self.inputs: list[Storage] = []
        numbers: Numbers = ()
        for x in self.operands:
            data = x._data if isinstance(x, TensorBase) else backend_of(device).write(x)
            self.inputs.append(data)
            numbers += data.shape
        self.numbers: Numbers = (*numbers, *self.sizes)

    def signature(self) -> Signature:
        op, (device, positional, named, *_) = self.op, self.key
        operands = [(as_dtype(x.dtype), len(x.shape)) for x in self.operands]
        sizes = frozenset(range(len(self.numbers) - len(self.sizes), len(self.numbers)))
        signature = Signature(
            backend_of(device), operands, len(self.sizes), sizes, size_hint=op._size_hint
        )
        if not op._is_users:
            return signature
        names = positional_names(op._function, len(self.args))
        for name, key in (*zip(names, positional, strict=True), *named):
            if not is_operand(key):
                op._retraces.count(name, key)
        arguments = *zip(names, self.args, strict=True), *self.kwargs.items()
        spelled = {id(leaf): name for name, x in arguments for leaf in pytree.flatten(x)[0]}
        roots = tuple(spelled.get(id(x), op._name) for x in self.roots)
        return signature._replace(root_names=roots, on_retrace=op._retraces.count_change)

    def trace(self, operands: list[Value], sizes: list[int]) -> Any:
        op, trace, (device, positional, named, *_) = self.op, current(), self.key
        trace.device = device
        trace.leaves.update({node_of(operands[n]): OPERAND for n in self.tracked})
        pending = map(op._operand, operands), iter(sizes)
        args = tuple(restore(*pair, *pending) for pair in zip(self.args, positional, strict=True))
        result = op._invoke(args, {k: restore(self.kwargs[k], key, *pending) for k, key in named})
        op._as_variables |= {n for n, x in enumerate(operands) if node_of(x) in trace.as_variables}
        _check_device(trace.source_devices, device, given=self.device is not None)
        if op._writes_operands:
            trace.operand_writes, result = result, None
        return result


class Op:
    """A function of whole tensors that is traced once for each signature, and runs as a plan."""

    _guarded_fields = ("_function", "_gradient", "_precision")
    _precision: Precision = None
    _size_hint: SizeHint = None
    _writes_operands = False

    def __init__(self, function: Callable[..., Any], kinds: dict[str, str] | None = None) -> None:
        """Only built-in ops have argument `kinds`. They read no outside state."""
        if not callable(function):
            raise ArgumentError(f"expected a function, but got a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name: str = getattr(function, "__name__", type(function).__name__)
        self._compiled = CompiledFunction()
        self._fast_paths: LRUCache[Hashable, tuple[FastPath, str]] = LRUCache(_MOST_FAST_PATHS)
        self._is_users = kinds is None
        self._argument_kinds = kinds_by_position(function, kinds or {})
        self._gradient: Callable[..., Any] | None = None
        self._captures_variables = False
        """Whether a Variable among the arguments is captured by identity, and is no operand."""
        self._as_variables: set[int] = set()
        """The positions of the operands that a trace would treat differently as Variables."""
        self._retraces = Retraces(self._name)
        self._default_device = "cpu"
        """The device for a call that is given no tensor."""

    def gradient(self, rule: F) -> F:
        """Replaces the derived gradient by `rule(grad, out, *inputs, **statics)`.

        It is written in `jitnet.lang`, and returns a gradient, or None, for each operand.
        """
        self._gradient, self._compiled = rule, CompiledFunction()
        self._fast_paths.clear()
        return rule

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A function is saved by name. A method or a module is saved, or copied, with its state."""
        if not self._is_users or isinstance(self._function, types.FunctionType):
            return self._name
        state = {name: getattr(self, name) for name in ("_gradient", "_precision", "_size_hint")}
        return type(self), (self._function,), state

    def __repr__(self) -> str:
        return f"<jitnet {type(self).__name__.lower()} {self._name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get() is not None:
            return self._nested(args, kwargs)
        key = None if kwargs else fast_path_key(args)
        if key is not None and self._is_users:
            key += (RECORDING.get(),)
        if (fast := self._fast_paths.get(key)) and (outputs := fast[0].run(args)):
            return TensorBase._concrete(outputs[0], fast[1])
        return self._call(args, kwargs, key)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable) -> Any:
        if not self._is_users and (x := composite_among((*args, *kwargs.values()))) is not None:
            return x._override(self, args, kwargs)
        began, call = now(), _OpCall(self, args, kwargs)
        try:
            run = self._compiled.run(call)
            entry, executable, _, outputs = run[:4]
            if entry.writes and {id(x) for x, _, _ in entry.writes} & {*map(id, call.operands)}:
                raise RetraceWithVariables  # it wrote to an operand under another name
            if self._as_variables and call.has_variable_at(self._as_variables):
                raise RetraceWithVariables
        except (RetraceWithVariables, RetraceOnDevice) as signal:
            self._adapt(signal)
            return self(*args, **kwargs)
        device = call.key[0]
        if entry.writes:
            if (result := transact(run, call.operands, device, began)) is not CONFLICT:
                return result
            del call, run  # a reference to a Variable's storage would have it copied
            with locks.STATE:  # so that no other step can start to write
                return self._call(args, kwargs, key)
        if entry.has_effects:
            return finish(run, call.operands, device, [])
        is_simple = key and entry.structure is None and len(call.inputs) == len(args)
        if is_simple and not entry.lowered.captured and (fast := self._compiled.fast_path(call)):
            self._fast_paths.put(key, (fast, device))
        return entry.result(executable.sizes, [TensorBase._concrete(x, device) for x in outputs])

    def _plans(self, /, *args: Any, **kwargs: Any) -> Plans:
        """The plans that a call with these arguments would run."""
        plans: Plans = {}
        try:
            self._compiled.run(_OpCall(self, args, kwargs), plans, last="lower")
        except (RetraceWithVariables, RetraceOnDevice) as signal:
            self._adapt(signal)
            return self._plans(*args, **kwargs)
        return plans

    def _adapt(self, signal: RetraceWithVariables | RetraceOnDevice) -> None:
        """Change how the function is called, so that its next trace succeeds."""
        if isinstance(signal, RetraceOnDevice):
            self._default_device = signal.device
        elif self._captures_variables:
            raise GradientError(
                f"{self._name} uses an operand as a Variable (its .grad, a write to it, or a "
                "backward() that reaches it), but that operand is not one"
            ) from None
        else:
            self._captures_variables = True

    def _operand(self, x: Any) -> Any:
        """Convert a tensor, an array or a value to the form in which the function takes it."""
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
        """Inline a call into the trace in progress."""
        if not self._is_users:
            kwargs.pop("device", None)
            if (x := composite_among((*args, *kwargs.values()))) is not None:
                return x._override(self, args, kwargs)
        with observing(self._is_users):
            result = self._invoke(*map_tensors(self._operand, (args, kwargs)))
            return map_tensors(for_caller, result)


def map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each tensor, array and value, by parts if complex."""

    def changed(x: Any) -> Any:
        if isinstance(x, np.ndarray) and x.dtype.kind == "c":
            return as_complex(function(x.real), function(x.imag))
        return function(x) if isinstance(x, TensorBase | np.ndarray | Value) else x

    leaves, structure = pytree.flatten_all(tree)
    return pytree.unflatten(structure, map(changed, leaves))


def for_caller(x: Any) -> Any:
    """`x` as a value inside an op, and elsewhere in a trace as a tensor."""
    trace = current()
    if trace.origin:
        return as_value(x)
    return x if isinstance(x, TensorBase) else TensorBase._concrete(as_value(x), trace.device)


def _check_device(sources: set[str], device: str, given: bool) -> None:
    """Check that a trace for `device` has read nothing that lives on another."""
    if len(involved := sources | {device} if given else sources) > 1:
        raise DeviceError(
            "a function's operands and the Variables or models that it uses are on different "
            f"devices, {' and '.join(sorted(involved))}; move some with .to()"
        )
    if sources - {device}:
        raise RetraceOnDevice(*sources)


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
