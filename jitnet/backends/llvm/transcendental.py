"""Transcendental functions: vectorized polynomial approximations in float32, and libm otherwise.

The coefficients are minimax fits of the relative error, lowest degree first. The tests bound each
function's error in ULPs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from jitnet.backends.llvm.arithmetic import absolute, cast, maximum, minimum
from jitnet.backends.llvm.vectors import Vector, build_vector, call, if_else, library

_EXP = (0.5, 0.16666526, 0.04166691, 0.008368322, 0.001390568)  # (exp(r) - 1 - r) / r**2
_LOG = (0.66666687, 0.39988703, 0.29583064)  # (2 * atanh(s) - 2 * s) / s**3, in s**2
_SIN = (-0.16666664, 0.008332744, -0.00019587258)  # (sin(r) - r) / r**3, in r**2
_COS = (1.0, -0.5, 0.04166665, -0.0013887578, 2.4462668e-05)  # in r**2
_TANH = (
    (1.0, 0.13381025, 0.0034955873, 2.060907e-05, 1.3354646e-08),
    (1.0, 0.46714342, 0.025876978, 0.00032856336, 7.7765515e-07),
)
_ERF = (
    (1.1283791, 0.19040725, 0.052748833, 0.0037656524, 0.00028488383, 2.0500852e-06),
    (1.0, 0.50207675, 0.11410944, 0.014969287, 0.0011625447, 3.809175e-05),
)
_LN2 = math.log(2)
_LN2_HIGH = 0.693359375  # has few bits, so that its multiples are exact
_HALF_PI = (math.pi / 2, 6.123233995736766e-17)  # as a sum, for Cody-Waite reduction
_SHORT_HALF_PI = (1.570796251296997, 7.549789415861596e-08, 5.390302858158119e-15)
"""The same without FMA: 23 bits in each leading term, so that 2**30 times it is exact."""
_BIASED = 1.5 * 2**23 + 254  # adding it leaves an integer and two exponent biases in the low bits


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Evaluates a polynomial at `x` by Horner's rule."""
    *lower, highest = coefficients
    return functools.reduce(lambda acc, c: acc.fma(x, c), reversed(lower), x.lift(highest))


def _small_expm1(r: Vector) -> Vector:
    """For |r| up to ln(2) / 2."""
    return (polynomial(r, _EXP) * r).fma(r, r)


def _scaled(fraction: Vector, biased: Vector) -> Vector:
    """`fraction * 2**n`, where `biased` is `n + _BIASED`. Two steps reach subnormals and inf.

    At the lowest `n` both scales are zero, so a masked score never takes the slow underflow path.
    """
    both = biased.bitcast("i32")
    first = both << 22 & 0x7F800000
    return fraction * first.bitcast("f32") * ((both << 23) - first).bitcast("f32")


def _exp(x: Vector) -> Vector:
    clamped = minimum(maximum(x, x.lift(-176.0)), x.lift(89.0))
    biased = clamped.fma(1 / _LN2, _BIASED)
    n = biased - _BIASED
    r = n.fma(_LN2_HIGH - _LN2, n.fma(-_LN2_HIGH, clamped))
    return _scaled(_small_expm1(r) + 1.0, biased)


def _exp2(x: Vector) -> Vector:
    clamped = minimum(maximum(x, x.lift(-254.0)), x.lift(129.0))
    biased = clamped + _BIASED
    return _scaled(_small_expm1((clamped - (biased - _BIASED)) * _LN2) + 1.0, biased)


def fast_exp(x: Vector) -> Vector:
    """A faster `exp` for `x <= 0`, which flushes subnormal results to zero."""
    clamped = maximum(x, x.lift(-88.0))
    biased = clamped.fma(1 / _LN2, _BIASED - 127)
    n = biased - (_BIASED - 127)
    r = n.fma(_LN2_HIGH - _LN2, n.fma(-_LN2_HIGH, clamped))
    return polynomial(r, (1.0, 1.0, *_EXP)) * (biased.bitcast("i32") << 23).bitcast("f32")


def _expm1(x: Vector) -> Vector:
    return (absolute(x) < _LN2 / 2).select(_small_expm1(x).intrinsic("copysign", x), _exp(x) - 1.0)


def _logarithm(x: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """`combine(e, log(m))`, where `x` is `m * 2**e` with `m` near one."""
    tiny = x < 2.0**-126
    raw = tiny.select(x * 2.0**24, x).bitcast("i32")
    exponent = raw - 0x3F3504F3 >> 23  # the bits of sqrt(1/2)
    f = (raw - (exponent << 23)).bitcast("f32") - 1.0
    s = f / (f + 2.0)
    small = s.fma((s * s).fma(polynomial(s * s, _LOG), -f), f)
    result = combine(cast(tiny.select(exponent - 24, exponent), "f32"), small)
    special = x.compare("==", 0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def _log(x: Vector) -> Vector:
    return _logarithm(x, lambda e, small: e.fma(_LN2_HIGH, e.fma(_LN2 - _LN2_HIGH, small)))


def _log1p(x: Vector) -> Vector:
    rounded = x + 1.0
    lost = ((rounded > 0.0) & (x < 2.0**24)).select((x - (rounded - 1.0)) / rounded, 0.0)
    return rounded.compare("==", 1.0).select(x, _log(rounded) + lost)


def approximate_reciprocal(x: Vector) -> Vector:
    """The GPU's `rcp.approx.ftz`, which is accurate to 1 ULP and flushes subnormals."""
    lanes = (x.extract([lane]).value for lane in range(x.lanes))
    name = "llvm.nvvm.rcp.approx.ftz.f"
    return build_vector([x.like(call(x.builder, name, lane.type, lane)) for lane in lanes])


def _clamped_ratio(x: Vector, fit: Sequence[Sequence[float]], limit: float) -> Vector:
    """`_saturating` for a GPU, where an exact division costs as much as all the rest."""
    size = minimum(absolute(x), x.lift(limit))
    above, below = (polynomial(size * size, coefficients) for coefficients in fit)
    ratio = minimum(size * above * approximate_reciprocal(below), x.lift(1.0))
    return (size >= limit).select(1.0, ratio).intrinsic("copysign", x)


def _saturating(fit: Sequence[Sequence[float]], limit: float) -> Callable[[Vector], Vector]:
    """An odd function: a rational approximation up to `limit`, and one beyond it."""

    def function(x: Vector) -> Vector:
        if x.on_gpu:
            return _clamped_ratio(x, fit, limit)
        size = absolute(x)
        wide = cast(size, "f64") if x.lacks("fma") else size  # to keep the same error bound
        square = wide * wide
        ratio = cast(wide * polynomial(square, fit[0]) / polynomial(square, fit[1]), "f32")
        return (size >= limit).select(1.0, minimum(ratio, x.lift(1.0))).intrinsic("copysign", x)

    return function


def _circular(name: str, quadrant_shift: int) -> Callable[[Vector], Vector]:
    def reduced(x: Vector) -> Vector:
        wide = cast(x, "f64")
        shifted = wide.fma(2 / math.pi, 1.5 * 2**52)
        n = shifted - 1.5 * 2**52
        parts = _SHORT_HALF_PI if x.lacks("fma") else _HALF_PI
        r = cast(functools.reduce(lambda rest, part: n.fma(-part, rest), parts, wide), "f32")
        quadrant = cast(shifted.bitcast("i64"), "i32") + quadrant_shift
        sine = (polynomial(r * r, _SIN) * (r * r)).fma(r, r)
        value = (quadrant & 1).compare("==", 0).select(sine, polynomial(r * r, _COS))
        value = (quadrant & 2).compare("==", 0).select(value, -value)
        return value if quadrant_shift else x.compare("==", 0.0).select(x, value)

    def function(x: Vector) -> Vector:
        value, huge = reduced(x), absolute(x) > 2.0**30
        exact = lambda: huge.select(library(name, x), value).value  # noqa: E731
        return x.like(if_else(x.builder, x.builder.not_(huge.any()), lambda: value.value, exact))

    return function


_IN_FLOAT32: dict[str, Callable[[Vector], Vector]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": _log,
    "log2": lambda x: _logarithm(x, lambda e, small: small.fma(1 / _LN2, e)),
    "log1p": _log1p,
    "tanh": _saturating(_TANH, 9.0),
    "erf": _saturating(_ERF, 3.92),
    "sin": _circular("sin", 0),
    "cos": _circular("cos", 1),
}
_ON_GPU = "tanh", "erf"  # for the others, libdevice uses the special function unit
_FROM_LIBRARY = (
    *("log10", "cbrt", "hypot", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh"),
    *("asinh", "acosh", "atanh", "erfc", "lgamma", "tgamma", "nextafter"),
)


def _function(name: str) -> Callable[..., Vector]:
    def apply(*args: Vector) -> Vector:
        fitted = args[0].dtype == "f32" and name in (_ON_GPU if args[0].on_gpu else _IN_FLOAT32)
        return _IN_FLOAT32[name](*args) if fitted else library(name, *args)

    return apply


FUNCTIONS = {name: _function(name) for name in (*_IN_FLOAT32, *_FROM_LIBRARY)}
