"""A sum that is compared with its own maximum must round alike on both sides."""

import numpy as np
import pytest
from devices import gpu, normal

import jitnet as jn
import jitnet.lang as jl

on_both = pytest.mark.parametrize("device", ["cpu", "gpu"])


def run(f, device, *arrays):
    device = gpu() if device == "gpu" else device
    return jn.op(f)(*(jn.tensor(x, device=device) for x in arrays)).numpy()


def dot(a, b, i, j):
    return jl.sum(a[i, k] * b[j, k] for k in jl.range(a.shape[1]))


@on_both
def test_an_argmax_over_sums_that_depend_on_a_fold_s_state(device):
    def chain(a, b):
        def best(row):
            return jl.argmax(dot(a, b, row % len(a), j) for j in jl.range(len(b)))

        return jl.compute((len(a),), lambda i: jl.fold(2, 0, lambda _, last: best(i + last)))

    a, b = normal(9, 21), normal(40, 21)[::-1].copy()
    best = np.argmax(a @ b.T, 1)
    np.testing.assert_array_equal(run(chain, device, a, b), best[(np.arange(9) + best) % 9])


@on_both
def test_one_sum_of_a_ragged_row_equals_its_maximum(device):
    def winners(a, b, lengths):
        def process(i):
            best = jl.max(dot(a, b, i, j) for j in jl.range(lengths[i]))
            return jl.sum(dot(a, b, i, j) == best for j in jl.range(lengths[i]))

        return jl.compute((len(a),), process)

    a, b = normal(2, 8, 5)
    assert [run(winners, device, row[None], b, np.array([7])).item() for row in a] == [1] * 8
