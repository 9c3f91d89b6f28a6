"""Large batches go through the cache one item at a time."""

import numpy as np
import pytest
from devices import normal

import jitnet as jn
from jitnet.backends.cpu.backend import CpuBackend


@pytest.fixture(autouse=True)
def tiny_cache(monkeypatch):
    monkeypatch.setattr(CpuBackend.habits, "cache", 1 << 10)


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
