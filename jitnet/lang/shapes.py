"""Shape arithmetic: converts between small tensors, Python numbers and flat offsets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from jitnet.compiler.ir.dtypes import INT64, as_dtype, is_float
from jitnet.compiler.ir.expr import ZERO
from jitnet.compiler.ir.graph import Compute
from jitnet.compiler.symbolic import build, index
from jitnet.lang.promotion import promote
from jitnet.lang.scalars import INDEX, Scalar, as_index, as_scalar, from_expr
from jitnet.lang.tracing import current, trace_error
from jitnet.lang.values import Value, as_value, compute, node_of


class GraphBreak(BaseException):  # not an Exception, so that no handler in an op swallows it
    """The trace cannot go on until `value` has been computed and read."""

    def __init__(self, value: Value) -> None:
        self.value = value


def known(x: Any) -> list[Any]:
    """The elements of `x` as a flat list of numbers and sizes, for use in shapes.

    What follows from constants and sizes costs nothing. Otherwise this is a graph break: the
    plan ends here, the elements are read back, and another plan goes on with them.
    """
    trace, x = current(), as_value(x)
    if (elements := static_value(x)) is not None:
        return elements
    if trace.is_mapped(node_of(x)):
        raise trace_error(
            "jn.vmap cannot map a shape, a setting or a check that depends on a tensor's contents, "
            "since each example would have its own: use jn.where, or loop over the examples"
        )
    if trace.scope is not None:
        raise trace_error("inside a loop, a shape or setting cannot depend on a tensor's contents")
    if not trace.read_back:
        raise GraphBreak(x)
    trace.breaks.append(node_of(x))
    return trace.read_back.pop(0)


def known_greatest(x: Value) -> list[Any]:
    """`known`, of the elementwise maximum of `x` over the examples of each open `vmap`."""
    node = node_of(x)
    for batch in reversed(current().batches):
        node = batch.greatest(node)
    return known(Value(node))


def static_value(x: Value) -> list[Any] | None:
    """What `known` would give, if that costs nothing; otherwise None."""
    elements = current().known.elements(node_of(x))
    return None if elements is None else [from_expr(element) for element in elements]


def element(x: Value) -> Scalar:
    """The one element of `x`. If it is a formula of sizes and loop counters, then that formula."""
    node = node_of(x)
    if isinstance(node, Compute) and not node.shape and not node.body.reads:
        return Scalar(node.body)
    return x[(0,) * x.ndim]


def vector(items: Sequence[Any], dtype: DTypeLike | None = None) -> Value:
    """A vector of a few numbers, sizes or scalars: int64 by default, unless one is a float."""
    scalars = list(map(as_scalar, items))
    if dtype is None:
        common = promote([INDEX, *(x._type for x in scalars)]).dtype
        dtype = common if is_float(common) else INT64

    def process(i: Scalar) -> Any:
        current().unrolled.add(i._expr)
        *others, element = [x._stored(as_dtype(dtype)) for x in scalars] or [ZERO]
        for position, other in reversed(list(enumerate(others))):
            element = build.apply("where", (i <= position)._expr, other, element)
        return Scalar(element)

    return compute((len(scalars),), process, dtype)


def unravel(position: Any, shape: Sequence[int]) -> tuple[Scalar, ...]:
    """The index within `shape` of a row-major flat `position`."""
    parts = index.unravel(as_index(position), [as_index(size) for size in shape])
    return tuple(Scalar(part, INDEX) for part in parts)


def ravel(index: Sequence[Any], shape: Sequence[int]) -> Scalar:
    """The row-major flat position of `index` within `shape`."""
    position: Any = as_scalar(0)
    for i, size in zip(index, shape, strict=True):
        position = position * size + i
    return as_scalar(position)
