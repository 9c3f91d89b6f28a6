"""The nodes whose shapes depend on data, against onnxruntime."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import assert_same, check_node, node_model, normal
from sampling import examples

import jitnet as jn


def test_new_counts_stop_tracing():
    x = normal(5, 6)
    loaded, traces = jn.load(node_model("NonZero", x)[0]), []
    for level in np.linspace(-1, 1, 6):
        kept = x * (x > level)
        assert_same(loaded.run({"input0": kept})["output0"], np.array(np.nonzero(kept)))
        traces.append(jn.stats().traces)
    assert traces[1] == traces[-1]
    assert loaded.run({"input0": x * 0})["output0"].shape == (2, 0)


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_compress(axis):
    check_node(
        "Compress", normal(3, 4), np.array([True, False, True]), axis=axis, device="reference"
    )


@examples(20)
@given(st.integers(0, 99), st.sampled_from([None, 0, 1, -1]), st.integers(0, 1))
def test_unique(seed, axis, ordered):
    x = np.float32(normal(5, 2, 2, seed=seed) > 0)
    check_node("Unique", x, axis=axis, sorted=ordered, outputs=4, device="reference")


@examples(20)
@given(st.integers(0, 99), st.integers(0, 40), st.sampled_from([0.0, 0.2, 1.0]), st.integers(0, 1))
def test_non_max_suppression(seed, most, overlap, centred):
    boxes, scores = abs(normal(2, 30, 4, seed=seed)), normal(2, 3, 30, seed=seed)
    limits = np.array([most]), np.float32([overlap]), np.float32([-0.5])
    check_node(
        "NonMaxSuppression", boxes, scores, *limits, center_point_box=centred, device="reference"
    )
