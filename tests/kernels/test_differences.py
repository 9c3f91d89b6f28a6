"""Finite differences, against numpy."""

import numpy as np
import pytest
from devices import whole
from properties import assert_close, assert_equal, exact, for_all

import jitnet as jn


@for_all(cpu=1, reference=20)
def test_diff(case):
    x = case.array(least_rank=1)
    axis, n = case.axis(x), case.pick(2, 1, 0, 4)
    slab = case.array(np.take(np.zeros(np.maximum(x.shape, 1)), [0, 0], axis).shape, [x.dtype])
    options = [None, x.dtype.type(1), *[slab] * (0 not in x.shape)]
    ends = {name: end for name in ("prepend", "append") if (end := case.pick(*options)) is not None}
    expected = np.diff(exact(x), n, axis, **ends)
    assert_close(jn.diff(case.tensor(x), n, axis, **ends), expected, x.dtype, scale=30)


def test_a_number_at_an_end_takes_the_tensors_type():
    x = whole(5, dtype="float64")
    assert_equal(jn.diff(jn.tensor(x, device="reference"), prepend=0.1), np.diff(x, prepend=0.1))
    counts = jn.tensor([2, 5], "int32", "reference")
    assert_equal(jn.diff(counts, prepend=0), np.array([2, 3], "int32"))
    assert_equal(jn.diff(counts, append=5.5), np.array([3, 0.5], "float32"))


def test_complex_numbers():
    z = whole(2, 4) + 1j * whole(4, 2).T
    found = jn.diff(jn.tensor(z, device="reference"), 1, -1, None, 2j)
    assert_equal(found, np.diff(z, append=np.complex64(2j)))


def test_mistakes_are_named():
    x = jn.ones((2, 3), device="reference")
    with pytest.raises(ValueError, match="at least 0, not -1"):
        jn.diff(x, -1)
    with pytest.raises(jn.AxisError):
        jn.diff(x[0, 0])
    with pytest.raises(jn.ShapeError, match="cannot join"):
        jn.diff(x, prepend=x[0])
    with pytest.raises(TypeError, match="write axis= for dim="):
        jn.diff(x, dim=0)
