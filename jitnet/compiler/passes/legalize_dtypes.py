"""Type legalization: rewrites float8, float4, int4 and their kin as arithmetic on bytes.

    y[i] = f32(x[i]), x: int4    ->    y[i] = f32((x[i] + 8 & 15) - 8), x: uint8

The semantics are those of ml_dtypes: floats round to nearest even, and overflow to infinity, to NaN
if the type has no infinity, or else to its greatest value. Integers wrap.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from jitnet.compiler.ir.dtypes import (
    FLOAT32,
    INT32,
    UINT8,
    DType,
    SubByteFormat,
    arithmetic_type,
    sub_byte_format,
)
from jitnet.compiler.ir.expr import Apply, Const, Expr, Load, Source, const, walk
from jitnet.compiler.ir.kernel import Buffer, Kernel, Steps, map_kernels
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite

Term: TypeAlias = Expr | float

_FRACTION, _BIAS = 23, 127  # of float32
_HALF = 1 << _FRACTION - 1


def legalize_dtypes(steps: Steps) -> Steps:
    """Replaces each 8-bit or sub-byte type in the flat kernels by uint8."""
    return map_kernels(_legalized, steps)


def _legalized(kernel: Kernel) -> Kernel:
    if not any(sub_byte_format(expr.dtype) for expr in walk(kernel.roots)):
        return kernel
    kernel = kernel.with_roots(rewrite(kernel.roots, _lowered))
    stores = (replace(store, target=_byte_buffer(store.target)) for store in kernel.stores)
    return replace(kernel, stores=tuple(stores))


def _storage_type(dtype: DType) -> DType:
    return UINT8 if sub_byte_format(dtype) else dtype


def _byte_buffer(buffer: Source) -> Buffer:
    return Buffer(buffer.serial, _storage_type(buffer.dtype), buffer.constant)


def _lowered(old: Expr, args: list[Expr]) -> Expr:
    if not any(sub_byte_format(expr.dtype) for expr in (old, *old.args)):
        return rebuild(old, args)
    match old:
        case Const():
            return const(np.asarray(old.value, old.dtype).view(UINT8).item(), UINT8)
        case Load(source):
            return Load(_byte_buffer(source), tuple(args[:-1]), args[-1])
        case Apply("bitcast"):
            return build.apply("bitcast", *args, dtype=_storage_type(old.dtype))
        case Apply(op, operands, dtype) if op != "where":
            values = [_decoded(new, arg.dtype) for new, arg in zip(args, operands, strict=True)]
            return _encoded(values[0] if op == "cast" else build.apply(op, *values), dtype)
    return rebuild(old, args)


def _decoded(byte: Expr, dtype: DType) -> Expr:
    """The number that `byte` encodes, if `dtype` is a sub-byte type."""
    if (form := sub_byte_format(dtype)) is None:
        return byte
    code = build.cast(byte, INT32)
    if form.mantissa is None:
        unsigned = _of("and", _of("sub", code, form.least), 2**form.bits - 1)
        return build.cast(_of("add", unsigned, form.least), arithmetic_type(dtype))
    if form.mantissa == 0:
        power = _float(_of("maximum", _of("shl", code, _FRACTION), _HALF))  # the least is subnormal
        return _of("where", _of("eq", code, 0xFF), math.nan, power)
    return _decoded_float(code, form, form.mantissa)


def _decoded_float(code: Expr, form: SubByteFormat, mantissa: int) -> Expr:
    sign = 1 << form.bits - 1
    magnitude = _of("and", code, sign - 1)
    rebased = _of("add", magnitude, _BIAS - form.bias << mantissa)
    normal = _float(_of("shl", rebased, _FRACTION - mantissa))
    subnormal = _of("mul", build.cast(magnitude, FLOAT32), 2.0 ** (1 - form.bias - mantissa))
    value = _of("where", _of("lt", magnitude, 1 << mantissa), subnormal, normal)
    if form.nan == sign:  # it takes the place of -0.0
        value = _of("where", _of("eq", code, sign), math.nan, value)
    elif form.nan is not None:
        beyond = _overflow(form, mantissa)
        value = _of("where", _of("le", beyond, magnitude), math.nan, value)
        if beyond != form.nan:
            value = _of("where", _of("eq", magnitude, beyond), math.inf, value)
    return _of("where", _of("lt", code, sign), value, _of("neg", value))


def _encoded(value: Expr, dtype: DType) -> Expr:
    """`value` cast to `dtype`, as its byte if that is a sub-byte type."""
    if (form := sub_byte_format(dtype)) is None:
        return build.cast(value, dtype)
    if form.mantissa is None:
        code = _of("and", build.cast(value, INT32), 2**form.bits - 1)
    elif form.mantissa == 0:
        code = _power_code(build.cast(value, FLOAT32))
    else:
        code = _float_code(build.cast(value, FLOAT32), form, form.mantissa)
    return build.cast(code, UINT8)


def _power_code(x: Expr) -> Expr:
    """The exponent of the nearest power of two, with ties upwards. Zero has none."""
    nearest = _of("shr", _of("add", _bits(x), _HALF), _FRACTION)
    code = _of("where", _of("eq", _bits(x), _HALF), 0, nearest)
    return _of("where", _of("lt", 0, x), code, 0xFF)


def _float_code(x: Expr, form: SubByteFormat, mantissa: int) -> Expr:
    sign, dropped, size = 1 << form.bits - 1, _FRACTION - mantissa, _of("abs", x)
    odd = _of("and", _of("shr", _bits(size), dropped), 1)
    rounded = _of("shr", _of("add", _of("add", _bits(size), odd), (1 << dropped - 1) - 1), dropped)
    normal = _of("sub", rounded, _BIAS - form.bias << mantissa)
    steps = _of("round", _of("mul", size, 2.0 ** (form.bias + mantissa - 1)))
    code = _of("where", _of("lt", size, 2.0 ** (1 - form.bias)), build.cast(steps, INT32), normal)
    code = _of("minimum", code, _overflow(form, mantissa))
    code = _of("where", _of("ne", x, x), sign if form.nan is None else form.nan, code)
    signed = _of("or" if form.nan else "xor", code, sign)  # with no code for it, NaN gives a zero
    if form.nan == sign:
        signed = _of("where", _of("eq", code, 0), 0, signed)
    return _of("where", _of("lt", _bits(x), 0), signed, code)


def _overflow(form: SubByteFormat, mantissa: int) -> int:
    """The code for what is too large: the one after the greatest value's, if there is one."""
    fraction, exponent = math.frexp(form.greatest)
    greatest = (exponent + form.bias - 2 << mantissa) + int(fraction * 2 ** (mantissa + 1))
    return greatest + (form.nan is not None)


def _of(op: str, *terms: Term) -> Expr:
    """`op` of `terms`, among which a number takes the type of the last expression."""
    dtype = [term for term in terms if isinstance(term, Expr)][-1].dtype
    return build.apply(op, *(t if isinstance(t, Expr) else const(t, dtype) for t in terms))


def _bits(x: Expr) -> Expr:
    return build.apply("bitcast", x, dtype=INT32)


def _float(bits: Expr) -> Expr:
    return build.apply("bitcast", bits, dtype=FLOAT32)
