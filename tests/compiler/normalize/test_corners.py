"""Ops that come near a rule's pattern without being it. Each is checked against plain Python."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from devices import normal

import jitnet as jn
import jitnet.lang as jl

INTERPRETED = SimpleNamespace(
    sum=sum,
    prod=math.prod,
    max=max,
    range=range,
    maximum=max,
    exp=np.exp,
    log=np.log,
    sqrt=np.sqrt,
    tanh=np.tanh,
    load=lambda x, at: x[at] if all(0 <= i < n for i, n in zip(at, x.shape, strict=True)) else 0,
)
LENGTHS = np.array([2, 1, 6, 0, 4, 3])


def dot(m, x, y, i, j):
    return m.sum(x[i, c] * y[j, c] for c in m.range(5))


def divided_twice(m, x, y, n, i, d):
    z = m.sum(m.exp(dot(m, x, y, i, j)) for j in m.range(6))
    return m.sum(m.exp(dot(m, x, y, i, j)) / z * y[j, d] for j in m.range(6)) / z


def normalized_keys(m, x, y, n, i, d):
    def weight(j):
        return m.exp(m.sum(x[i, c] * (y[j, c] / m.sqrt(dot(m, y, y, j, j))) for c in m.range(5)))

    stop = m.maximum(n[i] - 2, 1)
    return m.sum(weight(j) * m.log(y[j, d] ** 2) for j in m.range(stop)) / m.sum(
        weight(j) for j in m.range(stop)
    )


def wrapped_window_times_a_ragged_sum(m, x, y, n, i, d):
    return m.sum(x[(i + t) % 6, d] * y[t, 0] * y[k, 1] for t in m.range(3) for k in m.range(n[0]))


def window_inside_a_prefix(m, x, y, n, i, d):
    return m.sum(m.tanh(m.sum(x[j + e, 0] * y[e, 0] for e in m.range(5))) for j in m.range(i // 3))


def long_maximum_of_products(m, x, y, n, i, d):
    return m.max(m.prod(x[i, c] + y[j % 6, c] + j / 99 for c in m.range(5)) for j in m.range(32))


def product_that_starts_before_its_axis(m, x, y, n, i, d):
    return m.prod(1 + m.load(x, (k - 1, d)) for k in m.range(n[i])) + y[i, d]


def sum_that_ends_after_its_axis(m, x, y, n, i, d):
    return m.sum(m.load(x, (i, k + 1)) * m.load(y, (k + 1, d)) for k in m.range(n[i]))


@pytest.mark.parametrize(
    "element",
    [
        divided_twice,
        normalized_keys,
        wrapped_window_times_a_ragged_sum,
        window_inside_a_prefix,
        long_maximum_of_products,
        product_that_starts_before_its_axis,
        sum_that_ends_after_its_axis,
    ],
)
def test_the_value_and_the_slope_are_those_of_plain_python(element):
    def plain(x, y):
        return np.array(
            [[element(INTERPRETED, x, y, LENGTHS, i, d) for d in range(5)] for i in range(6)]
        )

    op = jn.op(lambda *arrays: jl.compute((6, 5), lambda i, d: element(jl, *arrays, i, d)))
    point, step = normal(2, 2, 6, 5, dtype="float64") * 0.5
    operands = [jn.tensor(x, x.dtype, "reference") for x in (*point, LENGTHS)]
    np.testing.assert_allclose(op(*operands).numpy(), plain(*point), atol=1e-12)
    gradients = jn.grad(lambda *arrays: jn.sin(op(*arrays)).sum(), (0, 1))(*operands)
    up, down = (np.sin(plain(*(point + h * step))).sum() for h in (1e-7, -1e-7))
    slope = (np.array([x.numpy() for x in gradients]) * step).sum()
    assert slope == pytest.approx((up - down) / 2e-7, rel=1e-4)


def test_an_online_softmax_of_no_terms_keeps_its_initial_state():
    @jn.op
    def total(x, n):
        def process(i):
            def step(j, state):
                new = jl.maximum(state[0], score := dot(jl, x, x, i, j))
                return new, state[1] * jl.exp(state[0] - new) + jl.exp(score - new)

            return jl.fold(n[i], (-jl.inf, 1.0), step)[1]

        return jl.compute(n.shape, process)

    assert (
        total(*(jn.tensor(x, device="reference") for x in (normal(6, 5), LENGTHS))).tolist()[3] == 1
    )


def test_the_gradient_of_a_hashed_index_costs_only_its_reads():
    def hashed(x):
        return jl.compute(
            (6,), lambda i: jl.sum(x[((i * 1000003 + t) ^ 5) % 7] for t in jl.range(3))
        )

    kernels = jn.explain(jn.grad(lambda x: jn.sin(jn.op(hashed)(x)).sum()), normal(7))
    assert sum(kernel.operations + kernel.bytes for kernel in kernels) < 1000
