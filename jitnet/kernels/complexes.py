"""Complex construction and accessors, and the rules that extend real ops to complex operands.

A linear op, such as any data movement, runs once on each part. Other ops have a formula.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jitnet.lang as jl
from jitnet.errors import DTypeError
from jitnet.kernels.utils.annotations import parameter_types
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Complex, Operand, Value

Function: TypeAlias = Callable[..., Any]
Rule: TypeAlias = Callable[[Function, inspect.BoundArguments], Any]
"""Maps a real op and its bound complex arguments to the complex result."""


def _make_complex(real: Any, imag: Any) -> Complex:
    """Broadcast the two parts to one shape, and promote them to one dtype of at least float32."""
    dtype = widened(jl.as_value(jl.where(True, real, imag))).dtype
    return Complex(0, 1).map(lambda k: jl.elementwise(lambda *z: jl.cast(z[k], dtype), real, imag))


@jl.define
def complex(real: Operand, imag: Operand) -> Complex:
    """`real + imag * 1j`. The parts broadcast, and give complex128 if one of them is float64."""
    return _make_complex(real, imag)


@jl.define
def real(x: Value | Complex) -> Value:
    """The real part."""
    return x.real if isinstance(x, Complex) else x


@jl.define
def imag(x: Value | Complex) -> Value:
    """The imaginary part; zeros for a real tensor."""
    return x.imag if isinstance(x, Complex) else jl.compute(x.shape, lambda *_: 0, x.dtype)


@jl.define
def conj(x: Value | Complex) -> Value | Complex:
    """The complex conjugate."""
    return x.conj() if isinstance(x, Complex) else x


@jl.define
def angle(x: Value | Complex) -> Value:
    """The angle from the positive real axis, in radians. At zero its gradient is zero."""
    y, along = imag(x), real(x)
    undefined = (y == 0) & (along == 0)
    return jl.where(undefined, jl.stop_gradient(jl.atan2(y, along)), jl.atan2(y, along))


def extended(op: Function) -> Function:
    """Wrap the real op `op` so that it also accepts complex operands or a complex `dtype`."""
    types = parameter_types(op)
    if Value | Complex in types.values():
        return op

    @functools.wraps(op)
    def on_any(*args: Any, **keywords: Any) -> Any:
        is_complex = _holds_complex([*args, *keywords.values()])
        if not is_complex and "dtype" in types:
            dtype = inspect.signature(op).bind(*args, **keywords).arguments.get("dtype")
            is_complex = bool(jl.part_type(dtype))
        if not is_complex:
            return op(*args, **keywords)
        if op.__name__ not in RULES:
            raise DTypeError(f"{op.__name__} does not take complex numbers; use .real and .imag")
        result = RULES[op.__name__](op, inspect.signature(op).bind(*args, **keywords))
        return _make_complex(result.real, result.imag) if isinstance(result, Complex) else result

    return on_any


def _holds_complex(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return any(map(_holds_complex, x))
    return isinstance(x, Complex | builtins.complex)


def _parts(x: Any) -> tuple[Any, Any]:
    """The real and imaginary parts of an operand, or of each operand in a list."""
    if isinstance(x, list | tuple):
        return [_parts(item)[0] for item in x], [_parts(item)[1] for item in x]
    z = _make_complex(x, 0) if isinstance(x, Value) else Complex.of(x)
    return z.real, z.imag


def _use_part_dtype(op: Function, call: inspect.BoundArguments) -> None:
    """Replace the call's complex `dtype` argument by the dtype of its parts."""
    if (dtype := call.arguments.get("dtype")) is not None:
        if jl.part_type(dtype) is None:
            raise DTypeError(f"{op.__name__} to {jl.as_dtype(dtype)} would drop imaginary parts")
        call.arguments["dtype"] = jl.part_type(dtype)


def _linear_in(*names: str) -> Rule:
    def rule(op: Function, call: inspect.BoundArguments) -> Any:
        if call.arguments.get("combine") in ("mul", "max", "min"):
            raise DTypeError(f"complex numbers cannot be combined by {call.arguments['combine']!r}")
        _use_part_dtype(op, call)
        given = {name: call.arguments.get(name) for name in names}
        split = {name: _parts(x) for name, x in given.items() if x is not None}

        def on_part(k: int) -> Any:
            call.arguments.update({name: parts[k] for name, parts in split.items()})
            return op(*call.args, **call.kwargs)

        first, second = on_part(0), on_part(1)
        return list(map(Complex, first, second)) if type(first) is list else Complex(first, second)

    return rule


def _real_valued(op: Function, call: inspect.BoundArguments) -> Complex:
    _use_part_dtype(op, call)
    return Complex.of(op(*call.args, **call.kwargs))


def _multilinear(op: Function, call: inspect.BoundArguments) -> Complex:
    """Expand over the parts of all operands. Each imaginary part multiplies its term by i."""

    def term(chosen: Sequence[tuple[Any, int]]) -> Complex:
        z = Complex.of(op(*(part for part, _ in chosen)))
        for _ in range(sum(is_imag for _, is_imag in chosen)):
            z = Complex(-z.imag, z.real)
        return z

    splits = ([(x.real, 0), (x.imag, 1)] if isinstance(x, Complex) else [(x, 0)] for x in call.args)
    return functools.reduce(operator.add, map(term, itertools.product(*splits)))


def _formula(function: Function) -> Rule:
    def rule(op: Function, call: inspect.BoundArguments) -> Any:
        call.apply_defaults()
        return function(*(Complex.of(x) if _holds_complex(x) else x for x in call.args))

    return rule


def _is_finite(z: Complex) -> Any:
    return jl.isfinite(z.real) & jl.isfinite(z.imag)


def _is_close(a: Any, b: Any, rtol: float, atol: float) -> Any:
    a, b = Complex.of(a), Complex.of(b)
    return (a == b) | (_is_finite(b) & (abs(a - b) <= atol + rtol * abs(b)))


_FORMULAS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "neg", "eq", "ne")},
    "div": operator.truediv,
    "abs": abs,
    "square": lambda z: z * z,
    "reciprocal": lambda z: 1 / z,
    "sqrt": Complex.sqrt,
    "exp": Complex.exp,
    "log": Complex.log,
    "isnan": lambda z: jl.isnan(z.real) | jl.isnan(z.imag),
    "isinf": lambda z: jl.isinf(z.real) | jl.isinf(z.imag),
    "isfinite": _is_finite,
    "isclose": _is_close,
}
_LINEAR = """
    astype broadcast_to compress concatenate cumsum diag diagonal diff flip full full_like gather
    gather_nd grid_coordinates linspace mean moveaxis pad repeat reshape roll round scatter
    scatter_nd segment_sum split stack sum swapaxes take take_along_axis take_moved tile transpose
    tril triu unstack window
"""
_LINEAR_OPERANDS = "x arrays updates fill_value constant_values start stop prepend append"

RULES: dict[str, Rule] = {
    **{name: _formula(function) for name, function in _FORMULAS.items()},
    **dict.fromkeys(_LINEAR.split(), _linear_in(*_LINEAR_OPERANDS.split())),
    "where": _linear_in("b", "c"),
    "eye": _real_valued,
    "progression": _real_valued,
    "matmul": _multilinear,
    "einsum": _multilinear,
    "tensordot": _multilinear,
}
"""The rule of each op that accepts complex operands, by op name."""
