"""Layers against their formulas in float64."""

import numpy as np
import pytest
from devices import COMPILED, normal, on_each_device
from numpy.testing import assert_allclose

import jitnet as jn
from jitnet import nn

EXACT = {"device": "reference", "dtype": "float64"}


def wide(*shape):
    return normal(*shape, dtype="float64")


def placed(x):
    return jn.tensor(x, device="reference")


def scrambled(layer):
    """The layer with weights that are not ones and zeros, and those weights."""
    values = [
        np.random.default_rng(k).normal(size=p.shape) for k, p in enumerate(layer.parameters())
    ]
    for parameter, value in zip(layer.parameters(), values, strict=True):
        parameter.assign(value)
    return layer, *values


def standard(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def test_weights_follow_the_seed_and_fill_their_range():
    def drawn(seed):
        jn.seed(seed)
        layers = nn.Linear(100, 40), nn.Conv2d(8, 40, 5, groups=2), nn.ConvTranspose1d(40, 20, 5)
        return np.stack([layer.weight.numpy().ravel() for layer in layers])

    weights = drawn(1)  # each has a fan-in of 100
    assert_allclose([weights.min(1), weights.max(1)], [[-0.1] * 3, [0.1] * 3], atol=3e-4)
    assert np.array_equal(weights, drawn(1))
    assert np.mean(weights == drawn(2)) < 0.01


def test_linear():
    (layer, weight, bias), x = scrambled(nn.Linear(3, 4, **EXACT)), wide(2, 5, 3)
    assert_allclose(layer(x), x @ weight.T + bias)


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.Conv3d])
def test_convolution(kind):
    layer, weight, bias = scrambled(kind(2, 3, 2, stride=2, padding=1, dilation=3, **EXACT))
    x, spatial = wide(2, 2, *[5] * kind._rank), range(2, 2 + kind._rank)
    padded = np.pad(x, [(0, 0)] * 2 + [(1, 1)] * kind._rank)
    windows = np.lib.stride_tricks.sliding_window_view(padded, [4] * kind._rank, spatial)
    windows = windows[:, :, *[np.s_[::2]] * kind._rank, *[np.s_[::3]] * kind._rank]
    summed = [1, *range(-kind._rank, 0)]
    expected = np.tensordot(windows, weight, (summed, summed)) + bias
    assert_allclose(layer(x), np.moveaxis(expected, -1, 1))


@pytest.mark.parametrize(
    ("forth", "back"), [(nn.Conv1d, nn.ConvTranspose1d), (nn.Conv2d, nn.ConvTranspose2d)]
)
def test_a_transposed_convolution_is_the_adjoint(forth, back):
    settings = {"stride": 2, "padding": 1, "groups": 2, "bias": False, **EXACT}
    conv, adjoint = forth(4, 6, 3, **settings), back(6, 4, 3, output_padding=1, **settings)
    adjoint.load_state_dict(conv.state_dict())
    x, y = wide(1, 4, *[6] * forth._rank), wide(1, 6, *[3] * forth._rank)
    assert_allclose(np.vdot(conv(x), y), np.vdot(x, adjoint(y)))


def test_the_padding_row_of_an_embedding_stays_zero():
    layer, indices = nn.Embedding(4, 2, padding_idx=-2, **EXACT), np.array([[1, 2], [1, 3]])
    rows = layer(indices)
    rows.sum().backward()
    assert_allclose(rows, layer.weight.numpy()[indices])
    assert [row.any() for row in layer.weight.numpy()] == [True, True, False, True]
    assert layer.weight.grad.numpy()[:, 0].tolist() == [0, 2, 0, 1]


@pytest.mark.parametrize(
    ("kind", "shape", "device"),
    [
        (nn.BatchNorm1d, (6, 3), "reference"),
        (nn.BatchNorm2d, (4, 3, 5, 2), "cpu"),
        (nn.BatchNorm3d, (2, 3, 2, 2, 2), "reference"),
    ],
)
def test_batch_norm_with_its_gradients_and_running_statistics(kind, shape, device):
    layer, weight, bias = scrambled(kind(3, device=device, dtype="float64"))
    data, seed, axes = wide(*shape) * 2 + 5, wide(*shape)[::-1], (0, *range(2, len(shape)))
    x = jn.Variable(data, device=device)
    y = layer(x)
    y.backward(seed)

    def each(vector):
        return np.expand_dims(vector, axes)

    unit = standard(data, axes)
    assert_allclose(y, unit * each(weight) + each(bias))
    assert_allclose(layer.weight.grad, (seed * unit).sum(axes))
    assert_allclose(layer.bias.grad, seed.sum(axes))
    rest = seed - each(seed.mean(axes)) - unit * each((seed * unit).mean(axes))
    assert_allclose(x.grad, rest * each(weight / np.sqrt(data.var(axes) + 1e-5)))

    mean, variance = 0.1 * data.mean(axes), 0.9 + 0.1 * data.var(axes, ddof=1)
    expected = (data - each(mean)) * each(weight / np.sqrt(variance + 1e-5)) + each(bias)
    assert_allclose(layer.eval()(data), expected)
    assert layer.num_batches_tracked.item() == 1


def test_batch_norm_without_momentum_averages_all_batches():
    layer, batches = nn.BatchNorm1d(2, momentum=None, **EXACT), wide(3, 4, 2)
    for batch in batches:
        layer(batch)
    assert_allclose(layer.running_mean, batches.mean((0, 1)))


@on_each_device
def test_batch_norm_keeps_its_accuracy_far_from_zero(device):
    x = normal(4, 2, 50) + 1e4
    x[:, 1] = 12345.678
    y = nn.BatchNorm1d(2, track_running_stats=False, device=device)(x)
    assert_allclose(y, standard(x.astype("float64"), (0, 2)), atol=1e-5)


def test_batch_norm_trains_in_two_passes_each_way():
    layer, x = nn.BatchNorm2d(16), jn.Variable(normal(4, 16, 20, 20))

    def step(seed):
        y = layer(x)
        y.backward(seed)
        return y

    kernels = jn.explain(step, normal(4, 16, 20, 20))
    assert sum("[4,16,20,20]" in kernel.key for kernel in kernels) <= 4


def test_the_other_norms():
    x = wide(2, 4, 3)
    layer, weight, bias = scrambled(nn.LayerNorm((4, 3), **EXACT))
    assert_allclose(layer(x), standard(x, (1, 2)) * weight + bias)
    layer, weight, bias = scrambled(nn.GroupNorm(2, 4, **EXACT))
    grouped = standard(x.reshape(2, 2, 6), 2).reshape(x.shape)
    assert_allclose(layer(x), grouped * weight[:, None] + bias[:, None])
    layer, weight = scrambled(nn.RMSNorm(3, **EXACT))
    assert_allclose(layer(x), x / np.sqrt((x * x).mean(2, keepdims=True)) * weight)
    assert_allclose(nn.InstanceNorm1d(4)(placed(x)), standard(x, 2))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("layer", "formula"),
    [
        (nn.Identity(3), lambda x: x),
        (nn.Flatten(), lambda x: x.reshape(2, -1)),
        (nn.ReLU(inplace=True), lambda x: x.clip(0)),
        (nn.ReLU6(), lambda x: x.clip(0, 6)),
        (nn.LeakyReLU(), lambda x: np.maximum(x, x / 100)),
        (nn.ELU(2), lambda x: np.where(x > 0, x, 2 * np.expm1(x))),
        (nn.GELU("tanh"), lambda x: x * sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
        (nn.SiLU(), lambda x: x * sigmoid(x)),
        (nn.Mish(), lambda x: x * np.tanh(np.logaddexp(x, 0))),
        (nn.Hardsigmoid(), lambda x: (x / 6 + 0.5).clip(0, 1)),
        (nn.Hardswish(), lambda x: x * (x / 6 + 0.5).clip(0, 1)),
        (nn.Softplus(2), lambda x: np.logaddexp(2 * x, 0) / 2),
        (nn.Sigmoid(), sigmoid),
        (nn.Tanh(), np.tanh),
        (nn.Softmax(dim=1), lambda x: softmax(x, 1)),
        (nn.LogSoftmax(dim=2), lambda x: np.log(softmax(x, 2))),
        (nn.MaxPool2d(2), lambda x: x.reshape(2, 3, 2, 2, 2, 2).max((3, 5))),
        (nn.MaxPool2d(1, 3), lambda x: x[..., ::3, ::3]),
        (nn.AvgPool2d((4, 2)), lambda x: x.reshape(2, 3, 1, 4, 2, 2).mean((3, 5))),
        (nn.AvgPool2d(6, padding=1), lambda x: x.sum((2, 3), keepdims=True) / 36),
        (nn.AdaptiveAvgPool2d(1), lambda x: x.mean((2, 3), keepdims=True)),
        (nn.AdaptiveMaxPool2d((4, 1)), lambda x: x.max(3, keepdims=True)),
    ],
    ids=lambda case: repr(case) if isinstance(case, nn.Module) else "",
)
def test_layers_without_weights(layer, formula):
    x = wide(2, 3, 4, 4) * 3
    assert_allclose(layer(placed(x)), formula(x), atol=1e-12)


@pytest.mark.parametrize("batch_first", [False, True])
def test_attention_with_every_mask(batch_first):
    attention = nn.MultiheadAttention(6, 2, batch_first=batch_first, **EXACT)
    _, weight, bias, out_weight, out_bias = scrambled(attention)
    inputs = wide(2, 3, 6) / 4, wide(2, 4, 6) / 4, wide(2, 4, 6)[::-1]
    padding, offsets = np.array([[0, 1, 0, 0], [0, 0, 1, 1]], bool), wide(4, 3, 4)

    parts = zip(inputs, np.split(weight, 3), np.split(bias, 3), strict=True)
    query, key, value = ((x @ w.T + b).reshape(2, -1, 2, 3) for x, w, b in parts)
    scores = np.einsum("nihd,njhd->nhij", query, key) / 3**0.5 + offsets.reshape(2, 2, 3, 4)
    hidden = padding[:, None, None] | ~np.tri(3, 4, dtype=bool)
    weights = softmax(np.where(hidden, -np.inf, scores), -1)
    expected = np.einsum("nhij,njhd->nihd", weights, value).reshape(2, 3, 6) @ out_weight.T

    order = (0, 1, 2) if batch_first else (1, 0, 2)
    inputs = [x.transpose(order) for x in inputs]
    masks = {"key_padding_mask": padding, "attn_mask": offsets, "is_causal": True}
    result, average = attention(*inputs, **masks)
    assert_allclose(result, (expected + out_bias).transpose(order))
    assert_allclose(average, weights.mean(1))
    alone, nothing = attention(*inputs, **masks, need_weights=False)
    assert_allclose(alone, result)
    assert nothing is None


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "groups must divide both 3 and 4"),
        (lambda: nn.Conv2d(3, 4, (3, 3, 3)), "each of 2 spatial axes"),
        (lambda: nn.Linear(-1, 4), "negative"),
        (lambda: nn.GroupNorm(3, 4), "must divide 4 channels"),
        (lambda: nn.Embedding(3, 4, padding_idx=3), "not one of 3 rows"),
        (lambda: nn.Dropout(1.5), "between 0 and 1"),
        (lambda: nn.BatchNorm2d(3)(normal(2, 3, 4)), "BatchNorm2d takes 4 axes"),
        (lambda: nn.BatchNorm1d(3)(normal(1, 3)), "two values or more"),
        (lambda: nn.MaxPool2d(2)(normal(1, 3, 4)), "each of 1 spatial axes"),
        (lambda: nn.MultiheadAttention(4, 3), "must divide embed_dim 4"),
        (lambda: nn.MultiheadAttention(4, 2)(*[normal(2, 4)] * 3), r"\(length, batch, 4\)"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(jn.JitnetError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("mode", "numpys"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
@pytest.mark.parametrize(
    ("padding", "widths"), [((2, 1), [(2, 2), (1, 1)]), ("same", [(0, 1), (1, 1)])]
)
def test_a_convolution_pads_by_its_mode(mode, numpys, padding, widths):
    device = COMPILED if (mode, padding) == ("reflect", "same") else "reference"
    layer = nn.Conv2d(2, 3, (2, 3), 1, padding, 1, 1, True, mode, device=device, dtype="float64")
    x = normal(2, 2, 5, 4, dtype="float64")
    padded = np.pad(x, [(0, 0), (0, 0), *widths], numpys)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (2, 3))
    expected = np.einsum("nchwij,fcij->nfhw", windows, layer.weight.numpy())
    np.testing.assert_allclose(layer(x).numpy(), expected + layer.bias.numpy()[:, None, None])
    jn.testing.check_gradients(layer.to("reference"), jn.tensor(x, device="reference"))


def test_a_padding_mode_is_checked():
    with pytest.raises(ValueError, match="'circular', not 'edge'"):
        nn.Conv1d(1, 1, 3, padding_mode="edge")
    with pytest.raises(ValueError, match="of 'zeros', not 'reflect'"):
        nn.ConvTranspose1d(1, 1, 3, padding_mode="reflect")


def test_attention_drops_the_same_weights_whether_or_not_it_returns_them():
    layer = nn.MultiheadAttention(8, 2, dropout=0.5, device="reference")
    x, results = jn.tensor(normal(5, 2, 8), device="reference"), []
    for need_weights in (True, False):
        jn.seed(0)
        results.append(layer(x, x, x, need_weights=need_weights)[0].numpy())
    np.testing.assert_allclose(*results, atol=1e-6)
    assert abs(results[1] - layer.eval()(x, x, x, need_weights=False)[0].numpy()).max() > 0.01
