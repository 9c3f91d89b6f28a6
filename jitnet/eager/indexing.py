"""numpy's indexing: basic indexing as a strided slice, and then advanced indexing as a gather."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np

import jitnet.lang as jl
from jitnet.eager.ops import arrays
from jitnet.eager.ops.convert import TENSOR_LIKE_TYPES, as_tensor_like, operation
from jitnet.errors import BoundsError
from jitnet.kernels import indexing, movement
from jitnet.kernels.utils.axes import always_equal
from jitnet.lang import Value
from jitnet.lang.host_arrays import array_of
from jitnet.lang.slices import SliceRange, resolve_slice

_TENSOR_OR_SCALAR = (*TENSOR_LIKE_TYPES, jl.Scalar)

# A constant step of 1 allows vector loads.
_dense_window = operation(movement.window, "starts", "shape")
_strided_window = operation(movement.window, "starts", "shape", "steps")


@operation
@jl.define
def take_moved(x: Value, coordinates: Sequence[Value], axes: Sequence[int], first: int) -> Value:
    """Gather `x` at `coordinates` along `axes`. Their shape starts at result axis `first`."""
    moved = movement.moveaxis(x, axes, range(first, first + len(axes)))
    return indexing.take_points(moved, coordinates, first)


def is_element(key: Any, ndim: int) -> bool:
    """Whether `key` names one element by traced indices, or a local array, as in a `process`."""
    items = key if isinstance(key, tuple) else (key,)
    bounds = (
        x for item in items for x in ((item.start, item.stop) if type(item) is slice else [item])
    )
    if any(type(x) is jl.Scalar and jl.as_value(x)._outer for x in bounds):
        return True
    traced = len(items) == ndim and any(type(item) is jl.Scalar for item in items)
    return traced and not any(isinstance(item, slice | EllipsisType | None) for item in items)


def subscript(x: Any, key: Any) -> Any:
    """What `x[key]` gives in numpy."""
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    spans: list[SliceRange] = []
    shape: list[int] = []
    coordinates: dict[int, Any] = {}
    for item in _with_every_axis(items, x.shape):
        axis = len(spans)
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            spans.append(resolve_slice(item, x.shape[axis]))
            shape.append(spans[-1].length)
        elif isinstance(item, TENSOR_LIKE_TYPES):
            sizes = x.shape[axis : axis + _axes_taken(item)]
            spans += [SliceRange(0, size) for size in sizes]
            coordinates[len(shape)] = _positions(item, sizes, x.device)
            shape.append(math.prod(sizes))
        else:
            spans.append(SliceRange(_position(item, x.shape[axis], axis), 1))
    part = arrays.reshape(_sliced(x, spans), tuple(shape))
    if not coordinates:
        return part
    first = min(coordinates) if _are_adjacent(items) else 0
    return take_moved(part, list(coordinates.values()), tuple(coordinates), first)


@operation
@jl.define
def put(x: Value, positions: Value, values: Value) -> Value:
    """`x` with `values` at flat `positions`. Of several values for one position, the last stays."""
    while values.ndim > positions.ndim and values.shape[0] == 1:
        values = movement.squeeze(values, 0)
    updates = movement.ravel(movement.broadcast_to(values, positions.shape))
    written = indexing.scatter(movement.ravel(x), 0, movement.ravel(positions), updates)
    return movement.reshape(written, x.shape)


def with_subscript(x: Any, key: Any, value: Any) -> Any:
    """What `x` holds after numpy's `x[key] = value`."""
    positions = arrays.reshape(arrays.arange(x.size, device=x.device), x.shape)
    values = value if isinstance(value, _TENSOR_OR_SCALAR) else array_of(value, x.dtype)
    return put(x, subscript(positions, key), values)


def _item(item: Any) -> Any:
    """One part of a key, as None, Ellipsis, a slice, an integer, or something with a shape."""
    if item is None or item is Ellipsis or type(item) is int or isinstance(item, jl.Scalar):
        return item
    if isinstance(item, slice):
        return slice(*map(_integer, (item.start, item.stop, item.step)))
    if not isinstance(item, (*TENSOR_LIKE_TYPES, list, tuple, range, bool, np.bool_)):
        return _integer(item)
    array = as_tensor_like(item)
    if isinstance(item, Sequence) and not array.size:
        return array.astype(np.int64)
    if jl.is_float(array.dtype):
        raise BoundsError(f"an array in an index must hold integers or booleans, not {array.dtype}")
    return array


def _integer(item: Any) -> Any:
    if item is None or isinstance(item, jl.Scalar):
        return item
    if not hasattr(item, "__index__"):
        raise BoundsError(
            f"an index is made of integers, slices, None, ... and arrays, but this one has {item!r}"
        )
    return operator.index(item)


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if isinstance(item, TENSOR_LIKE_TYPES) and item.dtype == bool else 1


def _with_every_axis(items: list[Any], shape: jl.Shape) -> list[Any]:
    """Expand the ellipsis in `items` to full slices, or else append those."""
    ellipses = [k for k, item in enumerate(items) if item is Ellipsis]
    taken = sum(map(_axes_taken, items))
    if len(ellipses) > 1:
        raise BoundsError("an index may have only one ellipsis")
    if taken > len(shape):
        raise BoundsError(f"an index for {taken} axes is too long for the shape {shape}")
    gap = ellipses[0] if ellipses else len(items)
    return [*items[:gap], *[slice(None)] * (len(shape) - taken), *items[gap + 1 :]]


def _position(item: Any, size: int, axis: int) -> Any:
    """An integer index, counted from the front."""
    if not isinstance(item, int | jl.Size):
        return item  # a loop's counter, which the kernel checks
    if not -size <= item < size:
        raise BoundsError(f"index {item} is out of range for axis {axis}, of size {size}")
    return item + size if item < 0 else item


def _positions(item: Any, sizes: jl.Shape, device: str) -> Any:
    """An array as positions along one axis. A mask's are flat, within the axes that it covers."""
    if item.dtype != bool:
        return item
    if item.shape != sizes:
        raise BoundsError(f"a mask of shape {item.shape} does not fit axes of sizes {sizes}")
    return arrays.flatnonzero(item, device=device)


def _sliced(x: Any, spans: list[SliceRange]) -> Any:
    pairs = zip(spans, x.shape, strict=True)
    if all(always_equal(span.start, 0) and always_equal(span.length, size) for span, size in pairs):
        return x
    window = _dense_window if all(span.step == 1 for span in spans) else _strided_window
    return window(x, *zip(*spans, strict=True))


def _are_adjacent(items: list[Any]) -> bool:
    """Whether the advanced indices are adjacent. If not, numpy puts their axes first."""
    advanced = [k for k, item in enumerate(items) if isinstance(item, (*_TENSOR_OR_SCALAR, int))]
    return advanced[-1] - advanced[0] == len(advanced) - 1
