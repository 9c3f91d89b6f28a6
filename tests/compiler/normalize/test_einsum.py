"""Sums of products become GEMMs, however they are spelled."""

import random

import numpy as np
import pytest
from devices import normal
from fuzzing.nests import Einsum, Relative, Taps, check_form

import jitnet as jn


def kernels_of(form, *arrays):
    return [x for x in jn.explain(lambda *operands: form(*operands), *arrays) if x.operations]


def check(form, *arrays):
    op = jn.jit(lambda *operands: form(*operands))
    check_form(form, op, arrays, np.random.default_rng(0), "reference")


@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize(("taps", "gemms"), [((-1, 0, 1), 1), ((0, 1, 4, 5), 1), ((3, 1, 0), 2)])
def test_the_taps_of_a_python_loop_are_one_gemm_if_they_lie_on_a_grid(taps, gemms, is_inside):
    form, arrays = Taps(taps, is_inside), (normal(16, 32), normal(8, 16, len(taps)))
    assert [kernel.schedule for kernel in kernels_of(form, *arrays)].count("contraction") == gemms
    check(form, *arrays)


def test_a_sum_of_three_operands_takes_the_cheaper_order():
    form, arrays = Einsum(("ac", "bc", "bd"), "ad"), normal(3, 200, 8)
    assert sum(kernel.operations for kernel in kernels_of(form, *arrays)) == 2 * 2 * 200 * 8 * 8
    check(form, *arrays)


@pytest.mark.parametrize("row", ["clipped", "distance", "data"])
def test_a_dot_product_with_a_row_of_a_small_table_is_a_lookup_in_a_gemm(row):
    table = normal(79 if row == "distance" else 5, 16)
    data = np.random.default_rng(0).integers(-1, 6, (40, 40))
    form, arrays = Relative(row, has_keys=True), (*normal(2, 1, 40, 16), table, data)
    assert [kernel.schedule for kernel in kernels_of(form, *arrays)].count("contraction") == 2
    check(form, *arrays)


def test_a_nan_in_a_row_that_nothing_chooses_spoils_no_gradient():
    form, (q, k), table = Relative("data", has_keys=False), normal(2, 1, 40, 16), normal(5, 16)
    table[3] = np.nan
    operands = (jn.tensor(x, device="reference") for x in (q, k, table, np.eye(40, dtype=int)))
    gradient = jn.grad(lambda *x: jn.op(lambda *y: form(*y))(*x).sum())(*operands)
    np.testing.assert_allclose(gradient.numpy()[0, 0], 39 * table[0] + table[1], 1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_einsum_is_right(seed):
    form = Einsum.draw(pick := random.Random(seed))
    check(form, *form.operands(pick, np.random.default_rng(seed)))
