"""GEMMs of bytes on tensor cores, against numpy. They are exact."""

import itertools
import re

import numpy as np
import pytest
from devices import HAS_GPU, gpu
from numpy.testing import assert_array_equal

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.options import OPTIONS

SIGNS = list(itertools.product(["int8", "uint8"], repeat=2))


@pytest.fixture(params=[90, 80], ids="sm_{}".format)
def device(request):
    return gpu(request.param)


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def run(function, device, *arrays, precision=32):
    """The result, and the operand type of each tiled GEMM."""
    tensors, jitted = [jn.tensor(x, device=device) for x in arrays], jn.jit(function, precision)
    sources = "".join(kernel.source for kernel in jn.explain(jitted, *tensors))
    return jitted(*tensors).numpy(), re.findall(r"TileConfig\(.*?dtype='(\w+)'", sources)


def widened_matmul(a, b):
    return a.astype("int32") @ b.astype("int32")


@pytest.mark.parametrize(("left", "right"), SIGNS if HAS_GPU else SIGNS[1:3])
def test_each_pair_of_signs(device, left, right):
    a, b = codes(left, 70, 300), codes(right, 300, 40)
    actual, types = run(widened_matmul, device, a, b)
    assert types == ["i8"]
    assert_array_equal(actual, widened_matmul(a, b))


@pytest.mark.parametrize("subscripts", ["ik,jk->ij", "ik,jk->ji"])
def test_the_persistent_kernel(subscripts):
    a, b = codes("uint8", 136, 272), codes("int8", 200, 272)

    def layer(a, b):
        return jn.einsum(subscripts, a.astype("int32"), b.astype("int32"))

    with OPTIONS.override(force_persistent=True, persistent_blocks=2):
        tensors = [jn.tensor(x, device=gpu()) for x in (a, b)]
        [kernel] = jn.explain(jitted := jn.jit(layer), *tensors)
        assert "PERSISTENT_CONFIG" in kernel.source
        actual = jitted(*tensors).numpy()
    assert_array_equal(actual, np.einsum(subscripts, a.astype(int), b.astype(int)))


@pytest.mark.parametrize(("channels", "zero", "precision"), [(32, 0, 32), (3, 7, 16)])
def test_a_quantized_convolution_is_exact_at_any_precision(channels, zero, precision):
    x, w = codes("uint8", 2, channels, 9, 9), codes("int8", 24, channels, 3, 3)

    def layer(x):
        weights = jl.cast(jl.constant(w), "float32") * 0.25
        return jn.conv((x.astype("float32") - zero) * 0.5, weights, None, 1, 1)

    actual, types = run(layer, gpu(), x, precision=precision)
    padded = np.pad(x.astype(int) - zero, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    assert types == ["i8"]
    assert_array_equal(actual, np.einsum("ncijrs,fcrs->nfij", windows, w) / 8)


def test_scales_that_change_along_k_keep_it_on_floats():
    x, w = codes("int8", 40, 64), codes("int8", 48, 64)
    scales = np.float32([[1, 2]] * 48)

    def layer(x):
        q, s = jl.constant(w), jl.constant(scales)
        weights = jl.compute(w.shape, lambda n, k: jl.cast(q[n, k], "float32") * s[n, k // 32])
        return jn.linear(x.astype("float32"), weights)

    actual, types = run(layer, gpu(), x)
    assert types == ["f32"]
    assert_array_equal(actual, x.astype(int) @ (w * scales.repeat(32, 1)).T)
