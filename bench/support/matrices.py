"""Random sparse matrices, and PyTorch's fastest way to a product with both its gradients."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import jitnet as jn

KINDS = ("uniform", "power law")


def random_matrix(kind: str, size: int, degree: int) -> torch.Tensor:
    """A square, coalesced COO matrix with about `degree` entries in an average row.

    Under a power law, the k-th longest row has a length in proportion to k ** -0.8.
    """
    random = np.random.default_rng(0)
    weights = np.ones(size) if kind == "uniform" else (random.permutation(size) + 1.0) ** -0.8
    lengths = np.round(weights * (size * degree / weights.sum())).astype(np.int64)
    rows = np.repeat(np.arange(size), lengths)
    indices = np.stack([rows, random.integers(0, size, len(rows))])
    values = random.standard_normal(len(rows), np.float32)
    return torch.sparse_coo_tensor(indices, values, (size, size), check_invariants=True).coalesce()


def jitnet_step(a: Any, x: Any, cotangent: Any) -> list[Any]:
    """`a @ x`, and the gradients of the values of `a` and of `x`."""
    products = []

    def loss(values: Any, x: Any) -> Any:
        products.append(a.with_values(values) @ x)
        return (products[0] * cotangent).sum()

    gradients = jn.grad(loss, (0, 1))(a.values, x)
    return [*products, *gradients]


def compressed(a: torch.Tensor) -> torch.Tensor:
    """`a` as CSR with 32-bit indices, which MKL and cuSPARSE take without a conversion."""
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    a = a.to_sparse_csr()
    parts = a.crow_indices().int(), a.col_indices().int(), a.values()
    return torch.sparse_csr_tensor(*parts, a.shape, check_invariants=True)


def torch_step(a: torch.Tensor, x: torch.Tensor, cotangent: torch.Tensor) -> Callable[[], list]:
    """The same three results by hand. The transpose is made ahead, which autograd does not do."""
    rows, columns = compressed(a), compressed(a.t().coalesce())

    def step() -> list[torch.Tensor]:
        sampled = torch.sparse.sampled_addmm(rows, cotangent, x.T, beta=0)
        return [rows @ x, sampled.values(), columns @ cotangent]

    return step
