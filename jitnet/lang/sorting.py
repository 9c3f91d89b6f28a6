"""`jl.sort`: of a tensor by a `Sort` node, and of a small local array by a sorting network."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jitnet.compiler.ir.dtypes import FLOAT32, INT32, INT64, is_float, is_half, limits
from jitnet.compiler.ir.expr import Expr, const
from jitnet.compiler.ir.graph import Sort
from jitnet.compiler.symbolic import bounds_checks, build
from jitnet.lang import local_arrays
from jitnet.lang.control import normalize_axis
from jitnet.lang.functions import bitcast, cast, clip, isnan, minimum, straight_through, where
from jitnet.lang.promotion import Type
from jitnet.lang.scalars import Scalar, as_scalar
from jitnet.lang.tracing import current, trace_error
from jitnet.lang.values import Value, as_value, compute, domain_of, elementwise, node_of

_MAX_NETWORK = 64  # elements


def sort(x: Any, axis: int = -1, *, descending: bool = False) -> tuple[Value, Value]:
    """The elements of `x` sorted along `axis`, and where each came from.

    Equal elements keep their order, and NaN counts as the greatest.
    """
    x = as_value(x)
    axis = normalize_axis(axis, x.ndim)
    if x._formula is None:
        return _sort_tensor(x, axis, descending)
    if local_arrays.fits_registers([x], _MAX_NETWORK):
        return _sort_registers(x, axis, descending)
    if (outer := local_arrays.outer_axes(x._outer)) is None:
        raise trace_error(
            "a local array that depends on a loop's state, or on a range of varying length, can "
            f"be sorted only if it has a fixed size of at most {_MAX_NETWORK}"
        )
    # The results carry the bounds checks, so that a `jl.where` around them can discard those.
    own = domain_of(x.shape)
    element = x[tuple(map(Scalar, own))]._stored()
    _, holds, message = bounds_checks.gather_checks([build.reduce("maximum", own, element)])
    tensor = local_arrays.lifted(compute(x.shape, lambda *i: _unchecked(x[i])), outer)

    def checked(result: Value) -> Value:
        local = local_arrays.viewed(result, outer)
        return elementwise(lambda a: Scalar(build.asserted(holds, a._expr, message)), local)

    values, positions = _sort_tensor(tensor, len(outer) + axis, descending)
    return checked(values), checked(positions)


def _unchecked(element: Scalar) -> Scalar:
    return Scalar(bounds_checks.gather_checks([element._expr])[0][0], element._type)


def _sort_tensor(x: Value, axis: int, descending: bool) -> tuple[Value, Value]:
    length, others = x.shape[axis], x.shape[:axis] + x.shape[axis + 1 :]

    def key(*index: Scalar) -> Scalar:
        rank = _rank(x[(*index[:axis], index[-1], *index[axis:-1])])
        return ~rank if descending else rank

    keys = node_of(compute((*others, length), key))
    order = Value(Sort(keys.shape, INT64, keys, **current().place()))

    def source(*index: Scalar) -> Scalar:
        # The clamp changes nothing, but shows the compiler that the position is in range.
        position: Scalar = order[(*index[:axis], *index[axis + 1 :], index[axis])]
        return as_scalar(clip(position, 0, length - 1))

    values = compute(x.shape, lambda *i: x[(*i[:axis], source(*i), *i[axis + 1 :])])
    return values, compute(x.shape, source)


def _rank(x: Scalar) -> Scalar:
    """An int64 that sorts as `x` does."""
    if not is_float(x.dtype):
        return bitcast(x ^ 2**63, INT64) if x.dtype == np.uint64 else cast(x, INT64)
    x = cast(x, FLOAT32) if is_half(x.dtype) else x
    bits = bitcast(x, f"int{8 * x.dtype.itemsize}")
    greatest = limits(bits.dtype)[1]
    return cast(where(isnan(x), greatest, where(bits < 0, -(bits & greatest), bits)), INT64)


def _sort_registers(x: Value, axis: int, descending: bool) -> tuple[Value, Value]:
    """Two networks, so that the values cost only a minimum and a maximum for each comparator."""
    found: dict[tuple[int, ...], tuple[Expr, Expr]] = {}
    for other in np.ndindex(x.shape[:axis] + x.shape[axis + 1 :]):
        line = [(*other[:axis], n, *other[axis:]) for n in range(x.shape[axis])]
        items = [x[at]._to(Type(x.dtype)) for at in line]
        ordered = [build.cast(value, x.dtype) for value in _sorted_values(items)]
        pairs = zip(ordered[:: -1 if descending else 1], _argsort(items, descending), strict=True)
        found |= zip(line, pairs, strict=True)
    columns = zip(*(found[at] for at in np.ndindex(x.shape)), strict=True)
    values, positions = (local_arrays.from_elements(x.shape, column) for column in columns)
    if is_float(x.dtype):
        values = straight_through(values, _gathered(x, axis, positions))
    return values, positions


def _gathered(x: Value, axis: int, positions: Value) -> Value:
    """`x` at `positions`, for its gradient. Those are stored, or each use would sort again.

    It needs no bounds checks, which the sorted values carry.
    """
    if (outer := local_arrays.outer_axes(positions._outer)) is not None:
        small = compute(x.shape, lambda *i: _unchecked(positions[i]), np.uint8)
        stored = local_arrays.viewed(local_arrays.lifted(small, outer), outer)
        positions = minimum(cast(stored, INT64), x.shape[axis] - 1)
    return compute(x.shape, lambda *i: _unchecked(x[(*i[:axis], positions[i], *i[axis + 1 :])]))


def _without_nans(items: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
    """`items` with infinity in place of each NaN, and an int32 that is one where there was."""
    if not is_float(dtype := items[0].dtype):
        return [*items], [const(0, INT32)] * len(items)
    are_nan = [build.apply("ne", x, x) for x in items]
    pairs = zip(are_nan, items, strict=True)
    keys = [build.apply("where", is_nan, const(math.inf, dtype), x) for is_nan, x in pairs]
    return keys, [build.cast(is_nan, INT32) for is_nan in are_nan]


def _sorted_values(items: Sequence[Expr]) -> list[Expr]:
    keys, nans = _without_nans(items)
    rows = _network([(key,) for key in keys], lambda a, b: build.apply("lt", a[0], b[0]))
    if not is_float(dtype := items[0].dtype):
        return [key for (key,) in rows]
    count, nan = build.combine("add", nans), const(math.nan, dtype)
    return [
        build.apply("where", build.apply("le", const(len(rows) - n, INT32), count), nan, key)
        for n, (key,) in enumerate(rows)
    ]


def _argsort(items: Sequence[Expr], descending: bool) -> list[Expr]:
    """Ties are broken by a tag: the position, which a NaN moves beyond those of infinities."""
    (keys, nans), length = _without_nans(items), const(len(items), INT32)
    shift = build.apply("neg", length) if descending else length
    tags = (
        build.apply("add", const(n, INT32), build.apply("mul", is_nan, shift))
        for n, is_nan in enumerate(nans)
    )

    def precedes(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
        ties = build.all_of([build.apply("eq", a[0], b[0]), build.apply("lt", a[1], b[1])])
        return build.apply("or", build.apply("lt", *(a[0], b[0])[:: -1 if descending else 1]), ties)

    rows = _network([*zip(keys, tags, strict=True)], precedes)
    found = (Scalar(build.cast(build.apply("mod", tag, length), INT64)) for _, tag in rows)
    # The clamp changes nothing, but shows the compiler that the position is in range.
    return [as_scalar(clip(position, 0, len(items) - 1))._expr for position in found]


def _network(
    rows: Sequence[Sequence[Expr]], precedes: Callable[[Sequence[Expr], Sequence[Expr]], Expr]
) -> list[Sequence[Expr]]:
    rows = list(rows)
    for low, high in _comparators(len(rows)):
        swaps, pairs = precedes(rows[high], rows[low]), [*zip(rows[low], rows[high], strict=True)]
        rows[low] = [build.apply("where", swaps, b, a) for a, b in pairs]
        rows[high] = [build.apply("where", swaps, a, b) for a, b in pairs]
    return rows


def _comparators(length: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort, for any length."""
    for run in (1 << n for n in range((length - 1).bit_length())):
        for gap in (run >> n for n in range(run.bit_length())):
            for low in range(gap % run, length - gap):
                is_lower_half = (low - gap % run) % (2 * gap) < gap
                if is_lower_half and low // (2 * run) == (low + gap) // (2 * run):
                    yield low, low + gap
