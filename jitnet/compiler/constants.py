"""Arrays derived from constants: folded values and packed weights, made once for all plans."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from jitnet.compiler.canonical import Renaming
from jitnet.compiler.dtypes import Array, DType
from jitnet.compiler.interpreter import tabulate
from jitnet.compiler.ir import Expr, Source, Symbol, Var, loads, walk
from jitnet.compiler.nodes import Constant
from jitnet.identity import Identity

ALIGNMENT = 64
"""Buffers start on a cache line."""

_DERIVED: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def aligned_empty(shape: Sequence[int], dtype: DType) -> Array:
    """An uninitialised array that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def is_constant(expr: Expr, axes: Sequence[Expr]) -> bool:
    """Whether `expr` can be tabulated over `axes` now: it reads constants, and nothing else."""
    read = loads(expr)
    if not read or not all(load.source.constant for load in read) or not expr.free <= set(axes):
        return False
    return not any(isinstance(part, Symbol) for part in walk([expr]))


def array_of(source: Source) -> Array:
    """The elements of a constant node."""
    assert isinstance(source, Constant)
    return source.array


def derive(axes: Sequence[Expr], body: Expr, read: Callable[[Source], Array] = array_of) -> Array:
    """`body` over `axes` as a row-major array, shared for as long as any plan holds it.

    `read` must give the same object for the same constant each time.
    """
    names = Renaming()
    names.variables(axis for axis in axes if isinstance(axis, Var))
    key = (*names.exprs([*axes, body]), *(Identity(read(s)) for s in names.buffers))
    array = _DERIVED.get(key)
    if array is None:
        table = tabulate(axes, body, read)
        array = _DERIVED[key] = aligned_empty(table.shape, body.dtype)
        array[...] = table
    return array
