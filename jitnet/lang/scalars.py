"""Traced scalars, and their arithmetic under the type rules.

`Symbolic` and `Size` are the scalars that depend only on sizes, and that act as Python numbers.
"""

from __future__ import annotations

import functools
import numbers
import operator
import sys
import typing
import weakref
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from jitnet.compiler.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    DType,
    as_dtype,
    bit_width,
    is_float,
    is_half,
    is_integer,
    limits,
)
from jitnet.compiler.ir.expr import Const, Expr, const
from jitnet.compiler.ir.primitives import PRIMITIVES, Accepts
from jitnet.compiler.normalize.folds import compared
from jitnet.compiler.symbolic import build, index
from jitnet.errors import DTypeError, JitnetError, ShapeError
from jitnet.lang.operators import Operators
from jitnet.lang.promotion import Type, demoted, operand_type, promote
from jitnet.lang.traced import Traced
from jitnet.lang.tracing import ACTIVE, current, is_library, trace_error, user_line
from jitnet.utils import pytree

INDEX = Type(INT64, weak=True)
UINT32: DType = np.dtype("uint32")
UINT64: DType = np.dtype("uint64")
_WEAK_FLOAT = Type(FLOAT32, weak=True)
_OVERFLOW = 2**62
_OPERATOR_MODULES = (__name__, Traced.__module__, Operators.__module__, "abc")
_IN_PYTHON = {"div": "truediv", "shl": "lshift", "shr": "rshift", "not": "invert"}
"""The operators whose special methods have other names."""
_MIRRORED = {"gt": "lt", "ge": "le"}
_ON_BOOLEANS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}


class Scalar(Traced):
    """One traced number: an index, an element, or a formula of them.

    Arithmetic on integers of under 64 bits wraps in a value, but not in an index. So such a result
    also has `_unwrapped`: the same formula in int64, which `as_index` uses in place of `_expr`.
    """

    __slots__ = ("_expr", "_type", "_unwrapped")

    def __init__(self, expr: Expr, type: Type | None = None, unwrapped: Expr | None = None) -> None:
        self._expr = expr
        self._type = type or Type(expr.dtype)
        self._unwrapped = unwrapped

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._type.dtype

    def _operate(self, op: str, *operands: Any) -> Self:
        if any(isinstance(x, complex) for x in operands):
            return Traced._to_complex(self)._operate(op, *operands)  # type: ignore[no-any-return]
        if not all(isinstance(x, Scalar | numbers.Real | np.generic) for x in operands):
            return NotImplemented  # type: ignore[no-any-return]
        return typing.cast(Self, operate(op, *operands))

    def _concretize(self, advice: str) -> Any:
        if not self._expr.is_size:
            raise trace_error(advice)
        guards = current().guards
        return guards.decide(self._expr) if self.dtype == BOOL else guards.specialize(self._expr)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        advice = "numpy cannot take a traced value: index an array through jl.constant(array)"
        return np.array(self._concretize(advice), dtype)

    def _to(self, target: Type) -> Expr:
        """The expression, in the type that `target` computes in."""
        expr, wide = self._expr, target.arithmetic
        if self._type.weak and expr.dtype == FLOAT64 and wide != FLOAT64:
            expr = expr if expr.is_size and not is_float(wide) else demoted(expr)
        return build.cast(expr, wide)

    def _stored(self, dtype: DType | None = None) -> Expr:
        """The expression, rounded to `dtype` or else to its own type."""
        dtype = self.dtype if dtype is None else dtype
        if self._expr.dtype == dtype:
            return self._expr
        return build.cast(self._to(Type(dtype)), dtype)

    def _in_index(self) -> Expr:
        """The integer as an index: computed in int64, with no wrapping along the way."""
        return build.cast(self._unwrapped or self._expr, INT64)

    @property
    def _is_widened(self) -> bool:
        """Whether this small integer was combined with an index, and is int64 until stored."""
        return self._expr.dtype == INT64 != self.dtype and self._unwrapped is None

    def __repr__(self) -> str:
        return f"<traced {self.dtype} scalar>"


class _DoesNotFit(DTypeError):
    """A Python integer is out of the range of the type that it adopts."""


class _IndexOnly(Scalar):
    """A formula such as `byte * 256`, which is right as an index and an error as a value."""

    __slots__ = ("_message",)

    def __init__(self, unwrapped: Expr, type: Type, message: str) -> None:
        super().__init__(unwrapped, type, unwrapped)
        self._message = message

    def _to(self, target: Type) -> Expr:
        raise _DoesNotFit(self._message)

    def _stored(self, dtype: DType | None = None) -> Expr:
        raise _DoesNotFit(self._message)


class Symbolic(Scalar):
    """A Python number that depends on symbolic sizes.

    A comparison uses the traced value, and guards the trace on its result. Any use that needs the
    value itself, such as `int` or `str`, specializes on it. So code for plain numbers stays right.
    """

    __slots__ = ("_now", "_trace")

    def __init__(self, expr: Expr, type: Type = _WEAK_FLOAT) -> None:
        super().__init__(expr, type)
        self._now: Any = current().guards.present[expr]
        self._trace = weakref.ref(current())

    def _concretize(self, advice: str = "") -> Any:
        return super()._concretize(advice) if self._is_traced() else self._now

    def _is_traced(self) -> bool:
        trace = ACTIVE.get()
        return trace is not None and (trace is self._trace() or trace.is_backward)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lets a user's `isinstance(n, int)` hold. The library tells the two apart."""
        return type(self) if _is_called_by_library() else type(self._now)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._now, name):
            raise AttributeError(f"{type(self._now).__name__!r} object has no attribute {name!r}")
        return getattr(self._concretize(), name)

    def _operate(self, op: str, *operands: Any) -> Any:
        is_python = all(type(x) in (int, float, bool, Size, Symbolic) for x in operands)
        if any(isinstance(x, np.ndarray | complex | Fraction) for x in operands):
            return _specialized(op, operands)
        if is_python and not (self._is_traced() and _is_called_by_library()):
            return (
                _python_arithmetic(op, operands)
                if self._is_traced()
                else _specialized(op, operands)
            )
        return self._symbolic(op, operands, is_python)

    def _symbolic(self, op: str, operands: Sequence[Any], is_python: bool = True) -> Any:
        result: Any = super()._operate(op, *operands)
        if isinstance(result, Scalar) and result._type == (BOOL, True) and result._expr.is_size:
            left, right = (as_scalar(x)._expr for x in operands)
            if op in ("eq", "ne") and left.dtype == right.dtype == INT64:
                return current().guards.equal(left, right) == (op == "eq")
            return bool(result)
        if isinstance(result, Scalar) and isinstance(result._expr, Const) and result._type.weak:
            return from_expr(result._expr)
        is_float_size = is_python and type(result) is Scalar and result._type == _WEAK_FLOAT
        return Symbolic(result._expr) if is_float_size else result

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash(self._concretize())

    def __repr__(self) -> str:
        trace = ACTIVE.get()
        is_printed = trace is not None and trace.outside is not None and trace.outside.is_muted
        return repr(self._now if is_printed or _is_called_by_library() else self._concretize())

    def __format__(self, spec: str) -> str:
        return format(self._now if _is_called_by_library() else self._concretize(), spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._now), (self._concretize(),)


class Size(Symbolic):
    """A symbolic size, or an integer that is computed from some."""

    __slots__ = ()

    def __init__(self, expr: Expr) -> None:
        super().__init__(expr, INDEX)


numbers.Integral.register(Size)
numbers.Real.register(Symbolic)


def _is_called_by_library() -> bool:
    """Whether the library, and not a user's code, is what uses a symbolic number."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _OPERATOR_MODULES:
        frame = frame.f_back
    return is_library(frame)


def _in_python(op: str, numbers: Sequence[Any]) -> Any:
    return getattr(operator, f"__{_IN_PYTHON.get(op, op)}__")(*numbers)


def _specialized(op: str, operands: Sequence[Any]) -> Any:
    """Apply `op` to the concrete values, and specialize the trace on them."""
    return _in_python(op, [x._concretize() if isinstance(x, Symbolic) else x for x in operands])


def _python_arithmetic(op: str, operands: Sequence[Any]) -> Any:
    """Apply `op` to sizes, symbolically if int64 gives the same result as Python's numbers."""
    left, right = operands[0], operands[-1]
    if op in ("pow", "shl", "shr") and type(right) is int and 0 <= right < 62:
        if op == "pow":
            return functools.reduce(functools.partial(_unless_overflow, "mul"), [left] * right, 1)
        return _unless_overflow("mul" if op == "shl" else "floordiv", left, 2**right)
    if op in ("shl", "shr") or (op == "pow" and (isinstance(right, Symbolic) or left <= 0)):
        return _specialized(op, operands)
    if op in ("div", "floordiv", "mod") and right == 0:
        return _specialized(op, operands)
    return _unless_overflow(op, *operands)


def _unless_overflow(op: str, *operands: Any) -> Any:
    symbolic = next((x for x in operands if isinstance(x, Symbolic)), None)
    if symbolic is None or any(type(x) is int and abs(x) >= _OVERFLOW for x in operands):
        return _specialized(op, operands)
    present = _in_python(op, [x._now if isinstance(x, Symbolic) else x for x in operands])
    if type(present) is int and abs(present) >= _OVERFLOW:
        return _specialized(op, operands)
    result = symbolic._symbolic(op, operands)
    if type(result) is Size:  # guard against overflow at other sizes
        current().guards.decide(index.at_least(result._expr, -_OVERFLOW))
        current().guards.decide(index.at_least(const(_OVERFLOW), result._expr))
    return result


def from_expr(expr: Expr) -> Any:
    """Wrap a size expression: as a Python number if it is constant, else as a symbolic one."""
    if isinstance(expr, Const):
        return bool(expr.value) if expr.dtype == BOOL else expr.value
    return Size(build.cast(expr, INT64)) if is_integer(expr.dtype) else Scalar(expr)


def as_scalar(x: Any) -> Scalar:
    """A number, a traced scalar, or anything with exactly zero axes, as a scalar."""
    if isinstance(x, Symbolic) and not x._is_traced():  # its symbols are those of another trace
        x = x._now
    if isinstance(x, Scalar):
        return x
    if isinstance(x, bool | np.bool_):
        return Scalar(const(bool(x), BOOL), Type(BOOL, weak=True))
    if isinstance(x, int | np.int64):
        if not -(2**63) <= x < 2**64:
            raise DTypeError(f"the integer {x} does not fit in 64 bits")
        return Scalar(const(int(x), INT64 if x < 2**63 else UINT64), INDEX)
    if isinstance(x, float):
        return Scalar(const(x, FLOAT64), Type(FLOAT32, weak=True))
    if isinstance(x, np.generic | np.ndarray) and x.ndim == 0:
        return Scalar(const(x.item(), as_dtype(x.dtype)))
    if hasattr(x, "_traced"):
        if (value := x._traced()).ndim:
            raise ShapeError(
                f"expected one element, but got an array of shape {value.shape}: index it, or "
                f"reduce it{user_line()}"
            )
        return typing.cast(Scalar, value[()])
    if isinstance(x, complex | pytree.CustomNode) and hasattr(x, "imag"):
        raise trace_error("expected a real number, but got a complex one: take .real or .imag")
    got = "None; is a `return` missing?" if x is None else f"a {type(x).__name__}"
    raise trace_error(f"expected a number or a traced scalar, but got {got}")


def as_scalars(operands: Sequence[Any]) -> list[Scalar]:
    """Operands as scalars. Beside a float, an integer that is too wide for 64 bits is a float."""
    wide = {n for n, x in enumerate(operands) if type(x) is int and not -(2**63) <= x < 2**64}
    if wide and any(is_float(as_scalar(x).dtype) for n, x in enumerate(operands) if n not in wide):
        operands = [float(x) if n in wide else x for n, x in enumerate(operands)]
    return list(map(as_scalar, operands))


def as_index(x: Any, what: str = "an index") -> Expr:
    """An integer as an index expression."""
    if type(x) is int and abs(x) < 2**63:
        return const(x)
    scalar = as_scalar(x)
    if not is_integer(scalar.dtype):
        raise DTypeError(
            f"{what} must be an integer, but this one is {scalar.dtype}; "
            f"use // or jl.cast{user_line()}"
        )
    return build.as_index(scalar._in_index())


def wrap(expr: Expr, type: Type) -> Scalar:
    symbolic = type == INDEX and expr.is_size and not isinstance(expr, Const)
    return Size(expr) if symbolic else Scalar(expr, type)


def operate(op: str, *operands: Any) -> Scalar:
    """Apply the primitive `op`, with type promotion."""
    scalars = as_scalars(operands)
    if op in _MIRRORED:
        op, scalars = _MIRRORED[op], scalars[::-1]
    values = scalars[op == "where" :]
    common = promote(x._type for x in values)
    if not _may_wrap(op, common, scalars):
        return _apply(op, scalars, common)
    result = Type(BOOL) if PRIMITIVES[op].predicate else common
    condition = [x._unwrapped or x._expr for x in scalars[: op == "where"]]
    args = [*(build.cast(x, BOOL) for x in condition), *(x._in_index() for x in values)]
    if common.dtype == BOOL:
        args = [build.cast(x._unwrapped or x._expr, BOOL) for x in scalars]
    unwrapped = build.apply(op, *args)
    if _meets_index(op, common, values):
        return Scalar(unwrapped, result)
    try:
        wrapped = _apply(op, scalars, common)
    except _DoesNotFit as error:
        return _IndexOnly(unwrapped, result, str(error))
    wrapped._unwrapped = unwrapped if unwrapped is not wrapped._expr else None
    return wrapped


def _may_wrap(op: str, common: Type, scalars: list[Scalar]) -> bool:
    """Whether `op` could give a different result if its whole formula were computed in int64."""
    accepts, follows = PRIMITIVES[op].accepts, any(x._unwrapped or x._is_widened for x in scalars)
    if common.dtype == BOOL:
        return follows and op in ("and", "or", "xor", "not", "where")
    if (
        accepts is Accepts.FLOAT
        or op == "not"
        or common.dtype == UINT64
        or not is_integer(common.dtype)
    ):
        return False
    if any(x._expr.dtype == UINT64 for x in scalars):
        return False
    return follows or (common.dtype != INT64 and not PRIMITIVES[op].predicate)


def _meets_index(op: str, common: Type, values: list[Scalar]) -> bool:
    """Whether a small integer is combined with an index, other than as the count of a shift.

    uint32 is exempt: it is the type of hashes and random bits, which rely on wrapping.
    """
    if common.dtype in (INT64, UINT32, BOOL):
        return False
    operands = values[:1] if op in ("shl", "shr") else values
    return any(x._is_widened or (x._type == INDEX and not x._expr.is_size) for x in operands)


def _apply(op: str, scalars: list[Scalar], common: Type) -> Scalar:
    if op == "where":
        test = scalars[0]._stored(BOOL)
        return wrap(build.apply(op, test, *(_fitted(x, common) for x in scalars[1:])), common)
    if common == (BOOL, False):
        op = _ON_BOOLEANS.get(op, op)
    if PRIMITIVES[op].predicate:
        return Scalar(_compare(op, scalars, common), Type(BOOL, common.weak))
    if op == "pow" and common == INDEX and _is_negative(scalars[1]._expr):
        common = Type(FLOAT32, weak=True)  # as in Python, 2 ** -1 is a half
    common = operand_type(op, common)
    args = [_fitted(x, common) for x in scalars]
    if op in ("floordiv", "mod") and common == INDEX and _is_positive_size(args[1]):
        op = "index_div" if op == "floordiv" else "index_mod"
    return wrap(build.apply(op, *args), common)


def _is_negative(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.value < 0


def _is_positive_size(expr: Expr) -> bool:
    symbolic = expr.is_size and not isinstance(expr, Const)
    return symbolic and current().guards.decide(index.at_least(expr, 1))


def _fitted(x: Scalar, target: Type) -> Expr:
    if x._type.weak and isinstance(x._expr, Const) and is_integer(target.dtype):
        low, high = limits(target.dtype)
        if not low <= x._expr.value <= high:
            raise _DoesNotFit(f"the integer {x._expr.value} does not fit in {target.dtype}")
    elif x._type == INDEX and x._expr.is_size and is_integer(target.dtype):
        # A symbolic size is refused where the integer that it stands for would be.
        guards, (low, high) = current().guards, map(int, limits(target.dtype))
        gaps = ((x._expr, const(low)), (const(high), x._expr)) if high < 1 << 16 else ()
        if not all(guards.decide(index.at_least(*gap)) for gap in gaps):
            size = guards.present[x._expr]
            raise _DoesNotFit(f"the integer {size} does not fit in {target.dtype}")
    return x._to(target)


def _compare(op: str, scalars: list[Scalar], common: Type) -> Expr:
    dtypes = [x._expr.dtype for x in scalars]
    if UINT64 not in dtypes or any(map(is_float, dtypes)):
        return compared(op, *_comparable(scalars, common))
    result = build.apply(op, *(build.cast(x._expr, UINT64) for x in scalars))
    for signed in (x._expr for x in scalars if limits(x._expr.dtype)[0] < 0):  # no type holds both
        if_negative = build.apply(op, *(const(-(x._expr is signed)) for x in scalars))
        negative = build.apply("lt", signed, const(0, signed.dtype))
        result = build.apply("where", negative, if_negative, result)
    return result


def _comparable(scalars: list[Scalar], common: Type) -> list[Expr]:
    if is_half(common.dtype):
        return [build.cast(x._stored(common.dtype), FLOAT32) for x in scalars]
    if common.weak and not all(x._expr.is_size for x in scalars):
        return [x._to(Type(common.dtype)) for x in scalars]
    try:
        if all(not x._type.weak or isinstance(x._expr, Const) for x in scalars):
            return [_fitted(x, common) for x in scalars]
    except JitnetError:
        pass  # an integer outside the tensor's type still compares, and so does an index
    return [x._to(Type(INT64) if is_integer(common.dtype) else common) for x in scalars]


def convert(x: Any, dtype: DTypeLike) -> Scalar:
    """`x` as the type `dtype`."""
    return Scalar(as_scalar(x)._stored(as_dtype(dtype)))


def reinterpret(x: Any, dtype: DTypeLike) -> Scalar:
    """The bits of `x` as the type `dtype`."""
    bits, target = as_scalar(x)._stored(), as_dtype(dtype)
    if bit_width(bits.dtype) != bit_width(target) or BOOL in (bits.dtype, target):
        raise DTypeError(f"cannot read the bits of {bits.dtype} as {target}")
    return Scalar(build.apply("bitcast", bits, dtype=target))
