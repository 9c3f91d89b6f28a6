"""The float32 polynomials, in units in the last place of the float64 answer."""

import math

import numpy as np
import pytest
from devices import runner, without_fma

import jitnet.lang as jl

MOST_ULPS = {
    "exp": 1.5, "exp2": 1.5, "expm1": 4, "log": 1.5, "log2": 2, "log1p": 2,
    "tanh": 5, "erf": 5, "sin": 2, "cos": 2,
}  # fmt: skip


def exact(name, x):
    function = np.vectorize(math.erf) if name == "erf" else getattr(np, name)
    with np.errstate(all="ignore"):
        return function(x.astype(float))


def sweep(stride=8191):
    """Floats of every sign and exponent, and more where the functions bend or change formula."""
    everywhere = np.arange(0, 1 << 32, stride).astype("uint32").view("float32")
    dense = [np.linspace(-end, end, 100_001) for end in (1.5, 10, 160)]
    edges = np.float32(
        [0, 1, math.log(2) / 2, 3.92, 9, 88.72284, 103.97208, 128, 149, 2**-126, 2**30]
    )
    edges = np.float32([*edges, *(np.arange(1, 3000) * math.pi / 2)])
    near = (edges.view("int32")[:, None] + np.arange(-4, 5, dtype="int32")).view("float32").ravel()
    return np.concatenate([everywhere, *dense, near, -near, [np.inf, -np.inf]], dtype="float32")


def errors(name, x, device="cpu"):
    """The error at each `x`; infinite where a sign, an infinity or a NaN is wrong."""
    actual, expected = runner(getattr(jl, name), device)(x), exact(name, x)
    with np.errstate(all="ignore"):
        rounded = expected.astype("float32")
        ulps = abs(actual - expected) / np.spacing(abs(rounded))
    same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
    ulps = np.where(np.isfinite(ulps), ulps, np.where(same, 0, np.inf))
    return np.where(np.isnan(rounded) | (np.signbit(actual) == np.signbit(rounded)), ulps, np.inf)


@pytest.mark.parametrize("name", MOST_ULPS)
def test_the_error_is_bounded_everywhere(name):
    x = sweep()
    ulps = errors(name, x)
    assert ulps.max() <= MOST_ULPS[name], f"at {x[ulps.argmax()]!r}"


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sin"])
def test_the_same_bounds_hold_without_fma(name):
    assert errors(name, sweep(), without_fma()).max() <= MOST_ULPS[name]


@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_never_pass_one(name):
    assert np.nanmax(abs(runner(getattr(jl, name), "cpu")(sweep()))) == 1


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("exp", [0, -np.inf], [1, 0]),
        ("exp2", range(-149, 128), 2.0 ** np.arange(-149, 128)),
        ("log", [1, 0], [0, -np.inf]),
        ("log2", 2.0 ** np.arange(-149, 128), range(-149, 128)),
        ("cos", [0], [1]),
    ],
)
def test_exact_answers_are_exact(name, x, expected):
    np.testing.assert_array_equal(runner(getattr(jl, name), "cpu")(np.float32(x)), expected)
