"""The sparsity pattern: coordinates, and the tables that sort, compress and search them.

An *entry* is a stored value, numbered as it was given. A *slot* is a position in sorted order.
Coordinates are checked once, by `points_of`. Later loads clamp them instead, which changes nothing
but shows the compiler that they are in range.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jitnet.lang as jl
from jitnet.kernels.creation import full
from jitnet.kernels.dynamic_shapes import flatnonzero
from jitnet.kernels.movement import stack
from jitnet.kernels.reductions import cumsum
from jitnet.lang import Scalar, Shape, Value


class Points(NamedTuple):
    """The coordinates of the entries, with one vector for each sparse axis."""

    coordinates: tuple[Any, ...]
    extents: tuple[Any, ...]
    """An empty tensor of shape (length, 0) for each axis, so that lengths can be symbolic."""

    @property
    def shape(self) -> Shape:
        """The lengths of the sparse axes."""
        return tuple(extent.shape[0] for extent in self.extents)

    @property
    def nnz(self) -> int:
        """The number of entries."""
        count: int = self.coordinates[0].shape[0]
        return count

    def at(self, entry: Any) -> list[Scalar]:
        """The coordinates of `entry`, in int64."""
        return [clamped(x[entry], n) for x, n in zip(self.coordinates, self.shape, strict=True)]

    def key(self, entry: Any) -> Scalar:
        """The row-major flat index of `entry`."""
        return jl.ravel(self.at(entry), self.shape)

    def permuted(self, axes: Sequence[int]) -> Points:
        """The same entries, with the axes in another order."""
        return Points(*(tuple(part[k] for k in axes) for part in self))


class Ordering(NamedTuple):
    """The entries in row-major order, and for a matrix its compressed rows (CSR)."""

    entries: Any = None
    """The entry in each slot, or None if the entries are sorted already."""
    starts: Any = None
    """The first slot of each row, and then the number of slots."""
    columns: Any = None
    """The column in each slot."""

    def entry(self, slot: Any) -> Any:
        """The entry in `slot`."""
        return slot if self.entries is None else clamped(self.entries[slot], self.entries.shape[0])


class Pattern(NamedTuple):
    """Everything about a sparse tensor but its values. Tensors with equal entries share one."""

    points: Points
    first: Any
    """For each entry, the first with the same coordinates. None if there are no duplicates."""
    rows: Ordering
    transposed: Ordering | None
    """The compressed rows of the transpose (CSC), if `rows` is compressed."""


def clamped(index: Scalar, length: int) -> Scalar:
    """`index`, which lies within `length`, in a form that needs no bounds check."""
    inside: Scalar = jl.clip(jl.cast(index, "int64"), 0, max(length - 1, 0))
    return inside


def _index_type(length: int) -> str:
    """The type for indices up to `length`. An unsigned one needs no lower clamp."""
    return "uint32" if length < 2**32 else "int64"


def points_by(count: int, shape: Sequence[int], position: Any) -> Points:
    """`count` entries within `shape`, of which entry `e` has the coordinates `position(e)`."""

    def along(axis: int) -> Value:
        element = (lambda e: position(e)[axis]) if count else lambda e: 0
        return jl.compute(count, element, _index_type(shape[axis]))

    extents = (full((length, 0), False) for length in shape)
    return Points(tuple(map(along, range(len(shape)))), tuple(extents))


@jl.define
def points_of(indices: Value, shape: Sequence[int]) -> Points:
    """The rows of `indices` as entries. An index outside `shape` raises, as does a negative one."""
    axes = [jl.compute(length, lambda i: i) for length in shape]
    return points_by(
        indices.shape[0], shape, lambda e: [x[indices[e, k]] for k, x in enumerate(axes)]
    )


@jl.define
def indices_of(points: Points) -> Value:
    """The coordinates as one int64 matrix, with a row for each entry."""
    return stack([jl.cast(x, "int64") for x in points.coordinates], axis=1)


@jl.define
def least_step(points: Points, order: Ordering) -> Value:
    """The least difference between the flat indices in adjacent slots, or 1 if that is less.

    It is negative if `order` does not sort the entries, and otherwise zero if there are duplicates.
    """

    def step(slot: Scalar) -> Scalar:
        return points.key(order.entry(slot + 1)) - points.key(order.entry(slot))

    return jl.compute((), lambda: jl.minimum(jl.min(map(step, jl.range(points.nnz - 1))), 1))


def _sorted_by(keys: Value, order: Ordering) -> Ordering:
    """`order` after a stable sort by one coordinate. A GPU sorts such 32-bit keys by radix."""
    slots = jl.sort(jl.compute(keys.shape, lambda slot: keys[order.entry(slot)]))[1]
    dtype = _index_type(keys.shape[0])
    return Ordering(jl.compute(keys.shape, lambda slot: order.entry(slots[slot]), dtype))


@jl.define
def row_major(points: Points) -> Ordering:
    """Sort the entries lexicographically. Duplicates keep their order."""
    order = Ordering()
    for keys in reversed(points.coordinates):
        order = _sorted_by(keys, order)
    return order


@jl.define
def first_entries(points: Points, order: Ordering) -> Value:
    """For each entry, the first with the same coordinates."""

    def run_start(start: Scalar, slot: Scalar) -> Scalar:
        here, before = (points.key(order.entry(x)) for x in (slot, jl.maximum(slot - 1, 0)))
        return jl.maximum(start, jl.where(here == before, 0, slot))

    nnz = points.nnz
    starts = jl.scan(nnz, 0, 0, run_start)

    def step(slot: Scalar) -> tuple[Scalar, Scalar]:
        return order.entry(slot), order.entry(clamped(starts[slot], nnz))

    return jl.scatter(full(nnz, 0, _index_type(nnz)), nnz, step, "set")


@jl.define
def compressed(points: Points, order: Ordering) -> tuple[Value, Value]:
    """The `starts` and `columns` of a matrix whose entries `order` sorts."""
    dtype, columns = _index_type(points.nnz), points.coordinates[1]
    zeros = full(points.shape[0] + 1, 0, dtype)
    lengths = jl.scatter(zeros, points.nnz, lambda e: (points.at(e)[0] + 1, 1))
    return cumsum(lengths, 0, dtype), jl.compute(points.nnz, lambda s: columns[order.entry(s)])


@jl.define
def column_major(points: Points, order: Ordering) -> Ordering:
    """The order of a matrix's transpose, given its own."""
    return _sorted_by(points.coordinates[1], order)


@jl.define
def search(points: Points, order: Ordering, wanted: Points) -> Value:
    """For each of `wanted`, the first entry of `points` at the same coordinates, or else -1."""
    nnz = points.nnz
    if not nnz or not wanted.nnz:
        return full(wanted.nnz, -1, "int64")
    keys = jl.compute(nnz, lambda slot: points.key(order.entry(slot)))
    steps = jl.cast(jl.log2(jl.cast(nnz, "float64")), "int64") + 2

    def found(entry: Scalar) -> Scalar:
        key = wanted.key(entry)

        def halved(_: Scalar, span: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            middle = clamped((span[0] + span[1]) >> 1, nnz)
            is_later = keys[middle] < key
            return jl.where(is_later, middle + 1, span[0]), jl.where(is_later, span[1], middle)

        slot = clamped(jl.fold(steps, (0, nnz - 1), halved)[1], nnz)
        match: Scalar = jl.where(keys[slot] == key, order.entry(slot), -1)
        return match

    return jl.compute(wanted.nnz, found, "int64")


def is_first(first: Value | None, entry: Scalar) -> Any:
    """Whether no earlier entry has the coordinates of `entry`."""
    return first is None or first[entry] == entry


@jl.define
def selected(points: Points, entries: Value) -> Points:
    """The given entries alone."""
    return points_by(
        entries.shape[0], points.shape, lambda k: points.at(clamped(entries[k], points.nnz))
    )


@jl.define
def distinct(first: Value | None, order: Ordering, nnz: int) -> Value:
    """The first entry at each place, in row-major order. Their number is a graph break."""
    if first is None:
        return jl.compute(nnz, order.entry, "int64")
    slots = flatnonzero(jl.compute(nnz, lambda slot: is_first(first, order.entry(slot))))
    return jl.compute(slots.shape, lambda k: order.entry(clamped(slots[k], nnz)), "int64")


@jl.define
def matched(first: Value | None, matches: Value, is_found: bool) -> Value:
    """The first entries for which `search` found a match, or else those for which it did not."""
    return flatnonzero(
        jl.compute(matches.shape, lambda e: ((matches[e] >= 0) == is_found) & is_first(first, e))
    )
