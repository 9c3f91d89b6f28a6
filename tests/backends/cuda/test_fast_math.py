"""Fast-math activations, in kernels that store 16-bit floats."""

import math

import numpy as np
import pytest
from devices import gpu, normal
from numpy.testing import assert_allclose, assert_array_equal

import jitnet as jn

ACTIVATIONS = {
    "exp": (jn.sigmoid, lambda x: 0.5 + 0.5 * np.tanh(x / 2)),
    "tanh": (lambda x: 1 + jn.tanh(x), lambda x: 1 + np.tanh(x)),
    "erf": (lambda x: jn.erf(x) + 1, lambda x: 1 + np.vectorize(math.erf)(x)),
}


def result_and_source(function, *arrays):
    jitted, tensors = jn.jit(function), [jn.tensor(x, device=gpu(90)) for x in arrays]
    return jitted(*tensors).numpy(), jn.explain(jitted, *tensors)[-1].source


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_approximation_is_within_a_millionth(name):
    (fast, exact), far = ACTIVATIONS[name], np.geomspace(1e-38, 3e38, 2000)
    x = np.float32([*np.linspace(-20, 20, 40_001), *far, *-far])
    millionths, source = result_and_source(
        lambda x, truth: ((fast(x) - truth) * 1e6).astype("float16"),
        x,
        np.float32(exact(x.astype(float))),
    )
    assert f"{name}_activation(" in source
    assert abs(millionths).max() < 1


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_float16_activation_is_within_one_ulp(name):
    (fast, exact), x = ACTIVATIONS[name], np.arange(0x7400, dtype="uint16").view("float16")
    x = np.float32([*x, *-x])
    actual, source = result_and_source(lambda x: (x * fast(x)).astype("float16"), x)
    expected = x * exact(x.astype(float))
    assert f"{name}_activation(" in source
    assert (abs(actual - expected) <= np.spacing(abs(actual))).all()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_approximation_is_exact_at_zero_and_at_its_limits(name):
    (fast, exact), x = ACTIVATIONS[name], np.float32([-np.inf, -200, -0.0, 0, 200, np.inf, np.nan])
    actual, source = result_and_source(lambda x: fast(x).astype("float16"), x)
    assert f"{name}_activation(" in source
    assert_array_equal(actual, exact(x.astype(float)))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_float32_result_gets_no_fast_math(name):
    (fast, exact), x = ACTIVATIONS[name], normal(100)
    actual, source = result_and_source(fast, x)
    assert "_activation(" not in source
    assert_allclose(actual, exact(x.astype(float)), atol=4e-7)


def test_a_function_that_is_needed_anyway_is_not_computed_twice():
    actual, source = result_and_source(
        lambda x: ((1 + jn.tanh(x)) * jn.tanh(x)).astype("float16"), x := normal(100)
    )
    assert "_activation(" not in source
    assert_allclose(actual, (1 + np.tanh(x)) * np.tanh(x), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["expm1", "log1p", "tanh"])
def test_a_fast_form_keeps_its_relative_error_and_its_special_values(name):
    fast, exact, small = getattr(jn, name), getattr(np, name), np.geomspace(1e-30, 0.999, 4000)
    x = np.float32([*small, *-small, *np.linspace(1, 80, 4000)])
    truth = np.float32(exact(x.astype(float)))
    parts, source = result_and_source(lambda x, y: ((fast(x) / y - 1) * 1e5).astype("f2"), x, truth)
    assert f"fast_{name}(" in source and abs(parts).max() < 1
    x = np.float32([-np.inf, -2, -1, -0.0, 0, np.inf, np.nan])
    actual, _ = result_and_source(lambda x: fast(x).astype("float16"), x)
    with np.errstate(all="ignore"):
        assert_array_equal(actual, np.float16(exact(x)))
    assert np.signbit(actual[3:5]).tolist() == [True, False]
