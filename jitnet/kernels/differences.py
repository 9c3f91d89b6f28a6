"""Finite differences along an axis."""

from __future__ import annotations

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.creation import full
from jitnet.kernels.movement import concatenate, narrow
from jitnet.kernels.utils.axes import replaced
from jitnet.lang import Operand, Value


@jl.define
def diff(
    x: Value,
    n: int = 1,
    axis: int = -1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Value:
    """`x[i + 1] - x[i]` along `axis`, taken `n` times. Of booleans, whether the two differ.

    `prepend` and `append` are joined to `x` first. A number there stands for one slice.
    """
    if not isinstance(n, int | jl.Size) or n < 0:
        raise ArgumentError(f"the order n must be an integer of at least 0, not {n!r}")
    axis = jl.normalize_axis(axis, x.ndim)
    if n == 0:
        return x
    parts = [_as_slices(part, x, axis) for part in (prepend, x, append) if part is not None]
    x = concatenate(parts, axis) if len(parts) > 1 else x
    for _ in range(n):
        if x.shape[axis] == 0:
            break
        earlier, later = (narrow(x, axis, start, x.shape[axis] - 1) for start in (0, 1))
        x = later != earlier if x.dtype == bool else later - earlier
    return x


def _as_slices(part: Operand, x: Value, axis: int) -> Value:
    if isinstance(part, Value) and part.ndim:
        if part.ndim != x.ndim:
            raise ShapeError(f"cannot join shapes {x.shape} and {part.shape} along axis {axis}")
        return part
    common = jl.where(True, part, jl.cast(0, x.dtype)).dtype
    return full(replaced(x.shape, axis, 1), part, common)
