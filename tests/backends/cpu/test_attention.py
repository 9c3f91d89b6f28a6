"""Attention in panels of queries, against numpy in float64."""

import numpy as np
import pytest
from devices import normal, with_vectors_of

import jitnet as jn
import jitnet.lang as jl
from jitnet.kernels.activations import softmax
from jitnet.kernels.contractions import matmul


def exact(q, k, v, added=0):
    scores = q.astype("f8") @ k.mT / np.sqrt(q.shape[-1]) + added
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v


def heads(queries, keys, features=16, columns=12):
    return 2 * normal(2, queries, features), normal(2, keys, features), normal(2, keys, columns)


def check(jitted, operands, expected, device="cpu"):
    tensors = [jn.tensor(x, device=device) for x in operands]
    assert [kernel.schedule for kernel in jn.explain(jitted, *tensors)] == ["attention"]
    np.testing.assert_allclose(jitted(*tensors).numpy(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("arch", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_each_vector_width_at_exact_and_symbolic_sizes(arch, is_causal):
    attend = jn.jit(lambda *x: jn.scaled_dot_product_attention(*x, is_causal=is_causal))
    for sizes in (70, 197), (33, 5), (2, 3), (130, 64):
        hidden = np.where(np.tri(*sizes), 0, -np.inf) if is_causal else 0
        check(attend, heads(*sizes), exact(*heads(*sizes), hidden), with_vectors_of(arch))


@pytest.mark.parametrize("cleared", [False, True])
def test_huge_and_infinite_masks_and_nan_do_as_when_spelled_out(cleared):
    @jn.jit
    def spelled_out(q, k, v, mask):
        weights = jn.softmax(q @ k.mT / 4 + mask, -1)
        return (jn.where(jn.isnan(weights), 0, weights) if cleared else weights) @ v

    operands, mask = heads(20, 150), normal(20, 150)
    mask[1, :130], mask[2], mask[3] = np.finfo("f4").min, np.finfo("f4").min, -np.inf
    mask[4, 7], mask[5], mask[6, 149] = np.nan, np.nan, np.inf
    expected = exact(*operands, mask)
    check(spelled_out, (*operands, mask), np.nan_to_num(expected) if cleared else expected)


def test_a_query_that_sees_nothing_gives_zeros_and_one_of_nan_does_not():
    (q, k, v), seen = heads(20, 100), normal(2, 20, 100) > 0
    seen[0, 3], q[1, 5] = False, np.nan
    expected = exact(q, k, v, np.where(seen, 0, -np.inf))
    expected[0, 3] = 0
    check(jn.jit(jn.scaled_dot_product_attention), (q, k, v, seen), expected)


def test_keys_that_are_the_pixels_of_a_crop_stay_in_one_kernel():
    def pixels(image):
        return image[:, :, 1:6, :7].reshape(2, 16, 35).mT

    attend = jn.jit(lambda q, x: jn.scaled_dot_product_attention(q, pixels(x), pixels(x)))
    q, image = normal(2, 9, 16), normal(2, 16, 8, 8)
    check(attend, (q, image), exact(q, pixels(image), pixels(image)))


def test_heads_may_share_their_values_and_not_their_keys():
    def grouped(q, k, v):
        shared = jn.broadcast_to(v[:, None], (2, 2, 9, 12)).reshape(4, 9, 12)
        return jn.softmax(q @ k.mT / 4, -1) @ shared

    q, k, v = normal(4, 11, 16), normal(4, 9, 16), normal(2, 9, 12)
    check(jn.jit(grouped), (q, k, v), exact(q, k, v.repeat(2, 0)))


def test_layout_keeps_a_constant_bias_and_a_formula_of_indices_within_the_kernel():
    operands, bias = heads(20, 30), normal(2, 20, 30)

    @jn.op
    def biased(q, k, v):
        formula = jl.compute((20, 30), lambda i, j: jl.minimum(i, j) / 10)
        scores = matmul(q, jl.compute((2, 16, 30), lambda n, d, j: k[n, j, d])) / 4
        mixed = matmul(softmax(scores + jl.constant(bias) + formula), v)
        return jl.compute((2, 12, 20), lambda n, c, i: mixed[n, i, c])

    check(biased, operands, exact(*operands, bias + np.minimum(*np.ogrid[:20, :30]) / 10).mT)


def test_the_weights_of_very_many_keys_add_up_to_one():
    q, k, v = heads(17, 1 << 17)  # with fewer queries, the keys would be split
    check(
        jn.jit(jn.scaled_dot_product_attention), (q / 1e4, k, np.ones_like(v)), np.ones((2, 17, 12))
    )
