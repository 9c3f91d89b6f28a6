"""A mixin with Python's operators, shared by scalars, traced values and tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, TypeVar

T = TypeVar("T", bound="Operators")

_UFUNCS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "power": "pow",
    "negative": "neg",
    "absolute": "abs",
    "invert": "not",
    "less": "lt",
    "less_equal": "le",
    "equal": "eq",
    "not_equal": "ne",
    "add": "add",
    "greater": "gt",
    "greater_equal": "ge",
    "left_shift": "shl",
    "right_shift": "shr",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
}


def _forward(op: str) -> Callable[[T, Any], T]:
    return lambda self, other: self._operate(op, self, other)


def _reflected(op: str) -> Callable[[T, Any], T]:
    return lambda self, other: self._operate(op, other, self)


class Operators:
    """Dispatches each operator to `_operate`, under the name of its primitive."""

    __slots__ = ()

    def _operate(self, op: str, *operands: Any) -> Self:
        raise NotImplementedError

    def _foreign_ufunc(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """Handle a numpy ufunc that is not an operator."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """Let a numpy array or scalar be an operator's left operand."""
        if method == "__call__" and not options and ufunc.__name__ in _UFUNCS:
            return self._operate(_UFUNCS[ufunc.__name__], *operands)
        return self._foreign_ufunc(ufunc, method, *operands, **options)

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _forward("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _forward("mod"), _reflected("mod")
    __pow__, __rpow__ = _forward("pow"), _reflected("pow")
    __and__, __rand__ = _forward("and"), _reflected("and")
    __or__, __ror__ = _forward("or"), _reflected("or")
    __xor__, __rxor__ = _forward("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _forward("shl"), _reflected("shl")
    __rshift__, __rrshift__ = _forward("shr"), _reflected("shr")
    __lt__, __gt__ = _forward("lt"), _forward("gt")
    __le__, __ge__ = _forward("le"), _forward("ge")

    def __eq__(self, other: object) -> Self:  # type: ignore[override]
        return self._operate("eq", self, other)

    def __ne__(self, other: object) -> Self:  # type: ignore[override]
        return self._operate("ne", self, other)

    def __hash__(self) -> int:
        return id(self)

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self._operate("floordiv", self, other), self._operate("mod", self, other)

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
        return self._operate("floordiv", other, self), self._operate("mod", other, self)

    def __neg__(self) -> Self:
        return self._operate("neg", self)

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Self:
        return self._operate("abs", self)

    def __invert__(self) -> Self:
        return self._operate("not", self)
