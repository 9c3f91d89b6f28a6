"""Regions run in blocks of rows, skip masked columns, group their rows, and chunk their scans."""

import random

import numpy as np
import pytest
from devices import normal
from fuzzing import nests

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.options import OPTIONS

SMALL = {"block_rows": 8, "block_columns": 4, "min_masked_length": 8, "min_group_work": 0}


def reasons(form, arrays):
    return " ".join(kernel.reason for kernel in jn.explain(lambda *x: form(*x), *arrays))


def check(form, arrays):
    nests.check_form(form, jn.jit(lambda *x: form(*x)), arrays, np.random.default_rng(0), "cpu")


@pytest.mark.parametrize(("domain", "length"), [("documents", 32), ("causal", 37)])
def test_masked_blocks_are_skipped_both_ways(domain, length):
    form = nests.Pairwise("capped", domain, False, "sum", (0, 0))
    arrays = [*normal(3, 2, length, 8), np.arange(length) // 11]
    with OPTIONS.override(**SMALL):
        assert "selects the rows or columns of a block" in reasons(form, arrays)
        check(form, arrays)


def test_a_sum_over_the_rows_is_not_accumulated_for_a_ragged_scatter():
    form = nests.Pairwise("dot", "length", True, "stages", (0, 1))
    mapped = jn.vmap(jn.op(lambda *x: form(*x)), (None, 0, None, None))
    gradients = jn.jit(jn.grad(lambda *x: jn.sin(mapped(*x)).sum(), (0, 1, 2)))
    arrays = normal(2, 64, 1), normal(2, 2, 64, 1), normal(2, 64, 1), np.array([40, 64])
    expected = gradients(*(jn.tensor(x, device="oracle") for x in arrays))
    with OPTIONS.override(**SMALL, llc_bytes=0):
        for found, exact in zip(gradients(*arrays), expected, strict=True):
            np.testing.assert_allclose(found.numpy(), exact.numpy(), 1e-4, 1e-5)


def test_a_skipped_block_is_never_read():
    form, (q, k, v) = (
        nests.Pairwise("dot", "documents", False, "quotient", (0, 0)),
        normal(3, 1, 32, 8),
    )
    expected = form.expected(q, k, v, documents := np.arange(32) // 16)
    v[0, 16:] = np.nan
    with OPTIONS.override(**SMALL):
        actual = jn.jit(lambda *x: form(*x))(q, k, v, documents).numpy()
    np.testing.assert_allclose(actual[0, :16], expected[0, :16], atol=1e-5)


def test_a_condition_on_the_values_is_no_mask():
    def layers(x, w):
        return (jn.relu(x @ w) @ w).sum()

    def attention(q, k, v):
        weights = jn.softmax(q @ k.T, -1)
        return jn.where(jn.isnan(weights), 0, weights) @ v

    assert "block" not in reasons(jn.grad(layers, (0, 1)), normal(2, 512, 512))
    assert [x.schedule for x in jn.explain(attention, *normal(3, 512, 64))] == ["attention"]


def test_rows_are_grouped_by_their_key_even_if_some_miss():
    form = nests.Chosen(is_transposed=True, may_miss=True, has_epilogue=True)
    keys = np.array(random.Random(0).choices([-1, 0, 2, 2, 3, 7], k=66)).reshape(2, 33)
    arrays = [normal(2, 33, 17), normal(4, 20, 17), keys]
    with OPTIONS.override(**SMALL):
        assert "sorts rows by the operand" in reasons(form, arrays)
        check(form, arrays)


@pytest.mark.parametrize("is_nested", [True, False])
def test_a_row_may_choose_several_operands(is_nested):
    @jn.op
    def mixed(x, w, gate, keys):
        def process(t, n):
            def term(s, k):
                return gate[t, s] * x[t, k] * w[keys[t, s], k, n]

            if is_nested:
                return jl.sum(jl.sum(term(s, k) for k in jl.range(16)) for s in jl.range(2))
            return jl.sum(term(s, k) for s in jl.range(2) for k in jl.range(16))

        return jl.compute((24, 16), process)

    x, w, gate, keys = (
        normal(24, 16),
        normal(3, 16, 16),
        normal(24, 2),
        np.arange(48).reshape(24, 2) % 3,
    )
    gradient = jn.jit(lambda dy, *rest: jn.grad(lambda x: (mixed(x, *rest) * dy).sum())(dy + 1))
    for f, formula in (mixed, "ts,tk,tskn->tn"), (gradient, "ts,tn,tskn->tk"):
        assert "sorts rows by the operand" in reasons(f, [x, w, gate, keys])
        expected = np.einsum(formula, gate, x, w[keys])
        np.testing.assert_allclose(f(x, w, gate, keys).numpy(), expected, atol=1e-4)


def test_a_triangular_operand_skips_its_zero_blocks_and_keeps_its_gradients_gemms():
    @jn.op
    def lower(a, b):
        return jl.compute(b.shape, lambda i, d: jl.sum(a[i, j] * b[j, d] for j in jl.range(i + 1)))

    a, b, gradient = (
        normal(21, 21),
        normal(21, 16),
        jn.jit(jn.grad(lambda a, b: (lower(a, b) * b).sum())),
    )
    with OPTIONS.override(**SMALL):
        assert "selects the rows or columns of a block" in reasons(lower, [a, b])
        assert "contraction" in [kernel.schedule for kernel in jn.explain(gradient, a, b)]
        np.testing.assert_allclose(lower(a, b).numpy(), np.tril(a) @ b, atol=1e-4)
        np.testing.assert_allclose(gradient(a, b).numpy(), np.tril(b @ b.T), atol=1e-4)


def test_a_key_out_of_range_raises_in_a_grouped_gemm():
    form = nests.Chosen(is_transposed=False, may_miss=False, has_epilogue=False)
    op, keys = jn.jit(lambda *x: form(*x)), np.arange(40)[None] % 3
    with OPTIONS.override(**SMALL), pytest.raises(jn.BoundsError):
        op(normal(1, 40, 8), normal(2, 8, 8), keys).numpy()


def test_a_scan_runs_in_chunks_and_its_gradient_from_checkpoints():
    form, arrays = nests.Recurrent(False, False, False), list(normal(3, 1, 70, 8) * 0.5)
    with OPTIONS.override(llc_bytes=4096):
        gradient = nests.gradient_of(jn.jit(lambda *x: form(*x)), arrays)
        assert "from chunk to chunk" in reasons(form, arrays)
        assert "from chunk to chunk" in reasons(gradient, [arrays[0], *arrays])
        check(form, arrays)


def test_a_key_out_of_range_raises_in_a_gradient_alone():
    op = jn.jit(lambda *x: nests.Chosen(False, False, False)(*x))
    gradient = jn.jit(jn.grad(lambda w, x, keys, dy: (op(x, w, keys) * dy).sum()))
    with OPTIONS.override(**SMALL), pytest.raises(jn.BoundsError):
        gradient(
            normal(2, 8, 8), normal(1, 40, 8), np.arange(40)[None] % 3, normal(1, 40, 8)
        ).numpy()


def masked_scores(m, q, k, fill):
    rows = m.arange(24)
    return m.where(rows[:, None] > rows + 9, q @ k.T, fill)  # the first rows see nothing


def uniform_where_empty(m, q, k):
    scores = masked_scores(m, q, k, -np.inf)
    exps = m.exp(scores - scores.max(-1, keepdims=True))
    weights = exps / exps.sum(-1, keepdims=True)
    return m.where(m.isnan(weights), 1 / 24, weights) @ k


@pytest.mark.parametrize(
    "program",
    [
        lambda m, q, k: m.concatenate([m.tril(q @ k.T) @ k, m.tril(k @ q.T)], 1),
        lambda m, q, k: m.where(masked_scores(m, q, k, -np.inf) == -np.inf, 1.0, 0.0).sum(-1),
        lambda m, q, k: ((s := masked_scores(m, q, k, 0.0)) / s).sum(-1),
        uniform_where_empty,
    ],
)
def test_what_lies_outside_a_mask_is_kept_wherever_it_counts(program):
    q, k = normal(2, 24, 16)
    with OPTIONS.override(**SMALL), np.errstate(invalid="ignore"):
        actual, expected = jn.jit(lambda *x: program(jn, *x))(q, k), program(np, q, k)
    np.testing.assert_allclose(actual.numpy(), expected, atol=1e-3)
