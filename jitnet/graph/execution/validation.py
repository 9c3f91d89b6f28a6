"""Input validation: converting a call's inputs to the declared types, and checking their shapes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import (
    FLOAT32,
    Array,
    DType,
    as_dtype,
    finfo,
    is_float,
    is_integer,
    limits,
    part_type,
    sub_byte_format,
)
from jitnet.compiler.ir.primitives import convert
from jitnet.errors import DTypeError, InputError, JitnetError, ShapeError
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.ir.values import STRING, map_elements
from jitnet.lang.complexes import as_complex


def to_array(info: TensorInfo, value: Any) -> Any:
    """Converts `value` to an array of the declared type, or a list of them for a sequence."""
    if value is None:
        if not info.optional:
            raise InputError(f"the input {info.name!r} is None, but it is not optional")
        return None
    if not info.sequence:
        return _array(info, value)
    if not isinstance(value, list | tuple):
        raise InputError(f"the input {info.name!r} is a sequence: give a list of arrays")
    return [_array(info, item) for item in value]


def to_value(info: TensorInfo, value: Any) -> Any:
    """Like `to_array`, for a call inside a trace: converts to traced values."""
    if info.sequence and isinstance(value, list | tuple):
        return [to_value(TensorInfo(info.name, info.dtype), item) for item in value]
    if info.sequence or not hasattr(value, "dtype"):
        plain = to_array(info, value)
        return None if plain is None else jl.constant(plain)
    x = jl.as_value(value)
    if info.dtype is None or x.dtype == info.dtype:
        return x
    _check_kind(info.name, x.dtype, info.dtype)
    if is_integer(x.dtype) and not np.can_cast(x.dtype, info.dtype):
        raise DTypeError(
            f"the input {info.name!r} must be {info.dtype}, and traced {x.dtype} values "
            "might overflow that"
        )
    return jl.cast(x, info.dtype)


def _array(info: TensorInfo, value: Any) -> Array:
    is_text = isinstance(value, np.ndarray) and value.dtype.kind in "OUST"
    if info.dtype == STRING or (info.dtype is None and is_text):
        return _strings(info.name, value)
    if part_type(info.dtype or getattr(value, "dtype", None)):
        return _complex(info, value)
    try:
        array = np.asarray(value)
        given = as_dtype(array.dtype)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DTypeError(f"the input {info.name!r} is not an array of numbers: {error}") from None
    typed = hasattr(value, "dtype")
    dtype = info.dtype or (FLOAT32 if not typed and is_float(given) else given)
    if given == dtype:
        return array
    # Python's numbers have no type of their own, so [1, 2] serves as floats, and [] as anything.
    if typed or not (array.size == 0 or (is_integer(given) and is_float(dtype))):
        _check_kind(info.name, given, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        result = convert(array, dtype) if sub_byte_format(given) else array.astype(dtype)
    if _overflowed(array, result):
        raise DTypeError(
            f"the input {info.name!r} must be {dtype}, and its {given} values overflow that"
        )
    return result


def _complex(info: TensorInfo, value: Any) -> Array:
    part = TensorInfo(info.name, part_type(info.dtype))
    if hasattr(value, "dtype") and not np.iscomplexobj(value):
        raise DTypeError(f"the input {info.name!r} must be {info.dtype}, but it is {value.dtype}")
    try:
        numbers = np.asarray(value, None if hasattr(value, "dtype") else np.complex128)
    except (ValueError, TypeError) as error:
        raise DTypeError(f"the input {info.name!r} is not an array of numbers: {error}") from None
    array: Array = as_complex(_array(part, numbers.real), _array(part, numbers.imag))
    return array


def _strings(name: str, value: Any) -> Array:
    def text(item: Any) -> str:
        if not isinstance(item, str | bytes):
            raise DTypeError(f"the input {name!r} must hold strings, not {type(item).__name__}")
        return str(item) if isinstance(item, str) else item.decode()

    try:
        return map_elements(text, np.asarray(value, STRING))
    except UnicodeDecodeError as error:
        raise DTypeError(f"the input {name!r} holds bytes that are not UTF-8: {error}") from None


def _check_kind(name: str, given: DType, wanted: DType) -> None:
    if (is_float(given), is_integer(given)) != (is_float(wanted), is_integer(wanted)):
        raise DTypeError(f"the input {name!r} must be {wanted}, but it is {given}")


def _overflowed(array: Array, result: Array) -> bool:
    if is_float(result.dtype):
        beyond = np.isinf(result)
        if sub_byte_format(result.dtype):  # it may have no infinity to show an overflow by
            beyond = np.abs(array.astype(float)) > finfo(result.dtype).max
        return bool(np.any(beyond & np.isfinite(array)))
    low, high = limits(result.dtype)
    return array.size > 0 and not low <= int(array.min()) <= int(array.max()) <= high


def check_names(inputs: Any, known: Collection[str]) -> None:
    """Raises InputError if `inputs` is a dict with a key that is not `known`."""
    for name in inputs if isinstance(inputs, Mapping) else ():
        if name not in known:
            listed = ", ".join(map(repr, known)) or "none"
            raise InputError(f"the model has no input {name!r}; its inputs are {listed}")


def check_shapes(infos: Iterable[TensorInfo], values: Iterable[Any]) -> None:
    """Raises ShapeError for a wrong rank or a wrong static size."""
    for info, declared, shape in _shaped(infos, values):
        if len(shape) != len(declared):
            raise ShapeError(
                f"the input {info.name!r} must have rank {len(declared)} and shape "
                f"{_shape(info)}, but it has rank {len(shape)} and shape {list(shape)}"
            )
        for axis, (size, wanted) in enumerate(zip(shape, declared, strict=True)):
            if isinstance(wanted, int) and size != wanted:
                raise ShapeError(
                    f"{_axis(axis, info)} must be {wanted}, as in {_shape(info)}, but it is {size}"
                )


@contextmanager
def reporting_axes(infos: Iterable[TensorInfo], values: Iterable[Any]) -> Iterator[None]:
    """Adds to an error raised in the block the input axes that share a name but differ in size.

    An axis name is only a label, so a difference is no error by itself.
    """
    firsts: dict[str, tuple[int, int, TensorInfo]] = {}
    differing = []
    # Comparing before the block runs also merges equal symbolic sizes into one symbol.
    for info, declared, shape in _shaped(infos, values):
        for axis, (size, name) in enumerate(zip(shape, declared, strict=True)):
            if isinstance(name, str) and size != firsts.setdefault(name, (size, axis, info))[0]:
                differing.append((name, firsts[name], (size, axis, info)))
    try:
        yield
    except JitnetError as error:
        if differing:
            lines = "".join(
                f"\n  {name!r} is {a[0]} on {_axis(*a[1:])}, but {b[0]} on {_axis(*b[1:])}"
                for name, a, b in differing
            )
            error.args = (f"{error}\nAxes that share a name differ in length:{lines}",)
        raise


def _shaped(
    infos: Iterable[TensorInfo], values: Iterable[Any]
) -> Iterator[tuple[TensorInfo, Sequence[int | str | None], Sequence[int]]]:
    """Each input with its declared and its actual shape. As in onnxruntime, [] is any rank."""
    for info, value in zip(infos, values, strict=False):
        if info.shape and not info.sequence and value is not None:
            yield info, info.shape, value.shape


def _shape(info: TensorInfo) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in info.shape or ())}]"


def _axis(axis: int, info: TensorInfo) -> str:
    return f"axis {axis} of the input {info.name!r}"
