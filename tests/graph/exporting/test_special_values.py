"""NaN, infinity and overflow, which ONNX's own nodes leave to the runtime."""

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
