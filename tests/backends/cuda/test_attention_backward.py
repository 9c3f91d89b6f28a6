"""The FlashAttention backward kernels, against the interpreter's gradients in float64."""

import numpy as np
import pytest
from devices import normal
from onnx_texts import parsed_with

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.eager.jit.explain import plans_of
from jitnet.kernels import attention as kernels

attention = jn.scaled_dot_product_attention


def causal(*operands):
    return attention(*operands, is_causal=True)


def cleared(q, k, v, mask):
    weights = jn.softmax(q @ k.mT / 8 + mask, -1)
    return jn.where(jn.isnan(weights), 0, weights) @ v


def heads(queries, keys, features=64, columns=None, dtype="float16", counts=(2, 2)):
    """Queries, keys, values, and the gradient of the result."""
    columns = columns or features
    shapes = (queries, features), (keys, features), (keys, columns), (queries, columns)
    rng, counts = np.random.default_rng(0), (*counts, *counts[::-1])
    return [rng.normal(size=(n, *s)).astype(dtype) for n, s in zip(counts, shapes, strict=True)]


def with_gradients(function, wanted=(0, 1, 2)):
    """The gradients of `function`. The fourth operand is the gradient of its result."""

    def gradients(q, k, v, d_out, *others):
        return jn.grad(lambda *x: (function(*x) * d_out).sum(), wanted)(q, k, v, *others)

    return gradients


def on(device, operands):
    wide = device == "reference"
    arrays = (x.astype("f8") if wide and x.dtype.kind == "f" else x for x in operands)
    return [jn.tensor(x, device=device) for x in arrays]


def assert_close(actual, expected, bound):
    for found, exact in zip(actual, expected, strict=True):
        error = np.linalg.norm(found.numpy().astype("f8") - exact.numpy())
        assert error < bound * np.linalg.norm(exact.numpy())


def flash_kernels(function, *operands):
    """How many kernels of `function` have the attention schedule."""
    return sum(x.schedule == "attention" for x in jn.explain(function, *operands, arch="sm_90"))


def check(device, function, operands, precision=32, count=4):
    jitted, tensors = jn.jit(function, precision), on(device, operands)
    assert flash_kernels(jitted, *tensors) == count
    expected = jn.jit(function)(*on("reference", operands))
    assert_close(jitted(*tensors), expected, 2e-3 if precision == 32 else 1e-2)


@pytest.mark.parametrize("sizes", [(128, 192, 64), (70, 133, 32), (65, 9, 24, 100)], ids=str)
def test_plain_attention(generation, sizes):
    check(generation, with_gradients(attention), heads(*sizes))


@pytest.mark.parametrize("sizes", [(128, 128), (128, 64), (256, 256)], ids=str)
def test_wide_heads_over_many_steps(generation, sizes):
    check(generation, with_gradients(attention), heads(140, 140, *sizes, counts=(1, 1)))


@pytest.mark.parametrize("sizes", [(200, 200), (70, 200)], ids=str)
def test_a_causal_mask_skips_what_it_hides_from_either_side(generation, sizes):
    check(generation, with_gradients(causal), heads(*sizes))


def test_heads_may_share_their_keys_and_values(generation):
    check(generation, with_gradients(causal), heads(128, 128, 32, counts=(4, 2)))


def test_a_query_that_sees_nothing_passes_nothing_on(generation):
    seen = normal(2, 20, 100) > 0
    seen[0, 3], seen[1, :, :70] = False, False
    check(generation, with_gradients(attention), [*heads(20, 100), seen])


@pytest.mark.parametrize("precision", [16, "bf16"])
def test_huge_masks_and_rows_of_nan_that_are_cleared(generation, precision):
    mask = normal(20, 150)
    mask[1, :130], mask[2], mask[3] = np.finfo("f4").min, np.finfo("f4").min, -np.inf
    mask[4, 100], mask[5, 100] = np.nan, np.inf
    q, k, v, d_out = heads(20, 150, dtype="float32")
    check(generation, with_gradients(cleared), [q, k, v, d_out * 1e-9, mask], precision)


def test_what_all_values_share_cancels_although_the_cotangent_is_rounded(generation):
    q, k, v, d_out = heads(128, 128, dtype="float32")
    shared = 1.5 * normal(2, 64)
    check(generation, with_gradients(attention), [q, k + shared[0], v + shared[1], d_out], 16)


def test_an_op_of_ones_own_with_a_window_and_capped_scores(generation):
    @jn.op
    def windowed(q, k, v):
        count, length, features = q.shape

        def score(n, i, j):
            capped = 3 * jl.tanh(jl.sum(q[n, i, d] * k[n, j, d] for d in jl.range(features)) / 16)
            return jl.where(j <= i, jl.where(j > i - 40, capped, -jl.inf), -jl.inf)

        s = jl.compute((count, length, length), score)
        top = jl.compute(q.shape[:2], lambda n, i: jl.max(s[n, i, j] for j in jl.range(length)))
        exps = jl.compute(s.shape, lambda n, i, j: jl.exp(s[n, i, j] - jl.stop_gradient(top[n, i])))
        sums = jl.compute(q.shape[:2], lambda n, i: jl.sum(exps[n, i, j] for j in jl.range(length)))
        p = jl.compute(s.shape, lambda n, i, j: exps[n, i, j] / (sums[n, i] + 1))
        return jl.compute(
            v.shape, lambda n, i, c: jl.sum(p[n, i, j] * v[n, j, c] for j in jl.range(length))
        )

    check(generation, with_gradients(windowed), heads(200, 200, 32, dtype="float32"), "bf16")


def test_the_result_itself_gives_the_statistics_where_it_is_needed(generation):
    def squared(q, k, v):
        loss, found = jn.value_and_grad(lambda *x: (causal(*x) ** 2).sum(), (0, 1, 2))(q, k, v)
        return loss, *found

    check(generation, squared, heads(70, 70)[:3])


def test_gradients_may_be_stored_transposed(generation):
    def transposed(q, k, v):
        return attention(q.mT, k.mT, v.mT)

    *operands, d_out = heads(72, 136, 32)
    check(generation, with_gradients(transposed), [*(x.mT.copy() for x in operands), d_out])


def test_the_tape_and_lengths_that_change(generation):
    def gradients(device, operands):
        *variables, d_out = on(device, operands)
        variables = list(map(jn.Variable, variables))
        causal(*variables).backward(d_out)
        return [variable.grad for variable in variables]

    for length in (9, 70, 130):
        operands = heads(length, length + 7, 32)
        assert_close(gradients(generation, operands), gradients("reference", operands), 2e-3)


EXPORTED = """
layer (float[2, 70, 64] x, float[2, 1, 1, 70] mask) => (float[2, 2, 70, 32] y) {
    q = MatMul(x, wq)
    k = MatMul(x, wk)
    split_x = Reshape(x, split)
    split_q = Reshape(q, split)
    split_k = Reshape(k, split)
    values = Transpose<perm = [0, 2, 1, 3]>(split_x)
    queries = Transpose<perm = [0, 2, 1, 3]>(split_q)
    keys = Transpose<perm = [0, 2, 3, 1]>(split_k)
    scale = Constant<value_float = 0.2>()
    scaled = Mul(keys, scale)
    dots = MatMul(queries, scaled)
    scores = Add(dots, mask)
    weights = Softmax(scores)
    y = MatMul(weights, values)
}"""


def test_a_model_in_training_loads_its_keys_in_vectors(generation):
    wq, wk = normal(2, 64, 64) / 8
    file = parsed_with(EXPORTED, wq=wq, wk=wk, split=[2, 70, 2, 32])
    operands = normal(2, 70, 64), np.where(normal(2, 1, 1, 70) > -1, 0, -np.inf).astype("f4")

    def step_on(device, precision):
        model = jn.load(file, device, mode="train")

        def step(*inputs):
            (model(*inputs) ** 2).sum().backward()
            return [weight.grad for weight in model.parameters()]

        return jn.jit(step, precision), [jn.tensor(x, device=device) for x in operands]

    (step, inputs), (exact, same) = step_on(generation, "bf16"), step_on("reference", 32)
    kernels = [kernel for kernel in jn.explain(step, *inputs) if kernel.schedule == "attention"]
    assert len(kernels) == 3
    assert "gather(" not in kernels[0].source
    assert_close(step(*inputs), exact(*same), 2e-2)


@pytest.mark.parametrize(("window", "length"), [(32, 96), (200, 450)])
def test_a_window_may_be_spelled_as_the_bounds_of_its_ranges(generation, window, length):
    @jn.op
    def windowed(q, k, v):
        def process(h, i, d):
            def score(j):
                return jl.sum(q[h, i, e] * k[h, j, e] for e in jl.range(q.shape[2])) / 4

            start = jl.maximum(i + 1 - window, 0)
            top = jl.max(score(j) for j in jl.range(start, i + 1))
            total = jl.sum(jl.exp(score(j) - top) for j in jl.range(start, i + 1))
            return (
                jl.sum(jl.exp(score(j) - top) * v[h, j, d] for j in jl.range(start, i + 1)) / total
            )

        return jl.compute(q.shape, process)

    check(generation, with_gradients(windowed), heads(length, length, 16, counts=(1, 1)))


def relative(q, k, v, table):
    heads, queries, keys = *q.shape[:2], k.shape[1]

    def bias(h, i, j):
        return jl.where(j <= i, table[h, jl.clip(i - j, 0, 7)], -jl.inf)

    return attention(q, k, v, jl.compute((heads, queries, keys), bias))


BIASES = [(attention, lambda h, n: (n, 2 * n)), (relative, lambda h, n: (h, 8))]


@pytest.mark.parametrize(("function", "shape"), BIASES)
def test_a_learned_bias_gets_its_gradient_from_blocks_of_scores(generation, function, shape):
    gradients = with_gradients(function, (0, 1, 2, 3))
    with OPTIONS.override(score_block_bytes=4096):
        check(generation, gradients, [*heads(20, 40, 32), normal(*shape(2, 20), dtype="float16")])
    operands = [*heads(2048, 4096, counts=(8, 8)), np.zeros(shape(8, 2048), "float16")]
    with OPTIONS.override(score_block_bytes=1 << 25):
        [plan] = plans_of(jn.jit(gradients), *on(generation, operands))
    assert plan.assign_buffers(ShapeEnv(())).arena < 8 * 2048 * 4096 * 4 / 2


def with_sigmoid(q, k, v):
    return jn.tril(jn.sigmoid(q @ k.mT / 8)) @ v


@pytest.mark.parametrize("sizes", [(128, 192, 64), (70, 133, 32, 24)], ids=str)
def test_weights_without_a_softmax_are_not_stored_either(generation, sizes):
    operands = heads(*sizes)
    check(generation, lambda *x: [with_sigmoid(*x)], operands[:3], count=1)
    check(generation, with_gradients(with_sigmoid), operands, count=3)


def test_float32_weights_are_not_rounded_to_the_type_of_the_values(generation):
    def f(q, k, v):
        return [jn.exp((q @ k.mT).astype("float32")) @ v]

    q, k, v, _ = heads(64, 64, 16)
    check(generation, f, [np.sign(q), np.sign(k), v], count=0)


def with_logsumexp(q, k, v):
    scores = q.astype("float32") @ k.mT.astype("float32") / 8
    shift = scores.max(-1, keepdims=True).detach()
    exps = jn.exp(scores - shift)
    total = exps.sum(-1, keepdims=True)
    return (exps / total) @ v, shift + jn.log(total)


@pytest.mark.parametrize("sizes", [(70, 133), (2, 1500)], ids=str)
@pytest.mark.parametrize("dtype, precision", [("float16", 32), ("float32", "bf16")])
def test_attention_stores_the_statistics_that_others_read(generation, sizes, dtype, precision):
    check(generation, with_logsumexp, heads(*sizes, dtype=dtype)[:3], precision, count=1)


@jn.op
def from_statistics(q, k, v, d_out, mask, is_causal):
    operands = q, k, v, mask, is_causal, None, None, None
    saved = [jl.stop_gradient(x) for x in kernels.attention_forward(*operands)]
    return kernels.attention_backward(*saved, d_out, *operands)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("hidden", [False, -np.inf, -6e4])
def test_the_backward_pass_may_be_given_the_statistics(generation, is_causal, hidden):
    seen = normal(70, 133) > 0
    seen[3] = False
    mask = seen if hidden is False else np.where(seen, 0, hidden).astype("f2")
    operands = [*heads(70, 133, 32, counts=(4, 2)), mask]
    tensors = on(generation, operands)
    assert flash_kernels(from_statistics, *tensors, is_causal) == 4
    gradients = with_gradients(lambda *x: attention(*x, is_causal=is_causal))
    assert_close(from_statistics(*tensors, is_causal), gradients(*on("reference", operands)), 2e-3)


def with_entropy(q, k, v):
    weights = jn.softmax(q @ k.mT, -1)
    return weights @ v + (weights * jn.log(weights)).sum()


def with_squares(q, k, v):
    weights = jn.softmax(q @ k.mT, -1)
    return (weights * weights) @ v


@pytest.mark.parametrize("function", [with_entropy, with_squares])
def test_other_uses_of_the_weights_need_them_stored(function):
    assert not flash_kernels(
        jn.jit(with_gradients(function), "bf16"), *heads(64, 64, dtype="float32")
    )


def test_a_few_keys_are_not_left_to_one_block_for_very_many_queries():
    def count(queries):
        return flash_kernels(with_gradients(attention), *heads(queries, 64, 16, counts=(1, 1)))

    assert (count(1 << 10), count(1 << 14)) == (4, 0)


def test_no_score_is_stored():
    kernels = jn.explain(with_gradients(causal), *heads(320, 448), arch="sm_90")
    written = [buffer.form for kernel in kernels for buffer in kernel.writes]
    assert not [form for form in written if "320" in form and "448" in form]


def dropped(q, k, v, keep):
    weights = jn.softmax(q @ k.mT / 8, -1)
    return jn.where(keep, weights / 0.75, 0) @ v


@pytest.mark.parametrize("is_used", [False, True])
def test_dropout_stores_no_scores(generation, is_used):
    def step(q, k, v, d_out, keep):
        def loss(*operands):
            out = dropped(*operands, keep)
            return (out * (out if is_used else d_out)).sum()

        return jn.grad(loss, (0, 1, 2))(q, k, v)

    check(generation, step, [*heads(70, 133, 32), normal(2, 70, 133) > -0.7])
