"""Element types: the supported numpy dtypes, their encodings, and the types they compute in."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jitnet.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype("bool")
INT8: DType = np.dtype("int8")
UINT8: DType = np.dtype("uint8")
INT16: DType = np.dtype("int16")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

SHORT_NAMES = {
    "bool": "b8",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "bfloat16": "bf16",
}
"""The types that backends handle natively."""


class SubByteFormat(NamedTuple):
    """The encoding of a storage-only type of up to 8 bits, held in the low bits of one byte."""

    bits: int
    least: float
    greatest: float
    mantissa: int | None = None  # a float's fraction bits
    bias: int = 0
    nan: int | None = None  # the bit pattern of NaN


SUB_BYTE = {
    "int2": SubByteFormat(2, -2, 1),
    "uint2": SubByteFormat(2, 0, 3),
    "int4": SubByteFormat(4, -8, 7),
    "uint4": SubByteFormat(4, 0, 15),
    "float4_e2m1fn": SubByteFormat(4, -6.0, 6.0, mantissa=1, bias=1),
    "float6_e2m3fn": SubByteFormat(6, -7.5, 7.5, mantissa=3, bias=1),
    "float6_e3m2fn": SubByteFormat(6, -28.0, 28.0, mantissa=2, bias=3),
    "float8_e4m3fn": SubByteFormat(8, -448.0, 448.0, mantissa=3, bias=7, nan=0x7F),
    "float8_e4m3fnuz": SubByteFormat(8, -240.0, 240.0, mantissa=3, bias=8, nan=0x80),
    "float8_e5m2": SubByteFormat(8, -57344.0, 57344.0, mantissa=2, bias=15, nan=0x7E),
    "float8_e5m2fnuz": SubByteFormat(8, -57344.0, 57344.0, mantissa=2, bias=16, nan=0x80),
    "float8_e8m0fnu": SubByteFormat(8, 2.0**-127, 2.0**127, mantissa=0, bias=127, nan=0xFF),
}
"""The types that `legalize_dtypes` lowers to bytes, so that no backend sees them."""

PART_TYPES: dict[DType, DType] = {np.dtype("complex64"): FLOAT32, np.dtype("complex128"): FLOAT64}
"""The complex types. A tensor of one is two real tensors, so `as_dtype` refuses them."""

TYPE_NAMES = (*SHORT_NAMES, *SUB_BYTE)
_FROM_ML_DTYPES = frozenset({"bfloat16", *SUB_BYTE})


def as_dtype(spelling: DTypeLike) -> DType:
    """The supported, native-order dtype that `spelling` names. Python's `float` is float32."""
    return _as_dtype(spelling)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256, typed=True)
def _as_dtype(spelling: DTypeLike) -> DType:
    if spelling is float:
        return FLOAT32
    if isinstance(spelling, str) and spelling in _FROM_ML_DTYPES:
        import ml_dtypes  # takes most of a second, so only those who use such a type pay

        spelling = getattr(ml_dtypes, spelling)
    try:
        dtype = np.dtype(spelling)
    except TypeError:
        raise DTypeError(f"{spelling!r} is not an element type") from None
    if dtype.name not in TYPE_NAMES:
        raise DTypeError(f"element type {dtype} is not supported; use {', '.join(TYPE_NAMES)}")
    return dtype if dtype.name in _FROM_ML_DTYPES else np.dtype(dtype.name)


def part_type(dtype: DTypeLike | None) -> DType | None:
    """The real type underlying `dtype`, if it is complex. Python's `complex` is complex64."""
    try:
        return FLOAT32 if dtype is complex else PART_TYPES.get(np.dtype(dtype).newbyteorder("="))
    except TypeError:
        return None


def complex_type(part: DType) -> DType:
    """The smallest complex type whose real and imaginary parts can hold `part`."""
    return np.dtype("complex128" if part == FLOAT64 else "complex64")


@functools.cache
def short_name(dtype: DType) -> str:
    """The name used in cache keys and generated source: `f32` for float32."""
    return SHORT_NAMES.get(dtype.name, dtype.name)


@functools.cache
def sub_byte_format(dtype: DType) -> SubByteFormat | None:
    """The encoding of `dtype`, if it is a float8, float6, float4, int4 or int2 type."""
    return SUB_BYTE.get(dtype.name)


def bit_width(dtype: DType) -> int:
    """The number of bits that hold a value of `dtype`."""
    return form.bits if (form := sub_byte_format(dtype)) else 8 * dtype.itemsize


@functools.cache
def is_integer(dtype: DType) -> bool:
    """Whether `dtype` is a signed or unsigned integer."""
    return dtype.kind in "iu" or (dtype.name in SUB_BYTE and SUB_BYTE[dtype.name].mantissa is None)


@functools.cache
def is_float(dtype: DType) -> bool:
    """Whether `dtype` is a float of any width."""
    return dtype.kind not in "bcOU" and not is_integer(dtype)


def is_half(dtype: DType) -> bool:
    """Whether `dtype` is a low-precision float (16 bits or fewer), which computes in float32."""
    return dtype.itemsize < 4 and is_float(dtype)


@functools.cache
def arithmetic_type(dtype: DType) -> DType:
    """The type in which `dtype` computes: itself, unless it is a storage-only type."""
    if is_half(dtype):
        return FLOAT32
    return dtype if not (form := sub_byte_format(dtype)) else INT8 if form.least < 0 else UINT8


@functools.cache
def limits(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of `dtype`."""
    if is_integer(dtype):
        if form := sub_byte_format(dtype):
            return form.least, form.greatest
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if dtype == BOOL else (-np.inf, np.inf)


class FloatInfo(NamedTuple):
    """The precision of a float type, which is the same on every device."""

    bits: int
    eps: float
    """The gap between one and the next larger value."""
    max: float


def finfo(dtype: DTypeLike = "float32") -> FloatInfo:
    """The precision of a float type."""
    dtype = as_dtype(dtype)
    if not is_float(dtype):
        raise DTypeError(f"finfo takes a float type, not {dtype}")
    if form := sub_byte_format(dtype):
        return FloatInfo(form.bits, 2.0 ** -(form.mantissa or 0), form.greatest)
    if dtype.name == "bfloat16":
        return FloatInfo(16, 2.0**-7, (2 - 2.0**-7) * 2.0**127)
    info = np.finfo(dtype)
    return FloatInfo(info.bits, float(info.eps), float(info.max))
