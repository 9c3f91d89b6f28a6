"""Converters for ConstantOfShape, Range and EyeLike."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.graph.ops.operands import ELEMENT_TYPES, number, single
from jitnet.graph.ops.registry import converts
from jitnet.kernels import creation
from jitnet.lang import Value


@converts("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: NDArray[Any] | None = None) -> Value:
    return creation.full(jl.known(shape), 0.0 if value is None else single(jl.constant(value)))


# Floats are stepped in float64, which is at least what either `stash_type` asks for.
@converts("Range", stash_type=(1, 11))
def number_range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    step = number(delta)
    if jl.is_integer(start.dtype):
        first = number(start)
        length = creation.steps_between(first, number(limit), step)
        return creation.progression(length, first, step, start.dtype)
    if step == 0:
        raise ArgumentError("the step of a range must not be zero")
    distance = jl.cast(limit, "float64") - start
    length = number(jl.maximum(jl.cast(jl.ceil(distance / delta), "int64"), 0))
    return creation.progression(length, single(start), single(delta), start.dtype)


@converts("EyeLike", dtype=ELEMENT_TYPES)
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    if x.ndim != 2:
        raise ShapeError(f"expected a matrix, but got the shape {x.shape}")
    rows, columns = x.shape
    return creation.eye(rows, columns, k, x.dtype if dtype is None else ELEMENT_TYPES[dtype])
