"""Lowers each transcendental function to a vectorized approximation, or else to a library call.

The library is libm on a CPU and libdevice on a GPU. The tests bound each approximation's error in
ULPs.
"""

from __future__ import annotations

from collections.abc import Callable

from jitnet.backends.llvm import exponential, sigmoidal, trigonometric
from jitnet.backends.llvm.arithmetic import absolute, integer_power
from jitnet.backends.llvm.vectors import Vector, if_else, library


def _up_to(
    name: str, function: Callable[[Vector], Vector], **limits: float
) -> Callable[..., Vector]:
    """`function`, but the library's `name` in lanes beyond the limit for their dtype."""

    def apply(x: Vector) -> Vector:
        value, huge = function(x), absolute(x) > limits[x.dtype]
        exact = lambda: huge.select(library(name, x), value).value  # noqa: E731
        return x.like(if_else(x.builder, x.builder.not_(huge.any()), lambda: value.value, exact))

    return apply


_REDUCIBLE = dict.fromkeys(("f32", "f64"), trigonometric.REDUCTION_LIMIT)
_FINITE_EXP = {"f32": 88.0, "f64": 709.0}
_VECTORIZED: dict[str, Callable[..., Vector]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "log": exponential.log,
    "log2": exponential.log2,
    "log10": exponential.log10,
    "log1p": exponential.log1p,
    "pow": exponential.power,
    "sinh": _up_to("sinh", exponential.sinh, **_FINITE_EXP),
    "cosh": _up_to("cosh", exponential.cosh, **_FINITE_EXP),
    "tanh": sigmoidal.tanh,
    "erf": sigmoidal.erf,
    "sin": _up_to("sin", trigonometric.sin, **_REDUCIBLE),
    "cos": _up_to("cos", trigonometric.cos, **_REDUCIBLE),
    "tan": _up_to("tan", trigonometric.tan, **_REDUCIBLE),
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
}
_ON_GPU = "tanh", "erf"  # in float32; for the others, libdevice uses the special function unit
_FROM_LIBRARY = "cbrt", "hypot", "asinh", "acosh", "atanh", "erfc", "lgamma", "tgamma", "nextafter"


def _function(name: str) -> Callable[..., Vector]:
    def apply(*args: Vector) -> Vector:
        x = args[0]
        fitted = x.dtype == "f32" and name in _ON_GPU if x.on_gpu else name in _VECTORIZED
        return _VECTORIZED[name](*args) if fitted else library(name, *args)

    return apply


def _power(base: Vector, exponent: Vector) -> Vector:
    return (_function("pow") if base.is_float else integer_power)(base, exponent)


FUNCTIONS = {name: _function(name) for name in (*_VECTORIZED, *_FROM_LIBRARY) if name != "pow"}
FUNCTIONS["power"] = _power
