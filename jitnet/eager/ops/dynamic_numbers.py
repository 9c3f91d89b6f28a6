"""`DynamicNumber`: a Python number in a trace, which the host computes again for each call."""

from __future__ import annotations

import numbers
import operator
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from jitnet.backends.protocol import Backend, Storage
from jitnet.compiler.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from jitnet.compiler.ir.expr import Expr
from jitnet.eager.jit.watching import watch
from jitnet.lang.promotion import Type
from jitnet.lang.scalars import Scalar, Symbolic
from jitnet.lang.tracing import ACTIVE, current, trace_error, user_line
from jitnet.lang.values import Value
from jitnet.utils.identity import IdentityKey

Specializations: TypeAlias = dict[Hashable, set[Any]]
"""For each formula, the values that traces have been specialized on."""

_MOST_SPECIALIZATIONS = 8
_IN_PYTHON = {"div": "truediv", "shl": "lshift", "shr": "rshift", "not": "invert"}


def is_number(x: Any) -> bool:
    """Whether `x` is an integer or a float, dynamic or not. A boolean is neither."""
    plain = isinstance(x, numbers.Real) and not isinstance(x, bool | Scalar)
    return plain or isinstance(x, DynamicNumber)


def evaluated(x: Any) -> Any:
    """The present value of `x`, if it is a dynamic number, and else `x`."""
    return x._read() if isinstance(x, DynamicNumber) else x


def specialized(x: Any) -> Any:
    """Like `evaluated`, and the trace in progress then holds only for that value."""
    return x._concretize("") if isinstance(x, DynamicNumber | Symbolic) else x


@dataclass(frozen=True, eq=False)
class _Input:
    read: Callable[[], Any]
    dtype: DType

    def _on(self, backend: Backend) -> Storage:
        return backend.write(np.array(self.read(), self.dtype))


class DynamicNumber(Scalar):
    """The number `read()`. Equal `formula`s stand for equal numbers.

    Arithmetic with other numbers is done by Python before each call, and a result that meets a
    tensor is an input of the plan. A comparison guards the trace on its outcome. Any use that needs
    the value itself, such as `float` or `math.sqrt`, specializes on it.
    """

    __slots__ = ("_formula", "_read", "_seen", "_trace")

    def __init__(self, read: Callable[[], Any], formula: Hashable, seen: Specializations) -> None:
        self._read, self._formula, self._seen = read, formula, seen
        self._type = Type(INT64 if isinstance(read(), numbers.Integral) else FLOAT32, weak=True)
        self._unwrapped, self._trace = None, weakref.ref(current())

    def _check_trace(self) -> None:
        if (trace := ACTIVE.get()) is None or trace is not self._trace():
            raise trace_error(
                "this number was computed by an optimizer's step under @jn.jit, and has no value "
                "outside that call: keep it as an item of the optimizer's state"
            )

    @property
    def _expr(self) -> Expr:  # type: ignore[override]
        self._check_trace()
        trace, key = current(), (IdentityKey(DynamicNumber), repr(self._formula))
        if key not in trace.state:
            dtype = INT64 if self.dtype == INT64 else FLOAT64
            trace.state[key] = Value(trace.capture(_Input(self._read, dtype), (), dtype))
        element: Scalar = trace.state[key][()]
        return element._expr

    def _operate(self, op: str, *operands: Any) -> Any:
        on_host = np.ndarray | numbers.Complex | DynamicNumber
        if all(isinstance(x, on_host) for x in operands):
            return self._applied(getattr(operator, f"__{_IN_PYTHON.get(op, op)}__"), operands)
        return super()._operate(op, *operands)

    def _foreign_ufunc(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(map(is_number, operands)):
            return self._applied(ufunc, operands)
        return super()._foreign_ufunc(ufunc, method, *operands, **options)

    def _applied(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        self._check_trace()
        if not all(is_number(x) or isinstance(x, Symbolic) for x in operands):
            return function(*map(specialized, operands))
        parts = [x if is_number(x) else specialized(x) for x in operands]
        formula = function, *(getattr(x, "_formula", None) or repr(x) for x in parts)

        def read() -> Any:
            return function(*map(evaluated, parts))

        if is_number(read()):
            return DynamicNumber(read, formula, self._seen)
        return watch(read, formula)

    def _concretize(self, advice: str) -> Any:
        self._check_trace()
        value, seen = watch(self._read, self._formula), self._seen.setdefault(self._formula, set())
        if len(seen) <= _MOST_SPECIALIZATIONS and value not in seen:
            seen.add(value)
            if len(seen) > _MOST_SPECIALIZATIONS:
                warnings.warn(
                    f"a step was traced again {_MOST_SPECIALIZATIONS} times because it needs the "
                    "value of a number that keeps changing; use operators or numpy's functions, "
                    f"such as x ** 0.5 for math.sqrt(x){user_line()}",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return value

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> float:
        return float(self._concretize(""))

    def __hash__(self) -> int:
        return hash(self._concretize(""))

    def __format__(self, spec: str) -> str:
        return format(self._concretize(""), spec)

    def __repr__(self) -> str:
        return repr(self._read())
