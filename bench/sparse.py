"""Sparse times dense with both gradients, on uniform and power-law rows, beside scipy and torch."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import scipy.sparse
import torch

import jitnet as jn
from bench.support import harness, matrices

SIZES = [(20_000, 16, 16), (20_000, 16, 64), (100_000, 16, 64), (20_000, 16, 256)]
"""Rows, entries in an average row, and columns of the dense operand."""
CHUNK = 1 << 15  # gathered elements, which stay in the cache


def scipy_step(a: scipy.sparse.csr_array, x: np.ndarray, cotangent: np.ndarray) -> Callable:
    """scipy has no sampled product, so numpy gathers rows for it. The transpose is made ahead."""
    transposed, (rows, columns), length = a.T.tocsr(), a.tocoo().coords, CHUNK // x.shape[1]
    chunks = [(rows[k : k + length], columns[k : k + length]) for k in range(0, a.nnz, length)]

    def step() -> list[np.ndarray]:
        dots = [np.einsum("ek,ek->e", cotangent.take(i, 0), x.take(j, 0)) for i, j in chunks]
        return [a @ x, np.concatenate(dots), transposed @ cotangent]

    return step


def eager_step(a: jn.sparse.SparseTensor, x: jn.Variable, cotangent: jn.Tensor) -> list:
    """The three results from the tape, with no `jn.jit`."""
    a.values.grad = x.grad = None
    result = a @ x
    result.backward(cotangent)
    return [result, a.values.grad, x.grad]


def compare(table: harness.Table, kind: str, sizes: tuple[int, int, int], rounds: int) -> None:
    size, degree, width = sizes
    matrix, operands = matrices.random_matrix(kind, size, degree), harness.normal(2, size, width)
    theirs = scipy.sparse.csr_array(
        (matrix.values().numpy(), matrix.indices().numpy()), matrix.shape
    )
    a, (x, cotangent) = jn.sparse.tensor(theirs), map(jn.tensor, operands)
    calls = {
        "jitnet": partial(jn.jit(matrices.jitnet_step), a, x, cotangent),
        "eager": partial(
            eager_step, a.with_values(jn.Variable(a.values)), jn.Variable(x), cotangent
        ),
        "PyTorch": matrices.torch_step(matrix, *map(torch.tensor, operands)),
        "scipy": scipy_step(theirs, *operands),
    }
    expected = scipy_step(theirs.astype(np.float64), *operands.astype(np.float64))()
    for name, call in calls.items():
        for result, answer in zip(call(), expected, strict=True):
            harness.checked_error(f"{name} on {kind} rows", result, answer)
    own, eager, *peers = harness.race(*calls.values(), rounds=rounds, block=0.2)
    times = (1e3 * seconds for seconds in (own, eager, *peers))
    table.row(kind, f"{size:,}", f"{a.nnz:,}", width, *times, min(peers) / own)


def main() -> None:
    rounds = harness.parser(__doc__).parse_args().rounds
    for threads in harness.THREADS:
        jn.set_threads(threads)
        torch.set_num_threads(threads)
        table = harness.Table(
            f"Sparse times dense with both gradients, {harness.thread_count(threads)}",
            *("rows", "size", "entries", "width", "jitnet ms", "eager ms", "PyTorch ms"),
            *("scipy ms", "speed beside the faster"),
        )
        for kind, sizes in product(matrices.KINDS, SIZES):
            compare(table, kind, sizes, rounds)
    harness.print_hardware("torch", "scipy")


if __name__ == "__main__":
    main()
