"""Gradients at kinks, in float16, with custom VJPs, and where none can be derived."""

import numpy as np
import pytest
from devices import normal, on_each_device

import jitnet as jn
import jitnet.lang as jl
from jitnet.testing import check_gradients


def placed(data, dtype=None, device="reference"):
    return jn.tensor(data, dtype, device)


def gradient_of(f, *operands):
    """The gradient of the sum of `f`, which must be the same on the tape and under jit."""
    gradient = jn.grad(lambda *xs: f(*xs).sum())
    eager, jitted = gradient(*operands), jn.jit(gradient)(*operands)
    assert eager.dtype == jitted.dtype == operands[0].dtype
    np.testing.assert_allclose(eager.numpy().astype(float), jitted.numpy().astype(float), 1e-6)
    return eager.tolist()


INDICES = np.array([0, 0, 0])
KINKS = {
    "max": (jn.max, [1, 3, 3, 2], [0, 0.5, 0.5, 0]),
    "min": (jn.min, [1, 1, 1, 1], [0.25] * 4),
    "two tensors": (lambda x: jn.maximum(x, x[::-1].detach()), [1, 2, 3], [0, 0.5, 1]),
    "a number": (lambda x: jn.maximum(x, 2.0), [1, 2, 3], [0, 0, 1]),
    "relu": (jn.relu, [-1, 0, 1], [0, 0, 1]),
    "clip": (lambda x: jn.clip(x, 0.0, 2.0), [-1, 0, 1, 2, 3], [0, 1, 1, 1, 0]),
    "abs": (jn.abs, [-1, 0, 1], [-1, 0, 1]),
    "power of zero": (lambda x: x**0.0 + 0.0**x, [0, 2], [0, 0]),
    "sort": (lambda x: jn.sort(x)[:1], [2, 1, 1], [0, 1, 0]),
    "one zero in prod": (jn.prod, [2, 0, 3], [0, 6, 0]),
    "two zeros in prod": (jn.prod, [0, 2, 0], [0, 0, 0]),
    "a zero in cumprod": (jn.cumprod, [2, 0, 3], [1, 8, 0]),
    "scatter set": (lambda x: jn.scatter(x[:1], 0, INDICES, x[1:]), [1, 2, 3, 4], [0, 0, 0, 1]),
    "scatter max": (
        lambda x: jn.scatter(x[:1], 0, INDICES, x[1:], "max"),
        [4, 2, 4, 1],
        [0.5, 0, 0.5, 0],
    ),
    "scatter mul": (
        lambda x: jn.scatter(x[:1], 0, INDICES, x[1:], "mul"),
        [4, 2, 0, 3],
        [0, 0, 24, 0],
    ),
}


@pytest.mark.parametrize("name", KINKS)
def test_kink(name):
    f, x, expected = KINKS[name]
    assert gradient_of(f, placed(x, "float32")) == expected


def test_a_maximum_finds_its_terms_again_in_float32():
    """If the backward pass recomputed a term with other rounding, none would equal the result."""
    x, y = normal(40, 33), normal(33)
    found = jn.jit(jn.grad(lambda x: (x * y + jn.tanh(x @ normal(33, 33)).detach()).max(1).sum()))(
        x
    )
    assert np.count_nonzero(found.numpy(), axis=1).tolist() == [1] * 40


@jn.op
def entropy_terms(x):
    return jl.compute((), lambda: jl.sum(jl.where(x[k] > 0, jl.log(x[k]), 0) for k in jl.range(3)))


@jn.op
def products_of_roots(x):
    return jl.compute(3, lambda i: jl.sum(jl.sqrt(x[i]) * jl.sqrt(x[i] + k) for k in jl.range(1)))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jn.where(x > 0, jn.log(x), 0.0),
        lambda x: jn.where(x > 0, 2 * jn.sqrt(x), 0.0),
        lambda x: jn.where(x > 0, -1 / x, 0.0),
        lambda x: jn.where(x > 0, jn.log(x) * jn.sqrt(x), 0.0),
        lambda x: jn.where(x > 0, jn.log(x).reshape(3, 1).prod(1), 0.0),
        lambda x: jn.where(x > 0, products_of_roots(x), 0.0),
        lambda x: jn.log(x)[2:],
        entropy_terms,
    ],
)
def test_a_branch_that_was_not_taken_leaks_no_nan(f):
    assert gradient_of(f, placed([-1.0, 0.0, 1.0])) == [0, 0, 1]


def test_a_masked_softmax_has_a_finite_gradient():
    x = placed([1.0, -np.inf, 1.0])
    assert gradient_of(lambda x: jn.softmax(x)[0], x) == [0.25, 0, -0.25]
    assert gradient_of(jn.logsumexp, x) == [0.5, 0, 0.5]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: jn.tanh(x) * x,
        lambda x: x @ x.T,
        lambda x: jn.softmax(x)[:, 0],
        lambda x: jn.layer_norm(x, (5,))[:, 1],
        lambda x: x.max(1) + x.prod(1),
        lambda x: jn.cumprod(x, 1),
        lambda x: jn.embedding(INDICES, x),
        lambda x: jn.scatter_nd(x, INDICES[:, None], x * 2, "max"),
        lambda x: jn.max_pool(x[None], 2, 1),
    ],
)
def test_half_precision(f, dtype):
    gradient, x = jn.grad(lambda x: f(x).sum()), placed(normal(3, 5), dtype)
    found, expected = gradient(x), gradient(x.astype("float64")).numpy()
    assert found.dtype == x.dtype
    precision = 2.0 ** (-8 if dtype == "float16" else -5)
    np.testing.assert_allclose(found.numpy().astype(float), expected, precision, precision)


@on_each_device
def test_the_gradient_of_a_float16_accumulates_in_float32(device):
    rows, table = np.zeros(3000, "int64"), placed([[1.0]], "float16", device)
    assert gradient_of(lambda x: jn.embedding(rows, x), table) == [[3000]]


def test_a_scan_whose_result_backward_reads():
    op = jn.op(lambda x: jl.sin(jl.scan(x.shape, 0, 1.0, lambda s, i: jl.sin(s * x[i]))))
    check_gradients(op, placed(normal(4)))


def test_a_scan_with_a_state_that_gets_no_gradient_from_outside():
    @jn.op
    def first_state(x):
        a, b = jl.scan(x.shape, 0, (0.3, 1.0), lambda s, i: (jl.sin(s[1] * x[i]), s[0] + x[i]))
        return jl.where(b > 0.5, a, -a)

    check_gradients(first_state, placed(normal(4)))


def nested_loops(x):
    return jl.loop(2, x, lambda h: jl.sin(h + jl.loop(3, h, lambda g: jl.sin(g * x))))


def ended_by_data(x):
    return jl.loop(50, x * x + 1.1, lambda h: h * 1.5, proceed=lambda h: h[0] < 20)


@pytest.mark.parametrize("f", [nested_loops, ended_by_data])
def test_loops(f):
    check_gradients(jn.op(f), placed(normal(3)))


@pytest.mark.parametrize(
    "f",
    [
        jn.cumprod,
        jn.op(nested_loops),
        lambda x: jn.softmax(x * x),
        lambda x: jn.take(x, INDICES) * x.prod(),
        lambda x: jn.conv(x[None, None], x[None, None, :2], stride=2, padding=1),
    ],
)
def test_second_derivatives(f):
    check_gradients(jn.grad(lambda x: jn.sin(f(x)).sum()), placed(normal(3)))


def test_ranges_that_data_sets():
    @jn.op
    def ragged(x, ends):
        def process(i):
            return jl.prod(x[k] for k in jl.range(ends[i], ends[i + 1]))

        return jl.compute(ends.shape[0] - 1, process)

    for dtype in ("int32", "int64"):
        check_gradients(ragged, placed(normal(7)), np.array([0, 3, 3, 7], dtype))


def test_a_range_is_bounded_by_a_stop_that_is_near_its_start():
    @jn.op
    def power(x, starts, stops):
        def process(i):
            stop = jl.minimum(stops[i], starts[i] + 4)
            return jl.prod(x[i] for _ in jl.range(starts[i], stop))

        return jl.compute(x.shape, process)

    ends = np.array([0, 7, 3]), np.array([2, 99, 3])
    assert jn.grad(lambda x: power(x, *ends).sum())(placed([3.0, 2.0, 5.0])).tolist() == [6, 32, 0]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_range_without_a_bound_is_an_error(dtype):
    power = jn.op(lambda x, n: jl.compute((), lambda: jl.fold(n[()], 1.0, lambda _, s: s * x[()])))
    with pytest.raises(jn.GradientError, match="needs a bound"):
        jn.grad(power)(placed(2.0), np.array(3, dtype))


def test_a_range_that_outruns_what_it_reads_is_an_error():
    @jn.op
    def padded_product(x, n):
        return jl.compute((), lambda: jl.prod(jl.load(x, k, other=2) for k in jl.range(n[()])))

    assert jn.grad(padded_product)(placed([3.0, 5.0]), np.array(2)).tolist() == [5, 3]
    with pytest.raises(jn.BoundsError, match="needs a bound"):
        jn.grad(padded_product)(placed([3.0, 5.0]), np.array(4))


def test_an_inner_loop_with_a_dynamic_trip_count_is_an_error():
    op = jn.op(lambda x: jl.loop(2, x, ended_by_data))
    with pytest.raises(jn.GradientError, match="a data-dependent trip count"):
        gradient_of(op, placed([1.0]))


def test_check_gradients_reports_a_wrong_gradient():
    square = jn.op(lambda x: x * x)
    square.gradient(lambda grad, out, x: grad * x)
    for size, where in [(2, r"at \[0\]"), (50, "random direction")]:
        with pytest.raises(AssertionError, match=where):
            check_gradients(square, placed(normal(size)))
    with pytest.raises(jn.ArgumentError, match="float array"):
        check_gradients(square, INDICES)
    with pytest.raises(jn.ArgumentError, match="returns a float"):
        check_gradients(jn.argmax, placed(normal(2)))
