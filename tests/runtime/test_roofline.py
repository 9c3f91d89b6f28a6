"""A profile counts the arithmetic and the memory traffic that a formula asks for."""

import numpy as np
from devices import normal

import jitnet as jn
import jitnet.lang as jl


def costs(function, *arrays):
    operands = [jn.tensor(array, device="reference") for array in arrays]
    with jn.profile() as profile:
        function(*operands)
    return sum(k.operations for k in profile.kernels), sum(k.bytes for k in profile.kernels)


def test_a_matmul_at_symbolic_sizes():
    for rows in (3, 5, 7):
        expected = 2 * rows * 4 * 6, 4 * (rows * 4 + 4 * 6 + rows * 6)
        assert costs(jn.matmul, normal(rows, 4), normal(4, 6)) == expected


def test_a_gather_reads_only_the_rows_that_it_takes():
    rows = jn.op(lambda table, ids: jl.compute((2, 8), lambda i, j: table[ids[i], j]))
    assert costs(rows, normal(1000, 8), np.array([3, 5])) == (0, 2 * 8 + 2 * 4 * 2 * 8)


def test_a_kernel_in_a_loop_counts_for_each_iteration():
    squared = jn.op(lambda x: jl.loop(5, x, lambda _, state: state * state))
    assert costs(squared, np.ones(8, np.float32))[0] == 5 * 8
