"""float16 conversions in integer and float32 vector arithmetic, for x86 without F16C."""

from __future__ import annotations

from jitnet.backends.llvm.vectors import Vector

_SHIFT = 23 - 10  # between the two mantissa widths
_REBIAS = 127 - 15 << 23
_INFINITY, _NAN, _LEAST_NORMAL = 0x7C00, 0x7E00, 0x0400


def decoded(x: Vector) -> Vector:
    """Converts float16 to float32. No operand is a float32 subnormal, which would be slow."""
    raw = x.instruction("zext", "i32")
    magnitude = raw & 0x7FFF
    normal = (magnitude << _SHIFT) + _REBIAS
    subnormal = (magnitude.instruction("sitofp", "f32") * 2.0**-24).bitcast("i32")
    finite = (magnitude < _LEAST_NORMAL).select(subnormal, normal)
    unsigned = (magnitude >= _INFINITY).select(normal + _REBIAS, finite)
    return (unsigned | (raw ^ magnitude) << 16).bitcast("f32")


def encoded(x: Vector) -> Vector:
    """Converts float32 to float16, rounding to nearest with ties to even."""
    size = x.intrinsic("fabs")
    magnitude = size.bitcast("i32")
    below_half = (1 << _SHIFT - 1) - 1
    normal = magnitude - _REBIAS + below_half + (magnitude >> _SHIFT & 1) >> _SHIFT
    # From 0.5 on, float32 is spaced as float16's subnormals are, so the addition does the rounding.
    subnormal = (size + 0.5).bitcast("i32") - size.lift(0.5).bitcast("i32")
    finite = (size < 2.0**-14).select(subnormal, normal)
    special = x.compare("!=", x).select(_NAN, finite.lift(_INFINITY))
    unsigned = (size < 2.0**16).select(finite, special)
    return (unsigned | x.bitcast("i32") >> 16 & 0x8000).instruction("trunc", "f16")
