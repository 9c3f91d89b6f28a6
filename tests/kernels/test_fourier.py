"""Fourier transforms agree with numpy's, at every kind of length."""

import numpy as np
import pytest
from devices import counted, normal
from properties import for_all

import jitnet as jn
from jitnet.testing import check_gradients, compare

TOLERANCES = {"float16": 1e-6, "float32": 1e-6, "int32": 1e-6, "float64": 1e-14}


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
@for_all(cpu=1, reference=15)
def test_a_transform_follows_numpy(case, name):
    x = case.array(dtypes=("float32", "float64", "float16", "int32"), least_rank=1)
    tolerance, double = TOLERANCES[x.dtype.name], x.dtype == "float64"
    if name != "rfft" and case.pick(True, False):
        x = (x + 1j * case.array(x.shape, [x.dtype])).astype(complex if double else "complex64")
    axis = case.axis(x)
    n = case.pick(*[None] * (x.shape[axis] > 1), 66, 1, 2, 7)
    norm = case.pick(None, "ortho", "forward", "backward")
    wide = x.astype(np.result_type(x, float))
    expected = getattr(np.fft, name)(np.pad(wide, _room(x, axis, n)), n, axis, norm)
    actual = getattr(jn, name)(case.tensor(x), n, axis, norm)
    assert actual.dtype.kind == expected.dtype.kind
    assert actual.real.dtype == ("float64" if double else "float32")
    assert compare(actual, expected).relative < tolerance


def _room(x, axis, n):
    """numpy leaves the result of an empty axis unset, so it gets the zeros spelled out."""
    return [(0, n if k == axis % x.ndim and not size else 0) for k, size in enumerate(x.shape)]


@pytest.mark.parametrize("length", [*range(1, 12), 33, 64, 127, 131, 210, 262, 1024, 2187, 4099])
def test_any_length(length):
    x = normal(length, dtype=float) + 1j * normal(1, length, dtype=float)[0]
    assert compare(jn.fft(x, device="reference"), np.fft.fft(x)).relative < 1e-14


def test_a_long_prime_length_is_accurate_and_not_quadratic():
    """All pairs of these elements would take ten billion products."""
    x = normal(100_003)
    assert compare(jn.rfft(x, device="reference"), np.fft.rfft(x.astype(float))).relative < 1e-6


def test_nan_reaches_all_of_its_own_line_only():
    x = normal(2, 40)
    x[0, 7] = np.nan
    assert jn.isnan(jn.fft(x, device="reference")).tolist() == [[True] * 40, [False] * 40]


def test_a_new_batch_size_costs_no_compile():
    for batch in (2, 3):
        jn.fft(normal(batch, 40))
    with counted() as moved:
        assert compare(jn.fft(normal(9, 40)), np.fft.fft(normal(9, 40))).relative < 1e-6
    assert moved.traces == moved.compiles == 0


@pytest.mark.parametrize(("length", "device"), [(40, "cpu"), (131, "reference")])
def test_gradients_pass_through_every_stage(length, device):
    a, b = (jn.tensor(part, device=device) for part in normal(2, length))
    check_gradients(lambda a, b: jn.ifft(jn.complex(a, b)), a, b)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jn.fft(x, 0), jn.ShapeError, "at least one element"),
        (lambda x: jn.irfft(x[:1]), jn.ShapeError, "at least one element"),
        (lambda x: jn.fft(x, 2.5), jn.ArgumentError, "n must be an integer"),
        (lambda x: jn.fft(x[0]), jn.AxisError, "out of range"),
        (lambda x: jn.ifft(x, norm="unit"), jn.ArgumentError, "'unit'"),
        (lambda x: jn.rfft(x * 1j), jn.DTypeError, "use fft"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(normal(4))
