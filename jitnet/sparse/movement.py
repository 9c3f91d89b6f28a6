"""Reshapes, transposes, joins and repeats. A dense axis that one mixes with others turns sparse."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jitnet.lang as jl
from jitnet.eager.jit.dispatch import builtin
from jitnet.eager.ops import arrays as dense
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.sparse import movement as kernels
from jitnet.kernels.sparse.patterns import Pattern
from jitnet.kernels.utils.axes import as_shape, normalize_axes, replaced
from jitnet.sparse import patterns
from jitnet.sparse.base import SparseBase, check_sparse

_reshape = builtin(kernels.reshape, sizes=["absorbed", "shape"])
_join = builtin(kernels.join)
_repeat = builtin(kernels.repeat, sizes=["counts"])


def _regrouped(x: SparseBase, depth: int, outer: jl.Shape, inner: jl.Shape) -> SparseBase:
    """Reshape the first `depth` axes to the sparse axes `outer`, and the rest to `inner`."""
    pattern = x._pattern
    if depth != x.sparse_axes or len(outer) != depth or outer != x.shape[:depth]:
        absorbed = x.shape[x.sparse_axes : depth]
        pattern = patterns.derived(_reshape, pattern.points, absorbed, outer)
    return type(x)(pattern, dense.reshape(x.values, (pattern.points.nnz, *inner)))


def with_sparse_axes(x: SparseBase, depth: int) -> SparseBase:
    """`x` with at least `depth` sparse axes."""
    return x if depth <= x.sparse_axes else _regrouped(x, depth, x.shape[:depth], x.shape[depth:])


def reshape(x: SparseBase, shape: jl.Shape) -> Any:
    """`x` in `shape`, which has as many elements. As many axes as possible stay dense."""
    if not shape:
        return dense.reshape(x.to_dense(), ())
    for depth in range(x.sparse_axes, x.ndim):
        sizes = math.prod(x.shape[:depth]), math.prod(x.shape[depth:])
        for cut in range(1, len(shape)):
            if (math.prod(shape[:cut]), math.prod(shape[cut:])) == sizes:
                return _regrouped(x, depth, shape[:cut], shape[cut:])
    return _regrouped(x, x.ndim, shape, ())


def transpose(x: SparseBase, axes: Sequence[int] | None = None) -> SparseBase:
    """`x` with its axes in the order `axes`, which is reversed by default."""
    order = normalize_axes(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"the order {order} must name all {x.ndim} axes of shape {x.shape}")
    depth = next(k for k in range(x.sparse_axes, x.ndim + 1) if max(order[:k]) < k)
    x = with_sparse_axes(x, depth)
    pattern, values, rest = x._pattern, x.values, [k - depth + 1 for k in order[depth:]]
    if order[:depth] == (1, 0) and pattern.transposed is not None:
        points = pattern.points.permuted((1, 0))
        pattern = Pattern(points, pattern.first, pattern.transposed, pattern.rows)
    elif order[:depth] != tuple(range(depth)):
        pattern = patterns.permuted(pattern, order[:depth])
    is_moved = rest != sorted(rest)
    return type(x)(pattern, dense.transpose(values, (0, *rest)) if is_moved else values)


def swapaxes(x: SparseBase, axis1: int, axis2: int) -> SparseBase:
    """`x` with two axes exchanged."""
    first, second = jl.normalize_axis(axis1, x.ndim), jl.normalize_axis(axis2, x.ndim)
    return transpose(x, [{first: second, second: first}.get(k, k) for k in range(x.ndim)])


def concatenate(arrays: Sequence[SparseBase], axis: int | None = 0) -> SparseBase:
    """Join sparse tensors along an existing axis. With `axis=None`, they are flattened first."""
    check_sparse("concatenate", *arrays)
    if axis is None:
        return concatenate(list(map(dense.ravel, arrays)))
    if not arrays:
        raise ArgumentError("there must be at least one tensor to join")
    shape = arrays[0].shape
    axis = jl.normalize_axis(axis, len(shape))
    for x in arrays:
        if x.ndim != len(shape) or replaced(x.shape, axis) != replaced(shape, axis):
            raise ShapeError(f"cannot join shapes {shape} and {x.shape} along axis {axis}")
    depth = max(axis + 1, *(x.sparse_axes for x in arrays))
    parts = [with_sparse_axes(x, depth) for x in arrays]
    pattern = patterns.derived(_join, [x._pattern.points for x in parts], axis)
    return type(parts[0])(pattern, dense.concatenate([x._addends() for x in parts]))


def stack(arrays: Sequence[SparseBase], axis: int = 0) -> SparseBase:
    """Join sparse tensors of one shape along a new axis."""
    check_sparse("stack", *arrays)
    return concatenate([dense.expand_dims(x, axis) for x in arrays], axis)


def _repeated(x: SparseBase, counts: jl.Shape, interleave: bool) -> SparseBase:
    """Repeat along the sparse axes alone."""
    if all(count == 1 for count in counts):
        return x
    pattern = patterns.derived(_repeat, x._pattern.points, counts, interleave)
    return type(x)(pattern, dense.repeat(x.values, math.prod(counts), 0))


def tile(x: SparseBase, reps: int | Sequence[int]) -> SparseBase:
    """Repeat the whole of `x`, `reps` times along each of its last axes."""
    counts = as_shape(reps)
    if len(counts) > x.ndim:
        x = dense.expand_dims(x, tuple(range(len(counts) - x.ndim)))
    counts, depth = (1,) * (x.ndim - len(counts)) + counts, x.sparse_axes
    if depth < x.ndim:
        x = x.with_values(dense.tile(x.values, (1, *counts[depth:])))
    return _repeated(x, counts[:depth], interleave=False)


def repeat(x: SparseBase, repeats: int, axis: int | None = None) -> SparseBase:
    """Repeat each element `repeats` times along `axis`. With no axis, `x` is flattened."""
    x = dense.ravel(x) if axis is None else x
    counts, along, depth = as_shape(repeats), jl.normalize_axis(axis or 0, x.ndim), x.sparse_axes
    if len(counts) != 1:
        raise ArgumentError(f"repeats must be one count for all elements, not {repeats}")
    if along >= depth:
        return x.with_values(dense.repeat(x.values, repeats, along - depth + 1))
    return _repeated(x, replaced((1,) * depth, along, *counts), interleave=True)
