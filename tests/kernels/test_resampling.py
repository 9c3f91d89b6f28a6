"""`interpolate` against numpy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import assert_same, normal
from sampling import examples

from jitnet import interpolate
from jitnet.errors import ArgumentError

lengths = st.integers(1, 24)


@examples(6)
@given(lengths, lengths, st.booleans())
def test_linear_follows_numpy(old, new, align_corners):
    x = normal(1, 1, old)
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    expected = np.interp(
        np.linspace(0, old - 1, new) if align_corners else centres, range(old), x[0, 0]
    )
    actual = interpolate(x, new, mode="linear", align_corners=align_corners)
    assert_same(actual, np.float32([[expected]]))


@examples(5)
@given(lengths, lengths, st.sampled_from(["float32", "uint8", "int64"]))
def test_nearest_copies_elements(old, new, dtype):
    x = np.arange(2 * old * 3).reshape(1, 2, old, 3).astype(dtype)
    assert_same(interpolate(x, (new, 6)), x[:, :, np.arange(new) * old // new].repeat(2, 3))


def test_a_scale_means_the_fraction_that_it_stands_for():
    x = np.arange(10, dtype=np.float32).reshape(1, 1, 10)
    assert_same(interpolate(x, scale_factor=float(np.float32(0.7))), x[..., np.arange(7) * 10 // 7])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_flattens_stripes_that_are_too_fine(mode):
    stripes = np.tile(np.float32([1, 0, -1, 0]), (1, 1, 2, 8))
    y = np.asarray(interpolate(stripes, (2, 8), mode=mode, antialias=True))
    assert_same(y[..., 2:-2], np.zeros((1, 1, 2, 4), np.float32))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one"),
        ({"scale_factor": 0}, "positive"),
        ({"size": 4, "mode": "lanczos"}, "'lanczos'"),
        ({"size": 4, "align_corners": True}, "do not apply"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ArgumentError, match=message):
        interpolate(normal(1, 1, 3), **options)
