"""Validation and normalization of axis and shape arguments, and helpers for index tuples."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError

Axes: TypeAlias = int | Sequence[int] | None
"""One axis, several, or None for all."""


def integers(items: Any, what: str) -> tuple[int, ...]:
    """One integer or several as a tuple, in which symbolic sizes stay symbolic."""
    listed = tuple(items) if isinstance(items, Iterable) else (items,)
    if not all(isinstance(item, numbers.Integral | jl.Scalar) for item in listed):
        raise ArgumentError(f"{what} must be an integer or a sequence of them, not {items!r}")
    return tuple(item if isinstance(item, jl.Scalar) else int(item) for item in listed)  # type: ignore[misc]


def as_shape(shape: int | Sequence[int]) -> jl.Shape:
    """Convert one size or several to a shape, refusing negative sizes."""
    sizes = integers(shape, "a shape")
    if any(size < 0 for size in sizes):
        raise ShapeError(f"sizes cannot be negative, but the shape is {sizes}")
    return sizes


def normalize_axes(axis: Axes, ndim: int) -> tuple[int, ...]:
    """`axis` as a tuple of distinct non-negative axes, in the order given."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple(jl.normalize_axis(one, ndim) for one in integers(axis, "an axis"))
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"the axes {axis} name one axis twice")
    return axes


def replaced(items: Sequence[Any], axis: int, *others: Any) -> tuple[Any, ...]:
    """A shape or an index with its item at `axis` replaced by `others`."""
    return (*items[:axis], *others, *items[axis + 1 :])


def always_equal(size: int, other: int) -> bool:
    """Whether two sizes are equal for every value of their symbols. This adds no guard."""
    difference = size - other
    return type(difference) is int and difference == 0


def ndrange(shape: Sequence[int]) -> Iterator[tuple[jl.Scalar, ...]]:
    """Every index of `shape`, for a reduction's generator: nested `jl.range`s of any depth."""
    if not shape:
        yield ()
        return
    for first in jl.range(shape[0]):
        for rest in ndrange(shape[1:]):
            yield (first, *rest)
