"""Fast math on the special function unit. An activation's absolute error is below 1e-6."""

from __future__ import annotations

import math

from jitnet.backends.cuda.llvm.ptx import approx_exp2, approx_log2
from jitnet.backends.llvm import tiles
from jitnet.backends.llvm.arithmetic import absolute
from jitnet.backends.llvm.exponential import polynomial
from jitnet.backends.llvm.sigmoidal import approximate_reciprocal
from jitnet.backends.llvm.vectors import Vector

_LOG2_E = 1 / math.log(2)
# A fit of log2(erfc(x)) / x that keeps erfc's tail within one float16 ulp. The last term makes it
# tend to minus infinity, so no clamp is needed.
_ERFC = (-1.6279409, -0.9179764, -0.15038127, 0.03190796, -0.004324017, 0.00031222685, -1e-5)


def exp_activation(x: Vector) -> Vector:
    """`1 / (1 + exp(x))`."""
    return approximate_reciprocal(approx_exp2(x * _LOG2_E) + 1.0)


def tanh_activation(x: Vector) -> Vector:
    """`1 + tanh(x)`."""
    return approximate_reciprocal(approx_exp2(x * (-2 * _LOG2_E)).fma(0.5, 0.5))


def erf_activation(x: Vector) -> Vector:
    """`1 + erf(x)`."""
    size = absolute(x)
    tail = approx_exp2(polynomial(size, _ERFC) * size)
    return (x < 0.0).select(tail, x.lift(2.0) - tail)


def fast_expm1(x: Vector) -> Vector:
    """`expm1(x)`, with a relative error below 1e-5."""
    series = polynomial(x, (1.0, 1 / 2, 1 / 6, 1 / 24)) * x
    return (absolute(x) < 1 / 8).select(series, approx_exp2(x * _LOG2_E) - 1.0)


def fast_log1p(x: Vector) -> Vector:
    """`log1p(x)`, with a relative error below 1e-5."""
    series = polynomial(x, (1.0, -1 / 2, 1 / 3, -1 / 4)) * x
    return (absolute(x) < 1 / 16).select(series, approx_log2(x + 1.0) * (1 / _LOG2_E))


def fast_tanh(x: Vector) -> Vector:
    """`tanh(x)`, with a relative error below 1e-5."""
    series = (x * x).fma(-1 / 3, 1.0) * x
    far = approximate_reciprocal(approx_exp2(x * (2 * _LOG2_E)) + 1.0).fma(-2.0, 1.0)
    return (absolute(x) < 1 / 16).select(series, far)


_ACTIVATIONS = exp_activation, tanh_activation, erf_activation
for _function in *_ACTIVATIONS, fast_expm1, fast_log1p, fast_tanh:
    tiles.elementwise(_function.__name__, _function)
