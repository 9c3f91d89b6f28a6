"""Lowered precision: what is stored in half, what is not, and how close the results stay."""

import numpy as np
import pytest
from devices import normal, on_each_device
from onnx import helper
from onnx_models import graph_model

import jitnet as jn
from jitnet import nn

X, FIRST, SECOND = normal(24, 64), normal(64, 72) / 8, normal(72, 16) / 8
EXPECTED = np.tanh(X.astype("f8") @ FIRST) @ SECOND


def error(actual, expected):
    return np.linalg.norm(np.asarray(actual, "f8") - expected) / np.linalg.norm(expected)


def network(**settings):
    nodes = [
        helper.make_node("MatMul", ["x", "first"], ["product"]),
        helper.make_node("Tanh", ["product"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "second"], ["y"]),
    ]
    return jn.load(
        graph_model(nodes, {"x": X}, ["y"], {"first": FIRST, "second": SECOND}), **settings
    )


@on_each_device
@pytest.mark.parametrize(
    ("precision", "name", "bound"), [(16, "f16", 1e-3), ("bf16", "bf16", 8e-3)]
)
def test_a_model_stores_16_bits_and_keeps_its_declared_types(device, precision, name, bound):
    model = network(device=device, precision=precision)
    y = model.run({"x": X})["y"]
    assert y.dtype == np.float32
    assert bound / 10 < error(y, EXPECTED) < bound
    assert f"|{name}[24,72]" in jn.explain(model, X)[-1].key


@on_each_device
def test_tf32_stores_float32(device):
    model = network(device=device, precision="tf32")
    assert error(model(X), EXPECTED) < 1e-3
    assert not any("f16" in kernel.key.partition("|")[2][:20] for kernel in jn.explain(model, X))


@on_each_device
def test_a_mask_beyond_the_range_of_a_half_is_not_rounded(device):
    @jn.jit(precision=16)
    def attend(x, hidden):
        return jn.softmax(x @ x.T / 64 + jn.where(hidden, -1e30, 0.0), -1) @ x

    hidden = np.tri(24, dtype=bool)  # the last row is all hidden
    scores = X.astype("f8") @ X.T / 64 + np.where(hidden, -1e30, 0)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    expected = weights / weights.sum(1, keepdims=True) @ X
    assert error(attend(jn.tensor(X, device=device), hidden), expected) < 1e-3


@on_each_device
@pytest.mark.parametrize("precision", [16, "bf16"])
def test_small_gradients_survive_and_parameters_stay_float32(device, precision):
    def gradients(precision):
        model = network(device=device, mode="train", precision=precision)
        jn.jit(lambda x: (1e-9 * nn.mse_loss(model(x), x[:, :16])).backward())(X)
        return [parameter.grad.numpy() for parameter in model.parameters()]

    for lowered, exact in zip(gradients(precision), gradients(32), strict=True):
        assert lowered.dtype == np.float32
        assert 1e-5 < error(lowered, exact.astype("f8")) < 1e-2


@pytest.mark.parametrize("precision", [8, "fp16", 16.0, None, [16]])
def test_an_unknown_precision_is_refused(precision):
    with pytest.raises(jn.ArgumentError, match="32, 16, 'bf16' or 'tf32'"):
        jn.jit(jn.relu, precision=precision)
