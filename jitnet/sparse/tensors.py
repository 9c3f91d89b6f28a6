"""The sparse tensor that users hold, and the rules by which built-in ops take one."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from jitnet.compiler.ir.dtypes import Array
from jitnet.eager.jit.dispatch import Op
from jitnet.eager.ops import arrays
from jitnet.eager.ops.elementwise import astype
from jitnet.errors import DTypeError, GradientError, ShapeError
from jitnet.kernels.sparse.patterns import Ordering
from jitnet.sparse import elementwise, movement, patterns, products, reductions
from jitnet.sparse.base import SparseBase, taken

_RULES: dict[str, Callable[..., Any]] = {
    "matmul": products.matmul,
    "linear": products.linear,
    "transpose": movement.transpose,
    "swapaxes": movement.swapaxes,
    "concatenate": movement.concatenate,
    "stack": movement.stack,
    "tile": movement.tile,
    "repeat": movement.repeat,
    "sum": reductions.sum,
    "prod": reductions.prod,
    "mean": reductions.mean,
    "amax": reductions.max,
    "amin": reductions.min,
    "logsumexp": reductions.logsumexp,
}
"""By the name of a built-in op, what runs in its place. The elementwise ops share one rule."""

_SPELLINGS = {
    "toarray": ".to_dense()",
    "todense": ".to_dense()",
    "tocsr": ".to_csr() or .to_scipy()",
    "data": ".values",
    "grad": ".values.grad",
    "row": ".indices",
    "col": ".indices",
    "indptr": ".to_csr()",
    "multiply": "*",
    "power": "**",
    "dot": "@",
    "t": ".T",
    "sum_duplicates": ".coalesce()",
}
"""What to write for an attribute of scipy's or PyTorch's."""


def _refuse(what: str) -> NoReturn:
    raise DTypeError(
        f"{what} does not take a sparse tensor: call .to_dense(), or work on the stored values "
        "with .map(f), .values and .indices"
    )


class SparseTensor(SparseBase):
    """A tensor that stores some entries, and is zero elsewhere. Entries at one place add up.

    `jn.sparse.tensor` and `jn.sparse.coo` make one. The constructor is not public.
    """

    __slots__ = ()

    sum, prod, mean = reductions.sum, reductions.prod, reductions.mean
    max, min, logsumexp = reductions.max, reductions.min, reductions.logsumexp

    def _override(self, op: Op, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if op._name in elementwise.NAMES:
            return elementwise.apply(op, args, keywords)
        if op._name not in _RULES:
            _refuse(op._name)
        return _RULES[op._name](*args, **keywords)

    def _reshaped(self, shape: tuple[int, ...]) -> Any:
        return movement.reshape(self, shape)

    def _check_matrix(self, name: str) -> None:
        if self.ndim != 2:
            raise ShapeError(f"{name} needs a matrix, but the shape is {self.shape}")

    def to_csr(self) -> tuple[Any, Any, Any]:
        """A matrix's compressed rows: (row pointers, columns, values). Duplicates stay."""
        self._check_matrix("to_csr")
        x = movement.with_sparse_axes(self, 2)
        entries, *rows = x._pattern.rows
        if x._pattern.transposed is None:
            rows = patterns.compressed(x._pattern.points, Ordering(entries))
        starts, columns = (astype(part, "int64") for part in rows)
        return starts, columns, x.values if entries is None else taken(x.values, entries)

    def to_scipy(self) -> Any:
        """A copy as a `scipy.sparse.coo_array`, with the same entries in the same order."""
        x = movement.with_sparse_axes(self, self.ndim)
        coordinates = tuple(x.indices.numpy().T)
        scipy = importlib.import_module("scipy.sparse")  # jitnet does not depend on it
        return scipy.coo_array((x.values.numpy(), coordinates), shape=x.shape)

    def _host(self) -> Array:
        array: Array = self.to_dense()._host()
        return array

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"only a tensor of one element is a number; this is {self.shape}")
        return super().item()

    def backward(self, grad: Any = None, *, retain_graph: bool = False) -> NoReturn:
        """Refused, since `grad` could be meant for the entries or for all elements."""
        raise GradientError("backward() starts from a dense tensor, such as .sum() or .values")

    def _may_be_variable(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        """Also reached when code reads a slot that only a dense tensor fills."""
        if name in ("_data", "_edge", "_shared", "_tracked"):
            _refuse("this operation")
        advice = f"; write {_SPELLINGS[name]}" if name in _SPELLINGS else ""
        raise AttributeError(f"a sparse tensor has no attribute {name!r}{advice}")

    def __getitem__(self, key: Any) -> NoReturn:
        _refuse("indexing")

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> NoReturn:
        _refuse(f"numpy's {function.__name__}")

    def _foreign_ufunc(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc is not np.matmul or method != "__call__" or options:
            _refuse(f"numpy's {ufunc.__name__}")
        return arrays.matmul(*operands)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._parts()

    def __repr__(self) -> str:
        device = "" if self.device == "cpu" else f", device={self.device!r}"
        return f"SparseTensor(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype}{device})"
