"""Converts Python data to the arrays that constants and tensors hold."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitnet.compiler.ir.dtypes import Array, as_dtype, complex_type, part_type
from jitnet.errors import DTypeError, ShapeError
from jitnet.lang.tracing import depend_on
from jitnet.utils.memory import aligned_empty

_WORTH_ALIGNING = 1 << 14  # elements
_UNTYPED = {np.dtype("float64"): np.dtype("float32"), np.dtype("complex128"): np.dtype("complex64")}
"""Maps numpy's default types for Python numbers to jitnet's."""


def array_of(data: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """A row-major copy of `data`. Python floats become float32, and an array keeps its type."""
    depend_on(data)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"cannot make a tensor of this {type(data).__name__}: {error}") from None
    if dtype is None:
        typed = hasattr(data, "dtype")
        dtype = array.dtype if typed else _UNTYPED.get(array.dtype, array.dtype)
    if part := part_type(dtype):
        return array.astype(complex_type(part), order="C")
    if array.dtype.kind == "c":
        raise DTypeError(f"complex numbers as {as_dtype(dtype)} would lose their imaginary parts")
    if array.size < _WORTH_ALIGNING:
        return array.astype(as_dtype(dtype), order="C")
    np.copyto(copy := aligned_empty(array.shape, as_dtype(dtype)), array, "unsafe")
    return copy
