"""The random nodes: their distributions, and which draws repeat."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_models import assert_same, graph_model, node_model, normal, run_node

import jitnet as jn
from jitnet.errors import UnsupportedError

COUNT = 20_000
NOISE = 4 / COUNT**0.5  # four standard errors of a mean, for a spread of one


@pytest.fixture(autouse=True)
def _seeded():
    jn.seed(0)


@pytest.mark.parametrize(
    ("op", "settings", "mean", "spread"),
    [
        ("RandomUniform", {"low": -1.0, "high": 5.0}, 2, 3**0.5),
        ("RandomNormal", {"mean": 3.0, "scale": 0.5}, 3, 0.5),
    ],
)
def test_moments_types_and_shapes(op, settings, mean, spread):
    shaped = run_node(op, shape=[COUNT // 4, 4], **settings)
    like = run_node(
        f"{op}Like", np.zeros((COUNT, 1), int), dtype=11, **settings, device="reference"
    )
    assert (shaped.shape, shaped.dtype) == ((COUNT // 4, 4), "float32")
    assert (like.shape, like.dtype) == ((COUNT, 1), "float64")
    for draws in (shaped, like):
        assert [draws.mean(), draws.std()] == pytest.approx([mean, spread], abs=NOISE * spread)


@pytest.mark.parametrize("shape", [(), (0, 3)])
@pytest.mark.parametrize("op", ["RandomUniformLike", "RandomNormalLike", "Bernoulli"])
def test_scalar_and_empty_shapes(op, shape):
    draws = run_node(op, np.zeros(shape, "float16"), device="reference")
    assert (draws.shape, draws.dtype) == (shape, "float16")


def test_bernoulli_is_one_as_often_as_its_input_says():
    draws = run_node("Bernoulli", np.tile([0, 0.2, 1], (COUNT, 1)), dtype=TensorProto.BOOL)
    assert draws.dtype == bool
    assert draws.mean(0).tolist() == [0, pytest.approx(0.2, abs=NOISE), 1]


def test_multinomial_follows_the_softmax():
    odds = np.float32([[0, 0.1, 0.6, 0.3, 0], [0, 0, 0, 0, 1], [1, 0, 0, 0, 0]])
    with np.errstate(divide="ignore"):
        draws = run_node("Multinomial", np.log(odds) + 100, sample_size=COUNT)
    seen = np.array([np.bincount(row, minlength=5) for row in draws]) / COUNT
    assert draws.dtype == "int32"
    np.testing.assert_array_equal(seen == 0, odds == 0)
    np.testing.assert_allclose(seen, odds, atol=NOISE)


def test_dropout_drops_only_when_its_input_says_so():
    x = normal(COUNT)
    model, feeds = node_model("Dropout", x, np.float32(0.25), np.True_, outputs=2)
    loaded = jn.load(model)
    y, mask = loaded.run(feeds).values()
    assert mask.mean() == pytest.approx(0.75, abs=NOISE)
    assert_same(y, x * mask / np.float32(0.75))
    y, mask = loaded.run(feeds | {"input2": np.False_}).values()
    assert mask.all() and np.array_equal(y, x)


def test_dropout_that_is_switched_off_leaves_the_random_state_alone():
    expected = jn.rand(3).numpy()
    jn.seed(0)
    run_node("Dropout", normal(3), 0.5, False, device="reference")
    assert_same(jn.rand(3), expected)


def series(model, call=lambda loaded: loaded):
    run = call(jn.load(model, device="reference"))
    return np.array([run().numpy() for _ in range(3)])


def test_draws_follow_the_global_seed_and_differ_between_runs():
    model, _ = node_model("RandomUniform", shape=[4])
    first, second = series(model), series(model)
    jn.seed(0)
    assert_same(series(model), first)
    assert np.unique([first, second]).size == 24


def test_a_seed_gives_the_same_series_after_each_load_and_under_jit():
    model, other = (node_model("RandomNormal", shape=[4], seed=seed)[0] for seed in (1.5, 2.5))
    first = series(model)
    assert_same(series(model), first)
    assert_same(series(model, lambda loaded: jn.jit(lambda: loaded())), first)
    assert np.unique([first, series(other)]).size == 24


@pytest.mark.parametrize("optimize", [True, False])
def test_each_node_and_each_iteration_draws_anew(optimize):
    named = helper.make_empty_tensor_value_info
    draws = [helper.make_node("RandomUniform", [], [name], shape=[3]) for name in "ab"]
    body = helper.make_graph(
        draws, "body", [*map(named, ["i", "on"])], [*map(named, ["on", *"ab"])]
    )
    loop = helper.make_node("Loop", ["n", ""], ["x", "y"], body=body)
    model = jn.load(graph_model([loop], {}, ["x", "y"], {"n": 4}), "reference", optimize=optimize)
    assert np.unique(list(model.run({}).values())).size == 24


def test_a_type_that_cannot_be_drawn_is_refused_at_load():
    with pytest.raises(UnsupportedError, match="RandomNormal with dtype=7"):
        run_node("RandomNormal", shape=[1], dtype=TensorProto.INT64)
