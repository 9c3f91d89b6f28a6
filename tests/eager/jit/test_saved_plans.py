"""A large jitted function is lowered once, however many processes trace it."""

import numpy as np
import pytest
from devices import normal

import jitnet as jn
from jitnet.runtime import plan, planning

X = normal(4, 8)


@pytest.fixture
def lowered(tmp_path, monkeypatch):
    """The graphs that have been lowered, with an empty cache in which every graph is large."""
    graphs, usual = [], plan.lower
    monkeypatch.setenv("JITNET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(planning, "_LEAST_NODES", 1)
    monkeypatch.setattr(plan, "lower", lambda *args: graphs.append(args[0]) or usual(*args))
    return graphs


def affine(scale, offsets):
    return jn.jit(lambda x: x * scale + offsets)


def test_only_an_equal_graph_is_not_lowered_again(lowered):
    cases = [(2, X[0], 1), (2, X[0], 0), (3, X[0], 1), (2, X[1], 1), (3, X[0], 0)]
    for scale, offsets, is_new in cases:
        lowered.clear()
        result = affine(scale, jn.tensor(offsets))(X)
        np.testing.assert_allclose(result, X * scale + offsets, 1e-6)
        assert len(lowered) == is_new


def test_a_loaded_plan_is_explained_and_profiled(lowered):
    affine(2, 1)(X)
    (loaded := affine(2, 1))(X)
    assert len(lowered) == 1
    with jn.profile() as profile:
        np.testing.assert_allclose(loaded(X), X * 2 + 1, 1e-6)
    assert [x.key for x in profile.kernels] == [x.key for x in jn.explain(loaded, X)]


def test_loaded_plans_write_in_place_check_bounds_and_take_gradients(lowered):
    def trial():
        table, w = jn.Variable(np.zeros((64, 128), "f"), requires_grad=False), jn.Variable(X)

        @jn.jit
        def step(row):
            table[row] = table[row] + 1

        step(np.array(3))
        with pytest.raises(jn.BoundsError):
            step(np.array(64))
        assert np.asarray(table).sum(1).tolist() == [128 * (n == 3) for n in range(64)]
        jn.jit(lambda: jn.sum(w * w))().backward()
        np.testing.assert_allclose(w.grad, 2 * X, 1e-6)

    trial()
    lowered.clear()
    trial()
    assert not lowered
