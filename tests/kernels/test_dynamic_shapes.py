"""The ops whose shapes depend on data, against numpy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from onnx_models import assert_same
from sampling import examples

import jitnet as jn
from jitnet.kernels import dynamic_shapes

few = st.sampled_from([0.0, 1.0, -2.0, np.inf, np.nan])


@examples(5)
@given(
    arrays(
        "float32", array_shapes(min_dims=0, min_side=0, max_side=4), elements=few, fill=st.nothing()
    )
)
def test_argwhere_follows_numpy(x):
    assert_same(jn.op(dynamic_shapes.argwhere)(x), np.argwhere(x))


@examples(4)
@given(st.lists(few, max_size=12))
def test_unique_elements_follow_numpy(items):
    x = np.float32(items)
    expected = np.unique(x, return_index=True, return_inverse=True, return_counts=True)
    for actual, wanted in zip(jn.op(dynamic_shapes.unique_all)(x), expected, strict=True):
        assert_same(actual, wanted)


def test_unique_slices_sort_as_words_do():
    x = np.random.default_rng(0).integers(0, 2, (2, 30, 2))
    assert_same(jn.op(dynamic_shapes.unique)(x, axis=1), np.unique(x, axis=1))


def test_compress_takes_a_short_condition_but_not_a_long_one():
    x, compress = np.arange(6).reshape(2, 3), jn.op(dynamic_shapes.compress)
    assert_same(compress(np.array([False, True]), x, 1), x[:, 1:2])
    with pytest.raises(IndexError):
        compress(np.array([False, True, True]), x, 0)


def test_a_suppressed_box_suppresses_no_other():
    boxes = np.float32([[[0, 0, 1, 4], [0, 1, 1, 5], [1, 6, 0, 2]]])
    scores = np.float32([[[3, 2, 1], [1, 2, 1]]])
    kept = jn.op(dynamic_shapes.non_max_suppression)(boxes, scores, 0.5)
    assert_same(kept, [[0, 0, 0], [0, 0, 2], [0, 1, 1]])
