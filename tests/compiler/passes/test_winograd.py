"""A 3 x 3 filter with constant weights, or its gradient, runs in stages to the plain sum."""

import numpy as np
import pytest
from devices import normal
from numpy.lib.stride_tricks import sliding_window_view

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.options import OPTIONS


@pytest.fixture(autouse=True)
def as_if_channels_last():
    """A single layer's operands are row-major, with which the direct sum is often faster."""
    with OPTIONS.override(winograd_transposing=0):
        yield


def correlated(x, w, padding=0):
    padded = np.pad(x.astype("f8"), [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2])
    return np.einsum(
        "ncijrs,fcrs->nfij", sliding_window_view(padded, (3, 3), (2, 3)), w, optimize=True
    )


def fallbacks(function, *operands):
    """The keys of the direct convolutions, of which each use of Winograd's algorithm has one."""
    return [k.key for k in jn.explain(function, *operands) if k.schedule == "fallback"]


def assert_close(actual, expected):
    assert jn.testing.compare(actual, expected).relative < 1e-5


def assert_each_close(actual, expected):
    """Every element is right beside its own size, or beside one."""
    np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-3, atol=1e-3)


def ran_winograd(function, *operands):
    direct = fallbacks(function, *operands)
    with jn.profile() as profile:
        function(*operands)
    return bool(direct) and not any(k.launches for k in profile.kernels if k.key in direct)


@pytest.mark.parametrize(("height", "width", "padding"), [(16, 16, 1), (17, 14, 0), (7, 6, 1)])
def test_a_convolution_keeps_what_is_fused_after_it(height, width, padding):
    x, w, bias = normal(2, 67, height, width), normal(70, 67, 3, 3), normal(70)
    plain, weight = correlated(x, w, padding), jn.tensor(w)
    skip = normal(*plain.shape)

    @jn.jit
    def layer(x, bias, skip):
        return jn.relu(jn.conv(x, weight, bias, padding=padding) + skip)

    assert ran_winograd(layer, x, bias, skip)
    assert_close(layer(x, bias, skip), np.maximum(plain + bias[:, None, None] + skip, 0))


def test_large_filters_are_transformed_once():
    x, weight = normal(2, 256, 14, 14), jn.tensor(normal(256, 256, 3, 3))
    kernels = jn.explain(lambda x: jn.conv(x, weight, padding=1), x)
    assert any(kernel.schedule == "fallback" for kernel in kernels)
    assert not any("decoded" in kernel.source for kernel in kernels)


def test_a_users_filter_at_changing_sizes():
    w = jn.tensor(weights := normal(3, 3, 32, 32))

    @jn.op
    def filtered(x):
        def process(i, j, f):
            taps = ((r, s, c) for r in jl.range(3) for s in jl.range(3) for c in jl.range(32))
            return jl.sum(x[i + r, j + s, c] * w[r, s, c, f] for r, s, c in taps)

        return jl.compute((x.shape[0] - 2, x.shape[1] - 2, 32), process)

    assert fallbacks(filtered, normal(30, 30, 32))
    for height, width in [(30, 30), (21, 19), (3, 4), (8, 33)]:
        x = normal(height, width, 32)
        expected = correlated(x.transpose(2, 0, 1)[None], weights.transpose(3, 2, 0, 1))
        assert_close(filtered(x), expected[0].transpose(1, 2, 0))


def test_groups_and_a_crop_whose_surroundings_are_nan():
    x, w = normal(1, 64, 24, 24), normal(64, 32, 3, 3)
    x[:, :, 19:] = x[:, :, :, 19:] = np.nan
    weight = jn.tensor(w)
    layer = jn.jit(lambda x: jn.conv(x[:, :, :19, :19], weight, groups=2))
    halves = map(correlated, np.split(x[:, :, :19, :19], 2, 1), np.split(w, 2))
    assert fallbacks(layer, x)
    assert_close(layer(x), np.concatenate(list(halves), 1))


def layer_of(w):
    weight = jn.tensor(w)
    return jn.jit(lambda x: jn.conv(x, weight, padding=1))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("fill", [np.nan, np.inf, -9999, 1e6, 1e20, 3e38])
def test_an_outlier_reaches_only_the_windows_that_hold_it(fill):
    layer = layer_of(w := normal(32, 32, 3, 3) / 16)
    for where in np.s_[3, 9, 9], np.s_[0, 0, 0], np.s_[31, 15, 6], np.s_[:, 5:, 7:]:
        x, marks = normal(1, 32, 16, 16), np.zeros((1, 32, 16, 16))
        expected = correlated(x, w, 1)
        x[0][where], marks[0][where] = fill, 1
        far = correlated(marks, abs(w), 1) == 0
        np.testing.assert_allclose(layer(x).numpy()[far], expected[far], atol=1e-4)
        assert (layer(x).numpy()[~far] != expected[~far]).all()
    assert ran_winograd(layer, normal(1, 32, 16, 16))


def test_a_channel_in_a_small_unit_hides_no_outlier():
    x, w = normal(1, 32, 16, 16), normal(32, 32, 3, 3) / 16
    x[:, 0] += 1e6
    w[:, 0] /= 1e6
    layer = layer_of(w)
    assert ran_winograd(layer, x)
    x[0, 1, 9, 9] = 1e6
    assert_each_close(layer(x), correlated(x, w, 1))


def even(*shape):
    """An input that passes the check, however its channels are weighted."""
    return abs(normal(*shape)) + 0.5


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("size", [1e4, -1e6, 1e20, np.inf, np.nan])
def test_an_outlier_weight_adds_nothing_where_it_meets_zeros(size):
    x, w = even(1, 32, 16, 16), normal(32, 32, 3, 3) / 16
    assert ran_winograd(layer_of(w), x)
    x[0, 5, 7, 7] = 0
    for tap in (0, 0), (1, 1):
        spoiled = w.copy()
        spoiled[3, 5, *tap] = size
        assert_each_close(layer_of(spoiled)(x), correlated(x, spoiled, 1))


@pytest.mark.parametrize("small", [np.s_[3, :], np.s_[:, 5]], ids=["filter", "channel"])
def test_a_small_unit_hides_no_outlier_weight(small):
    x, w = even(1, 32, 16, 16), normal(32, 32, 3, 3) / 16
    units = np.ones((32, 32), np.float32)
    units[small] = 1e-6
    w *= units[:, :, None, None]
    x /= units[0, :, None, None]
    w[3, 5, 0, 0] = 0.1
    scale = units[:, 0, None, None]
    assert_each_close(layer_of(w)(x) / scale, correlated(x, w, 1) / scale)


@pytest.mark.parametrize("channel", [0, 16, 32])
def test_a_huge_window_of_weights_hides_no_outlier_in_the_input(channel):
    x, w = even(1, 33, 16, 16), normal(33, 33, 3, 3) / 16
    assert ran_winograd(layer_of(w), x)
    w[channel, channel] = 1e6
    x[0, 1, 7, 7] = 1e6
    assert_each_close(layer_of(w)(x), correlated(x, w, 1))


def test_dead_filters_and_channels_are_no_outliers():
    x, w = even(1, 32, 16, 16), normal(32, 32, 3, 3) / 16
    w[:, 5] *= 1e-15  # as weight decay and a folded batch norm leave them
    w[3] *= 1e-8
    w[3, 5] *= 1e11
    w[4] = w[:, 6] = 0
    layer = layer_of(w)
    assert ran_winograd(layer, x)
    assert_close(layer(x), correlated(x, w, 1))


def test_equal_layers_judge_their_own_weights():
    x, weights = even(1, 32, 16, 16), normal(3, 32, 32, 3, 3) / 16
    weights[1, 3, 5, 0, 0] = 1e6
    constants = list(map(jn.tensor, weights))
    layers = jn.jit(lambda x: [jn.conv(x, weight, padding=1) for weight in constants])
    with jn.profile() as profile:
        results = layers(x)
    assert sum(k.launches for k in profile.kernels if k.schedule == "fallback") == 1
    for y, w in zip(results, weights, strict=True):
        assert_each_close(y, correlated(x, w, 1))


def test_equal_layers_keep_their_own_weights():
    x, weights = normal(1, 32, 16, 16), normal(4, 32, 3, 3, 32).transpose(0, 1, 4, 2, 3) / 16
    layers, expected = list(map(jn.tensor, weights)), x

    @jn.jit
    def chain(x):
        for weight in layers:
            x = jn.conv(x, weight, padding=1)
        return x

    for w in weights:
        expected = correlated(expected, w, 1)
    assert fallbacks(chain, x)
    assert_close(chain(x), expected)


@pytest.mark.parametrize("settings", [{"stride": 2}, {"dilation": 2}])
def test_other_windows_are_summed_plainly(settings):
    weight = jn.tensor(normal(32, 32, 3, 3))
    assert not fallbacks(lambda x: jn.conv(x, weight, **settings), normal(1, 32, 32, 32))


def gradients(x, w, dy, padding):
    return jn.grad(lambda xs: (jn.conv(*xs, padding=padding) * dy).sum())([x, w])


@pytest.mark.parametrize(("shape", "padding"), [((6, 40, 23, 20), 1), ((24, 67, 10, 9), 0)])
def test_both_gradients_of_changing_weights_are_staged(shape, padding):
    x, w = normal(*shape), normal(90, shape[1], 3, 3)
    dy = normal(*correlated(x, w, padding).shape)
    assert len(fallbacks(jn.jit(gradients), x, w, dy, padding)) == 2
    assert ran_winograd(jn.jit(gradients), x, w, dy, padding)
    dx, dw = jn.jit(gradients)(x, w, dy, padding)
    assert_close(dx, correlated(dy, w[:, :, ::-1, ::-1].swapaxes(0, 1), 2 - padding))
    padded = np.pad(x.astype("f8"), [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2])
    windows = sliding_window_view(padded, (3, 3), (2, 3))
    assert_close(dw, np.einsum("ncijrs,nfij->fcrs", windows, dy, optimize=True))

    # A fill value that the loss masks out changes nothing.
    dy[0, :, :8, :8] = 0
    expected = np.einsum("ncijrs,nfij->fcrs", windows, dy, optimize=True)
    x[0, 3, 5, 5] = 1e20
    assert_each_close(jn.jit(gradients)(x, w, dy, padding)[1], expected)

    # Nor does a huge weight where it meets the padding.
    spoiled, level = w.copy(), even(*dy.shape)
    spoiled[3, 5, 0, 0] = 1e6
    dx, _ = jn.jit(gradients)(x, spoiled, level, padding)
    assert_each_close(dx, correlated(level, spoiled[:, :, ::-1, ::-1].swapaxes(0, 1), 2 - padding))

    x[0, 3, 5, 5], dy[1, 2, 0, 0] = 0, np.nan
    dx, dw = jn.jit(gradients)(x, w, dy, padding)
    assert_each_close(dx, correlated(dy, w[:, :, ::-1, ::-1].swapaxes(0, 1), 2 - padding))
    assert_each_close(dw[3:], expected[3:])


def test_a_forward_pass_over_changing_weights_is_summed_plainly():
    assert not fallbacks(jn.conv, normal(8, 64, 28, 28), normal(64, 64, 3, 3))


def test_the_reference_sums_plainly():
    weight = jn.tensor(normal(32, 32, 3, 3), device="reference")
    x = jn.tensor(normal(1, 32, 32, 32), device="reference")
    assert not fallbacks(lambda x: jn.conv(x, weight), x)
