"""The groups and the state of an optimizer whose `step` is the user's: views of plain dicts.

The guards of `jit` would replay such a step correctly by themselves, but trace it again whenever a
rate or a count has changed. A view avoids that:

- A tensor is stored as a Variable. So `state["m"] += x` also works through another name.
- In a step, a number that is known to change is read as a `DynamicNumber`.
- Under `jit`, replacing such a Variable or number is deferred until the call has run. The guards
  see neither write, and the dict keeps its Variable.

All else is left to the guards, which follow the methods here like a user's own code.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from jitnet.eager.guards.observer import unobserved
from jitnet.eager.guards.state import OutsideState
from jitnet.eager.jit.watching import after_each_call, watch
from jitnet.eager.ops.dynamic_numbers import (
    DynamicNumber,
    Specializations,
    evaluated,
    is_number,
    specialized,
)
from jitnet.eager.tensors import Tensor
from jitnet.eager.variables import Variable
from jitnet.lang.tracing import ACTIVE, current, untraced
from jitnet.utils import pytree
from jitnet.utils.identity import IdentityKey

IN_STEP: ContextVar[bool] = ContextVar("in_step", default=False)
"""Whether a user's `step` is running. Code outside it gets plain numbers."""


@dataclass(eq=False)
class Changes:
    """What one optimizer has learned about its numbers."""

    varying: set[Any] = field(default_factory=lambda: {"lr", "step"})
    """The keys whose numbers are dynamic: these two, and any other once it has changed."""
    specializations: Specializations = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Changes, (set(self.varying),)


class StateVariable(Variable):
    """A Variable that was made for one item of one dict, and so may be overwritten."""

    __slots__ = ()


class Entries(MutableMapping[Any, Any]):
    """A parameter group, or the state of one parameter."""

    @unobserved  # the guards would read all of a dict that is stored in an attribute
    def __init__(self, data: dict[Any, Any], changes: Changes) -> None:
        self.data, self._changes = data, changes

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Any]:
        return (key for key in self.data)  # `iter` would have the guards read the values too

    def __contains__(self, key: object) -> bool:
        return key in set(self)

    def __getitem__(self, key: Any) -> Any:
        if (pending := _pending_value(self.data, key)) is not None:
            return pending
        if _is_dynamic(self._changes, key) and self._holds_outside_numbers(key):
            return _dynamic(self.data, key, self._changes)
        value = self.data[key]
        if type(value) is Tensor:  # it was stored past the view
            self.data[key] = value = _as_variable(value)
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        if _form(value) is not None:
            _note_change(self.data, key, value, self._changes)
            if self._holds_outside_numbers(key):
                return _defer(self.data, key, value)
            value = _map_numbers(specialized, value)
        present: Any = self.data.get(key)
        if type(value) in (Tensor, StateVariable):
            if _is_stored(self.data, key, value):
                return None
            if _can_take(present, value):
                return _defer(self.data, key, _stand_in(present, value))
            value = _as_variable(value)
        _cancel(self.data, key)
        self.data[key] = value
        return None

    def __delitem__(self, key: Any) -> None:
        _cancel(self.data, key)
        del self.data[key]

    def _holds_outside_numbers(self, key: Any) -> bool:
        """Whether the item is a number, or a tuple of them, that each call of a trace finds."""
        data, outside = self.data, _outside()
        if outside is None or key not in self:
            return False

        def read() -> Any:
            return _form(data[key])

        form, locations = outside.defer(read)
        if form is None or not locations:
            return False
        watch(read, (id(data), key))
        return True

    def copy(self) -> dict[Any, Any]:
        """The items, as a plain dict."""
        return dict(self)

    def __repr__(self) -> str:
        return repr(self.data)


class States(Entries):
    """Maps each parameter to its state, which starts empty. Other keys may hold anything."""

    def __contains__(self, key: object) -> bool:
        return key in self.data if isinstance(key, Variable) else super().__contains__(key)

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            self.data[key] = {}
        value = self.data[key] if isinstance(key, Variable) else super().__getitem__(key)
        return Entries(value, self._changes) if isinstance(value, dict) else value

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, Variable):
            self.data[key] = plain(value)
        else:
            super().__setitem__(key, value)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]


def plain(entries: Any) -> Any:
    """The dict behind a view; anything else as it is."""
    # `isinstance` of an abstract class would have the guards read all of a dict.
    return entries.data if type(entries) in (Entries, States) else entries


class _Write(NamedTuple):
    data: dict[Any, Any]
    key: Any
    value: Any
    variable: Variable | None
    """The Variable that takes `value`, unless that is made of numbers."""


class _Deferred(dict[tuple[int, Any], _Write]):
    """The deferred writes of one trace."""

    def apply(self) -> None:
        """All numbers are computed first, since their formulas read what was there before."""
        values = [_map_numbers(evaluated, write.value) for write in self.values()]
        for (data, key, _, variable), value in zip(self.values(), values, strict=True):
            if variable is None:
                data[key] = value
            else:
                _release(variable.assign(value), value)


def _deferred() -> _Deferred:
    trace, key = current(), (IdentityKey(_Deferred), "writes")
    if key not in trace.state:
        trace.state[key] = _Deferred()
    writes: _Deferred = trace.state[key]
    return writes


@unobserved
def _defer(data: dict[Any, Any], key: Any, value: Any) -> None:
    writes = _deferred()
    if not any(getattr(action, "__self__", None) is writes for action in current().actions):
        after_each_call(writes.apply)
    variable = data[key] if isinstance(value, Variable) else None
    writes[id(data), key] = _Write(data, key, value, variable)


@unobserved
def _cancel(data: dict[Any, Any], key: Any) -> None:
    """Prepares for a write that the guards replay. A formula keeps the number that it replaces."""
    if ACTIVE.get() is not None:
        _deferred().pop((id(data), key), None)
        if (read := current().state.get((IdentityKey(data), repr(key)))) is not None:
            _map_numbers(specialized, read)


@unobserved
def _pending_value(data: dict[Any, Any], key: Any) -> Any:
    if ACTIVE.get() is None or (write := _deferred().get((id(data), key))) is None:
        return None
    return write.value if IN_STEP.get() else _map_numbers(specialized, write.value)


@unobserved
def _outside() -> OutsideState | None:
    trace = ACTIVE.get()
    return trace.outside if trace and isinstance(trace.outside, OutsideState) else None


# Numbers


@unobserved
def _form(value: Any) -> Any:
    """The type of a number, or the types of a tuple of them; None for anything else."""
    if type(value) is tuple and value and all(map(is_number, value)):
        return tuple(map(type, value))
    return type(value) if is_number(value) else None


@unobserved
def _map_numbers(function: Any, value: Any) -> Any:
    return pytree.map_leaves(function, value) if type(value) is tuple else function(value)


@unobserved
def _note_change(data: dict[Any, Any], key: Any, value: Any, changes: Changes) -> None:
    if _form(data.get(key)) is not None and data[key] != _map_numbers(evaluated, value):
        changes.varying.add(key)


@unobserved
def _is_dynamic(changes: Changes, key: Any) -> bool:
    return IN_STEP.get() and key in changes.varying


@unobserved
def _dynamic(data: dict[Any, Any], key: Any, changes: Changes) -> Any:
    traced, form = data[key], _form(data[key])

    def number(position: int | None) -> DynamicNumber:
        @unobserved
        def read() -> Any:
            value = data[key] if _form(data.get(key)) == form else traced  # see `_cancel`
            return value if position is None else value[position]

        return DynamicNumber(read, (id(data), key, position), changes.specializations)

    result = tuple(map(number, range(len(traced)))) if type(traced) is tuple else number(None)
    current().state[IdentityKey(data), repr(key)] = result
    return result


# Tensors


@unobserved
def _is_stored(data: dict[Any, Any], key: Any, value: Tensor) -> bool:
    pending = _pending_value(data, key)
    return value is (data.get(key) if pending is None else pending)


@unobserved
def _can_take(present: Any, value: Tensor) -> bool:
    if ACTIVE.get() is None or type(present) is not StateVariable:
        return False
    return present.dtype == value.dtype and present.shape == tuple(map(int, value.shape))


@unobserved
def _as_variable(value: Tensor) -> StateVariable:
    if ACTIVE.get() is None:
        return StateVariable(value, requires_grad=False)
    zeros, device = np.zeros(tuple(map(int, value.shape)), value.dtype), current().device
    with untraced():
        variable = StateVariable(zeros, requires_grad=False, device=device)
    return variable.assign(value)


@unobserved
def _stand_in(present: StateVariable, value: Tensor) -> StateVariable:
    """What a trace sees in the place of `present`, which those who hold it must find unchanged."""
    with untraced():
        variable = StateVariable(present, requires_grad=False)
    variable.dispose()
    _release(present, variable)
    return variable.assign(value)


def _release(present: Variable, stand_in: Variable) -> None:
    """Between calls a stand-in has a shape and a type, and no memory."""
    stand_in._data = SimpleNamespace(shape=present.shape, dtype=present.dtype)
