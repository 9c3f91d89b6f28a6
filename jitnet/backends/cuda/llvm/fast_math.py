"""Fast-math activations built on `ex2.approx`, each with an absolute error below 1e-6."""

from __future__ import annotations

import math

from jitnet.backends.cuda.llvm.ptx import approx_exp2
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


for _function in exp_activation, tanh_activation, erf_activation:
    tiles.elementwise(_function.__name__, _function)
