"""Exponentials, logarithms and powers in float32 and float64, by range reduction and polynomials.

`pow` and `log10` work in extended precision, which is float64 for float32 and double-double for
float64. So a result that is representable, such as `10**15` or `log10(1000)`, is exact.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from jitnet.backends.llvm import coefficients
from jitnet.backends.llvm.arithmetic import absolute, cast, maximum, minimum
from jitnet.backends.llvm.coefficients import FORMATS
from jitnet.backends.llvm.double_double import DoubleDouble, fast_two_sum
from jitnet.backends.llvm.vectors import Vector

_LN2 = math.log(2)


def polynomial(x: Vector, fit: Sequence[float]) -> Vector:
    """Evaluates a polynomial at `x` by Horner's rule. `fit` has the lowest degree first."""
    *lower, highest = fit
    return functools.reduce(lambda acc, c: acc.fma(x, c), reversed(lower), x.lift(highest))


def _clamp(x: Vector, low: float, high: float) -> Vector:
    return minimum(maximum(x, x.lift(float(low))), x.lift(float(high)))


def _nearest(x: Vector, bias: int, scale: float | None = None) -> tuple[Vector, Vector]:
    """`n`, the integer nearest to `x * scale`, and an integer whose low bits are `n + bias`."""
    form = FORMATS[x.dtype]
    shift = 1.5 * 2**form.fraction_bits + bias
    shifted = x + shift if scale is None else x.fma(scale, shift)
    return shifted - shift, shifted.bitcast(form.integer)


def _reduced(x: Vector, bias: int) -> tuple[Vector, Vector]:
    """`r` and `n + bias`, as `_nearest` gives it, where `x` is `r + n * ln(2)`."""
    (n, biased), (high, low) = _nearest(x, bias, 1 / _LN2), FORMATS[x.dtype].ln2
    return n.fma(-low, n.fma(-high, x)), biased


def _power_of_two(biased: Vector, dtype: str) -> Vector:
    """The float whose exponent field is the low bits of `biased`."""
    return (biased << FORMATS[dtype].fraction_bits).bitcast(dtype)


def _scaled(fraction: Vector, biased: Vector) -> Vector:
    """`fraction * 2**n`, where `biased` is `n` plus two biases. Two steps reach subnormals and inf.

    At the lowest `n` both scales are zero, so a masked score never takes the slow underflow path.
    """
    dtype, form = fraction.dtype, FORMATS[fraction.dtype]
    first = biased << form.fraction_bits - 1 & 2 * form.bias + 1 << form.fraction_bits
    return fraction * first.bitcast(dtype) * ((biased << form.fraction_bits) - first).bitcast(dtype)


def _small_expm1(r: Vector) -> Vector:
    """For |r| up to ln(2) / 2."""
    return (polynomial(r, FORMATS[r.dtype].exp) * r).fma(r, r)


def _exp_range(x: Vector) -> tuple[int, int]:
    """The lowest argument of `exp` that `_scaled` can take, and one at which it overflows."""
    bias = FORMATS[x.dtype].bias
    return math.ceil(-2 * bias * _LN2), math.ceil((bias + 1) * _LN2)


def exp(x: Vector) -> Vector:
    r, biased = _reduced(_clamp(x, *_exp_range(x)), 2 * FORMATS[x.dtype].bias)
    return _scaled(_small_expm1(r) + 1.0, biased)


def exp2(x: Vector) -> Vector:
    bias = FORMATS[x.dtype].bias
    clamped = _clamp(x, -2 * bias, bias + 2)
    n, biased = _nearest(clamped, 2 * bias)
    return _scaled(_small_expm1((clamped - n) * _LN2) + 1.0, biased)


def fast_exp(x: Vector) -> Vector:
    """A faster float32 `exp` for `x <= 0`, which flushes subnormal results to zero."""
    form = FORMATS["f32"]
    r, biased = _reduced(maximum(x, x.lift(-88.0)), form.bias)
    return polynomial(r, (1.0, 1.0, *form.exp)) * _power_of_two(biased, "f32")


def expm1(x: Vector) -> Vector:
    """`2**n * expm1(r) + (2**n - 1)`, computed at half scale since `2**n` may overflow."""
    r, biased = _reduced(_clamp(x, -40, _exp_range(x)[1]), FORMATS[x.dtype].bias - 1)
    half = _power_of_two(biased, x.dtype)
    return (absolute(x) < 2.0**-60).select(x, half.fma(_small_expm1(r), half - 0.5) * 2.0)


def sinh(x: Vector) -> Vector:
    """Where `exp(|x|)` is finite."""
    grown = expm1(absolute(x))
    return ((grown + grown / (grown + 1.0)) * 0.5).intrinsic("copysign", x)


def cosh(x: Vector) -> Vector:
    """Where `exp(|x|)` is finite."""
    grown = exp(absolute(x))
    return grown.fma(0.5, x.lift(0.5) / grown)


def _decomposed(x: Vector) -> tuple[Vector, Vector]:
    """`e` and `f`, where a positive `x` is `(1 + f) * 2**e`, with `1 + f` within sqrt(2) of one."""
    form = FORMATS[x.dtype]
    width, tiny = form.fraction_bits, x < 2.0 ** (1 - form.bias)
    raw = tiny.select(x * 2.0**width, x).bitcast(form.integer)
    exponent = raw - x.lift(math.sqrt(0.5)).bitcast(form.integer) >> width
    f = (raw - (exponent << width)).bitcast(x.dtype) - 1.0
    # Through int32, since only AVX-512 converts vectors of int64 on x86.
    return cast(cast(tiny.select(exponent - width, exponent), "i32"), x.dtype), f


def _in_domain(x: Vector, logarithm: Vector) -> Vector:
    """`logarithm` where `x` is positive and finite, and C's special cases elsewhere."""
    special = x.compare("==", 0.0).select(x.lift(-math.inf), (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(logarithm, special)


def _small_log1p(f: Vector) -> Vector:
    """`2 * atanh(f / (f + 2))`, for the `f` of `_decomposed`."""
    s = f / (f + 2.0)
    return s.fma((s * s).fma(polynomial(s * s, FORMATS[f.dtype].log), -f), f)


def log(x: Vector) -> Vector:
    (e, f), (high, low) = _decomposed(x), FORMATS[x.dtype].ln2
    return _in_domain(x, e.fma(high, e.fma(low, _small_log1p(f))))


def log2(x: Vector) -> Vector:
    e, f = _decomposed(x)
    return _in_domain(x, _small_log1p(f).fma(1 / _LN2, e))


def log1p(x: Vector) -> Vector:
    rounded, matters = x + 1.0, x < 2.0 ** (FORMATS[x.dtype].fraction_bits + 1)
    lost = ((rounded > 0.0) & matters).select((x - (rounded - 1.0)) / rounded, 0.0)
    return rounded.compare("==", 1.0).select(x, log(rounded) + lost)


def _wide_log2(x: Vector) -> Vector:
    """`log2` of a positive, finite float32, as a float64 with 37 correct bits."""
    e, f = (cast(part, "f64") for part in _decomposed(x))
    s = f / (f + 2.0)
    return s.fma(polynomial(s * s, [c / _LN2 for c in coefficients.WIDE_LOG]), e)


def _double_double_log(x: Vector) -> DoubleDouble:
    """`log` of a positive, finite float64, with about 64 correct bits."""
    e, f = _decomposed(x)
    divisor = fast_two_sum(x.lift(2.0), f)
    reciprocal = x.lift(1.0) / divisor.high
    back = divisor.times(quotient := f * reciprocal)
    s = DoubleDouble(quotient, (f - back.high - back.low) * reciprocal)
    square = s.times(s.high, s.low)
    tail = square.high * polynomial(square.high, coefficients.LOG_TAIL)
    series = fast_two_sum(x.lift(coefficients.TWO_THIRDS[0]), tail).plus(coefficients.TWO_THIRDS[1])
    cubic = square.times(s.high, s.low).times(series.high, series.low)
    small = fast_two_sum(s.high * 2.0, cubic.high).plus(s.low.fma(2.0, cubic.low))
    high, low = FORMATS["f64"].ln2
    return fast_two_sum(e * high, small.high).plus(e.fma(low, small.low))


def log10(x: Vector) -> Vector:
    if x.dtype == "f32":
        return _in_domain(x, cast(_wide_log2(x) * math.log10(2), "f32"))
    result = _double_double_log(x).times(*coefficients.LOG10_E)
    return _in_domain(x, result.high + result.low)


def _float32_power(size: Vector, y: Vector) -> Vector:
    is_regular = (size > 0.0) & (size < math.inf)
    logarithm = is_regular.select(_wide_log2(size), cast(_in_domain(size, size), "f64"))
    product = _clamp(logarithm * cast(y, "f64"), -200, 200)
    n, biased = _nearest(product, FORMATS["f64"].bias)
    fraction = polynomial(product - n, coefficients.WIDE_EXP2)
    return cast(fraction * _power_of_two(biased, "f64"), "f32")


def _float64_power(size: Vector, y: Vector) -> Vector:
    form, logarithm = FORMATS["f64"], _double_double_log(size)
    product = DoubleDouble(_in_domain(size, logarithm.high), logarithm.low).times(y)
    clamped = _clamp(product.high, *_exp_range(y))
    low = clamped.compare("==", product.high).select(product.low, 0.0)
    n, biased = _nearest(clamped, 2 * form.bias, 1 / _LN2)
    r = fast_two_sum(n.fma(-form.ln2[0], clamped), n.fma(-form.ln2[1], low))
    linear = fast_two_sum(y.lift(1.0), r.high)
    rest = (r.high * r.high).fma(polynomial(r.high, form.exp), r.low.fma(linear.high, linear.low))
    return _scaled(linear.high + rest, biased)


def _is_whole(x: Vector) -> Vector:
    return x.intrinsic("trunc").compare("==", x)


def power(x: Vector, y: Vector) -> Vector:
    """`exp(y * log(|x|))`, with the sign and the special cases of C's `pow`."""
    size = absolute(x)
    result = (_float32_power if x.dtype == "f32" else _float64_power)(size, y)
    result = (size.compare("==", 1.0) | y.compare("==", 0.0)).select(1.0, result)
    result = (_is_whole(y) & ~_is_whole(y * 0.5)).select(result.intrinsic("copysign", x), result)
    return ((x < 0.0) & (x > -math.inf) & ~_is_whole(y)).select(math.nan, result)
