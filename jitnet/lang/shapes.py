"""Shape arithmetic: between small values, the numbers in them, and flat positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from jitnet.compiler import build, index
from jitnet.compiler.dtypes import as_dtype
from jitnet.compiler.ir import ZERO
from jitnet.errors import TraceError
from jitnet.lang.scalars import INDEX, Scalar, as_index, as_scalar, from_expr
from jitnet.lang.tracing import current, user_line
from jitnet.lang.values import Value, compute


class Unknown(TraceError):
    """The elements of `value` are needed while tracing, but they depend on data."""

    def __init__(self, value: Value) -> None:
        super().__init__("a shape or setting cannot depend on a tensor's contents" + user_line())
        self.value = value


def known(x: Value) -> list[Any]:
    """The elements of `x`, flattened, where they follow from constants and sizes alone."""
    elements = current().known.elements(x.node)
    if elements is None:
        raise Unknown(x)
    return [from_expr(element) for element in elements]


def vector(items: Sequence[Any], dtype: DTypeLike = "int64") -> Value:
    """A vector of a few numbers, sizes or scalars."""

    def process(i: Scalar) -> Any:
        *others, element = [as_scalar(x).stored(as_dtype(dtype)) for x in items] or [ZERO]
        for position, other in reversed(list(enumerate(others))):
            element = build.apply("where", (i <= position).expr, other, element)
        return Scalar(element)

    return compute((len(items),), process, dtype)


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
