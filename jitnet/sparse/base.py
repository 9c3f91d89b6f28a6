"""`SparseBase`: a sparse tensor without its operations. It holds a pattern and the values."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

import jitnet.lang as jl
from jitnet.eager.base import Composite, TensorBase
from jitnet.eager.jit.dispatch import builtin, for_caller
from jitnet.eager.ops.convert import as_tensor_like
from jitnet.eager.tensors import Tensor, tensor
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.kernels.sparse import values as kernels
from jitnet.kernels.sparse.patterns import Pattern
from jitnet.lang.tracing import ACTIVE, current
from jitnet.sparse import patterns
from jitnet.utils import pytree
from jitnet.utils.identity import IdentityKey

once = builtin(kernels.once)
taken = builtin(kernels.taken)
_totals = builtin(kernels.totals)
_to_dense = builtin(kernels.to_dense)


@dataclass(frozen=True)
class _WithValues:
    """Rebuilds a sparse tensor from its values. Two are equal if they share one pattern."""

    kind: type[SparseBase]
    pattern: IdentityKey
    rank: int

    def __call__(self, leaves: list[Any]) -> SparseBase:
        [values], pattern = leaves, self.pattern.target
        if hasattr(values, "shape"):
            if len(values.shape) != self.rank:
                raise ShapeError(
                    "a transform cannot add or remove an axis of a sparse tensor: "
                    "pass or return its .values, and use .with_values"
                )
            _check_count(pattern, values)
        return self.kind(pattern, values)


def _check_count(pattern: Pattern, values: Any) -> None:
    if not values.shape or values.shape[0] != pattern.points.nnz:
        raise ShapeError(
            f"a sparse tensor with {pattern.points.nnz} entries needs as many values along their "
            f"first axis, but they have the shape {values.shape}"
        )


def check_real(x: Any) -> None:
    """Raise if `x` is complex."""
    if x.dtype.kind == "c":
        raise DTypeError(f"sparse tensors do not take {x.dtype}: use .real and .imag in turn")


def as_values(values: Any, device: str) -> Any:
    """`values` as a real, dense tensor. An array or a list goes to `device`."""
    values = as_tensor_like(values)
    if isinstance(values, Composite):
        raise DTypeError("the values of a sparse tensor must be a dense tensor")
    check_real(values)
    if isinstance(values, np.ndarray):
        return tensor(values, device=device) if ACTIVE.get() is None else for_caller(values)
    return values


class SparseBase(Composite, Tensor):
    """Values at some coordinates of the leading axes. Transforms see only the values."""

    __slots__ = ("_values",)
    _guarded_fields = ("_pattern", "_values")

    def __init__(self, pattern: Pattern, values: Any) -> None:
        self._pattern: Pattern = pattern
        self._values = values

    def _parts(self) -> tuple[Any, ...]:
        return self._pattern, self._values

    def _leaves(self) -> tuple[Callable[[list[Any]], Any], Sequence[Any]]:
        rank = len(self._values.shape)
        return _WithValues(type(self), IdentityKey(self._pattern), rank), [self._values]

    @property
    def shape(self) -> tuple[int, ...]:
        """The lengths of the sparse axes, and then of the dense ones."""
        return (*self._pattern.points.shape, *self._values.shape[1:])

    @property
    def dtype(self) -> jl.DType:
        """The element type."""
        dtype: jl.DType = self._values.dtype
        return dtype

    @property
    def device(self) -> str:  # type: ignore[override]
        """Where the values are."""
        return self._values.device if isinstance(self._values, TensorBase) else current().device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def sparse_axes(self) -> int:
        """The number of leading axes that are sparse."""
        return len(self._pattern.points.coordinates)

    @property
    def size(self) -> int:
        """The number of elements, stored or not."""
        return math.prod(self.shape)

    @property
    def nnz(self) -> int:
        """The number of stored entries, with any duplicates and explicit zeros."""
        return self._pattern.points.nnz

    @property
    def nbytes(self) -> int:
        """The number of bytes that the values and the pattern take."""
        return sum(x.size * x.dtype.itemsize for x in pytree.flatten_all(self)[0] if x is not None)

    @property
    def indices(self) -> Any:
        """The coordinates of the entries, as int64 of shape `[nnz, sparse_axes]`."""
        indices = patterns.indices_of(self._pattern.points)
        if isinstance(indices, TensorBase):
            indices._pattern = self._pattern
        return indices

    @property
    def values(self) -> Any:
        """The stored values, of shape `[nnz, *dense]`."""
        return self._values

    def with_values(self, values: Any) -> Self:
        """The tensor with this pattern and other `values`, which may be a Variable."""
        values = as_values(values, self.device)
        _check_count(self._pattern, values)
        return type(self)(self._pattern, values)

    def _totals(self) -> Any:
        """For each entry, the tensor's value at its place: the sum of the duplicates there."""
        first = self._pattern.first
        return self._values if first is None else _totals(first, self._values)

    def _with_totals(self, totals: Any) -> Self:
        """The inverse of `_totals`. The first of some duplicates holds their sum."""
        result, first = self.with_values(totals), self._pattern.first
        return result if first is None else self.with_values(once(first, result._values))

    def _addends(self) -> Any:
        """Values that add up to the same in a wider type, as booleans and integers might not."""
        return self._values if jl.is_float(self.dtype) else self.map(lambda x: x)._values

    def map(self, function: Callable[[Any], Any]) -> Self:
        """Apply `function` to the stored values alone, once duplicates have been summed."""
        return self._with_totals(function(self._totals()))

    def coalesce(self) -> Self:
        """The same tensor with its entries in row-major order, and duplicates summed."""
        if self._pattern.first is None and self._pattern.rows.entries is None:
            return self
        pattern, entries = patterns.coalesced(self._pattern)
        return type(self)(pattern, taken(self._totals(), entries))

    def to_dense(self) -> Any:
        """The dense tensor with the same elements."""
        return _to_dense(self._pattern.points, self._values)

    @property
    def requires_grad(self) -> bool:
        """Whether gradients can flow back through the values to a Variable."""
        return bool(self._values.requires_grad)

    def detach(self) -> Self:
        """The same tensor, whose values have no history and are no Variable."""
        return type(self)(self._pattern, self._values.detach())

    def to(self, device: str) -> Self:
        """The tensor on `device`. Gradients flow back across the move."""
        move = functools.partial(_moved, device)
        is_there = all(move(x) is x for x in self._pattern.points.extents)
        pattern = self._pattern if is_there else pytree.map_leaves(move, self._pattern)
        return type(self)(pattern, move(self._values))

    def dispose(self) -> None:
        """Let go of the values now. Other tensors may share the pattern, so that stays."""
        self._values.dispose()


def _moved(device: str, x: Any) -> Any:
    return None if x is None else x.to(device)


def check_sparse(name: str, *tensors: Any) -> None:
    """Raise unless all of `tensors` are sparse."""
    for x in tensors:
        if not isinstance(x, SparseBase):
            raise ArgumentError(
                f"{name} takes sparse tensors, not a {type(x).__name__}: convert it with "
                "jn.sparse.tensor"
            )
