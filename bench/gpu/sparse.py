"""Sparse times dense with both gradients on a GPU, beside PyTorch's CSR (cuSPARSE)."""

from functools import partial
from itertools import product

import torch

import jitnet as jn
from bench.gpu import timing
from bench.support import harness, matrices

SIZES = [(200_000, 16, 16), (200_000, 16, 64), (200_000, 16, 256), (20_000, 256, 64)]
"""Rows, entries in an average row, and columns of the dense operand."""


def compare(table: harness.Table, kind: str, sizes: tuple[int, int, int], rounds: int) -> None:
    size, degree, width = sizes
    matrix, operands = matrices.random_matrix(kind, size, degree), harness.normal(2, size, width)
    a, theirs = jn.sparse.tensor(matrix, "cuda"), torch.tensor(operands, device="cuda")
    dense = (jn.tensor(x, device="cuda") for x in operands)
    ours = partial(jn.jit(matrices.jitnet_step), a, *dense)
    peer = matrices.torch_step(matrix.cuda(), *theirs)
    expected = matrices.torch_step(matrix.cuda().double(), *theirs.double())()
    for name, call in ("jitnet", ours), ("PyTorch", peer):
        for result, answer in zip(call(), expected, strict=True):
            timing.checked_error(f"{name} on {kind} rows", result, answer, harness.TOLERANCE)
    times = timing.race(ours, peer, rounds=rounds)
    table.row(kind, f"{size:,}", f"{a.nnz:,}", width, *timing.compared(*times))


def main() -> None:
    rounds = harness.parser(__doc__).parse_args().rounds
    table = harness.Table(
        "Sparse times dense with both gradients",
        *("rows", "size", "entries", "width", "jitnet ms", "PyTorch ms", "speed-up"),
    )
    for kind, sizes in product(matrices.KINDS, SIZES):
        compare(table, kind, sizes, rounds)
    timing.print_hardware()


if __name__ == "__main__":
    main()
