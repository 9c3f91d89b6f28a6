"""The schedule that reduces several rows of a matrix at once."""

import numpy as np
import pytest
from devices import normal, runner, with_vectors_of

import jitnet as jn

ARCHITECTURES = ["avx2", "avx512", "neon"]


def linear(x, w, bias):
    return jn.relu(jn.linear(x, w, bias))


def sources(function, *operands, arch="avx512"):
    return [kernel.source for kernel in jn.explain(function, *operands, arch=arch)]


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(("m", "k", "n"), [(2, 64, 16), (3, 4500, 37), (8, 259, 9)])
def test_a_few_rows_times_transposed_weights(arch, m, k, n):
    x, w, bias = normal(m, k), normal(n, k), normal(n)
    found = runner(linear, with_vectors_of(arch))(x, w, bias)
    np.testing.assert_allclose(found, np.maximum(x.astype(float) @ w.T + bias, 0), 1e-5, 1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float16", 2e-2)])
def test_the_few_rows_may_be_on_the_right_in_a_batch_and_of_any_float(dtype, tolerance):
    a, b = normal(3, 21, 130, dtype=dtype), normal(3, 2, 130, dtype=dtype)
    product = jn.jit(lambda a, b: jn.einsum("bmk,bnk->bmn", a, b))
    expected = np.einsum("bmk,bnk->bmn", a.astype(float), b.astype(float))
    np.testing.assert_allclose(product(a, b), expected, tolerance, tolerance)
    assert "add_each" in sources(product, a, b)[-1]


@pytest.mark.parametrize("m", [1, 2, 8])
def test_a_long_k_takes_one_kernel_and_packs_nothing(m):
    [source] = sources(linear, normal(m, 4096), normal(512, 4096), normal(512))
    assert "add_each" in source and "panel" not in source


def test_a_layer_after_a_flattened_convolution_packs_nothing_either():
    def head(x, filters, w):
        return jn.linear(jn.relu(jn.conv(x, filters)).reshape(4, -1), w)

    operands = normal(4, 16, 7, 7), normal(32, 16, 1, 1), normal(300, 32 * 7 * 7)
    x, filters, w = (x.astype(float) for x in operands)
    hidden = np.maximum(np.einsum("nchw,fc->nfhw", x, filters[..., 0, 0]), 0)
    np.testing.assert_allclose(jn.jit(head)(*operands), hidden.reshape(4, -1) @ w.T, 1e-4, 1e-3)
    assert "add_each" in sources(head, *operands)[-1]


def test_many_rows_or_a_short_k_take_the_gemm_schedule():
    for m, k in (16, 4096), (8, 64):
        assert "panel" in sources(linear, normal(m, k), normal(512, k), normal(512))[0]


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("name", ["sum", "max", "min"])
def test_the_rows_of_a_large_matrix_are_reduced_together(arch, name):
    x = normal(301, 1003)
    x[7, 1002], x[300, 0], x[8, 500] = np.nan, np.inf, -np.inf
    reduce = jn.jit(lambda x: getattr(jn, name)(x, 1))
    found = runner(reduce, with_vectors_of(arch))(x)
    np.testing.assert_allclose(found, getattr(x.astype(float), name)(1), 1e-5, 1e-4)
    assert "_each(" in sources(reduce, x, arch=arch)[0]
