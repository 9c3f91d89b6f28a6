"""Activations agree with their formulas in float64."""

import math

import numpy as np
import pytest
from properties import FLOATS, assert_close, assert_equal, exact, for_all

import jitnet as jn
from jitnet.kernels import activations

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on NaN and overflow

erf = np.vectorize(math.erf, otypes=[float])

FORMULAS = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "hardtanh": lambda x: np.clip(x, -1, 1),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.maximum(x, 0) + np.minimum(np.expm1(x), 0),
    "celu": lambda x: np.maximum(x, 0) + np.minimum(np.expm1(x), 0),
    "selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "logsigmoid": lambda x: -np.logaddexp(-x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "softsign": lambda x: x / (1 + abs(x)),
    "hardsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "shrink": lambda x: x * (1 - (abs(x) <= 0.5)),
}


@pytest.mark.parametrize("name", FORMULAS)
@for_all(cpu=1, reference=8)
def test_formula(case, name):
    x = case.array(dtypes=FLOATS, special=True)
    if x.size > 4:
        x.flat[:4] = -1000, -100, 100, 1000
    assert_close(case.run(getattr(activations, name), x), FORMULAS[name](exact(x)), x.dtype)


def test_settings():
    x = np.linspace(-4, 4, 24).reshape(2, 3, 4)
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    slopes = np.array([0.1, 0.2, 0.3])
    assert_close(jn.gelu(x, "tanh"), x * (1 + np.tanh(inner)) / 2, x.dtype)
    assert_close(jn.softplus(x, beta=3), np.log1p(np.exp(3 * x)) / 3, x.dtype)
    assert_close(jn.prelu(x, slopes), np.maximum(x, x * slopes[:, None]), x.dtype)
    assert_close(jn.glu(x), x[..., :2] / (1 + np.exp(-x[..., 2:])), x.dtype)
    assert_close(jn.threshold(x, 1, -7), np.where(x > 1, x, -7), x.dtype)
    with pytest.raises(jn.ArgumentError, match="'fast'"):
        jn.gelu(x, "fast")


@for_all(cpu=6)
def test_softmax_over_any_axes(case):
    x = case.array(dtypes=FLOATS)
    axes = case.axes(x)
    logarithms = exact(x) - np.log(np.exp(exact(x)).sum(axes, keepdims=True))
    assert_close(case.run(activations.softmax, x, axes), np.exp(logarithms), x.dtype, scale=0.01)
    assert_close(case.run(activations.log_softmax, x, axes), logarithms, x.dtype)


def test_softmax_of_huge_and_masked_scores():
    x = np.array([1e4, 1e4, -np.inf, -1e4], np.float32)
    assert_close(jn.softmax(x), [0.5, 0.5, 0, 0], "float32")
    assert_close(jn.log_softmax(x), np.array([0, 0, -np.inf, -2e4]) - math.log(2), "float32")


def test_log_softmax_of_a_near_certainty_is_not_zero():
    x = np.array([0, -30], np.float32)
    assert_close(jn.log_softmax(x), [-math.exp(-30), -30], "float32", scale=0)


def test_softmax_of_integers_is_float32():
    assert_close(jn.softmax([3, 3]), [0.5, 0.5], "float32")


@for_all(cpu=2)
def test_hardmax_marks_the_first_greatest(case):
    x = case.array(dtypes=FLOATS, least_rank=1, empty=False).round()
    axis, expected = case.axis(x), np.zeros_like(x)
    np.put_along_axis(expected, x.argmax(axis, keepdims=True), 1, axis)
    assert_equal(case.run(activations.hardmax, x, axis), expected)
