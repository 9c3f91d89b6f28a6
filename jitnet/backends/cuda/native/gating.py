"""The short forms of gates, from the hardware's power of two. Each is within 1e-6 of the truth."""

from __future__ import annotations

import math

from jitnet.backends.cuda.native.instructions import rough_exp2
from jitnet.backends.native import tiles
from jitnet.backends.native.arithmetic import absolute
from jitnet.backends.native.transcendental import polynomial, rough_reciprocal
from jitnet.backends.native.vectors import Vector

_LOG2_E = 1 / math.log(2)
# log2(erfc(x)) / x, fitted for the least absolute error of erfc. It falls without end.
_ERFC = (-1.627889, -0.91850936, -0.14866562, 0.029590039, -0.0029441568)


def exp_gate(x: Vector) -> Vector:
    """`1 / (1 + exp(x))`."""
    return rough_reciprocal(rough_exp2(x * _LOG2_E) + 1.0)


def tanh_gate(x: Vector) -> Vector:
    """`1 + tanh(x)`."""
    return rough_reciprocal(rough_exp2(x * (-2 * _LOG2_E)).fma(0.5, 0.5))


def erf_gate(x: Vector) -> Vector:
    """`1 + erf(x)`."""
    size = absolute(x)
    tail = rough_exp2(polynomial(size, _ERFC) * size)
    return (x < 0.0).select(tail, x.lift(2.0) - tail)


for _gate in exp_gate, tanh_gate, erf_gate:
    tiles.elementwise(_gate.__name__, _gate)
