"""The FlashAttention forward kernel, against numpy in float64."""

import numpy as np
import pytest
from devices import normal

import jitnet as jn


def exact(q, k, v, added=0):
    q, k, v = (x.astype("f8") for x in (q, k, v))
    scores = q @ k.mT / np.sqrt(q.shape[-1]) + added
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v


def heads(queries, keys, features=64, columns=None, dtype="float16"):
    shapes = (queries, features), (keys + 1, features), (keys + 2, columns or features)
    q, k, v = (normal(2, *shape, dtype=dtype) for shape in shapes)
    return 2 * q, k[:, :keys], v[:, :keys]


def check(device, function, operands, expected, precision=32, kernels=1, bound=1e-3):
    tensors, jitted = [jn.tensor(x, device=device) for x in operands], jn.jit(function, precision)
    schedules = [kernel.schedule for kernel in jn.explain(jitted, *tensors)]
    assert (schedules[-1], len(schedules)) == ("attention", kernels)
    actual = jitted(*tensors).numpy().astype("f8")
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert np.linalg.norm(np.nan_to_num(actual - expected)) < bound * np.linalg.norm(
        np.nan_to_num(expected)
    )


@pytest.mark.parametrize(
    "sizes", [(128, 256, 64), (70, 197, 32), (9, 300, 128), (65, 5, 24, 100)], ids=str
)
def test_plain_attention(generation, sizes):
    operands = heads(*sizes)
    check(generation, jn.scaled_dot_product_attention, operands, exact(*operands))


@pytest.mark.parametrize("sizes", [(80, 32), (128, 64), (192, 192), (64, 256), (256, 256)], ids=str)
def test_wide_heads_keep_their_queries_over_many_steps(generation, sizes):
    operands = heads(20, 200, *sizes)
    check(generation, jn.scaled_dot_product_attention, operands, exact(*operands))


@pytest.mark.parametrize("is_biased", [False, True])
def test_lazy_rescaling_follows_scores_that_rise_or_fall(generation, is_biased):
    q, k, v = heads(64, 330)
    q[..., 0], k[..., 0] = np.linspace(-40, 40, 64), np.linspace(-20, 20, 330)
    added = [normal(64, 330, dtype="float16")] * is_biased
    check(generation, jn.scaled_dot_product_attention, (q, k, v, *added), exact(q, k, v, *added))


def test_the_normalizer_may_be_any_formula_of_the_row_sum(generation):
    def damped(q, k, v, lib=jn):
        scores = q @ k.mT / 8
        exps = lib.exp(scores - scores.max(-1, keepdims=True))
        return exps / (exps.sum(-1, keepdims=True) + 1) @ v

    operands = heads(64, 200, dtype="float32")
    expected = damped(*(x.astype("f8") for x in operands), np)
    check(generation, lambda q, k, v: damped(q, k, v), operands, expected, precision=16, bound=2e-3)


def test_a_causal_mask_skips_what_it_hides(generation):
    def causal(q, k, v):
        return jn.scaled_dot_product_attention(q, k, v, is_causal=True)

    operands = heads(200, 200)
    check(generation, causal, operands, exact(*operands, np.where(np.tri(200), 0, -np.inf)))


def test_a_query_that_sees_nothing_gives_zeros(generation):
    operands, seen = heads(20, 100), normal(2, 20, 100) > 0
    seen[0, 3], seen[1, :, :70] = False, False
    expected = np.nan_to_num(exact(*operands, np.where(seen, 0, -np.inf)))
    check(generation, jn.scaled_dot_product_attention, (*operands, seen), expected)


@pytest.mark.parametrize("cleared", [False, True])
def test_decomposed_attention_with_huge_and_infinite_masks(generation, cleared):
    def decomposed(q, k, v, mask):
        weights = jn.softmax(q @ k.mT / 8 + mask, -1)
        return (jn.where(jn.isnan(weights), 0, weights) if cleared else weights) @ v

    operands, mask = heads(20, 150, dtype="float32"), normal(20, 150)
    mask[1, :130], mask[2], mask[3] = np.finfo("f4").min, np.finfo("f4").min, -np.inf
    mask[4, 100], mask[5, 100] = np.nan, np.inf
    expected = exact(*operands, mask)
    expected = np.nan_to_num(expected) if cleared else expected
    check(generation, decomposed, (*operands, mask), expected, precision=16, bound=2e-3)


def test_lengths_may_change(generation):
    attend = jn.jit(jn.scaled_dot_product_attention, "bf16")
    for length in (8, 33, 130):
        operands = heads(length, length + 7, dtype="float32")
        check(generation, attend, operands, exact(*operands), bound=1e-2)


def test_weights_with_another_use_are_materialized():
    def both(q, k, v):
        return (weights := jn.softmax(q @ k.mT, -1)) @ v, weights.sum(1)

    kernels = jn.explain(both, *heads(64, 64), arch="sm_90")
    assert "attention" not in [kernel.schedule for kernel in kernels]


@pytest.mark.parametrize("shared", ["kv", "k", "v"])
def test_heads_may_share_keys_or_values(generation, shared):
    def attend(q, k, v):
        k, v = (x[:, None] if name in shared else x for name, x in zip("kv", (k, v), strict=True))
        return jn.softmax(q @ k.mT / 8, -1) @ v

    q = normal(2, 3, 70, 64, dtype="float16")
    k, v = (normal(2, *[3] * (name not in shared), 90, 64, dtype="float16") for name in "kv")
    spread = (x if x.ndim == 4 else x[:, None] for x in (k, v))
    check(generation, attend, (q, k, v), exact(q, *spread), bound=2e-3)
