"""The short forms of activations, in kernels that store halves."""

import math

import numpy as np
import pytest
from devices import gpu, normal
from numpy.testing import assert_allclose, assert_array_equal

import jitnet as jn

GATES = {
    "exp": (jn.sigmoid, lambda x: 0.5 + 0.5 * np.tanh(x / 2)),
    "tanh": (lambda x: 1 + jn.tanh(x), lambda x: 1 + np.tanh(x)),
    "erf": (lambda x: jn.erf(x) + 1, lambda x: 1 + np.vectorize(math.erf)(x)),
}


def result_and_source(function, *arrays):
    jitted, tensors = jn.jit(function), [jn.tensor(x, device=gpu(90)) for x in arrays]
    return jitted(*tensors).numpy(), jn.explain(jitted, *tensors)[-1].source


@pytest.mark.parametrize("name", GATES)
def test_a_gate_is_within_a_millionth(name):
    (gate, exact), far = GATES[name], np.geomspace(1e-38, 3e38, 2000)
    x = np.float32([*np.linspace(-20, 20, 40_001), *far, *-far])
    millionths, source = result_and_source(
        lambda x, truth: ((gate(x) - truth) * 1e6).astype("float16"),
        x,
        np.float32(exact(x.astype(float))),
    )
    assert f"{name}_activation(" in source
    assert abs(millionths).max() < 1


@pytest.mark.parametrize("name", GATES)
def test_a_gated_half_is_within_a_unit_in_its_last_place(name):
    (gate, exact), x = GATES[name], np.arange(0x7400, dtype="uint16").view("float16")
    x = np.float32([*x, *-x])
    actual, source = result_and_source(lambda x: (x * gate(x)).astype("float16"), x)
    expected = x * exact(x.astype(float))
    assert f"{name}_activation(" in source
    assert (abs(actual - expected) <= np.spacing(abs(actual))).all()


@pytest.mark.parametrize("name", GATES)
def test_a_gate_is_exact_at_zero_and_at_its_ends(name):
    (gate, exact), x = GATES[name], np.float32([-np.inf, -200, -0.0, 0, 200, np.inf, np.nan])
    actual, source = result_and_source(lambda x: gate(x).astype("float16"), x)
    assert f"{name}_activation(" in source
    assert_array_equal(actual, exact(x.astype(float)))


@pytest.mark.parametrize("name", GATES)
def test_a_float32_result_keeps_the_long_form(name):
    (gate, exact), x = GATES[name], normal(100)
    actual, source = result_and_source(gate, x)
    assert "_activation(" not in source
    assert_allclose(actual, exact(x.astype(float)), atol=4e-7)


def test_a_function_that_is_needed_anyway_is_not_computed_twice():
    actual, source = result_and_source(
        lambda x: ((1 + jn.tanh(x)) * jn.tanh(x)).astype("float16"), x := normal(100)
    )
    assert "_activation(" not in source
    assert_allclose(actual, (1 + np.tanh(x)) * np.tanh(x), rtol=1e-3, atol=1e-6)
