"""Lowers the primitives of `compiler.ir.primitives` to vector instructions. None can trap."""

from __future__ import annotations

import operator
from collections.abc import Callable

from llvmlite import ir

from jitnet.backends.llvm import float16
from jitnet.backends.llvm.vectors import (
    BFLOAT,
    FLOAT16_TYPES,
    Vector,
    bits,
    comparison,
    from_words,
    library,
    words,
)


def _extremum(symbol: str, name: str) -> Callable[[Vector, Vector], Vector]:
    def pick(left: Vector, right: Vector) -> Vector:
        if left.on_gpu and left.dtype == "f32":  # its instruction propagates NaN
            return left.intrinsic(name, right)
        if right.is_constant:
            left, right = right, left
        chosen = left.compare(symbol, right).select(left, right)  # one instruction; NaN picks right
        if left.is_constant or not left.is_float:
            return chosen
        return left.compare("!=", left).select(left, chosen)

    return pick


minimum, maximum = _extremum("<", "minimum"), _extremum(">", "maximum")


def absolute(x: Vector) -> Vector:
    if x.is_float:
        return x.intrinsic("fabs")
    return (x < 0).select(-x, x) if x.is_signed else x


def _truncating(left: Vector, right: Vector) -> tuple[Vector, Vector]:
    """Quotient and remainder as in C. Dividing by zero gives zeros, and by -1 wraps."""
    builder, zero = left.builder, right.compare("==", 0)
    negates = right.compare("==", -1) if left.is_signed else zero
    safe = (zero | negates).select(1, right).value
    divide, rem = (builder.sdiv, builder.srem) if left.is_signed else (builder.udiv, builder.urem)
    quotient = zero.select(0, negates.select(-left, left.like(divide(left.value, safe))))
    return quotient, left.like(rem(left.value, safe))


def _fmod(left: Vector, right: Vector) -> Vector:
    return library("fmod", left, right) if left.is_float else _truncating(left, right)[1]


def _overshoots(remainder: Vector, right: Vector) -> Vector:
    """Whether the truncated quotient is one more than the floored one."""
    return remainder.compare("!=", 0) & ((remainder < 0) ^ (right < 0))


def _mod(left: Vector, right: Vector) -> Vector:
    remainder = _fmod(left, right)
    result = _overshoots(remainder, right).select(remainder + right, remainder)
    return result.intrinsic("copysign", right) if left.is_float else result


def _floordiv(left: Vector, right: Vector) -> Vector:
    if not left.is_float:
        quotient, remainder = _truncating(left, right)
        return _overshoots(remainder, right).select(quotient - 1, quotient)
    remainder, ratio = _fmod(left, right), left / right
    exact = (left - remainder) / right
    exact = _overshoots(remainder, right).select(exact - 1, exact).intrinsic("roundeven")
    exact = exact.compare("==", 0).select(exact.intrinsic("copysign", ratio), exact)
    return right.compare("==", 0).select(ratio, exact)


def integer_power(base: Vector, exponent: Vector) -> Vector:
    """`base**exponent` for integers, by repeated squaring."""
    builder, before, negative = base.builder, base.builder.block, exponent < 0
    starts = base.lift(1), base, negative.select(exponent & 1, exponent)
    builder.branch(loop := builder.append_basic_block("square"))
    builder.position_at_end(loop)
    result, square, left = [base.like(builder.phi(base.value.type)) for _ in starts]
    nexts = (left & 1).compare("!=", 0).select(result * square, result), square * square, left >> 1
    for state, start, update in zip((result, square, left), starts, nexts, strict=True):
        state.value.add_incoming(start.value, before)
        state.value.add_incoming(update.value, loop)
    done = builder.append_basic_block("squared")
    builder.cbranch(nexts[2].compare("!=", 0).any(), loop, done)
    builder.position_at_end(done)
    return (negative & absolute(base).compare("!=", 1)).select(0, nexts[0])


def _shift(op: Callable[[Vector, Vector], Vector]) -> Callable[[Vector, Vector], Vector]:
    def shifted(x: Vector, count: Vector) -> Vector:
        width = bits(x.dtype)
        within = count.like(count.value, f"u{width}") < width
        beyond = x >> width - 1 if x.is_signed and op is operator.rshift else 0
        return within.select(op(x, count & width - 1), beyond)

    return shifted


def cast(x: Vector, dtype: str) -> Vector:
    """Converts `x` to `dtype`. float16 and bfloat16 convert only to and from float32."""
    if x.dtype == dtype:
        return x
    if x.dtype in FLOAT16_TYPES:
        return _from_16_bits(x)
    if dtype in FLOAT16_TYPES:
        return _to_16_bits(cast(x, "f32"), dtype)
    if dtype == "b8":
        return x.compare("!=", 0)
    wider = bits(dtype) > bits(x.dtype) or x.dtype == "b8"
    if dtype[0] == "f":
        if x.is_float:
            return x.instruction("fpext" if wider else "fptrunc", dtype)
        return x.instruction("sitofp" if x.is_signed else "uitofp", dtype)
    if x.is_float:
        return cast(_saturated(x, dtype if bits(dtype) >= 32 else "i32"), dtype)
    return x.instruction(("sext" if x.is_signed else "zext") if wider else "trunc", dtype)


def _saturated(x: Vector, dtype: str) -> Vector:
    signed = dtype[0] == "i"
    end = 2 ** (bits(dtype) - signed)
    low = -end if signed else 0
    inside = ((x > float(low)) & (x < float(end))).select(x, 0.0)
    integer = inside.instruction("fptosi" if signed else "fptoui", dtype)
    return (x >= float(end)).select(end - 1, (x <= float(low)).select(low, integer))


def clipped_to_i32(x: Vector) -> Vector:
    """`cast` for a float that is in range, or else NaN."""
    return x.compare("==", x).select(x.instruction("fptosi", "i32"), 0)


def float16_type(x: Vector, dtype: str = "f16") -> ir.Type:
    """LLVM's type for as many 16-bit floats as `x` has lanes."""
    element = ir.HalfType() if dtype == "f16" else BFLOAT
    return element if x.lanes == 1 else ir.VectorType(element, x.lanes)


def _from_bfloat16(x: Vector) -> Vector:
    if not x.on_gpu or x.lanes % 2:
        return (x.instruction("zext", "u32") << 16).bitcast("f32")
    # A GPU's register holds a pair, and one instruction widens either half.
    return from_words([y for pair in words(x) for y in (pair << 16, pair & -1 << 16)], "f32")


def _from_16_bits(x: Vector) -> Vector:
    if x.dtype == "bf16":
        return _from_bfloat16(x)
    if x.lacks("f16c"):
        return float16.decoded(x)
    return x.like(x.builder.bitcast(x.value, float16_type(x))).instruction("fpext", "f32")


def _to_16_bits(x: Vector, dtype: str) -> Vector:
    if dtype == "f16" and x.lacks("f16c"):
        return float16.encoded(x)
    if dtype == "f16" or x.on_gpu:
        return x.like(x.builder.fptrunc(x.value, float16_type(x, dtype))).bitcast(dtype)
    raw = x.bitcast("u32")
    rounded = (raw + 0x7FFF + (raw >> 16 & 1)) >> 16  # to nearest, ties to even
    return x.compare("!=", x).select(0x7FC0, rounded).instruction("trunc", dtype)


def _fused(left: Vector, right: Vector, addend: Vector) -> Vector:
    """`jl.fma`, with no rounding of `left * right`. Without FMA, float64 calls the C library."""
    if left.dtype == "f32" and left.lacks("fma"):
        return cast(cast(left, "f64") * cast(right, "f64") + cast(addend, "f64"), "f32")
    return left.intrinsic("fma", right, addend) if left.is_float else left * right + addend


def _intrinsic(name: str) -> Callable[..., Vector]:
    return lambda x, *others: x.intrinsic(name, *others)


def _in_32_bits(name: str) -> Callable[[Vector, Vector], Vector]:
    def apply(left: Vector, right: Vector) -> Vector:
        result = getattr(left.builder, name)(cast(left, "u32").value, cast(right, "u32").value)
        return cast(left.like(result, "u32"), left.dtype)

    return apply


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "minimum": minimum,
    "maximum": maximum,
    "absolute": absolute,
    "fma": _fused,
    "muladd": Vector.fma,
    "where": Vector.select,
    "floordiv": _floordiv,
    "mod": _mod,
    "truncdiv": lambda left, right: _truncating(left, right)[0],
    "fmod": _fmod,
    "shl": _shift(operator.lshift),
    "shr": _shift(operator.rshift),
    "rint": _intrinsic("roundeven"),
    **{name: _intrinsic(name) for name in ("floor", "ceil", "trunc", "sqrt", "copysign")},
    # These need a non-negative dividend and a positive divisor.
    "udiv": lambda left, right: left.like(left.builder.udiv(left.value, right.value)),
    "urem": lambda left, right: left.like(left.builder.urem(left.value, right.value)),
    "udiv32": _in_32_bits("udiv"),
    "urem32": _in_32_bits("urem"),
}

_OVERLOADED = "add", "sub", "mul", "truediv", "and_", "or_", "xor", "neg", "invert"
_COMPARISONS = {"lt": "<", "le": "<=", "ge": ">=", "eq": "==", "ne": "!="}
OPERATORS: dict[Callable[..., object], Callable[..., Vector]] = {
    **{getattr(operator, name): getattr(operator, name) for name in _OVERLOADED},
    **{getattr(operator, name): comparison(symbol) for name, symbol in _COMPARISONS.items()},
}
