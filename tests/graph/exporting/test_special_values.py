"""NaN, infinity and overflow, which ONNX's own nodes leave to the runtime."""

import itertools
import math

import numpy as np
import pytest

import jitnet as jn
import jitnet.lang as jl

INF, NAN = np.inf, np.nan
FLOATS = ["float16", "float32", "float64"]
ROWS = np.array([[NAN, INF, 1, NAN, INF], [1, INF, NAN, -INF, 2], [3, 1, 2, 1, NAN], [-INF] * 5])


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_extremes_propagate_nan(exported, dtype):
    x = ROWS.astype(dtype)
    exported(lambda x: (x.max(1), x.min(1), x.max(0), x.min()), x).check(x)
    exported(lambda x: (x.argmax(1), x.argmin(1), x.argmax(0, keepdims=True)), x).check(x)


@pytest.mark.parametrize("combine", ["max", "min"])
def test_a_scatter_of_extremes_propagates_nan(exported, combine):
    @jn.op
    def merged(x):
        base = jl.compute(x.shape[:1], lambda i: x[i, 0])
        return jl.scatter(base, x.shape, lambda i, j: ((i,), x[i, j]), combine)

    x = ROWS.astype("float32")
    exported(merged, x).check(x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_sorts_after_infinity(exported, dtype):
    def orders(x):
        return jn.argsort(x), jn.argsort(x, 0, descending=True), jn.topk(x, 2)

    x = ROWS.astype(dtype)
    exported(orders, x).check(x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_cast_to_an_integer_saturates(exported, dtype):
    sizes = np.array([0.7, 300.5, 7e4, 2**31 - 1, 2**31, 2**32, 2**63, 1e19, 2**64, INF, NAN])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    types = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    exported(lambda x: [x.astype(integer) for integer in types], x).check(x)


def test_erfc_keeps_its_tail(exported):
    x = np.array([*np.linspace(-3, 9, 241), INF, -INF, NAN], "float32")
    [actual] = exported(jn.erfc, x).run(x)
    np.testing.assert_allclose(actual, [math.erfc(value) for value in x], rtol=5e-6)


def assert_identical(file, expected, *inputs):
    """The file gives `expected` down to the signs of zeros, in onnxruntime and loaded back."""
    reloaded = jn.load(file.path, device="reference").run(file.feeds(inputs)).values()
    for outputs in (file.run(*inputs), reloaded):
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)
            is_zero = wanted == 0
            np.testing.assert_array_equal(np.signbit(actual[is_zero]), np.signbit(wanted[is_zero]))


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("channels", [1, 16])  # onnxruntime has other kernels for blocks of them
@pytest.mark.parametrize("is_rectified", [False, True])
def test_a_max_pool_keeps_nan_and_infinity(exported, channels, is_rectified):
    def pools(x):
        x = jn.relu(x) if is_rectified else x
        windows = [(2,), (3, 1, 1), (2, 1, 1, 3)]  # the last has a window of padding alone
        return [*(jn.max_pool(x, *window) for window in windows), jn.adaptive_max_pool(x, 1)]

    values = [NAN, INF, -INF, 1, -1e-30, np.finfo("float32").min, np.finfo("float32").max]
    squares = np.array([*itertools.product(values, repeat=4)], "float32").reshape(-1, 1, 2, 2)
    x = squares.repeat(channels, 1)
    padded = np.pad(
        np.maximum(x, 0) if is_rectified else x, [(0,), (0,), (1,), (1,)], constant_values=-INF
    )
    greatest = padded.max((2, 3), keepdims=True)
    everywhere, nothing = np.broadcast_to(greatest, x.shape), np.full_like(greatest, -INF)
    assert_identical(exported(pools, x), [greatest, everywhere, nothing, greatest], x)


def test_a_max_pool_that_is_loaded_back_has_its_gradient(exported, normal):
    x = normal(2, 3, 4, 4)
    file = exported(lambda x: jn.max_pool(x, 2) + jn.max_pool(jn.relu(x), 2), x)
    model = jn.load(file.path, device="reference")
    slope = jn.grad(lambda x: model(x).sum())(jn.tensor(x, device="reference"))
    is_greatest = x == x.reshape(2, 3, 2, 2, 2, 2).max((3, 5)).repeat(2, 2).repeat(2, 3)
    np.testing.assert_array_equal(slope.numpy(), is_greatest * (1 + (x > 0)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shapes", [(8, 8, 8), (1, 8, 1), (1, 1, 8), (8, 1, 1)], ids=str)
def test_where_keeps_the_sign_of_a_zero(exported, dtype, shapes):
    def choices(where, mask, a, b):
        pairs = [(a, b), (a, 0.0), (a, 2.0), (2.0, b), (-0.0, b), (a, -0.0)]
        return [where(condition, *pair) for pair in pairs for condition in (mask, ~mask)]

    rows = np.array([*itertools.product([0, 1], *[[-0.0, 0.0, NAN, -INF, 3]] * 2)], dtype)
    mask, a, b = (column[:, None].repeat(n, 1) for column, n in zip(rows.T, shapes, strict=True))
    inputs = mask > 0, a, b
    file = exported(lambda mask, a, b: choices(jn.where, mask, a, b), *inputs)
    assert_identical(file, choices(np.where, *inputs), *inputs)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")
def test_formulas_keep_the_sign_of_a_zero(exported):
    def formulas(module, a, b):
        return [a % b, a // b, module.trunc(a)]

    values = np.array([-0.0, 0.0, -0.5, 0.5, -2, 2, -INF, INF, NAN], "float32")
    a, b = values.repeat(len(values)), np.tile(values, len(values))
    assert_identical(exported(lambda a, b: formulas(jn, a, b), a, b), formulas(np, a, b), a, b)
