"""`Variable`: the only mutable tensor, and the leaf that accumulates gradients."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.ir.dtypes import Array, DType, is_float
from jitnet.compiler.options import OPTIONS
from jitnet.eager.autograd.backward import cast_to
from jitnet.eager.autograd.tape import RECORDING, no_grad
from jitnet.eager.base import Composite, TensorBase, stopped
from jitnet.eager.indexing import write_subscript
from jitnet.eager.jit.claims import Claim, settle, wait_for_gradient, wait_for_storage
from jitnet.eager.jit.commits import now
from jitnet.eager.jit.updates import Update
from jitnet.eager.jit.watching import after_each_call, watch
from jitnet.eager.ops.convert import as_operand
from jitnet.eager.tensors import Tensor, tensor
from jitnet.errors import DTypeError, GradientError, ShapeError
from jitnet.lang.tracing import ACTIVE, current, depend_on, trace_error, untraced
from jitnet.lang.values import Value, as_value, node_of
from jitnet.utils.identity import IdentityKey

_MAPPED_WRITE = (
    "under jn.vmap, a Variable or its .grad cannot take a value that differs between examples: "
    "return the value, use jn.grad in place of backward(), and put batch norm in eval() mode"
)


class Variable(Tensor):
    """A tensor that can be written to, and whose gradient `backward` adds to `.grad`.

    `assign`, `v[index] = x` and operators such as `-=` write to it. Under `@jn.jit` it is read at
    each call, and what the function writes to it is stored once the whole call has succeeded.
    """

    __slots__ = ("_claim", "_grad", "_hidden", "_last_write", "_version")

    def __init__(
        self,
        data: Any,
        requires_grad: bool = True,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> None:
        traced = None
        if isinstance(data, TensorBase) and (
            type(data._data) is Value or (isinstance(data, Variable) and ACTIVE.get() is not None)
        ):  # its elements are known only once the call has run
            traced, device = data, device or current().device
            data = np.zeros(tuple(map(int, data.shape)), data.dtype)
        depend_on(data)
        is_value = isinstance(data, TensorBase) and not data._shared and dtype is None
        if not is_value or device not in (None, data.device):
            with untraced():
                data = tensor(data, dtype, device or getattr(data, "device", "cpu"))
        super().__init__(data._data, data.device)
        self._claim: Claim | None = None
        self._hidden: tuple[Storage, Claim] | None = None
        """While a step overwrites its storage, that is kept here and not in `_data`."""
        self._grad: Tensor | None = None
        self._version = 0
        """How many times it has been assigned to."""
        self._last_write = now()
        self._tracked = self._can_track(requires_grad)
        if ACTIVE.get() is not None:  # a later call would start from what the last call wrote to it
            watch(lambda: self._version)
        if traced is not None:
            self.assign(traced)
            if (outside := current().outside) is not None:  # which warns if it happens often
                outside.renewed = "a Variable that it makes"

    def __getattr__(self, name: str) -> Any:
        if name == "_grad":
            return wait_for_gradient(self)
        return wait_for_storage(self) if name == "_data" else object.__getattribute__(self, name)

    @property
    def requires_grad(self) -> bool:
        """Whether calls that read it are recorded, so that it gets a gradient."""
        return watch(lambda: self._tracked, (id(self), "tracked"))

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        # Guard on the value at the start of the call, and not on what the step sets.
        watch(lambda: self._tracked, (id(self), "tracked"))
        self._tracked = tracked = self._can_track(wanted)
        if ACTIVE.get() is not None:
            after_each_call(lambda: setattr(self, "_tracked", tracked))

    def _can_track(self, wanted: bool) -> bool:
        if wanted and not is_float(self.dtype):
            raise DTypeError(
                f"only floats have gradients, not {self.dtype}; set requires_grad=False"
            )
        return bool(wanted)

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients since it was last set to None."""
        if (trace := ACTIVE.get()) is None:
            return self._grad
        if (key := (IdentityKey(self), "grad")) not in trace.state:
            absent = watch(lambda: self._grad is None, (id(self), "grad"))
            trace.state[key] = None
            if not absent:
                trace.state[key] = Value(trace.capture(_GradientOf(self), self.shape, self.dtype))
        return None if trace.state[key] is None else Tensor(trace.state[key], self.device)

    @grad.setter
    def grad(self, value: Any) -> None:
        self._set("grad", None if value is None else self._like(value))

    def assign(self, value: Any) -> Self:
        """Replaces the elements. No tensor that was computed or taken from it sees the change."""
        self._set("value", self._like(value))
        return self

    def _augment(self, operate: Callable[[Any, Any], Any], other: Any) -> Self:
        self._check_writable()
        if ACTIVE.get() is None and _may_reuse(self, operate, other):
            _augment([self], operate, as_operand(other))
            return self
        with no_grad():
            return self.assign(_checked(operate(self, other), self))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check_writable()
        with no_grad():
            write_subscript(self, key, value)

    def _check_writable(self) -> None:
        if RECORDING.get() and self.requires_grad:
            raise GradientError(
                "a Variable that requires a gradient cannot be written in place while gradients "
                "are recorded: write it under jn.no_grad(), or compute a new tensor, as x = x + y"
            )

    def _like(self, value: Any) -> Tensor:
        """`value` as a tensor of this shape, type and device, with no history."""
        if isinstance(value, TensorBase):
            value = value.detach()
            if value.dtype != self.dtype:
                value = cast_to(value, self.dtype)
        else:
            value = tensor(value, self.dtype, self.device)
        if value.shape != self.shape:
            raise ShapeError(f"a variable of shape {self.shape} cannot take one of {value.shape}")
        result: Tensor = value if ACTIVE.get() else value.to(self.device)
        return result

    def _set(self, field: str, value: Tensor | None) -> None:
        if (trace := ACTIVE.get()) is None:
            settle([self])
            self._commit(field, None if value is None else value._storage())
            return
        if trace.scope is not None:
            raise trace_error(
                "a Variable cannot be written inside jl.loop; carry its value instead"
            )
        key, new = (IdentityKey(self), field), None if value is None else stopped(as_value(value))
        if key not in trace.stand_ins:
            if new is not None and trace.is_mapped(node_of(new)):
                raise trace_error(_MAPPED_WRITE)
            trace.writes[key] = None
        trace.state[key] = new

    def _commit(self, field: str, storage: Storage | None) -> None:
        self._last_write = now()
        if field == "grad":
            self._grad = None if storage is None else Tensor(storage, self.device)
            if self._claim is not None:
                self._claim.gradients.pop(id(self), None)
        else:
            self._data, self._shared, self._hidden = storage, False, None
            self._version += 1

    def _present(self) -> Value:
        """What it holds at this point of the trace."""
        trace, key = current(), (IdentityKey(self), "value")
        if key not in trace.state:
            watch(lambda: self.device, (id(self), "device"))
            self._claim_device()
            trace.state[key] = Value(trace.capture(self, self.shape, self.dtype))
        value: Value = trace.state[key]
        return value

    def _traced(self) -> Value:
        value = self._present()
        if RECORDING.get() and (IdentityKey(self), "value") in current().stand_ins:
            return value
        if not (RECORDING.get() and self.requires_grad):
            value = stopped(value)
            current().buffers.add(node_of(value))
            return value
        current().leaves[node_of(value)] = self
        return value

    def _host(self) -> Array:
        if ACTIVE.get() is not None:
            raise trace_error("a Variable has no contents while @jn.jit traces: return it instead")
        return super()._host()

    def _move(self, device: str) -> Self:
        """Moves the variable itself, and its gradient, to `device`; `to` gives a moved tensor."""
        with untraced():
            moved = self.detach().to(device)
            self._grad = None if self._grad is None else self._grad.to(device)
        if moved.device != self.device:
            self._data, self.device, self._shared = moved._data, moved.device, False
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.numpy(), self._tracked, None, self.device)

    def __repr__(self) -> str:
        return f"Variable({Tensor(self._data, self.device)!r}, requires_grad={self._tracked})"


def _may_reuse(variable: Variable, operate: Callable[[Any, Any], Any], other: Any) -> bool:
    """Whether an eager `variable += other` or the like is worth a step that writes in place."""
    if (variable._bytes or 0) < OPTIONS.min_donated_bytes:
        return False
    is_plain = isinstance(other, Tensor | np.ndarray | np.generic | int | float)
    return is_plain and not isinstance(other, Composite) and operate in _ELEMENTWISE


def augmented(
    variables: list[Value], operate: Callable[[Any, Any], Any], other: Any
) -> list[Value]:
    """The result of an augmented operator, in the Variable's type."""
    [old] = variables
    new = _checked(operate(old, other), old)
    if new.shape != old.shape:
        raise ShapeError(f"a variable of shape {old.shape} cannot take one of {new.shape}")
    return [jl.cast(new, old.dtype)]


_augment = Update(augmented, scalars=["other"])
_ELEMENTWISE = (operator.add, operator.sub, operator.mul, operator.truediv)


def _checked(result: Any, variable: Any) -> Any:
    if _category(result.dtype) != _category(variable.dtype):
        raise DTypeError(f"a variable of {variable.dtype} cannot hold a result of {result.dtype}")
    return result


def _category(dtype: DType) -> str:
    """What an in-place operator may not change: "float", "integer", "bool" or a complex type."""
    if dtype.kind in "bc":
        return dtype.name
    return "float" if is_float(dtype) else "integer"


@dataclass(frozen=True, eq=False)
class _GradientOf:
    variable: Variable

    def _on(self, backend: Backend) -> Storage:
        assert self.variable._grad is not None
        return self.variable._grad._on(backend)
