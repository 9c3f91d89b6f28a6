"""The vectorized elementary functions, in units in the last place of a more precise answer."""

import functools
import math
import re

import numpy as np
import pytest
from devices import runner, with_vectors_of, without_fma

import jitnet as jn
import jitnet.lang as jl

MOST_ULPS = {
    "exp": 1.5, "exp2": 1.5, "expm1": 2.5, "log": 1.5, "log2": 2, "log10": 0.51, "log1p": 2,
    "sinh": 3, "cosh": 2, "tanh": 5, "erf": 5, "sin": 2, "cos": 2, "tan": 4,
    "asin": 3, "acos": 3, "atan": 2.5,
}  # fmt: skip
BOUNDS = {
    "float32": MOST_ULPS | {"pow": 0.51, "atan2": 2.5},
    "float64": MOST_ULPS | {"pow": 1, "atan2": 2.5, "tanh": 3, "erf": 1.5, "sin": 2.5, "cos": 2.5},
}
WIDER = {"float32": np.float64, "float64": np.longdouble}

in_each_type = pytest.mark.parametrize("dtype", BOUNDS)
with_and_without_fma = pytest.mark.parametrize(
    "device", [lambda: "cpu", without_fma], ids=["host", "without_fma"]
)


def erf(x):
    """By the series of `erf(x) * exp(x**2)`, whose terms all have one sign."""
    x = np.clip(x, -6.5, 6.5)
    series, square = np.ones_like(x), x * x
    large = square > 1e-25
    total, double = series[large], 2 * square[large]
    for odd in range(261, 1, -2):
        total = 1 + total * double / odd
    series[large] = total
    return x * (series * np.exp(-square) / np.sqrt(np.atan(x.dtype.type(1))))


def exact(name, *args):
    wider = WIDER[args[0].dtype.name]
    with np.errstate(all="ignore"):
        return (erf if name == "erf" else getattr(np, name))(*(x.astype(wider) for x in args))


def neighbours(values, dtype):
    """Each of `values` with the four floats on either side, and their negatives."""
    integer = dtype.replace("float", "int")
    near = np.array(values, dtype).view(integer)[:, None] + np.arange(-4, 5, dtype=integer)
    return np.concatenate([near.view(dtype).ravel(), -near.view(dtype).ravel()])


@functools.cache
def sweep(dtype):
    """Floats of every sign and exponent, and more where the functions bend or change formula."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    if dtype == "float32":
        everywhere = np.arange(0, 1 << 32, 8191).astype("uint32").view(dtype)
    else:
        everywhere = rng.integers(0, 1 << 64, 50_000, "uint64").view(dtype)
    moderate = np.exp2(rng.uniform(-60, 60, 50_000)) * rng.choice([-1, 1], 50_000)
    dense = [np.linspace(-end, end, 100_001) for end in (1.5, 10, 1.25 * info.maxexp)]
    lowest = info.nmant - info.minexp
    ends = np.array([info.maxexp, info.maxexp + 1, lowest, lowest + 1])
    edges = [0, 1, math.log(2) / 2, 3.92, 6, 9, 20, 88, 709, info.tiny, 2**30, np.inf]
    edges += [*ends, *ends * math.log(2), *(np.arange(1, 3000) * math.pi / 2)]
    edges += [*(rng.integers(1, 2**29, 3000) * math.pi / 2)]
    return np.concatenate([everywhere, moderate, *dense, neighbours(edges, dtype)], dtype=dtype)


def special_pairs(dtype):
    """Every pair of the values that C's special cases tell apart."""
    info = np.finfo(dtype)
    values = [0, 0.5, 1, 1.5, 2, 3, 1 + info.eps, 1 - info.epsneg, 2 / info.eps - 1, 2 / info.eps]
    values += [1 / info.eps - 0.5, info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan]
    values = np.array(values, dtype)
    return [part.ravel() for part in np.meshgrid(*[np.concatenate([values, -values])] * 2)]


def powers(dtype, count=50_000):
    """Bases and exponents whose powers run from underflow to overflow."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    lowest = info.minexp - info.nmant
    anywhere = np.exp2(rng.uniform(lowest, info.maxexp - 1, count))
    near_one = 1 + rng.uniform(-0.5, 0.5, count) * np.exp2(rng.uniform(-info.nmant, 0, count))
    x = np.concatenate([anywhere, near_one, rng.uniform(0.5, 2, count)], dtype=dtype)
    x = x[x != 1]
    y = (rng.uniform(lowest - 5, info.maxexp + 5, x.size) / np.log2(x)).astype(dtype)
    return np.concatenate([x, -x]), np.concatenate([y, np.rint(y)])


def ulps_from(actual, expected):
    """The error of each element; infinite where a sign, an infinity or a NaN is wrong."""
    if np.finfo(expected.dtype).eps >= np.finfo(actual.dtype).eps:
        pytest.skip("long double is no more precise than float64")
    with np.errstate(all="ignore"):
        rounded = expected.astype(actual.dtype)
        ulps = abs(actual - expected) / np.spacing(abs(rounded))
    same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
    ulps = np.where(np.isfinite(ulps), ulps, np.where(same, 0, np.inf))
    return np.where(np.isnan(rounded) | (np.signbit(actual) == np.signbit(rounded)), ulps, np.inf)


def assert_bounded(name, device, *args):
    ulps = ulps_from(runner(getattr(jl, name), device)(*args), exact(name, *args))
    assert ulps.max() <= BOUNDS[args[0].dtype.name][name], f"at {[x[ulps.argmax()] for x in args]}"


@with_and_without_fma
@in_each_type
@pytest.mark.parametrize("name", MOST_ULPS)
def test_the_error_is_bounded_everywhere(name, dtype, device):
    assert_bounded(name, device(), sweep(dtype))


@with_and_without_fma
@in_each_type
def test_pow_is_bounded_from_underflow_to_overflow(dtype, device):
    assert_bounded("pow", device(), *powers(dtype))


@with_and_without_fma
@in_each_type
def test_atan2_is_bounded_in_every_octant(dtype, device):
    assert_bounded("atan2", device(), sweep(dtype), np.roll(sweep(dtype), 30_000))


@with_and_without_fma
@in_each_type
@pytest.mark.parametrize("name", ["pow", "atan2"])
def test_binary_functions_have_the_special_cases_of_c(name, dtype, device):
    assert_bounded(name, device(), *special_pairs(dtype))


@in_each_type
@pytest.mark.parametrize("number", [-2.0, -0.0, 0.5, 1.75, 7.0])
def test_pow_takes_a_literal_on_either_side(number, dtype):
    x = np.concatenate([sweep(dtype)[::97], special_pairs(dtype)[0]])
    literal = np.full_like(x, number)
    base, exponent = runner(lambda x: (jl.pow(number, x), jl.pow(x, number)), "cpu")(x)
    assert ulps_from(base, exact("pow", literal, x)).max() <= BOUNDS[dtype]["pow"]
    assert ulps_from(exponent, exact("pow", x, literal)).max() <= BOUNDS[dtype]["pow"]


@with_and_without_fma
@in_each_type
def test_representable_powers_are_exact(dtype, device):
    info = np.finfo(dtype)
    cases = [(x, y, x**y) for x in range(-300, 300) for y in range(54)]
    cases = [case for case in cases if abs(case[2]) < 2 ** (info.nmant + 1)]
    cases += [(x * x, 0.5, x) for x in range(4096)]
    cases += [(2, y, 2.0**y) for y in range(info.minexp - info.nmant, info.maxexp)]
    x, y, expected = np.array(cases, dtype).T.copy()
    np.testing.assert_array_equal(runner(jl.pow, device())(x, y), expected)


@in_each_type
@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_never_pass_one(name, dtype):
    assert np.nanmax(abs(runner(getattr(jl, name), "cpu")(sweep(dtype)))) == 1


@in_each_type
@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("exp", [0, -np.inf], [1, 0]),
        ("exp2", range(-149, 128), 2.0 ** np.arange(-149, 128)),
        ("log", [1, 0], [0, -np.inf]),
        ("log2", 2.0 ** np.arange(-149, 128), range(-149, 128)),
        ("log10", [10**n for n in range(11)], range(11)),
        ("cos", [0], [1]),
        ("cosh", [0], [1]),
        ("erf", [np.inf, 6, -30], [1, 1, -1]),
        ("tanh", [np.inf, 20, -30], [1, 1, -1]),
    ],
)
def test_exact_answers_are_exact(name, x, expected, dtype):
    np.testing.assert_array_equal(runner(getattr(jl, name), "cpu")(np.array(x, dtype)), expected)


def mixture(x, y):
    return jl.pow(x, y) + jl.log10(x) + jl.erf(y) + jl.tanh(y) + jl.atan2(x, y)


@in_each_type
@pytest.mark.parametrize("arch", ["avx2", "avx512", "neon"])
def test_no_target_calls_the_c_library(arch, dtype):
    x = np.ones(256, dtype)
    assembly = jn.explain(jn.op(mixture), x, x, arch=arch)[-1].assembly
    assert not re.search(r"\b(callq?|blr?)\s", assembly)


@in_each_type
def test_the_vector_width_does_not_change_a_bit(dtype):
    x, y = (part[::101] for part in powers(dtype))
    wide, narrow = (runner(mixture, with_vectors_of(arch))(x, y) for arch in ("avx512", "neon"))
    np.testing.assert_array_equal(wide, narrow)
