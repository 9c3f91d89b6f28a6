"""The Gradient node against calculus, and the optimizer nodes against onnx's evaluator."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_same, graph_model, normal

import jitnet as jn
from jitnet.errors import ModelError

TRAINING = "ai.onnx.preview.training"
FEEDS = {"x": normal(3), "w": normal(3, seed=1), "other": normal(3, seed=2)}
SINE = [helper.make_node("Mul", ["x", "w"], ["h"]), helper.make_node("Sin", ["h"], ["y"])]


def model_of(nodes, feeds, outputs):
    model = graph_model(nodes, feeds, outputs)
    model.opset_import.append(helper.make_opsetid(TRAINING, 1))
    return model


def gradient(inputs, outputs, **attributes):
    return helper.make_node("Gradient", inputs, outputs, domain=TRAINING, **attributes)


def run(nodes, *outputs, device="reference"):
    return list(jn.load(model_of(nodes, FEEDS, outputs), device).run(FEEDS).values())


def test_gradients_of_the_first_and_second_order():
    first = gradient(["x", "w"], ["dx", "dw"], xs=["x", "w"], y="y")
    second = gradient(["x", "w"], ["ddx"], xs=["x"], zs=["w"], y="dx")
    x, w = FEEDS["x"], FEEDS["w"]
    expected = w * np.cos(x * w), x * np.cos(x * w), -w * w * np.sin(x * w)
    assert_same(run([second, first, *SINE], "dx", "dw", "ddx", device="cpu"), expected)


def test_the_gradient_for_an_inner_tensor_is_taken_where_the_inputs_say():
    node = gradient(["other", "x"], ["dh", "unread"], xs=["h", "x"], y="y")
    assert_same(run([*SINE, node], "dh", "unread"), [np.cos(FEEDS["other"]), FEEDS["x"] * 0])


def test_a_gradient_sees_the_draws_of_the_forward_pass():
    noise = helper.make_node("RandomNormal", [], ["noise"], shape=[3])
    nodes = [noise, helper.make_node("Mul", ["x", "noise"], ["y"])]
    assert_same(*run([*nodes, gradient(["x"], ["dx"], xs=["x"], y="y")], "dx", "noise"))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"xs": ["x", "w"], "y": "y"}, "an input for each"),
        ({"xs": ["x"], "y": "dx"}, "a y that precedes it"),
        ({"xs": ["x"], "y": "nothing"}, "'nothing'"),
        ({"xs": ["x"]}, "without its attribute 'y'"),
    ],
)
def test_a_malformed_gradient_is_refused(attributes, message):
    with pytest.raises(ModelError, match=message):
        run([*SINE, gradient(["x"], ["dx"], **attributes)], "dx")


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize(
    ("op", "kinds", "settings"),
    [
        ("Momentum", 3, {"alpha": 0.9, "beta": 0.3, "mode": "standard"}),
        ("Momentum", 3, {"alpha": 0.9, "beta": 0.3, "mode": "nesterov"}),
        ("Adagrad", 3, {"decay_factor": 0.2, "epsilon": 0.01}),
        ("Adam", 4, {"alpha": 0.8, "beta": 0.99, "epsilon": 0.01, "norm_coefficient_post": 0.1}),
    ],
)
def test_a_step_of_two_tensors(op, kinds, settings, count):
    feeds = {"rate": np.array(0.1, "float32"), "count": np.array(count)}
    feeds |= {f"in{k}": abs(normal(2 + k % 2, seed=k)) for k in range(2 * kinds)}
    outputs = [f"out{k}" for k in range(2 * kinds - 2)]
    node = helper.make_node(op, feeds, outputs, domain=TRAINING, norm_coefficient=0.1, **settings)
    model = model_of([node], feeds, outputs)
    actual = jn.load(model, "reference").run(feeds).values()
    for ours, theirs in zip(actual, ReferenceEvaluator(model).run(None, feeds), strict=True):
        assert_same(ours, theirs.astype("float32"))
