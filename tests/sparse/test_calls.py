"""Sparse tensors under `jn.jit`, `jn.op` and `jn.grad`. The answers are those of dense arrays."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from devices import COMPILED, counted, needs_gpu, normal

import jitnet as jn
import jitnet.lang as jl

INDICES = np.array([[2, 1], [0, 3], [2, 1], [0, 0], [3, 4], [2, 3]])
VALUES, SHAPE = normal(6, dtype=float), (4, 5)
X = normal(5, 3, dtype=float)


def matrix(values=VALUES, indices=INDICES, shape=SHAPE, device="reference"):
    return jn.sparse.coo(indices, values, shape, device)


def dense(values=VALUES, indices=INDICES, shape=SHAPE):
    return scipy.sparse.coo_array((np.asarray(values), tuple(indices.T)), shape).toarray()


def close(actual, expected, tolerance=1e-10):
    np.testing.assert_allclose(np.asarray(actual), expected, tolerance, tolerance)


def test_it_passes_in_and_out_of_a_jitted_function():
    step = jn.jit(lambda given: {"twice": 2 * given[0].T, "product": given[0] @ X})
    for indices in INDICES, INDICES[:, ::-1] % 4:  # the same sizes, and another pattern
        result = step([matrix(indices=indices)])
        close(result["product"], dense(indices=indices) @ X)
        close(result["twice"] @ np.eye(4), 2 * dense(indices=indices).T)


def test_new_shapes_and_counts_need_no_new_trace():
    step, random = jn.jit(lambda a, x: (jn.tanh(a).T @ x, a.sum(0))), np.random.default_rng(0)
    for number, (m, n, nnz) in enumerate([(4, 5, 30), (6, 7, 50), (9, 3, 40), (5, 8, 61)]):
        given = normal(nnz, dtype=float), random.integers(0, (m, n), (nnz, 2)), (m, n)
        a, x = matrix(*given), normal(m, 2, dtype=float)
        with counted() as moved:
            product, sums = step(a, x)
        close(product, np.tanh(dense(*given)).T @ x)
        close(sums, dense(*given).sum(0))
        assert number < 2 or not moved.traces


def test_a_captured_tensor_may_be_rebound():
    state = {"a": matrix()}
    step = jn.jit(lambda x: (state["a"] @ x, (state["a"] + state["a"].reshape(5, 4).T).max(1)))
    for indices in INDICES, INDICES[:, ::-1] % 4, INDICES[:4], INDICES[:0]:
        values = VALUES[: len(indices)]
        state["a"], expected = matrix(values, indices), dense(values, indices)
        product, largest = step(jn.tensor(X, device="reference"))
        close(product, expected @ X)
        close(largest, (expected + expected.reshape(5, 4).T).max(1))


def test_a_jitted_function_may_assign_one_to_outside_state():
    state = {"a": matrix()}

    @jn.jit
    def step():
        state["a"] = state["a"].T * 2

    for _ in range(3):
        step()
    close(state["a"] @ np.eye(4), 8 * dense().T)


def test_indices_may_be_operands_and_are_then_checked_in_each_call():
    step = jn.jit(lambda indices, values: jn.sparse.coo(indices, values, SHAPE).map(jn.exp) @ X)
    values = jn.tensor(VALUES, device="reference")
    for indices in INDICES, INDICES[::-1] // 2:
        expected = dense(indices=indices)
        close(step(indices, values), np.where(expected != 0, np.exp(expected), 0) @ X)
    for wrong in INDICES + 1, INDICES - 1:
        with pytest.raises(jn.BoundsError):
            step(wrong, values)


@pytest.mark.parametrize("kind", ["array", "tensor", "attribute"])
def test_a_pattern_that_is_known_is_not_sorted_again(kind):
    a = matrix()
    indices = jn.tensor(INDICES) if kind == "tensor" else INDICES
    step = jn.jit(
        lambda a, v: jn.sparse.coo(a.indices if kind == "attribute" else indices, v, SHAPE) @ X
    )
    close(step(a, 2 * VALUES), 2 * dense() @ X)
    with counted() as moved:
        step(a, VALUES)
    assert moved.launches == 1


def test_captured_indices_that_are_refilled_are_read_again():
    indices = INDICES.copy()
    step = jn.jit(lambda values: jn.sparse.coo(indices, values, SHAPE).to_dense())
    step(values := jn.tensor(VALUES, device="reference"))
    indices[0] = 1
    close(step(values), dense(indices=indices))


def test_an_op_reads_the_entries_or_the_compressed_rows():
    @jn.op
    def row_statistics(a, x):
        starts, columns, values = a.to_csr()
        weighted = jl.compute(
            a.shape[0],
            lambda i: jl.sum(values[e] * columns[e] for e in jl.range(starts[i], starts[i + 1])),
        )
        scaled = jl.compute(a.nnz, lambda e: a.values[e] * a.indices[e, 0])
        return weighted, a.with_values(scaled), a @ x

    weighted, scaled, product = row_statistics(matrix(), X)
    close(weighted, dense() @ np.arange(5))
    close(scaled, dense() * np.arange(4)[:, None])
    close(product, dense() @ X)


def test_a_loop_may_carry_one_whose_pattern_stays():
    a, expected = matrix(indices=INDICES % 4, shape=(4, 4)), dense(VALUES, INDICES % 4, (4, 4))
    close(jn.op(lambda a: jl.loop(2, a, lambda a: a * a))(a), expected**4)
    with pytest.raises(jn.TraceError, match="keep its pattern"):
        jn.op(lambda a: jl.loop(3, a, lambda a: a.T))(a)


def test_an_op_with_a_sparse_operand_may_have_its_own_gradient():
    product = jn.op(lambda a, x: a @ x)

    @product.gradient
    def _(grad, out, a, x):
        return jn.sparse.sampled_matmul(a, grad, jn.transpose(x)), a.T @ grad

    jn.testing.check_gradients(product, matrix().coalesce(), X)


FUNCTIONS = {
    "matmul": lambda a, x: jn.tanh(a @ x),
    "reflected": lambda a, x: x.T @ a.T,
    "batched": lambda a, x: a.reshape(2, 2, 5) @ x,
    "sampled": lambda a, x: jn.sparse.sampled_matmul(a, a @ x, x.T).to_dense(),
    "elementwise": lambda a, x: (jn.sin(a) * a.reshape(5, 4).T + a * x[:, 0]).to_dense(),
    "reductions": lambda a, x: (a.max(1), a.prod(0, stored=True), a.logsumexp(0), a.mean()),
    "softmax": lambda a, x: jn.sparse.softmax(a, 1) @ x,
    "second order": lambda a, x: jn.grad(lambda x: jn.square(a @ x).sum())(x),
    "dense": lambda a, x: jn.sparse.tensor(x, "reference").T @ x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_equal_finite_differences(name):
    jn.testing.check_gradients(FUNCTIONS[name], matrix(), X)


@pytest.mark.parametrize("wrap", [lambda f: f, jn.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("count", [6, 0])
def test_the_gradient_of_a_sparse_argument_has_its_pattern(wrap, count):
    weights, indices = normal(4, 3, dtype=float), INDICES[:count]
    both = wrap(jn.grad(lambda a, x: ((a @ x) * weights).sum(), (0, 1)))
    for_a, for_x = both(matrix(VALUES[:count], indices), X)
    close(for_a.indices, indices)
    close(for_a.values, (weights @ X.T)[tuple(indices.T)])
    close(for_x, dense(VALUES[:count], indices).T @ weights)


@pytest.mark.parametrize("mode", ["eager", "captured", "argument"])
def test_an_optimizer_updates_values_that_are_a_variable(mode):
    values = jn.Variable(VALUES, device="reference")
    a, optimizer, expected = matrix(values), jn.optim.SGD([values], lr=0.05), VALUES.copy()

    def step(given=a):
        optimizer.zero_grad()
        jn.square(given @ X).sum().backward()
        optimizer.step()

    run = step if mode == "eager" else jn.jit(step)
    for _ in range(3):
        run(*[a] * (mode == "argument"))
        expected -= 0.05 * (2 * dense(expected) @ X @ X.T)[tuple(INDICES.T)]
    assert a.values is values
    close(a, dense(expected), 1e-6)


def test_a_matrix_with_few_entries_for_its_size_has_no_compressed_rows():
    shape, x = (4, 100_000), np.tile(X, (20_000, 1))
    a = matrix(indices=INDICES * [1, 20_001], shape=shape)
    assert a.nbytes < 1000
    close(a @ x, dense() @ X)
    jn.testing.check_gradients(lambda a, x: a @ x, a, x)
    close(a.to_csr()[0], [0, 2, 2, 5, 6])


def test_a_product_and_both_its_gradients_are_three_gathers():
    def step(a, x, weights):
        return jn.value_and_grad(lambda a, x: ((a @ x) * weights).sum(), (0, 1))(a, x)

    kernels = jn.explain(jn.jit(step), matrix(device="cpu"), X, normal(4, 3, dtype=float))
    assert not [kernel for kernel in kernels if kernel.schedule == "ordered"]


def test_a_large_matrix_with_long_rows_on_a_compiled_device():
    random, n, nnz = np.random.default_rng(0), 700, 20_000
    indices = np.stack([random.zipf(1.5, nnz) % n, random.integers(0, n, nnz)], 1)
    values, x, weights = normal(nnz), normal(n, 24), normal(24, n).T
    a, expected = matrix(values, indices, (n, n), COMPILED), dense(values * 1.0, indices, (n, n))

    @jn.jit
    def step(a, x):
        for_a, for_x = jn.grad(lambda a, x: ((a @ x) * weights).sum(), (0, 1))(a, x)
        return a @ x, for_a.values, for_x, a.logsumexp(1), (a * a.T).sum(0)

    answers = (
        expected @ x,
        (weights @ x.T)[tuple(indices.T)],
        expected.T @ weights,
        scipy.special.logsumexp(expected, 1),
        (expected * expected.T).sum(0),
    )
    for result, answer in zip(step(a, x), answers, strict=True):
        assert jn.testing.compare(result, answer).relative < 1e-5


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_it_moves_between_devices_and_gradients_flow_back(other):
    values = jn.Variable(VALUES, device="reference")
    moved = matrix(values).to(other)
    product = moved @ X
    product.backward(np.ones((4, 3)))
    assert moved.device == product.device == other
    close(product, dense() @ X)
    close(values.grad, X.sum(1)[INDICES[:, 1]])


def test_a_tangent_with_another_pattern_is_refused():
    a, b, x = (
        jn.tensor(np.float32(x), device="reference") for x in (np.eye(2), 1 - np.eye(2), [2, 3])
    )
    a, b = (jn.sparse.tensor(dense, "reference") for dense in (a, b))
    assert jn.jvp(lambda a: a @ x, (a,), (2 * a,))[1].numpy().tolist() == [4, 6]
    with pytest.raises(IndexError, match="sparse pattern"):
        jn.jvp(lambda a: a @ x, (a,), (b,))
    with pytest.raises(IndexError, match="sparse pattern"):
        jn.vjp(lambda a: a * 2, a)[1](b)
