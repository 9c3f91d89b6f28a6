"""Local arrays: values that depend on the indices of the `process` around them.

A local array is a formula, which each read of it inlines. One whose elements are separate scalars
lives in registers, and loops over it are unrolled. A large one that must be sorted or carried is
*lifted* instead, to a tensor with a leading axis for each index that it depends on.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from jitnet.compiler.ir.dtypes import DType
from jitnet.compiler.ir.expr import Expr, Var, const
from jitnet.compiler.ir.graph import static_shape
from jitnet.compiler.normalize.builder import freshen, masked
from jitnet.compiler.symbolic import build, index
from jitnet.lang.promotion import Type
from jitnet.lang.scalars import INDEX, Scalar
from jitnet.lang.tracing import current
from jitnet.lang.values import Shape, Value, compute, computed, domain_of, node_of


def fits_registers(arrays: Iterable[Value], most: int) -> bool:
    """Whether `arrays` have static shapes, and `most` elements or fewer in all."""
    shapes = [static_shape(array._node.shape) for array in arrays]
    return sum(math.inf if shape is None else math.prod(shape) for shape in shapes) <= most


def elements(x: Value) -> list[Scalar]:
    """The elements of a small array, in row-major order."""
    return [x[position] for position in np.ndindex(x.shape)]


def from_elements(shape: Shape, items: Sequence[Expr], dtype: DType | None = None) -> Value:
    """The array of `items`, in registers. An index that is not constant selects among them."""
    axes = domain_of(shape)
    position = index.ravel(axes)

    def selected(start: int, stop: int) -> Expr:
        if (middle := (start + stop) // 2) == start:
            return items[start]
        is_later = index.at_least(position, const(middle))
        return build.apply("where", is_later, selected(middle, stop), selected(start, middle))

    current().unrolled.update(axes)
    return computed(axes, Scalar(selected(0, len(items)), Type(dtype or items[0].dtype)), None)


def outer_axes(outer: Iterable[Expr]) -> list[Var] | None:
    """The leading axes for lifting over `outer`; None if that has a state or a ragged range."""
    free = current().predicate.free.union(outer) - current().counters()
    axes = sorted((x for x in free if isinstance(x, Var)), key=lambda var: var.serial)
    is_rectangular = len(axes) == len(free) and all(var.extent.is_size for var in axes)
    return axes if is_rectangular else None


def lifted(x: Value, outer: Sequence[Var]) -> Value:
    """The tensor that holds `x` at every value of `outer`, and zeros where no step is taken."""
    own = domain_of(x.shape)
    element = x[tuple(Scalar(axis, INDEX) for axis in own)]._stored()
    axes, [body] = freshen(outer, masked(current().predicate, element))
    return computed((*axes, *own), Scalar(body), None)


def viewed(tensor: Value, outer: Sequence[Var]) -> Value:
    """The inverse of `lifted`."""
    node = node_of(tensor)

    def element(*position: Scalar) -> Scalar:
        return Scalar(build.load(node, (*outer, *(i._expr for i in position))))

    return compute(tensor.shape[len(outer) :], element)
