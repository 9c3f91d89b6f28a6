"""Attention and rotary embedding against numpy."""

import numpy as np
import pytest
from devices import COMPILED
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import assert_same, normal
from sampling import examples

import jitnet as jn
from jitnet.errors import DTypeError, ShapeError

attend = jn.scaled_dot_product_attention
lengths = st.integers(1, 20)


@examples(6)
@given(
    lengths, lengths, st.sampled_from([1, 2, 4]), st.booleans(), st.sampled_from([bool, np.float32])
)
def test_attention_follows_numpy(queries, keys, shared, causal, kind):
    q, k, v = (
        normal(2, 4, queries, 8),
        normal(2, shared, keys, 8, seed=1),
        normal(2, shared, keys, 5),
    )
    noise = normal(2, 1, queries, keys)
    mask, bias = (noise > 0, np.where(noise > 0, 0, -np.inf)) if kind is bool else (noise, noise)
    scores = q.astype(float) @ k.repeat(4 // shared, 1).swapaxes(2, 3) / np.sqrt(8) + bias
    powers = np.tril(np.exp(scores)) if causal else np.exp(scores)
    expected = powers / np.maximum(powers.sum(3, keepdims=True), 1e-300) @ v.repeat(4 // shared, 1)
    assert_same(attend(q, k, v, mask, is_causal=causal), np.float32(expected), atol=1e-5)


def test_scores_beyond_the_range_of_a_half_do_not_overflow():
    x, v = np.float16([[300, 0], [0, 300]]), np.float16([[1], [2]])
    assert_same(attend(x, x, v, scale=1.0), v)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_multiplies_complex_pairs(interleaved):
    x, angles = normal(2, 5, 9), normal(5, 3)
    real, imaginary = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    expected, rotated = x.copy(), (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)
    expected[..., real], expected[..., imaginary] = rotated.real, rotated.imag
    rotate = jn.rotary_embedding
    assert_same(rotate(x, np.cos(angles), np.sin(angles), interleaved=interleaved), expected)


def test_mistakes_are_named():
    q, k = normal(3, 2, 4), normal(2, 2, 4)
    with pytest.raises(ShapeError, match="3 query heads cannot share 2"):
        attend(q, k, k)
    with pytest.raises(DTypeError, match="boolean or float"):
        attend(q, q, q, np.ones((2, 2), int))


@pytest.mark.parametrize(("device", "wrap"), [("reference", lambda f: f), (COMPILED, jn.jit)])
def test_dropout_zeroes_weights_and_the_gradient_has_the_same_mask(device, wrap):
    q, k = normal(2, 2, 37, 8)
    exps = np.tril(np.exp(q.astype(float) @ k.swapaxes(1, 2) / 8**0.5))
    weights = exps / exps.sum(-1, keepdims=True)
    identity = jn.Variable(np.tile(np.eye(37, dtype="float32"), (2, 1, 1)), device=device)
    dropped = wrap(lambda v: attend(q, k, v, None, 0.25, True))
    jn.seed(0)
    first = dropped(identity)
    kept = first.numpy() != 0
    np.testing.assert_allclose(first.numpy(), weights * kept / 0.75, atol=1e-6)
    assert abs(kept[weights > 0].mean() - 0.75) < 0.04
    first.sum().backward()
    np.testing.assert_allclose(identity.grad.numpy()[..., 0], first.numpy().sum(1), atol=1e-5)
    assert (kept != (dropped(identity).numpy() != 0)).any()
    jn.seed(0)
    np.testing.assert_array_equal(dropped(identity).numpy(), first.numpy())


@pytest.mark.parametrize("mask", [None, normal(64, 64), normal(64, 64) > 0])
def test_attention_with_dropout_is_one_kernel_on_the_cpu(mask):
    kernels = jn.explain(attend, *normal(3, 2, 64, 32), mask, 0.1, arch="avx2")
    assert [k.schedule for k in kernels if k.schedule != "map"] == ["attention"]


def test_a_dropout_probability_is_checked():
    x = jn.ones((3, 2), device="reference")
    assert not attend(x, x, x, dropout_p=1).numpy().any()
    with pytest.raises(ValueError, match="between 0 and 1, not 2"):
        attend(x, x, x, dropout_p=2)
