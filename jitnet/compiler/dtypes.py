"""The element types that kernels compute with."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jitnet.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype("bool")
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


def as_dtype(spelling: DTypeLike) -> DType:
    """The supported, native-order dtype that `spelling` names. Python's `float` is float32."""
    return _as_dtype(spelling)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256, typed=True)
def _as_dtype(spelling: DTypeLike) -> DType:
    if spelling is float:
        return FLOAT32
    if isinstance(spelling, str) and spelling == "bfloat16":
        import ml_dtypes  # takes most of a second, so only those who use the type pay

        spelling = ml_dtypes.bfloat16
    try:
        dtype = np.dtype(spelling)
    except TypeError:
        raise DTypeError(f"{spelling!r} is not an element type") from None
    if dtype.name not in SHORT_NAMES:
        raise DTypeError(f"element type {dtype} is not supported; use {', '.join(SHORT_NAMES)}")
    return dtype if dtype.name == "bfloat16" else np.dtype(dtype.name)


@functools.cache
def short_name(dtype: DType) -> str:
    """`f32` for float32: the spelling of keys and generated source."""
    return SHORT_NAMES[dtype.name]


def is_integer(dtype: DType) -> bool:
    """Whether `dtype` is a signed or unsigned integer."""
    return dtype.kind in "iu"


def is_float(dtype: DType) -> bool:
    """Whether `dtype` is a float of any width."""
    return dtype.kind not in "biu"


def is_half(dtype: DType) -> bool:
    """Whether `dtype` is a float that is only stored: arithmetic on it runs in float32."""
    return dtype.itemsize < 4 and is_float(dtype)


@functools.cache
def limits(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of `dtype`."""
    if is_integer(dtype):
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
    if dtype.name == "bfloat16":
        return FloatInfo(16, 2.0**-7, (2 - 2.0**-7) * 2.0**127)
    info = np.finfo(dtype)
    return FloatInfo(info.bits, float(info.eps), float(info.max))
