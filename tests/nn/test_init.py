"""Initializers: the moments and bounds of each distribution, and the exact patterns."""

import math
from statistics import NormalDist

import numpy as np
import pytest
from devices import COMPILED, normal
from numpy.testing import assert_allclose, assert_array_equal

import jitnet as jn
from jitnet import nn
from jitnet.nn import init

SHAPE, FAN_IN, FAN_OUT = (100, 40, 5), 200, 500


def weight(*shape, dtype="float32", device="reference"):
    jn.seed(0)
    return jn.Variable(np.full(shape, np.nan), dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("name", "settings", "mean", "std"),
    [
        ("uniform_", {"a": 1, "b": 4}, 2.5, 3 / 12**0.5),
        ("normal_", {"mean": -1, "std": 0.5}, -1, 0.5),
        ("xavier_uniform_", {"gain": 2}, 0, 2 * (2 / (FAN_IN + FAN_OUT)) ** 0.5),
        ("xavier_normal_", {}, 0, (2 / (FAN_IN + FAN_OUT)) ** 0.5),
        ("kaiming_uniform_", {"a": 5**0.5}, 0, (3 * FAN_IN) ** -0.5),
        ("kaiming_normal_", {}, 0, (2 / FAN_IN) ** 0.5),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}, 0, 5 / 3 / FAN_OUT**0.5),
    ],
)
def test_a_distribution_has_its_moments(name, settings, mean, std):
    w = weight(*SHAPE)
    assert getattr(init, name)(w, **settings) is w
    z = (w.numpy() - mean) / std
    assert_allclose([z.mean(), z.std()], [0, 1], atol=0.025)
    assert 1.73 < abs(z).max() < 1.7321 if "uniform" in name else abs(z).max() > 3
    assert (w.dtype, w.requires_grad) == ("float32", True)
    assert getattr(init, name)(weight(0, 0), **settings).shape == (0, 0)


@pytest.mark.parametrize(
    ("mean", "std", "a", "b"), [(0, 1, -2, 2), (0, 0.02, -2, 2), (1, 2, 0, math.inf), (0, 1, 9, 10)]
)
def test_a_truncated_normal_inverts_its_distribution(mean, std, a, b):
    shares = init.uniform_(weight(500, dtype="float64", device=COMPILED)).numpy() + 2.0**-25
    w = init.trunc_normal_(weight(500, dtype="float64", device=COMPILED), mean, std, a, b)
    above = [math.erfc((x - mean) / std / 2**0.5) / 2 for x in (a, b)]
    tails = above[0] * (1 - shares) + above[1] * shares
    assert_allclose(w, [mean - std * NormalDist().inv_cdf(p) for p in tails], atol=1e-7)


@pytest.mark.parametrize(
    ("shape", "device"),
    [
        ((70, 70), COMPILED),
        ((130, 3, 22), "reference"),
        ((5, 9), "reference"),
        ((1, 1), "reference"),
    ],
)
def test_an_orthogonal_matrix_is_the_q_of_normal_draws(shape, device):
    w = init.orthogonal_(weight(*shape, dtype="float64", device=device), gain=2)
    jn.seed(0)
    draws = jn.randn(shape[0], w.size // shape[0], device=device).numpy().astype(float)
    is_tall = draws.shape[0] > draws.shape[1]
    q, r = np.linalg.qr(draws if is_tall else draws.T)
    q *= np.sign(np.diag(r))
    assert_allclose(w, 2 * (q if is_tall else q.T).reshape(shape), atol=1e-11)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_each_keeps_the_type(dtype):
    for fill in (init.normal_, init.trunc_normal_, init.orthogonal_, init.eye_, init.ones_):
        w = fill(weight(3, 4, dtype=dtype))
        assert w.dtype == dtype
        assert np.isfinite(w.numpy().astype(float)).all()


def test_patterns():
    assert init.constant_(weight(dtype="float64"), 0.1).item() == 0.1
    assert init.zeros_(weight(2)).tolist() + init.ones_(weight(1)).tolist() == [0, 0, 1]
    assert_array_equal(init.eye_(weight(2, 3)), np.eye(2, 3))
    zeros = init.sparse_(weight(10, 50), 0.25).numpy() == 0
    assert (set(zeros.sum(0)), zeros.any(1).all()) == ({3}, True)
    x = normal(1, 4, 5, 5)
    copied = jn.conv(x, init.dirac_(weight(6, 2, 3, 3), groups=2), padding=1, groups=2).numpy()
    assert_array_equal(copied[:, [0, 1, 3, 4]], x)
    assert not copied[:, [2, 5]].any()


def test_a_jitted_initializer_draws_anew_at_each_call():
    w, reset = weight(4, 4), jn.jit(lambda w: init.kaiming_normal_(w).sum())
    sums = [(reset(w).item(), w.numpy().sum()) for _ in range(3)]
    assert_allclose(*zip(*sums, strict=True), atol=1e-5)
    assert len(set(sums)) == 3


def test_apply_visits_children_first():
    inner = nn.Sequential(nn.Linear(2, 2, device="reference"), nn.ReLU())
    net, visited = nn.Sequential(inner, nn.Tanh()), []
    assert net.apply(visited.append) is net
    assert visited == [*inner, inner, net[1], net]
    net.apply(lambda module: isinstance(module, nn.Linear) and init.eye_(module.weight))
    assert_array_equal(inner[0].weight, np.eye(2))


def test_gains():
    names = ["conv2d", "relu", "leaky_relu", "selu"]
    assert_allclose([*map(init.calculate_gain, names)], [1, 2**0.5, (2 / 1.0001) ** 0.5, 0.75])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: init.zeros_(w[0]), "whole Variable, not to a Tensor"),
        (lambda w: init.normal_(np.ones(2)), "whole Variable, not to a ndarray"),
        (lambda w: init.xavier_normal_(weight(3)), r"2 or more axes, but the shape is \(3,\)"),
        (lambda w: init.dirac_(w), "3 to 5 axes"),
        (lambda w: init.uniform_(w, 1, 0), "a <= b"),
        (lambda w: init.normal_(w, std=-1), "std must be"),
        (lambda w: init.trunc_normal_(w, a=3), "a=3"),
        (lambda w: init.kaiming_normal_(w, mode="fan"), "'fan_in' or 'fan_out'"),
        (lambda w: init.calculate_gain("gelu"), "not 'gelu'"),
        (lambda w: init.normal_(jn.Variable([1], requires_grad=False)), "not as int64"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(jn.JitnetError, match=message):
        mistake(weight(2, 2))
