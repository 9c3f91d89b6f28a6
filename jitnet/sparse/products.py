"""Matrix multiplication with a sparse operand, and the sampled product of two dense ones."""

from __future__ import annotations

from typing import Any

from jitnet.eager.jit.dispatch import builtin
from jitnet.eager.ops import arrays
from jitnet.eager.ops.convert import as_tensor_like
from jitnet.errors import DTypeError, ShapeError
from jitnet.kernels.sparse import products as kernels
from jitnet.sparse.base import SparseBase, as_values, check_real, check_sparse
from jitnet.sparse.movement import with_sparse_axes

_spmm = builtin(kernels.spmm)
_spmm.gradient(kernels.spmm_gradient)
_sddmm = builtin(kernels.sddmm)
_sddmm.gradient(kernels.sddmm_gradient)
_batched_spmm = builtin(kernels.batched_spmm)


def _dense(x: Any, device: str) -> Any:
    """Check a dense operand. An array goes to `device`, so that its transpose is made there."""
    if isinstance(x, SparseBase):
        raise DTypeError("there is no product of two sparse tensors: call .to_dense() on one")
    check_real(x)
    return x if device == "cpu" else as_values(x, device)


def _moved(x: Any, source: int, destination: int) -> Any:
    is_there = source % x.ndim == destination % x.ndim
    return x if is_there else arrays.moveaxis(x, source, destination)


def _along(matrix: SparseBase, x: Any, axis: int) -> Any:
    """Multiply each vector along `axis` of `x` by `matrix`, which has no dense axis."""
    return _moved(_spmm(matrix._pattern, matrix._addends(), _moved(x, axis, 0)), 0, axis)


def _sparse_times_dense(a: SparseBase, b: Any) -> Any:
    if a.sparse_axes < a.ndim and b.ndim <= 2:
        return a.with_values(arrays.matmul(a._addends(), b))
    a = with_sparse_axes(a, a.ndim)
    if a.ndim == 2:
        return _along(a, b, -min(b.ndim, 2))
    if a.ndim == 1:
        return arrays.squeeze(_sparse_times_dense(a.reshape(1, a.shape[0]), b), -min(b.ndim, 2))
    if b.ndim == 1:
        return arrays.squeeze(_sparse_times_dense(a, arrays.expand_dims(b, 1)), -1)
    return _batched_spmm(a._pattern.points, a._addends(), b)


def _dense_times_sparse(a: Any, b: SparseBase) -> Any:
    b = with_sparse_axes(b, b.ndim)
    if b.ndim == 1:
        return arrays.squeeze(_along(b.reshape(1, b.shape[0]), a, -1), -1)
    if b.ndim == 2:
        return _along(b.T, a, -1)
    if a.ndim == 1:
        return _sparse_times_dense(b.mT, a)
    return arrays.swapaxes(_sparse_times_dense(b.mT, arrays.swapaxes(a, -2, -1)), -2, -1)


def matmul(a: Any, b: Any) -> Any:
    """`a @ b` as in numpy, where one of them is sparse."""
    a, b = (a, _dense(b, a.device)) if isinstance(a, SparseBase) else (_dense(a, b.device), b)
    if not a.ndim or not b.ndim:
        raise ShapeError(f"matmul takes no scalars, but got shapes {a.shape} and {b.shape}")
    if (k_a := a.shape[-1]) != (k_b := b.shape[-2:][0]):
        raise ShapeError(f"cannot multiply shapes {a.shape} and {b.shape}: {k_a} is not {k_b}")
    return _sparse_times_dense(a, b) if isinstance(a, SparseBase) else _dense_times_sparse(a, b)


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """`x @ weight.T + bias`, where `x` or `weight` is sparse."""
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        shapes = " and ".join(str(y.shape) for y in (weight, bias) if y is not None)
        raise ShapeError(f"linear takes (outputs, inputs) and (outputs,), not {shapes}")
    weight = _dense(weight, x.device) if isinstance(x, SparseBase) else weight
    product = arrays.matmul(x, arrays.transpose(weight))
    return product if bias is None else product + bias


def sampled_matmul(mask: SparseBase, a: Any, b: Any) -> SparseBase:
    """The matrix `a @ b` at the entries of `mask` alone (SDDMM). Its values are not read."""
    check_sparse("jn.sparse.sampled_matmul", mask)
    a, b = (_dense(as_tensor_like(x), mask.device) for x in (a, b))
    are_matrices = mask.ndim == a.ndim == b.ndim == 2
    if not (are_matrices and a.shape[1] == b.shape[0] and mask.shape == (a.shape[0], b.shape[1])):
        raise ShapeError(
            "sampled_matmul takes the shapes (M, N), (M, K) and (K, N), "
            f"not {mask.shape}, {a.shape} and {b.shape}"
        )
    mask = with_sparse_axes(mask, 2)
    return mask._with_totals(_sddmm(mask._pattern, a, arrays.transpose(b)))
