"""Losses against their formulas in float64, and the statistics of random tensors."""

import numpy as np
import pytest
from devices import counted, normal, on_each_device
from numpy.testing import assert_allclose

import jitnet as jn
from jitnet import nn

LOGITS = normal(4, 3, 2, dtype="float64") * 3
PROBABILITIES = np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True)
LABELS = np.array([[0, 2], [-100, 1], [1, 1], [2, -100]])
WEIGHTS = np.array([0.5, 1.0, 3.0])


def variable(x, device="reference"):
    return jn.Variable(x, device=device)


@on_each_device
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy_of_labels_and_its_gradient(device, smoothing):
    hot = np.arange(3)[:, None] == LABELS[:, None]
    wanted = (hot * (1 - smoothing) + smoothing / 3) * hot.any(1, keepdims=True) * WEIGHTS[:, None]
    total, x = (hot * WEIGHTS[:, None]).sum(), variable(LOGITS, device)
    loss = nn.cross_entropy(x, LABELS, WEIGHTS, label_smoothing=smoothing)
    loss.backward()
    assert_allclose(loss, -(wanted * np.log(PROBABILITIES)).sum() / total)
    assert_allclose(x.grad, (PROBABILITIES * wanted.sum(1, keepdims=True) - wanted) / total)


@pytest.mark.parametrize(
    ("name", "reduce"), [("mean", np.mean), ("sum", np.sum), ("none", np.copy)]
)
def test_each_loss_under_each_reduction(name, reduce):
    x, y = LOGITS, PROBABILITIES[::-1]
    p, w = 1 / (1 + np.exp(-x)), WEIGHTS[:, None]

    def check(loss, given, expected, **settings):
        assert_allclose(loss(variable(given), y, reduction=name, **settings), reduce(expected))

    smooth = -((0.7 * y + 0.1) * w * np.log(PROBABILITIES)).sum(1)
    check(nn.cross_entropy, x, smooth, weight=WEIGHTS, label_smoothing=0.3)
    yes, no = -y * np.log(p), (y - 1) * np.log(1 - p)
    check(nn.binary_cross_entropy, p, (yes + no) * w, weight=w)
    check(nn.binary_cross_entropy_with_logits, x, yes * w + no, pos_weight=w)
    check(nn.mse_loss, x, (x - y) ** 2)
    check(nn.l1_loss, x, abs(x - y))


def test_ignored_labels_and_single_samples():
    x = variable([[0.0, -np.inf, 0.0], [1.0, 2.0, 3.0]])
    losses = nn.cross_entropy(x, np.array([0, 7], "uint8"), ignore_index=7, reduction="none")
    assert_allclose(losses, [np.log(2), 0], rtol=1e-6)
    assert_allclose(nn.cross_entropy(x[0], 2), np.log(2), rtol=1e-6)


@on_each_device
@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_raises(device, label):
    with pytest.raises(IndexError, match="cross_entropy"):
        nn.cross_entropy(jn.tensor(normal(2, 3), device=device), [0, label]).item()


@pytest.mark.parametrize(
    ("loss", "extremes", "expected"),
    [
        (nn.binary_cross_entropy, [0.0, 1.0], [0, 100, 100, 0]),
        (nn.binary_cross_entropy_with_logits, [-500.0, 500.0], [0, 500, 500, 0]),
    ],
)
def test_certain_predictions_stay_finite(loss, extremes, expected):
    x = variable(extremes * 2, "cpu")
    losses = loss(x, [0, 0, 1, 1], reduction="none")
    losses.backward(np.ones(4))
    assert_allclose(losses, expected, atol=1e-30)
    assert np.isfinite(x.grad.numpy()).all()


def test_penalties():
    a, b = variable([1.0, -2.0, 0.0]), variable([[3.0]])
    total = nn.l1_penalty(a) + nn.l2_penalty([a, b])
    total.backward()
    assert (total.item(), a.grad.tolist(), b.grad.tolist()) == (17, [3, -5, 0], [[6]])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.mse_loss(normal(3, 1), normal(3)), r"input's shape \(3, 1\), not \(3,\)"),
        (lambda: nn.cross_entropy(normal(2, 3), normal(2)), r"need integer classes \(2,\)"),
        (lambda: nn.cross_entropy(normal(2, 3), [True, False]), "must be integers"),
        (lambda: nn.cross_entropy(normal(2, 3), [0, 1], normal(2)), "3 classes need weights"),
        (lambda: nn.cross_entropy(normal(2, 3), [0, 1], label_smoothing=2), "between 0 and 1"),
        (lambda: nn.l1_loss(normal(3), normal(3), reduction="max"), "'mean', 'sum' or 'none'"),
        (lambda: nn.l2_penalty([]), "at least one"),
        (lambda: nn.l1_penalty(nn.Sequential()), "not the module"),
        (lambda: jn.rand(3, dtype="int32"), "drawn as floats"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(jn.JitnetError, match=message):
        mistake()


def test_random_tensors_have_their_distributions():
    jn.seed(0)
    even, gaussian = jn.rand(200, 500).numpy(), jn.randn((200, 500)).numpy()
    assert even.shape == gaussian.shape == (200, 500)
    assert_allclose(np.histogram(even, 10, (0, 1))[0] / even.size, 0.1, atol=0.004)
    assert_allclose(
        [np.mean(gaussian**k) for k in (1, 2, 3, 4)], [0, 1, 0, 3], rtol=0.03, atol=0.03
    )
    assert abs(np.corrcoef(gaussian[:, 1:].ravel(), gaussian[:, :-1].ravel())[0, 1]) < 0.02
    assert jn.rand(50_000, dtype="float16", device="reference").numpy().max() < 1
    assert (jn.rand().shape, jn.randn(0, 2).shape) == ((), (0, 2))


def test_dropout_is_the_same_on_each_device_and_in_its_gradient():
    results = []
    for device in ("cpu", "reference"):
        jn.seed(3)
        x = variable(np.ones((100, 100), "float32"), device)
        y = nn.dropout(x, 0.75)
        y.backward(np.ones(x.shape))
        results += [y.numpy(), x.grad.numpy()]
    assert all(np.array_equal(result, results[0]) for result in results)
    assert np.unique(results[0]).tolist() == [0, 4]
    assert_allclose(results[0].mean(), 1, atol=0.06)
    assert not nn.dropout(x, 1).numpy().any()
    assert nn.dropout(x, 0.5, training=False) is x


def test_a_jitted_step_draws_fresh_masks_and_follows_rate_and_mode():
    layer, x = nn.Dropout(), np.ones(1000, "float32")
    run = jn.jit(lambda x: layer(x))
    layer.eval()
    run(x)
    layer.train()
    first = run(x).numpy()
    with counted() as moved:
        second = run(x).numpy()
        layer.p = 0.75
        third = run(x).numpy()
        layer.eval()
        assert np.array_equal(run(x), x)
    assert not np.array_equal(first, second)
    assert (second.max(), third.max(), moved.traces, moved.compiles) == (2, 4, 0, 0)
