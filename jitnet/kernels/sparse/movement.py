"""The coordinates of a sparse tensor after it is reshaped, joined or repeated."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import jitnet.lang as jl
from jitnet.kernels.movement import concatenate
from jitnet.kernels.sparse.patterns import Points, points_by
from jitnet.kernels.utils.axes import replaced
from jitnet.lang import Scalar, Value


@jl.define
def reshape(points: Points, absorbed: Sequence[int], shape: Sequence[int]) -> Points:
    """Make dense axes of the lengths `absorbed` sparse, then reshape the sparse axes to `shape`.

    Each entry becomes one for each element of those dense axes, in row-major order.
    """
    width = math.prod(absorbed)
    return points_by(
        points.nnz * width,
        shape,
        lambda e: jl.unravel(points.key(e // width) * width + e % width, shape),
    )


@jl.define
def join(parts: Sequence[Points], axis: int | None) -> Points:
    """The entries of all `parts` in turn: side by side along `axis`, or else in the same place."""
    shape, columns = parts[0].shape, []
    edges = list(itertools.accumulate((part.shape[axis or 0] for part in parts), initial=0))
    for k in range(len(shape)):
        own: list[Value] = [jl.cast(part.coordinates[k], "int64") for part in parts]
        moved = [x + edge for x, edge in zip(own, edges, strict=False)] if k == axis else own
        columns.append(concatenate(moved))
    shape = shape if axis is None else replaced(shape, axis, edges[-1])
    return points_by(columns[0].shape[0], shape, lambda e: [column[e] for column in columns])


@jl.define
def repeat(points: Points, counts: Sequence[int], interleave: bool) -> Points:
    """`counts` copies along each axis: of every element if `interleave`, or else of the whole.

    The copies of one entry are adjacent.
    """
    copies = math.prod(counts)

    def position(entry: Scalar) -> list[Scalar]:
        index, copy = points.at(entry // copies), jl.unravel(entry % copies, counts)
        axes = zip(index, copy, counts, points.shape, strict=True)
        return [i * count + k if interleave else k * length + i for i, k, count, length in axes]

    shape = [length * count for length, count in zip(points.shape, counts, strict=True)]
    return points_by(points.nnz * copies, shape, position)
