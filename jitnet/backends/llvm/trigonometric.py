"""Trigonometric functions and their inverses, in float32 and float64."""

from __future__ import annotations

import functools
import math

from jitnet.backends.llvm.arithmetic import absolute, cast
from jitnet.backends.llvm.coefficients import FORMATS, HALF_PI, SHORT_HALF_PI
from jitnet.backends.llvm.exponential import polynomial
from jitnet.backends.llvm.vectors import Vector

REDUCTION_LIMIT = 2.0**30
"""The largest argument that `sin`, `cos` and `tan` reduce accurately."""


def _odd(r: Vector, fit: tuple[float, ...]) -> Vector:
    """`r + r**3 * polynomial(r**2)`."""
    return (polynomial(r * r, fit) * (r * r)).fma(r, r)


def _reduced(x: Vector) -> tuple[Vector, Vector, Vector]:
    """`sin(r)`, `cos(r)` and the low bits of `n`, where `x` is `r + n * pi / 2` (Cody-Waite)."""
    form, wide = FORMATS[x.dtype], cast(x, "f64")
    shifted = wide.fma(2 / math.pi, 1.5 * 2**52)
    n = shifted - 1.5 * 2**52
    parts = SHORT_HALF_PI if x.lacks("fma") else HALF_PI
    needed = parts[:-1] if x.dtype == "f32" else parts
    r = cast(functools.reduce(lambda rest, part: n.fma(-part, rest), needed, wide), x.dtype)
    quadrant = cast(shifted.bitcast("i64"), form.integer)
    return _odd(r, form.sin), polynomial(r * r, form.cos), quadrant


def _in_quadrant(sine: Vector, cosine: Vector, quadrant: Vector) -> Vector:
    value = (quadrant & 1).compare("==", 0).select(sine, cosine)
    return (quadrant & 2).compare("==", 0).select(value, -value)


def sin(x: Vector) -> Vector:
    return x.compare("==", 0.0).select(x, _in_quadrant(*_reduced(x)))


def cos(x: Vector) -> Vector:
    sine, cosine, quadrant = _reduced(x)
    return _in_quadrant(sine, cosine, quadrant + 1)


def tan(x: Vector) -> Vector:
    sine, cosine, quadrant = _reduced(x)
    even = (quadrant & 1).compare("==", 0)
    return x.compare("==", 0.0).select(x, even.select(sine, -cosine) / even.select(cosine, sine))


def atan2(y: Vector, x: Vector) -> Vector:
    """The angle in the first octant, reflected into the others."""
    form, rise, run = FORMATS[x.dtype], absolute(y), absolute(x)
    steep = rise > run
    ratio = steep.select(run, rise) / steep.select(rise, run)
    diagonal = rise.compare("==", 0.0).select(0.0, x.lift(1.0))  # for 0 / 0 and inf / inf
    angle = _odd(rise.compare("==", run).select(diagonal, ratio), form.atan)
    angle = steep.select(x.lift(math.pi / 2) - angle, angle)
    angle = (x.bitcast(form.integer) < 0).select(x.lift(math.pi) - angle, angle)
    return angle.intrinsic("copysign", y)


def atan(x: Vector) -> Vector:
    return atan2(x, x.lift(1.0))


def _other_leg(x: Vector) -> Vector:
    """`sqrt(1 - x**2)`, without cancellation."""
    square = (x.lift(1.0) - x) * (x + 1.0) if x.lacks("fma") else x.fma(-x, 1.0)
    return square.intrinsic("sqrt")


def asin(x: Vector) -> Vector:
    return atan2(x, _other_leg(x))


def acos(x: Vector) -> Vector:
    return atan2(_other_leg(x), x)
