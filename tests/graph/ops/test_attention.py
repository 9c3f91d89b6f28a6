"""The attention nodes and RotaryEmbedding, against onnxruntime or numpy."""

import numpy as np
import pytest
from devices import COMPILED
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper
from onnx_models import assert_same, check_node, graph_model, node_model, normal, oracle, run_node
from properties import FLOATS, assert_close, exact, for_all
from sampling import examples

import jitnet as jn

devices = st.sampled_from([COMPILED, *["reference"] * 7])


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


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("shape", [(3, 5), (2, 1, 1, 5), (3, 4)])
def test_an_integer_mask_is_added(dtype, shape):
    inputs = normal(2, 2, 3, 4), *normal(2, 2, 2, 5, 4), (2 * normal(*shape)).astype(dtype)
    check_node("Attention", *inputs, opset=24, device="reference", atol=1e-5)


def test_lengths_and_windows_are_the_masks_that_they_stand_for():
    q, (k, v), lengths = normal(2, 1, 3, 4), normal(2, 2, 1, 6, 4), np.array([2, 5])
    keys, positions = np.arange(6), np.arange(3)[:, None] + lengths[:, None, None, None] - 3
    mask = (keys < lengths[:, None, None, None]) & (keys >= positions - 1) & (keys <= positions + 2)
    window = {"left_window_size": 1, "right_window_size": 2, "opset": 25}
    actual = run_node("Attention", q, k, v, None, None, None, lengths, **window)
    assert_same(actual, run_node("Attention", q, k, v, mask))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    inputs = normal(2, 3, 16), *normal(2, 9, 2), np.array([[0, 1, 2], [8, 4, 4]])
    check_node(
        "RotaryEmbedding", *inputs, num_heads=2, rotary_embedding_dim=4, interleaved=interleaved
    )


def test_flex_attention_modifies_scores_with_a_tensor_from_outside():
    feeds = {"q": normal(2, 4, 3, 8), "k": normal(2, 2, 5, 8), "v": normal(2, 2, 5, 6)}
    feeds["bias"], named = normal(3, 5), helper.make_empty_tensor_value_info
    add = helper.make_node("Add", ["scores", "bias"], ["biased"])
    body = helper.make_graph([add], "score_mod", [named("scores")], [named("biased")])
    node = helper.make_node("FlexAttention", "qkv", "y", domain="ai.onnx.preview", score_mod=body)
    [expected] = oracle(*node_model("Attention", *feeds.values()))
    assert_same(jn.load(graph_model([node], feeds, "y"), "reference").run(feeds)["y"], expected)


@for_all(cpu=1, reference=15)
def test_linear_attention_is_its_recurrence(case):
    lead, rule = (case.pick(2, 0), case.pick(3, 1, 0)), case.pick("gated_delta", "linear")
    q = case.array((*lead, 2, 2, 3), FLOATS, special=True)
    k, v, decay, beta = (case.array((*lead, 2, n), [q.dtype]) / 4 for n in (3, 5, 3, 1))
    state, expected = np.zeros((lead[0], 2, 3, 5)), np.zeros((*lead, 2, 2, 5))
    for t in range(lead[1]):
        key, update = exact(k[:, t, ..., None]), exact(v[:, t])
        if rule == "gated_delta":
            state = state * np.exp(exact(decay[:, t, ..., None]))
            update = beta[:, t] * (update - (state * key).sum(-2))
        state = state + key * update[..., None, :]
        expected[:, t] = np.einsum("bhgk,bhkv->bhgv", exact(q[:, t]), state) / 3**0.5
    q, k, v, *gates = (x.reshape(*lead, np.prod(x.shape[2:])) for x in (q, k, v, decay, beta))
    gates = gates if rule == "gated_delta" else []
    settings = {"q_num_heads": 4, "kv_num_heads": 2, "update_rule": rule, "opset": 27}
    y, final = run_node(
        "LinearAttention", q, k, v, None, *gates, **settings, outputs=2, device=case.device
    )
    assert_close(y, expected.reshape(*lead, 20), q.dtype, scale=10)
    assert_close(final, state, q.dtype, scale=10)
