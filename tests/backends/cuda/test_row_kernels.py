"""Norms and softmaxes on a GPU: how few kernels they take, and that they match the oracle."""

import numpy as np
import pytest
from devices import gpu, normal, runner, whole
from numpy.testing import assert_allclose

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.options import OPTIONS
from jitnet.kernels import reductions


def checked(function, *arrays, tolerance=1e-5):
    """The kernels of `function` on sm_90, whose results must be the oracle's."""
    results = (runner(function, device)(*arrays) for device in (gpu(), "oracle"))
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, tolerance, tolerance)
    return jn.explain(jn.op(function), *arrays, arch="sm_90")


def statistics(x, axis):
    mean = reductions.mean(x, axis, keepdims=True)
    return mean, jl.rsqrt(reductions.mean((x - mean) ** 2, axis, keepdims=True) + 1e-5)


@pytest.mark.parametrize("shape", [(37, 64), (5, 771), (3, 7, 4100)])
def test_a_norm_that_saves_its_statistics_is_one_kernel(shape):
    def norm(x):
        mean, scale = statistics(x, -1)
        return (x - mean) * scale, mean, scale

    assert len(checked(norm, normal(*shape))) == 1


def test_a_kernel_may_read_the_statistic_of_another_row():
    def shifted(x):
        total = reductions.sum(x, 1)
        return total, jl.compute(x.shape, lambda i, j: x[i, j] - total[x.shape[0] - 1 - i])

    checked(shifted, normal(37, 64))


def test_a_batch_norm_updates_its_running_statistics_where_it_finishes_them():
    layers = [jn.nn.BatchNorm2d(8).to(device) for device in (gpu(), "cpu")]
    x, step = normal(16, 8, 32, 32), jn.jit(layers[0])
    with jn.no_grad():
        for _ in range(3):
            assert_allclose(step(jn.tensor(x, device=gpu())).numpy(), layers[1](x), atol=1e-5)
        kernels = jn.explain(step, jn.tensor(x, device=gpu()))
    assert sum(kernel.bytes >= x.nbytes for kernel in kernels) == 2 and len(kernels) == 5
    for name, expected in layers[1].state_dict().items():
        assert_allclose(layers[0].state_dict()[name].numpy(), expected.numpy(), atol=1e-6)


def test_split_reductions_of_one_operand_share_both_kernels():
    def columns(x):
        return reductions.sum(x, 0), reductions.amax(x, 0), reductions.sum(x * x, 0)

    assert len(checked(columns, whole(9001, 24))) == 2


@pytest.mark.parametrize("length", [256, 301])
@pytest.mark.parametrize("name", ["softmax", "logsumexp"])
def test_a_long_softmax_reads_its_rows_once_for_both_statistics(name, length):
    x = 30 * normal(6, length)
    x[1, :100] = x[2, 40:] = x[3] = -np.inf
    x[4, 7], x[5, 200] = np.nan, np.inf
    function = getattr(jn, name)
    with OPTIONS.override(softmax_chunk=16):
        jitted = jn.jit(lambda x: function(x, -1))
        actual = jitted(tensor := jn.tensor(x, device=gpu())).numpy()
        reasons = [kernel.reason or "" for kernel in jn.explain(jitted, tensor)]
    assert_allclose(actual, function(jn.tensor(x, device="oracle"), -1).numpy(), 1e-5, 1e-5)
    assert any("by chunk" in reason for reason in reasons)


@pytest.mark.parametrize("shape", [(3, 8193), (2, 20001), (270, 33001)])
def test_a_long_row_that_aligns_no_vector_is_unrolled(shape):
    def centered(x):
        return x - reductions.amax(x, 1, keepdims=True), reductions.sum(x, 1)

    assert any("add_rows(" in kernel.source for kernel in checked(centered, whole(*shape)))


def test_an_operand_with_odd_rows_is_written_padded_and_never_copied():
    def gradients(logits, w, x):
        error = jl.cast(jl.exp(logits / 4), "float16")
        return error @ w, jl.compute(
            (37, 24), lambda j, k: jl.sum(error[i, j] * x[i, k] for i in jl.range(16))
        )

    arrays = whole(16, 37), whole(37, 24, dtype="float16"), whole(16, 24, dtype="float16")
    with OPTIONS.override(large_gemm_side=8, min_packed_reads=0, min_rounded_result=0):
        assert len(checked(gradients, *arrays, tolerance=2e-3)) == 3
