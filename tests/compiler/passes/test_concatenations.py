"""Parts that are computed in the buffer of their concatenation, against numpy."""

import numpy as np
import pytest
from devices import CUDA, normal
from properties import assert_close

import jitnet as jn


def dense_block(m, x, w, is_nested=False):
    features = [x]
    for _ in range(6):
        features.append(m.tanh(x) @ w[: x.shape[1]])
        x = m.concatenate([x, features[-1]] if is_nested else features, 1)
    return m.tanh(x) @ w


def skip_connection(m, x, w):
    skip = x @ w[:16]
    return m.concatenate([m.tanh(skip) @ w[:16], skip], 1) @ w[:32]


def copies(function, *operands):
    return sum(x.key.startswith("concatenate|") for x in jn.explain(jn.jit(function), *operands))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_dense_block_copies_only_its_input(device, is_nested):
    def block(x, w):
        return dense_block(jn, x, w, is_nested)

    jitted, w = jn.jit(block), normal(112, 16) / 8
    for rows in 300, 70, 71:
        x = normal(rows, 16)
        actual = jitted(*(jn.tensor(y, device=device) for y in (x, w)))
        assert_close(actual, dense_block(np, x.astype("f8"), w), "float32")
    assert copies(block, normal(300, 16), w) == 1


def test_a_skip_connection_is_not_copied():
    def net(x, w):
        return skip_connection(jn, x, w)

    x, w = normal(300, 16), normal(32, 16) / 8
    assert_close(jn.jit(net)(x, w), skip_connection(np, x.astype("f8"), w), "float32")
    assert copies(net, x, w) == 0


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_prefixes_that_branch_or_are_results(dtype):
    def f(m, x):
        a, b, c, d = x + 1, x * 2, x - 3, x * x
        joined = [m.concatenate(parts, 1) for parts in ([a, b], [a, b, c], [a, b, d], [a, b, c, a])]
        return [joined[1], *(m.cumsum(y, 0) for y in joined)]

    x = np.random.default_rng(0).integers(-2, 3, (60, 80)).astype(dtype)
    for actual, expected in zip(jn.jit(lambda x: f(jn, x))(x), f(np, x), strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected)
