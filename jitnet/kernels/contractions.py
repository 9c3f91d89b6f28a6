"""Tensor contractions: matmul, linear, einsum and tensordot."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jitnet.lang as jl
from jitnet.errors import ArgumentError, ShapeError
from jitnet.kernels.utils.axes import ndrange, normalize_axes
from jitnet.lang import Scalar, Value

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
_SIZE_HINT = 128  # stands for any symbolic size, so that choosing an order adds no guard


@jl.define
def matmul(a: Value, b: Value) -> Value:
    """Matrix multiplication over the last two axes, as in numpy. Batch axes broadcast."""
    if not a.ndim or not b.ndim:
        raise ShapeError(f"matmul takes no scalars, but got shapes {a.shape} and {b.shape}")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    k_a, k_b = a.shape[-1], b.shape[-2:][0]
    if k_a != k_b:
        raise ShapeError(f"cannot multiply shapes {a.shape} and {b.shape}: {k_a} is not {k_b}")
    batch = jl.broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def process(*index: Scalar) -> Scalar:
        outer, inner = index[: len(batch)], index[len(batch) :]
        i, j = inner[: len(rows)], inner[len(rows) :]
        a_batch, b_batch = (jl.broadcast_index(outer, x.shape[:-2], batch) for x in (a, b))
        return jl.sum(a[*a_batch, *i, k] * b[*b_batch, k, *j] for k in jl.range(k_a))

    return jl.compute((*batch, *rows, *columns), process, _result_type(a, b))


@jl.define
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """`x @ weight.T + bias`, with a `weight` of shape (outputs, inputs)."""
    if weight.ndim != 2 or not x.ndim or x.shape[-1] != weight.shape[1]:
        raise ShapeError(
            f"linear takes (..., inputs) and (outputs, inputs), not {x.shape} and {weight.shape}"
        )
    outputs, inputs = weight.shape
    if bias is not None and bias.shape != (outputs,):
        raise ShapeError(f"{outputs} outputs need a bias of shape ({outputs},), not {bias.shape}")

    def process(*index: Scalar) -> Scalar:
        *row, j = index
        total = jl.sum(x[*row, k] * weight[j, k] for k in jl.range(inputs))
        return total if bias is None else total + bias[j]

    return jl.compute((*x.shape[:-1], outputs), process)


class _Term(NamedTuple):
    """An operand of einsum. Each axis has a label: a letter, or a number under the ellipsis."""

    value: Value
    labels: tuple[str, ...]


@jl.define
def einsum(subscripts: str, *operands: Value) -> Value:
    """Einstein summation, as in numpy. Operands contract in pairs, smallest result first."""
    terms, output = _parse(subscripts, operands)
    sizes, dtype = _label_sizes(terms), _result_type(*operands)

    def needed(group: Sequence[int]) -> tuple[str, ...]:
        """The group's labels that the output or a term outside the group uses."""
        inside = [label for i in group for label in terms[i].labels]
        outside = [label for i, t in enumerate(terms) if i not in group for label in t.labels]
        return tuple(label for label in dict.fromkeys(inside) if label in (*output, *outside))

    def result_size(group: Sequence[int]) -> int:
        lengths = (sizes[label] for label in needed(group))
        return math.prod(n if type(n) is int else _SIZE_HINT for n in lengths)

    if len(terms) > 1:  # first sum out the labels that only one operand has
        terms = [_contract([term], needed([i]), sizes, dtype) for i, term in enumerate(terms)]
    while len(terms) > 2:
        pair = min(itertools.combinations(range(len(terms)), 2), key=result_size)
        merged = _contract([terms[i] for i in pair], needed(pair), sizes, dtype)
        terms = [merged, *(term for i, term in enumerate(terms) if i not in pair)]
    return _contract(terms, output, sizes, dtype).value


@jl.define
def tensordot(a: Value, b: Value, axes: Any = 2) -> Value:
    """Sum the products of `a` and `b` over pairs of axes. The others remain, those of `a` first.

    `axes` is a count, for the last axes of `a` and the first of `b`, or else the axes of each.
    """
    if isinstance(axes, int) and 0 <= axes <= min(a.ndim, b.ndim):
        axes = range(a.ndim - axes, a.ndim), range(axes)
    if not isinstance(axes, Sequence) or len(axes) != 2:
        raise ArgumentError(
            f"axes must be a count from 0 to {min(a.ndim, b.ndim)}, or a pair with the axes of "
            f"each operand, not {axes!r}"
        )
    of_a, of_b = normalize_axes(axes[0], a.ndim), normalize_axes(axes[1], b.ndim)
    if len(of_a) != len(of_b) or [a.shape[k] for k in of_a] != [b.shape[k] for k in of_b]:
        raise ShapeError(f"the axes {of_a} of {a.shape} do not match the axes {of_b} of {b.shape}")
    paired = dict(zip(of_b, of_a, strict=True))
    left = tuple(f"a{k}" for k in range(a.ndim))
    right = tuple(left[paired[k]] if k in paired else f"b{k}" for k in range(b.ndim))
    kept = tuple(label for label in (*left, *right) if (label in left) != (label in right))
    terms = [_Term(a, left), _Term(b, right)]
    return _contract(terms, kept, _label_sizes(terms), _result_type(a, b)).value


def _contract(
    terms: Sequence[_Term], kept: tuple[str, ...], sizes: Mapping[str, int], dtype: jl.DType
) -> _Term:
    """Multiply `terms`, and sum over each label that is not in `kept`."""
    summed = list({label: None for term in terms for label in term.labels if label not in kept})

    def summand(*index: Scalar) -> Scalar:
        at = dict(zip([*kept, *summed], index, strict=True))
        loads = (
            x[jl.broadcast_index([at[a] for a in axes], x.shape, [sizes[a] for a in axes])]
            for x, axes in terms
        )
        return functools.reduce(operator.mul, (jl.cast(load, dtype) for load in loads))

    def process(*index: Scalar) -> Scalar:
        return jl.sum(summand(*index, *rest) for rest in ndrange([sizes[a] for a in summed]))

    return _Term(jl.compute([sizes[label] for label in kept], process, dtype), kept)


def _parse(subscripts: str, operands: Sequence[Value]) -> tuple[list[_Term], tuple[str, ...]]:
    """Parse the subscripts into the labelled operands and the output's labels."""
    if not isinstance(subscripts, str):
        raise ArgumentError(f"einsum takes its subscripts first, not a {type(subscripts).__name__}")
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    parts = left.split(",")
    if len(parts) != len(operands):
        raise ArgumentError(f"{subscripts!r} names {len(parts)} operands, but got {len(operands)}")
    terms = []
    for part, x in zip(parts, operands, strict=True):
        terms.append(_Term(x, _labels(part, x.ndim - sum(map(str.isalpha, part)))))
        if len(terms[-1].labels) != x.ndim:
            raise ShapeError(f"the subscripts {part!r} do not fit an operand of shape {x.shape}")
    counts = Counter(label for term in terms for label in term.labels)
    once = sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
    output = _labels(right if arrow else "..." + "".join(once), sum(map(str.isdigit, counts)))
    if len(set(output)) != len(output) or not set(output) <= set(counts):
        raise ArgumentError(f"the output of {subscripts!r} must use the inputs' letters, once each")
    return terms, output


def _labels(part: str, hidden: int) -> tuple[str, ...]:
    """One operand's labels. Ellipsis axes are numbered from the right, so that they broadcast."""
    match = _SUBSCRIPTS.fullmatch(part)
    if match is None:
        raise ArgumentError(f"subscripts are letters and at most one '...', not {part!r}")
    before, ellipsis, after = match.groups()
    return (*before, *map(str, range(hidden if ellipsis else 0, 0, -1)), *after)


def _label_sizes(terms: Sequence[_Term]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            try:
                [sizes[label]] = jl.broadcast_shapes([sizes.get(label, 1)], [size])
            except ShapeError:
                name = repr(label) if label.isalpha() else "an axis under '...'"
                raise ShapeError(f"{name} has the sizes {sizes[label]} and {size}") from None
    return sizes


def _result_type(*operands: Value) -> jl.DType:
    return functools.reduce(operator.mul, (jl.cast(1, x.dtype) for x in operands)).dtype
