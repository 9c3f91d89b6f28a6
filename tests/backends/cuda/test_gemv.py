"""A few rows times constant weights on a GPU, plain or encoded, against numpy in float64."""

import numpy as np
import pytest
from devices import gpu, normal, runner
from numpy.testing import assert_allclose

import jitnet as jn
import jitnet.lang as jl


def checked(function, x, weights):
    """The kernels of `function`, which multiplies `x` by `weights`."""
    expected = x.astype(np.float64) @ weights
    bound = np.abs(expected).max() * (2e-3 if x.dtype == np.float16 else 1e-6)
    assert_allclose(runner(function, gpu())(x), expected, atol=bound)
    return jn.explain(jn.op(function), x, arch="sm_90")


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [(1, 70, 576, "float16"), (3, 130, 2048, "float32"), (1, 200, 12288, "float16")],
)
def test_a_gemv_is_one_kernel(m, n, k, dtype):
    w = normal(k, n, dtype=dtype)
    [kernel] = checked(lambda x: x @ jl.constant(w), normal(m, k, dtype=dtype), w)
    assert "reduce_scatter(" in kernel.source


@pytest.mark.parametrize(
    ("rows", "bits", "dtype", "kernels"),
    [(1, 4, "float16", 1), (2, 2, "float32", 1), (8, 8, "float32", 1), (20, 4, "float16", 2)],
)
def test_encoded_weights_stay_packed(rows, bits, dtype, kernels):
    (k, n), count, middle = (320, 70), 8 // bits, 1 << bits - 1
    codes = np.random.default_rng(0).integers(0, 1 << bits, (n, k // count, count))
    packed = (codes << bits * np.arange(count)).sum(2).astype(np.uint8)
    scales = normal(n, k // 32, dtype=dtype)

    def layer(x):
        def weight(i, j):
            byte = jl.cast(jl.constant(packed)[j, i // count], "int32")
            code = byte >> jl.cast(i % count * bits, "int32") & (1 << bits) - 1
            return (code - middle) * jl.constant(scales)[j, i // 32]

        return x @ jl.compute((k, n), weight, dtype)

    weights = (codes.reshape(n, k) - middle) * scales.astype(np.float64).repeat(32, 1)
    found = checked(layer, x := normal(rows, k, dtype=dtype), weights.T)
    assert len(found) == kernels
    others = x.nbytes + rows * n * x.itemsize if kernels == 1 else weights.size * x.itemsize
    assert found[0].bytes <= packed.nbytes + scales.nbytes + others
