"""Channels-first networks: the phases of transposed convolutions, and the layouts after them."""

import numpy as np
import pytest
from devices import gpu, whole

import jitnet as jn
from jitnet.compiler.options import OPTIONS


def transposed(x, w, stride, padding):
    sizes = [(n - 1) * stride + taps for n, taps in zip(x.shape[2:], w.shape[2:], strict=True)]
    y = np.zeros((len(x), w.shape[1], *sizes), "f4")
    for r, s in np.ndindex(w.shape[2:]):
        rows, columns = (
            slice(a, a + stride * n, stride) for a, n in zip((r, s), x.shape[2:], strict=True)
        )
        y[:, :, rows, columns] += np.einsum("ncij,cf->nfij", x, w[:, :, r, s])
    return y[:, :, padding : sizes[0] - padding, padding : sizes[1] - padding]


@pytest.mark.parametrize(
    ("device", "taps", "stride", "padding"),
    [
        ("reference", (2, 5), 3, 0),
        ("reference", (4, 4), 2, 0),
        ("cpu", (3, 3), 2, 1),
        ("gpu", (3, 1), 2, 0),
    ],
)
def test_each_phase_is_a_gemm_over_its_own_taps(device, taps, stride, padding):
    x, w, device = whole(1, 8, 6, 7), whole(8, 16, *taps), gpu() if device == "gpu" else device
    layer = jn.jit(lambda x, w: jn.conv_transpose(x, w, None, stride, padding) + 1)
    with OPTIONS.override(min_phase_work=0):
        found = layer(jn.tensor(x, device=device), jn.tensor(w, device=device))
    np.testing.assert_array_equal(found.numpy(), transposed(x, w, stride, padding) + 1)


def test_a_result_of_odd_size_costs_only_the_taps_that_reach_it():
    x, w = whole(1, 16, 16, 16, 16), whole(16, 16, 3, 3, 3)
    kernels = jn.explain(lambda x, w: jn.conv_transpose(x, w, None, 2, 1), x, w)
    assert sum(kernel.operations for kernel in kernels) <= 2 * x.size * w[0].size
    assert {kernel.schedule for kernel in kernels} == {"map", "contraction"}


def test_a_norm_over_small_groups_reads_a_convolution_contiguously():
    layer = jn.jit(lambda x, w: jn.group_norm(jn.conv(x, w), 4))
    x, w = whole(2, 3, 20, 20), whole(16, 3, 3, 3)
    convolution, *_ = jn.explain(layer, x, w)
    assert "x2[i1 * 5184 + i2 * 324 + i3 * 18 + i4] =" in convolution.formula
    expected = layer(*(jn.tensor(a, "float64", "reference") for a in (x, w)))
    np.testing.assert_allclose(layer(x, w), expected, atol=1e-5)


def test_a_padded_window_over_a_long_axis_is_one_kernel():
    pool = jn.jit(lambda x: jn.max_pool(x, 8, 1, 4, 3))
    assert len(jn.explain(pool, whole(8, 16, 2048))) == 1


@pytest.mark.parametrize("arch", ["avx2", "sm_90"])
def test_the_gradients_are_two_plain_convolutions(arch):
    x, w, dy = whole(4, 64, 16, 16), whole(64, 3, 4, 4), whole(4, 3, 32, 32)

    def gradients(x, w, dy):
        return jn.vjp(lambda x, w: jn.conv_transpose(x, w, None, 2, 1), x, w)[1](dy)

    kernels = jn.explain(jn.jit(gradients), x, w, dy, arch=arch)
    gemms = [kernel.operations for kernel in kernels if kernel.schedule == "contraction"]
    assert len(gemms) == 2
    assert max(gemms) <= 1.05 * 2 * x.size * w[0].size
    assert "ordered" not in [kernel.schedule for kernel in kernels]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int32"])
def test_the_result_has_the_type_of_the_operands(dtype):
    x, w = whole(1, 2, 3, 3), whole(2, 3, 2, 2)
    y = jn.conv_transpose(*(jn.tensor(a, dtype, "reference") for a in (x, w)), None, 2)
    assert y.dtype == dtype
    np.testing.assert_array_equal(y.astype("float32"), transposed(x, w, 2, 0))


def test_derivatives_of_any_order_hold_for_groups_and_dilations():
    x, w = (jn.tensor(whole(*shape), device="reference") for shape in [(2, 4, 5), (4, 3, 3)])

    def layer(x, w):
        return jn.conv_transpose(x, w, None, 3, 2, 1, groups=2, dilation=2)

    y, tangent = jn.jvp(layer, (x, w), (x, w))
    np.testing.assert_array_equal(tangent, 2 * y)  # it is bilinear
    slope = jn.grad(lambda w: (layer(x, w) ** 2).sum() / 2)
    np.testing.assert_array_equal(jn.jvp(slope, (w,), (w,))[1], slope(w))  # and that is linear
    assert (slope(w) * w).sum().item() == (y * y).sum().item()
