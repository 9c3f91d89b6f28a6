"""`tanh` and `erf`: odd functions that saturate at one, in float32 and float64."""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.backends.llvm.arithmetic import absolute, cast, minimum
from jitnet.backends.llvm.coefficients import ERF, ERF_RATIO, LOG_ERFC, TANH_RATIO
from jitnet.backends.llvm.exponential import exp, expm1, polynomial
from jitnet.backends.llvm.vectors import Vector, build_vector, call


def approximate_reciprocal(x: Vector) -> Vector:
    """The GPU's `rcp.approx.ftz`, which is accurate to 1 ULP and flushes subnormals."""
    lanes = (x.extract([lane]).value for lane in range(x.lanes))
    name = "llvm.nvvm.rcp.approx.ftz.f"
    return build_vector([x.like(call(x.builder, name, lane.type, lane)) for lane in lanes])


def _rational(x: Vector, fit: Sequence[Sequence[float]], limit: float) -> Vector:
    """In float32: a rational approximation up to `limit`, and one beyond it."""
    if x.on_gpu:  # where an exact division costs as much as all the rest
        size = minimum(absolute(x), x.lift(limit))
        above, below = (polynomial(size * size, coefficients) for coefficients in fit)
        ratio = size * above * approximate_reciprocal(below)
    else:
        size = absolute(x)
        wide = cast(size, "f64") if x.lacks("fma") else size  # to keep the same error bound
        square = wide * wide
        ratio = cast(wide * polynomial(square, fit[0]) / polynomial(square, fit[1]), "f32")
    bounded = minimum(ratio, x.lift(1.0))
    return (size >= limit).select(1.0, bounded).intrinsic("copysign", x)


def tanh(x: Vector) -> Vector:
    if x.dtype == "f32":
        return _rational(x, TANH_RATIO, 9.0)
    grown = expm1(minimum(absolute(x), x.lift(20.0)) * 2.0)
    return (grown / (grown + 2.0)).intrinsic("copysign", x)


def erf(x: Vector) -> Vector:
    if x.dtype == "f32":
        return _rational(x, ERF_RATIO, 3.92)
    size = minimum(absolute(x), x.lift(6.0))
    near = size.fma(polynomial(size * size, ERF), size)
    far = x.lift(1.0) - exp(polynomial(size - 1.0, LOG_ERFC))
    return (size < 1.0).select(near, far).intrinsic("copysign", x)
