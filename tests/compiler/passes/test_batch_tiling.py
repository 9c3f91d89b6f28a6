"""Large batches go through the cache one item at a time."""

import numpy as np
import pytest
from devices import gpu, normal

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.options import OPTIONS
from jitnet.kernels.contractions import matmul


@pytest.fixture(autouse=True)
def tiny_cache(monkeypatch):
    monkeypatch.setattr(OPTIONS, "llc_bytes", 1 << 10)


def layers(x, w):
    return jn.conv(jn.relu(jn.conv(x, w, padding=1)), w, padding=1)


def shifted(x, w):
    return jn.conv(jn.conv(x, w, padding=1)[::-1], w)


def normed(x, w):
    inner = jn.conv(x, w, padding=1)
    return jn.conv(inner - inner.mean(0), w)


def starts_sliced(function, *operands):
    return "counter" in jn.explain(function, *operands)[0].source


@pytest.mark.parametrize(
    ("function", "sliced"), [(layers, True), (shifted, False), (normed, False)]
)
def test_items_go_apart_only_if_none_reads_another(function, sliced):
    jitted, w = jn.jit(function), normal(16, 16, 3, 3) / 12
    assert starts_sliced(jitted, normal(5, 16, 9, 9), w) == sliced
    for x in normal(5, 16, 9, 9), normal(3, 16, 9, 9), normal(1, 16, 9, 9):
        expected = function(*(jn.tensor(a, device="reference") for a in (x, w)))
        np.testing.assert_allclose(jitted(x, w), expected.numpy(), atol=1e-5)


def test_weights_larger_than_an_item_are_read_once_for_the_batch():
    x, w = normal(5, 2, 512), normal(512, 512)
    assert not starts_sliced(jn.jit(lambda x, w: jn.tanh(x @ w) @ w), x, w)


@pytest.mark.parametrize("where", ["cpu", "gpu"])
def test_each_round_of_a_loop_may_have_constant_weights_of_its_own(where):
    x, w = normal(5, 32), normal(3, 32, 32) / 6

    @jn.op
    def stack(x):
        def layer(t, x):
            weights = jl.constant(w)
            return matmul(x, jl.compute((32, 32), lambda i, j: weights[t, i, j]))

        return jl.loop(3, x, layer)

    actual = stack(jn.tensor(x, device=gpu() if where == "gpu" else where))
    np.testing.assert_allclose(actual.numpy(), x @ w[0] @ w[1] @ w[2], atol=1e-5)


def test_each_item_may_have_constant_weights_of_its_own():
    x, w = normal(4, 40, 16), normal(4, 16, 16) / 4
    experts = jn.op(lambda x: matmul(jl.tanh(matmul(x, jl.constant(w))), jl.constant(w)))
    assert starts_sliced(experts, x)
    np.testing.assert_allclose(experts(x), np.tanh(x @ w) @ w, atol=1e-5)
