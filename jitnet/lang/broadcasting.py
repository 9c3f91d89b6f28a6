"""numpy's broadcasting rule, on shapes whose sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitnet.errors import ShapeError


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """The shape that `shapes` broadcast to, as in numpy."""
    result: list[int] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            # Test for a plain 1 first, then equality, so that a symbol is rarely specialized to 1.
            if _is_one(size) or (not _is_one(result[axis]) and result[axis] == size):
                continue
            if result[axis] == 1:
                result[axis] = size
            elif size != 1:
                listed = " and ".join(str(tuple(shape)) for shape in shapes)
                raise ShapeError(f"shapes {listed} do not broadcast")
    return tuple(result)


def _is_one(size: int) -> bool:
    return type(size) is int and size == 1


def broadcast_index(
    index: Sequence[Any], own: Sequence[int], shape: Sequence[int]
) -> tuple[Any, ...]:
    """The index into an operand of shape `own`, for `index` of the broadcast `shape`."""
    skip = len(shape) - len(own)
    axes = zip(index[skip:], own, shape[skip:], strict=True)
    return tuple(0 if _is_one(size) or size != full else i for i, size, full in axes)
