"""Attention and RotaryEmbedding against onnxruntime."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import assert_same, check_node, normal, run_node
from sampling import examples

devices = st.sampled_from(["cpu", *["reference"] * 7])


@examples(20)
@given(st.integers(1, 5), st.sampled_from([1, 2, 4]), st.integers(0, 1), st.booleans(), devices)
def test_attention_with_a_cache(length, shared, causal, capped, device):
    q, (k, v) = normal(2, length, 4 * 8), normal(2, 2, length, shared * 8)
    inputs = q, k, v, normal(length, length + 3), *normal(2, 2, shared, 3, 8)
    options = {
        "q_num_heads": 4,
        "kv_num_heads": shared,
        "is_causal": causal,
        "softcap": 2.0 * capped,
    }
    check_node("Attention", *inputs, **options, outputs=3, device=device, atol=1e-5)


def test_lengths_and_windows_are_the_masks_that_they_stand_for():
    q, (k, v), lengths = normal(2, 1, 3, 4), normal(2, 2, 1, 6, 4), np.array([2, 5])
    keys, places = np.arange(6), np.arange(3)[:, None] + lengths[:, None, None, None] - 3
    mask = (keys < lengths[:, None, None, None]) & (keys >= places - 1) & (keys <= places + 2)
    window = {"left_window_size": 1, "right_window_size": 2, "opset": 25}
    actual = run_node("Attention", q, k, v, None, None, None, lengths, **window)
    assert_same(actual, run_node("Attention", q, k, v, mask))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    inputs = normal(2, 3, 16), *normal(2, 9, 2), np.array([[0, 1, 2], [8, 4, 4]])
    check_node(
        "RotaryEmbedding", *inputs, num_heads=2, rotary_embedding_dim=4, interleaved=interleaved
    )
