"""Shape inference for reshapes and slices, on concrete and symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.utils.axes import Axes, always_equal, integers, normalize_axes, replaced
from jitnet.lang import Shape


def resolve_shape(old: Shape, shape: int | Sequence[int]) -> Shape:
    """`shape` with its -1 inferred, checked to have as many elements as `old`."""
    new, total = integers(shape, "a shape"), math.prod(old)
    free = [axis for axis, size in enumerate(new) if size < 0]
    if len(free) > 1 or any(new[axis] != -1 for axis in free):
        raise ShapeError(f"a shape may have one -1 and no other negative size, but it is {new}")
    given = math.prod(size for axis, size in enumerate(new) if axis not in free)
    resolved = replaced(new, free[0], _inferred_size(old, new, free[0])) if free and given else new
    if (free and not given) or math.prod(resolved) != total:
        raise ShapeError(f"cannot reshape {old}, which has {total} elements, to {new}")
    return resolved


def _inferred_size(old: Shape, new: Shape, free: int) -> int:
    """The size of axis `free`. Shared sizes cancel first, which keeps a symbolic one simple."""
    dividends, divisor = list(old), 1
    for size in replaced(new, free):
        match = next((k for k, other in enumerate(dividends) if always_equal(size, other)), None)
        if match is None:
            divisor *= size
        else:
            del dividends[match]
    return math.prod(dividends) // divisor


def flattened_shape(shape: Shape, start_dim: int, end_dim: int) -> Shape:
    """`shape` with the axes from `start_dim` to `end_dim`, both included, merged."""
    first, last = (jl.normalize_axis(axis, max(len(shape), 1)) for axis in (start_dim, end_dim))
    if first > last:
        raise ArgumentError(f"start_dim {start_dim} comes after end_dim {end_dim}")
    return (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])


def expanded_shape(shape: Shape, axis: int | Sequence[int]) -> Shape:
    """`shape` with a 1 inserted at each position `axis` of the result."""
    ndim = len(shape) + len(integers(axis, "an axis"))
    new, sizes = normalize_axes(axis, ndim), iter(shape)
    return tuple(1 if k in new else next(sizes) for k in range(ndim))


def surviving_axes(shape: Shape, axis: Axes) -> list[int]:
    """The axes that remain after squeezing `axis`, or by default all axes of size 1."""
    if axis is None:
        return [k for k, size in enumerate(shape) if size != 1]
    axes = normalize_axes(axis, len(shape))
    if any(shape[k] != 1 for k in axes):
        raise ShapeError(f"only axes of one element can be squeezed, not {axis} of {shape}")
    return [k for k in range(len(shape)) if k not in axes]
