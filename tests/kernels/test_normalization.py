"""Normalization against numpy in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from onnx_models import assert_same, normal
from sampling import examples

import jitnet as jn
from jitnet.errors import ShapeError


def standard(x, axes):
    x = x.astype(float)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@examples(6)
@given(
    array_shapes(min_dims=2, max_side=20),
    st.integers(1, 2),
    st.sampled_from([("float32", 2e-5), ("float64", 1e-10), ("float16", 1e-3)]),
)
def test_layer_and_rms_norms_follow_numpy(shape, rank, precision):
    (dtype, tolerance), tail, axes = precision, shape[-rank:], tuple(range(-rank, 0))
    x, weight, bias = (normal(*s, dtype=dtype, seed=k) for k, s in enumerate([shape, tail, tail]))
    expected = standard(x, axes) * weight + bias
    assert_same(jn.layer_norm(x, tail, weight, bias), expected.astype(dtype), tolerance, tolerance)
    expected = x / np.sqrt(np.mean(x.astype(float) ** 2, axes, keepdims=True) + 1e-5) * weight
    assert_same(jn.rms_norm(x, tail, weight, 1e-5), expected.astype(dtype), tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rms_norm_and_its_layer_default_to_the_types_epsilon(dtype):
    x = jn.tensor(small := normal(2, 3, dtype=dtype) / 1000, device="reference")
    expected = small / np.sqrt(np.mean(small**2, 1, keepdims=True) + np.finfo(dtype).eps)
    assert_same(jn.rms_norm(x, 3), expected, 2e-6)
    assert_same(jn.nn.RMSNorm(3, elementwise_affine=False)(x), expected, 2e-6)


def test_a_mean_that_dwarfs_the_spread_costs_no_accuracy():
    x = normal(3, 771) / 50 + np.float32(30000.1)
    x[0] = x[0, 0]
    y = np.asarray(jn.layer_norm(x, 771))
    assert_same(y, np.float32(standard(x, 1)), atol=1e-5)
    assert not y[0].any()


def test_nan_stays_in_its_row():
    x = np.float32([[1, np.nan, 3], [1, 2, 3]])
    assert_same(jn.layer_norm(x, 3), np.float32(standard(x, 1)))


def test_channel_norms_follow_numpy():
    x, weight, bias = normal(3, 6, 4, 5) + 100, normal(6), normal(6, seed=1)
    for norm, arguments, expected in [
        (jn.batch_norm, (None, None), standard(x, (0, 2, 3))),
        (jn.instance_norm, (), standard(x, (2, 3))),
        (jn.group_norm, (2,), standard(x.reshape(3, 2, -1), 2).reshape(x.shape)),
    ]:
        expected = expected * weight[:, None, None] + bias[:, None, None]
        assert_same(norm(x, *arguments, weight, bias), np.float32(expected), atol=1e-5)


@pytest.mark.parametrize("p", [1, 2, 3.5, np.inf])
def test_normalize_gives_unit_vectors_and_keeps_zeros(p):
    x = normal(4, 9)
    expected = x / np.linalg.norm(x, p, 1, keepdims=True)
    x[1] = expected[1] = 0
    assert_same(jn.normalize(x, p, eps=0), expected)


def test_mistakes_are_named():
    with pytest.raises(ShapeError, match=r"ends in \(4,\)"):
        jn.layer_norm(normal(2, 3), 4)
    with pytest.raises(ShapeError, match="into 2 groups"):
        jn.group_norm(normal(2, 3, 4), 2)
    with pytest.raises(ShapeError, match="the weight needs one element for each channel"):
        jn.instance_norm(normal(2, 3, 4), normal(4))


def test_statistics_are_as_accurate_where_channels_lie_last():
    x = normal(1, 64, 64, 16) + 0.3
    actual = jn.jit(lambda x: jn.instance_norm(x.transpose(0, 3, 1, 2)))(x).numpy()
    expected = standard(x.transpose(0, 3, 1, 2), (2, 3))
    assert np.linalg.norm(actual - expected) < 1.5e-7 * np.linalg.norm(expected)


def test_a_long_row_is_accurate_though_the_part_that_gives_its_pivot_lies_apart():
    x = normal(2, 32, 1024) * np.float32(0.01) + np.float32(1000)
    x[:, :2] += 5
    np.testing.assert_allclose(jn.layer_norm(x, (32, 1024)).numpy(), standard(x, (1, 2)), atol=2e-5)


def test_batch_statistics_of_float16_survive_an_offset_an_outlier_and_a_constant():
    x = (normal(4, 3, 9, 9) / 2 + 100).astype("float16")
    x[:, 0], x[1, 1, 2, 2] = 1000, 60_000
    actual = jn.nn.BatchNorm2d(3, dtype="float16")(x).numpy()
    np.testing.assert_allclose(actual, standard(x, (0, 2, 3)), rtol=1e-3, atol=1e-4)
