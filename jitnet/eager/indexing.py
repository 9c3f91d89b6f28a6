"""numpy's indexing: a strided slice and then a gather, or for a write, one scatter."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

import jitnet.lang as jl
from jitnet.eager.jit.updates import Update
from jitnet.eager.ops import arrays
from jitnet.eager.ops.convert import TENSOR_LIKE_TYPES, as_tensor_like, operation
from jitnet.errors import BoundsError
from jitnet.kernels import indexing, movement
from jitnet.kernels.utils.axes import always_equal
from jitnet.lang import Value
from jitnet.lang.host_arrays import array_of
from jitnet.lang.slices import SliceRange, resolve_slice
from jitnet.lang.tracing import ACTIVE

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


class _Selection(NamedTuple):
    """A subscript, as a window of a tensor that is reshaped and then gathered from."""

    spans: list[SliceRange]
    parts: list[tuple[int, ...]]
    """For each axis of the reshaped window: the axes that it covers. A mask covers several."""
    coordinates: dict[int, Any]
    """The positions to gather along some of those axes."""
    first: int
    """The axis of the result at which the shape of the positions starts."""


def _selection(x: Any, key: Any) -> _Selection:
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    spans: list[SliceRange] = []
    parts: list[tuple[int, ...]] = []
    coordinates: dict[int, Any] = {}
    for item in _with_every_axis(items, x.shape):
        axis = len(spans)
        if item is None:
            parts.append(())
        elif isinstance(item, slice):
            spans.append(resolve_slice(item, x.shape[axis]))
            parts.append((axis,))
        elif isinstance(item, TENSOR_LIKE_TYPES):
            sizes = x.shape[axis : axis + _axes_taken(item)]
            spans += [SliceRange(0, size) for size in sizes]
            coordinates[len(parts)] = _positions(item, sizes, x.device)
            parts.append(tuple(range(axis, len(spans))))
        else:
            spans.append(SliceRange(_position(item, x.shape[axis], axis), 1))
    first = min(coordinates) if coordinates and _are_adjacent(items) else 0
    return _Selection(spans, parts, coordinates, first)


def subscript(x: Any, key: Any) -> Any:
    """What `x[key]` gives in numpy."""
    spans, parts, coordinates, first = _selection(x, key)
    shape = tuple([math.prod([spans[axis].length for axis in axes]) for axes in parts])
    part = arrays.reshape(_sliced(x, spans), shape)
    if not coordinates:
        return part
    return take_moved(part, list(coordinates.values()), tuple(coordinates), first)


@jl.define
def put(
    variables: list[Value],
    values: Value,
    starts: Any,
    lengths: Sequence[int | None],
    steps: Sequence[int],
    parts: Sequence[tuple[int, ...]],
    coordinates: dict[int, Value],
    first: int,
) -> list[Value]:
    """A tensor with `values` at a `_Selection`. Of several for one element, the last stays.

    A length of None is the whole axis. `starts` may be a vector, and is known to be in range.
    """
    [x] = variables
    extents = [size if n is None else n for n, size in zip(lengths, x.shape, strict=True)]
    sizes = [math.prod(extents[axis] for axis in axes) for axes in parts]
    points = jl.broadcast_shapes(*(positions.shape for positions in coordinates.values()))
    sliced = [n for n in range(len(parts)) if n not in coordinates]
    shape = [sizes[n] for n in sliced]
    shape[first:first] = points
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = movement.squeeze(values, 0)
    updates = movement.broadcast_to(jl.cast(values, x.dtype), shape)

    def start(axis: int) -> Any:
        if lengths[axis] is None or not isinstance(starts, Value):
            return 0 if lengths[axis] is None else starts[axis]
        reach = (extents[axis] - 1) * steps[axis]  # the clamp spares the kernel a bounds check
        low, high = (0, reach) if steps[axis] > 0 else (-reach, 0)
        return jl.minimum(jl.maximum(starts[axis], low), x.shape[axis] - 1 - high)

    def step(*index: jl.Scalar) -> tuple[Any, jl.Scalar]:
        point, stop = index[first : first + len(points)], first + len(points)
        along = dict(zip(sliced, (*index[:first], *index[stop:]), strict=True))
        for n, positions in coordinates.items():
            chosen = positions[jl.broadcast_index(point, positions.shape, points)]
            along[n] = indexing.wrapped(chosen, sizes[n])
        at = [start(axis) for axis in range(x.ndim)]
        for n, axes in enumerate(parts):
            own = jl.unravel(along[n], [extents[a] for a in axes]) if len(axes) > 1 else [along[n]]
            for axis, i in zip(axes, own, strict=False):
                at[axis] = at[axis] + i * steps[axis]
        return tuple(at), updates[index]

    return [jl.scatter(x, shape, step, "set") if 0 not in shape else x]


_put = Update(put, sizes=["lengths"])


def write_subscript(variable: Any, key: Any, value: Any) -> None:
    """numpy's `variable[key] = value`."""
    spans, *rest = _selection(variable, key)
    values = value if isinstance(value, _TENSOR_OR_SCALAR) else array_of(value, variable.dtype)
    starts: Any = [span.start for span in spans]
    if ACTIVE.get() is None:  # as data, so that a new position needs no new executable
        starts = np.array(starts, np.int64)
    lengths = [
        None if span.step == 1 and always_equal(span.length, size) else span.length
        for span, size in zip(spans, variable.shape, strict=True)
    ]
    _put([variable], as_tensor_like(values), starts, lengths, [x.step for x in spans], *rest)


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
