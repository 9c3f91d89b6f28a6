"""Arrays derived from constants: folded values and packed weights, made once for all plans."""

from __future__ import annotations

import math
import mmap
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from jitnet.compiler.interpreter import evaluate_into
from jitnet.compiler.ir.dtypes import Array, DType
from jitnet.compiler.ir.expr import Apply, Expr, Source, Symbol, Var, const, loads, walk
from jitnet.compiler.ir.graph import Constant
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add
from jitnet.compiler.symbolic.renaming import Renaming
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.errors import out_of_memory
from jitnet.utils.identity import IdentityKey

ALIGNMENT = 64
"""Buffers start on a cache line."""

_DERIVED: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def aligned_empty(shape: Sequence[int], dtype: DType) -> Array:
    """An uninitialised array that starts on a cache line."""
    try:
        raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    except MemoryError as error:
        raise out_of_memory(error) from None
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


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


def fold_constant(
    axes: Sequence[Expr], body: Expr, read: Callable[[Source], Array] = array_of
) -> Array:
    """`body` over `axes` as a row-major array, shared for as long as any plan holds it.

    `read` must give the same object for the same constant each time.
    """
    names = Renaming()
    names.variables(axis for axis in axes if isinstance(axis, Var))
    key = (*names.exprs([*axes, body]), *(IdentityKey(read(s)) for s in names.buffers))
    array = _DERIVED.get(key)
    if array is None:
        shape = [ShapeEnv(())[build.extent(axis)] for axis in axes]
        array = aligned_empty(shape, body.dtype)
        for part, part_axes, part_body in _stretches(axes, body):
            evaluate_into(part_axes, part_body, read, array[part])
        _DERIVED[key] = array
        for source in names.buffers:
            drop_pages(read(source))
    return array


def _stretches(axes: Sequence[Expr], body: Expr) -> Iterator[tuple[Any, list[Expr], Expr]]:
    """The table, with the last step of an axis apart if only that needs a clamp.

    The rest is then a strided copy, many times quicker than a gather.
    """
    clamps = (part for part in walk([body]) if isinstance(part, Apply) and part.op == "minimum")
    clamped = {var for clamp in clamps if not clamp.reads for var in clamp.free}
    position = next((n for n, axis in enumerate(axes) if axis in clamped), None)
    if position is None:
        yield ..., list(axes), body
        return
    last = ShapeEnv(())[build.extent(axes[position])] - 1
    for start, stop in ((0, last), (last, last + 1)):
        step = index.variable(const(stop - start))
        [part] = substitute([body], {axes[position]: add(step, start)})
        new_axes = [*axes[:position], step, *axes[position + 1 :]]
        yield (*[slice(None)] * position, slice(start, stop)), new_axes, part


def drop_pages(array: Array) -> None:
    """Lets go of a mapped weight's memory, now that it is packed. It is read again on demand."""
    whole: Any = array
    while isinstance(whole, np.ndarray | memoryview):
        whole = whole.base if isinstance(whole, np.ndarray) else whole.obj
    if isinstance(whole, mmap.mmap) and memoryview(whole).readonly and array.nbytes > mmap.PAGESIZE:
        start = array.ctypes.data - np.frombuffer(whole, np.uint8).ctypes.data
        spare = start % mmap.PAGESIZE
        whole.madvise(mmap.MADV_DONTNEED, start - spare, array.nbytes + spare)
