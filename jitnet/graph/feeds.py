"""Checking a call's inputs against what the model declares, before anything runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from jitnet.compiler.dtypes import Array, DType, as_dtype, is_float, is_integer, limits
from jitnet.errors import DTypeError, InputError, ShapeError
from jitnet.graph.structure import TensorInfo


def converted(info: TensorInfo, value: Any) -> Any:
    """`value` as an array of the declared type; a list of them for a sequence."""
    if value is None:
        if not info.optional:
            raise InputError(f"the input {info.name!r} is None, but it is not optional")
        return None
    if not info.sequence:
        return _array(info, value)
    if not isinstance(value, list | tuple):
        raise InputError(f"the input {info.name!r} is a sequence: give a list of arrays")
    return [_array(info, item) for item in value]


def _array(info: TensorInfo, value: Any) -> Array:
    try:
        array = np.asarray(value)
        given = as_dtype(array.dtype)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DTypeError(f"the input {info.name!r} is not an array of numbers: {error}") from None
    typed = hasattr(value, "dtype")
    dtype = info.dtype or (as_dtype("float32") if not typed and is_float(given) else given)
    if given == dtype:
        return array
    # Python's numbers have no type of their own, so [1, 2] serves as floats, and [] as anything.
    adopts = not typed and (array.size == 0 or (is_integer(given) and is_float(dtype)))
    if _kind(given) != _kind(dtype) and not adopts:
        raise DTypeError(f"the input {info.name!r} must be {dtype}, but it is {given}")
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
    if is_float(dtype):
        overflows = bool(np.any(np.isinf(result) & np.isfinite(array)))
    else:
        low, high = limits(dtype)
        overflows = array.size > 0 and not low <= int(array.min()) <= int(array.max()) <= high
    if overflows:
        raise DTypeError(
            f"the input {info.name!r} must be {dtype}, and its {given} values overflow that"
        )
    return result


def _kind(dtype: DType) -> str:
    return "float" if is_float(dtype) else "integer" if is_integer(dtype) else "bool"


def check_shapes(inputs: Iterable[tuple[TensorInfo, tuple[int, ...]]]) -> None:
    """Refuses a wrong rank or fixed size, and axes that share a name but not a length."""
    named: dict[str, tuple[int, str]] = {}
    for info, shape in inputs:
        if info.shape is None:
            continue
        wanted = f"[{', '.join('?' if size is None else str(size) for size in info.shape)}]"
        if len(shape) != len(info.shape):
            raise ShapeError(
                f"the input {info.name!r} must have rank {len(info.shape)} and shape {wanted}, "
                f"but it has rank {len(shape)} and shape {list(shape)}"
            )
        for axis, (size, declared) in enumerate(zip(shape, info.shape, strict=True)):
            place = f"axis {axis} of the input {info.name!r}"
            if isinstance(declared, int) and size != declared:
                raise ShapeError(f"{place} must be {declared}, as in {wanted}, but it is {size}")
            if isinstance(declared, str) and declared != "?":
                first, where = named.setdefault(declared, (size, place))
                if size != first:
                    raise ShapeError(f"{declared!r} is {first} on {where}, but {size} on {place}")
