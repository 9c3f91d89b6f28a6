"""An op's kernels do not depend on how it is spelled, and its values stay those of the spelling."""

import numpy as np
import pytest
from devices import normal
from fuzzing.nests import SOFTMAXES, Pairwise, check_form

import jitnet as jn
import jitnet.lang as jl
from jitnet.testing import check_gradients


def schedules(f, *arrays):
    return [kernel.schedule for kernel in jn.explain(f, *arrays) if kernel.operations]


def run(f, *arrays):
    return f(*(jn.tensor(x, device="reference") for x in arrays)).numpy()


@pytest.mark.parametrize("combine", SOFTMAXES)
def test_each_spelling_of_attention_is_one_flash_kernel(combine):
    form = Pairwise("dot", "all", False, combine, (0, 0))
    assert schedules(lambda *x: form(*x, None), *normal(3, 2, 64, 32)) == ["attention"]


def test_bounds_in_place_of_a_causal_mask_are_flash_attention_too():
    form = Pairwise("dot", "causal", True, "quotient", (0, 0))
    assert schedules(lambda *x: form(*x, None), *normal(3, 2, 64, 32)).count("attention") == 1


def test_a_sliding_window_is_flash_attention_over_a_band():
    form = Pairwise("dot", "window", True, "quotient", (31, 0))
    assert schedules(lambda *x: form(*x, None), *normal(3, 2, 256, 32)).count("attention") == 1


@pytest.mark.parametrize("combine", ["quotient", "sum"])
def test_a_nan_beyond_a_range_does_not_reach_its_row(combine):
    form, (q, k, v) = Pairwise("dot", "causal", True, combine, (0, 0)), normal(3, 1, 12, 8)
    expected = form.expected(q, k, v, None)
    k[0, 9], v[0, 8] = np.inf, np.nan
    actual = run(jn.jit(lambda *x: form(*x, None)), q, k, v)
    np.testing.assert_allclose(actual[0, :8], expected[0, :8], atol=1e-4)
    assert np.isnan(actual[0, 8:]).all()


@pytest.mark.parametrize("combine", ["quotient", "sum", "composite"])
def test_a_nan_that_is_in_no_range_spoils_no_gradient(combine):
    form, operands = Pairwise("dot", "rows", True, combine, (0, 0)), normal(3, 1, 12, 8)

    def op(q, k, v, stops):
        def process(h, i, d):
            def score(j):
                return jl.sum(q[h, i, e] * k[h, j, e] for e in jl.range(8))

            return form.combined(score, lambda j: v[h, j, d], None, 0, stops[i])

        return jl.compute(q.shape, process)

    def gradients():
        tensors = [jn.tensor(x, device="reference") for x in (*operands, np.arange(12) % 9 + 1)]
        return [x.numpy() for x in jn.grad(lambda *x: jn.op(op)(*x).sum(), (0, 1, 2))(*tensors)]

    expected = gradients()
    operands[1:, :, 9:] = np.nan
    np.testing.assert_array_equal(gradients(), expected)


@pytest.mark.parametrize("combine", SOFTMAXES)
def test_so_is_each_with_dropout(combine):
    form = Pairwise("dot", "all", False, combine, (0, 0), "dropout")
    assert schedules(lambda *x: form(*x, None), *normal(3, 2, 64, 32)) == ["attention"]


def test_dropout_by_a_mask_scales_the_weights_after_their_sum():
    @jn.jit
    def attend(q, k, v, keep):
        return jn.where(keep, jn.softmax(q @ k.T, -1) / 0.75, 0) @ v

    (q, k, v), keep = normal(3, 37, 8), normal(37, 37) > -0.7
    weights = np.exp(q @ k.T) / np.exp(q @ k.T).sum(1, keepdims=True)
    assert schedules(attend, q, k, v, keep) == ["attention"]
    np.testing.assert_allclose(attend(q, k, v, keep).numpy(), weights * keep / 0.75 @ v, atol=1e-5)


def test_a_mask_after_the_softmax_hides_a_row_with_no_keys():
    @jn.jit
    def attend(q, k, v, sees):
        return jn.where(sees, jn.softmax(jn.where(sees, q @ k.T, -np.inf), -1), 0) @ v

    (q, k, v), sees = normal(3, 20, 8), np.eye(20, k=1, dtype=bool)
    assert schedules(attend, q, k, v, sees) == ["attention"]
    np.testing.assert_allclose(attend(q, k, v, sees).numpy(), sees @ v, atol=1e-6)


def test_a_large_costly_operand_is_computed_as_it_is_packed():
    gated = jn.jit(lambda x, w, gate: x @ (w * jn.sigmoid(gate)))
    x, (w, gate) = normal(9, 256), normal(2, 256, 520)
    assert schedules(gated, x, w, gate) == ["contraction"]
    np.testing.assert_allclose(gated(x, w, gate).numpy(), x @ (w / (1 + np.exp(-gate))), atol=1e-4)


def test_a_softmax_over_no_keys_is_nan_and_spoils_no_gradient():
    form, operands = Pairwise("dot", "length", True, "quotient", (0, 0)), normal(3, 2, 6, 8)
    op, lengths = jn.jit(lambda *x: form(*x)), np.array([0, 4])
    assert np.isnan(run(op, *operands, lengths)).all((1, 2)).tolist() == [True, False]
    gradient = jn.grad(lambda v, q, k, n: op(q, k, v, n)[1].sum())
    assert np.isfinite(run(gradient, *operands, lengths)).all()


def test_one_process_and_its_stages_give_the_same_kernels():
    def chained(x, a, b):
        def hidden(i, r):
            return jl.tanh(jl.sum(x[i, k] * a[k, r] for k in jl.range(32)))

        return jl.compute(
            (48, 24), lambda i, j: jl.sum(hidden(i, r) * b[r, j] for r in jl.range(16))
        )

    arrays = normal(48, 32), normal(32, 16), normal(16, 24)
    nested, staged = (jn.explain(f, *arrays) for f in (chained, lambda x, a, b: jn.tanh(x @ a) @ b))
    assert [kernel.source for kernel in nested] == [kernel.source for kernel in staged]


def test_a_costly_function_of_fewer_axes_is_computed_once():
    def rotated(x):
        return jl.compute(x.shape, lambda h, t, d: x[h, t, d] * jl.cos(x[0, t, d] * 3))

    kernels = jn.explain(rotated, x := normal(32, 64, 64))
    assert len(kernels) == 2
    assert "cos" not in kernels[1].source
    np.testing.assert_allclose(run(jn.jit(rotated), x), x * np.cos(x[0] * 3), atol=1e-5)


def test_a_short_innermost_loop_does_not_stand_in_for_computing_it_once():
    def rotated(x):
        return jl.compute(x.shape, lambda h, t, d: x[h, t, d] * jl.cos(t * 0.01 * (d // 2)))

    kernels = jn.explain(rotated, x := normal(32, 64, 64))
    assert "cos" not in kernels[-1].source
    angles = np.arange(64)[:, None] * 0.01 * (np.arange(64) // 2)
    np.testing.assert_allclose(run(jn.jit(rotated), x), x * np.cos(angles), atol=1e-4)


@jn.op
def nearest(a, b):
    return jl.compute(a.shape, lambda i: jl.min((a[i] - b[j]) ** 2 for j in jl.range(len(b))))


def test_winners_that_tie_share_the_gradient_of_a_minimum():
    a, b = np.float32([0, 10]), np.float32([9, 1, *range(20, 60), -1, 1])
    gradient = run(jn.grad(lambda b, a: nearest(a, b).sum()), b, a)
    np.testing.assert_allclose(gradient[[0, 1, -2, -1]], [-2, 2 / 3, -2 / 3, 2 / 3], rtol=1e-6)
    assert not gradient[2:-2].any()
    b[5] = np.nan
    assert not run(jn.grad(lambda b, a: nearest(a, b).sum()), b, a).any()


def test_a_ragged_maximum_of_dot_products_finds_its_winner_in_every_kernel():
    form, rows = (
        Pairwise("capped", "rows", True, "max", (0, 0)),
        np.array([[0, 3, 1, 2, 0], [4, 5, 2, 5, 5]]),
    )
    op, numbers = jn.jit(lambda *x: form(*x)), np.random.default_rng(0)
    check_form(form, op, [*normal(3, 3, 5, 8) * 0.5, rows], numbers, "cpu", is_eager=True)


def test_the_second_derivatives_of_winners_and_of_ragged_sums_are_right():
    @jn.op
    def segments(x, ends):
        def process(i):
            return jl.sum(jl.tanh(x[k] * x[i]) for k in jl.range(ends[i], ends[i + 1]))

        return jl.compute((3,), process)

    x, ends = (jn.tensor(a, device="reference") for a in (normal(40).astype(float), [0, 5, 5, 17]))
    check_gradients(jn.grad(lambda x: (nearest(x[:3] + 0.3, x) ** 2).sum()), x)
    check_gradients(jn.grad(lambda x: (segments(x, ends) ** 2).sum()), x)


@pytest.mark.parametrize("cancels", [True, False])
def test_a_shift_gets_a_gradient_only_if_it_does_not_cancel(cancels):
    @jn.op
    def shifted(x):
        def process(i):
            m = jl.max(x[i, j] for j in jl.range(9))
            return jl.log(jl.sum(jl.exp(x[i, j] - m) for j in jl.range(9))) + m * (
                1 if cancels else 2
            )

        return jl.compute((4,), process)

    x = jn.tensor(normal(4, 9), "float64", "reference")
    check_gradients(shifted, x)
    formulas = (kernel.formula for kernel in jn.explain(jn.grad(lambda x: shifted(x).sum()), x))
    assert any("eq(" in formula for formula in formulas) != cancels


def test_explain_says_why_a_near_miss_was_not_fused():
    def leaky(q, k, v):
        weights = jn.softmax(q @ k.T, -1)
        return weights @ v, weights.max()

    def chosen(x, w, key):
        return jl.compute(
            (64, 64), lambda i, j: jl.sum(x[i, k] * w[key[i], k, j] for k in jl.range(512))
        )

    def reasons(*call):
        return " ".join(kernel.reason for kernel in jn.explain(*call))

    assert "not fused as attention, since something else reads" in reasons(
        leaky, *normal(3, 64, 32)
    )
    operands = normal(64, 512), np.zeros((64, 512, 64), np.float32), np.arange(64)
    assert "no GEMM, since data chooses an operand" in reasons(chosen, *operands)
