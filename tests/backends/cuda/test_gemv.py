"""A few rows times constant weights on a GPU, plain or encoded, against numpy in float64."""

import numpy as np
import pytest
from devices import gpu, normal, runner
from numpy.testing import assert_allclose

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.ir.dtypes import as_dtype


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


@pytest.mark.parametrize(
    ("rows", "k", "bits", "dtype", "has_zeros"),
    [
        (1, 2048, 4, "float16", False),
        (8, 576, 4, "bfloat16", True),
        (3, 8192 + 2112, 4, "float16", True),
        (1, 1152, 2, "bfloat16", False),
        (5, 768, 1, "float16", True),
    ],
)
@pytest.mark.parametrize("has_norm", [False, True])
def test_bit_fields_with_16_bit_scales_run_on_tensor_cores(
    rows, k, bits, dtype, has_zeros, has_norm
):
    numbers, dtype, (n, block) = np.random.default_rng(0), as_dtype(dtype), (170, 128 // bits)
    codes = numbers.integers(0, 1 << bits, (n, k), np.uint8)
    zeros = numbers.integers(0, 1 << bits, (n, k // block), np.uint8) * has_zeros
    packed = zeros[:, ::2] | zeros[:, 1::2] << 4
    scales, x = normal(n, k // block).astype(dtype), normal(rows, k).astype(dtype)

    def layer(x):
        def weight(i, j):
            code = jl.cast(jl.constant(codes)[j, i] & (1 << bits) - 1, "int32")
            zero = jl.constant(packed)[j, i // (2 * block)] >> i // block % 2 * 4 & 15
            return (code - zero if has_zeros else code) * jl.constant(scales)[j, i // block]

        x = jn.rms_norm(x, (k,), eps=0) if has_norm else x
        return jl.cast(x @ jl.compute((k, n), weight, dtype), "float32")

    a = x.astype("f8")
    a = (a / np.sqrt((a * a).mean(1, keepdims=True))).astype(dtype) if has_norm else a
    w = (codes.astype(int) - zeros.repeat(block, 1)) * scales.astype("f8").repeat(block, 1)
    expected = a.astype("f8") @ w.astype(dtype).astype("f8").T
    bound = np.abs(expected).max() * (1e-3 if dtype == "float16" else 8e-3)
    assert_allclose(runner(layer, gpu())(x), expected, atol=bound)
    found = jn.explain(jn.op(layer), x, arch="sm_90")
    assert "mma_fragments(" in found[-1].source and len(found) == 1 + (has_norm and rows > 1)


@pytest.mark.parametrize("norm", [jn.rms_norm, jn.layer_norm])
@pytest.mark.parametrize(
    ("k", "dtype", "is_encoded"), [(2048, "f2", False), (328, "f4", False), (2112, "f2", True)]
)
def test_a_norm_and_a_gated_unit_are_one_kernel(norm, k, dtype, is_encoded):
    x, gain = normal(1, k, dtype=dtype), normal(k, dtype=dtype)
    codes = np.random.default_rng(0).integers(-8, 8, (2, k, 70), np.int8)

    def linear(x, codes):
        if is_encoded:
            return x @ (jl.cast(jl.constant(codes), dtype) * 2**-8)
        return x @ jl.constant((codes * 2.0**-8).astype(dtype))

    def layer(x):
        y = norm(x, (k,), jl.constant(gain), eps=0)
        return jn.tanh(linear(y, codes[0])) * linear(y, codes[1])

    y = x.astype("f8") - (norm is jn.layer_norm) * x.astype("f8").mean()
    gate, up = y / np.sqrt((y * y).mean()) * gain @ codes / 256
    bound = 5e-3 if dtype == "f2" else 1e-5
    assert_allclose(runner(layer, gpu())(x), np.tanh(gate) * up, atol=bound)
    assert len(jn.explain(jn.op(layer), x, arch="sm_90")) == 1


def test_a_norm_that_is_a_result_too_is_stored():
    x, w = normal(1, 256), normal(256, 128)

    def layer(x):
        return (y := jn.rms_norm(x, (256,), eps=0)), y @ jl.constant(w)

    y = x / np.sqrt((x * x).mean())
    for actual, expected in zip(runner(layer, gpu())(x), (y, y @ w), strict=True):
        assert_allclose(actual, expected, atol=1e-4)


def test_a_loop_may_take_its_weights_from_a_stack():
    x, w = normal(1, 128), normal(3, 128, 128) / 11

    def layers(x):
        def step(n, state):
            return state @ jl.compute((128, 128), lambda k, j: jl.constant(w)[n, k, j])

        return jl.loop(3, x, step)

    assert_allclose(runner(layers, gpu())(x), x.astype("f8") @ w[0] @ w[1] @ w[2], atol=1e-4)
