"""Makes sparse tensors from coordinates, dense arrays, and those of scipy and PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import jitnet.lang as jl
from jitnet.eager import tensors as dense
from jitnet.eager.base import TensorBase
from jitnet.eager.guards.locations import is_traced
from jitnet.eager.jit.dispatch import builtin
from jitnet.eager.ops.convert import as_setting, as_tensor_like
from jitnet.errors import ArgumentError, DTypeError, ShapeError
from jitnet.kernels.sparse import values as kernels
from jitnet.kernels.utils.axes import as_shape
from jitnet.lang.tracing import ACTIVE
from jitnet.runtime.devices import canonical_device
from jitnet.sparse import patterns
from jitnet.sparse.base import as_values
from jitnet.sparse.tensors import SparseTensor

_from_dense = patterns.hoisted(builtin(kernels.from_dense))


def _device_of(*tensors: Any) -> str:
    if (trace := ACTIVE.get()) is not None:
        return trace.device
    return next((x.device for x in tensors if isinstance(x, TensorBase)), "cpu")


def _placed(x: Any, device: str) -> Any:
    return x if is_traced(x) else x.to(device)


def coo(indices: Any, values: Any, shape: Sequence[int], device: str | None = None) -> SparseTensor:
    """The tensor of `shape` that has `values[e]` at `indices[e]`, for each entry `e`.

    `indices` is `[nnz, S]` and `values` is `[nnz, *shape[S:]]`. Entries may come in any order, and
    duplicates add up. `values` may be a Variable, which every operation then reads anew.
    """
    indices, values = as_tensor_like(indices), as_tensor_like(values)
    shape = as_shape(as_setting(shape))
    home = _device_of(values, indices) if device is None else canonical_device(device)
    values = as_values(values, home)
    if isinstance(indices, np.ndarray):
        if indices.shape == (0,):  # an empty list has neither columns nor a type
            indices = np.zeros((0, max(len(shape) - values.ndim + 1, 1)), np.int64)
        indices = dense.tensor(indices, device=home)
    if indices.size and not jl.is_integer(indices.dtype):
        raise DTypeError(f"indices must be integers, but these are {indices.dtype}")
    depth = len(shape) - values.ndim + 1
    fits = values.ndim and depth > 0 and indices.shape == (values.shape[0], depth)
    if not fits or values.shape[1:] != shape[depth:]:
        raise ShapeError(
            f"the shape {shape} needs indices of shape [nnz, S], with a row for each entry, and "
            f"values of shape [nnz, *shape[S:]], but they have {indices.shape} and {values.shape}"
        )
    patterns.check_size(shape)
    if ACTIVE.get() is None:
        values = values.to(home)
        indices = indices if patterns.is_constant(indices) else indices.detach()
    return SparseTensor(patterns.of_indices(indices, shape[:depth], home), values)


def _entries(x: Any) -> tuple[Any, Any] | None:
    """The indices and values of a sparse tensor of scipy's or PyTorch's, in its own order."""
    if hasattr(x, "tocoo"):
        x = x.tocoo()
        return np.stack(x.coords, axis=1), x.data
    if hasattr(x, "to_sparse_coo") and "sparse" in str(x.layout):
        x = x.detach().to_sparse_coo()
        return x._indices().T.contiguous(), x._values().contiguous()
    return None


def tensor(
    x: Any, device: str = "cpu", *, dtype: DTypeLike | None = None, sparse_axes: int | None = None
) -> SparseTensor:
    """A copy of a sparse tensor of scipy's or PyTorch's, or the nonzero elements of a dense one.

    Only the first `sparse_axes` axes of a dense `x` become sparse; by default all do.
    """
    if isinstance(x, SparseTensor):
        result = x.to(device) if ACTIVE.get() is None else x
    elif entries := _entries(x):
        indices, values = (dense.tensor(as_tensor_like(part), device=device) for part in entries)
        result = coo(indices, values, tuple(x.shape))
    else:
        x = as_values(x, device)
        depth = x.ndim if sparse_axes is None else sparse_axes
        if not 1 <= depth <= x.ndim:
            raise ShapeError(f"a tensor of shape {x.shape} cannot have {depth} sparse axes")
        indices, values = _from_dense(_placed(x, device), depth)
        result = coo(indices, values, x.shape)
    if sparse_axes not in (None, result.sparse_axes):
        raise ArgumentError(f"x is sparse along {result.sparse_axes} axes, not {sparse_axes}")
    return result if dtype is None else result.astype(dtype)
