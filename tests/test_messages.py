"""Ordinary mistakes, each with what its message must say. Those in a `process` are in lang/."""

import numpy as np
import pytest
from onnx_texts import parsed_with

import jitnet as jn
from jitnet import nn, optim

X, IDS = np.ones((2, 3), "float32"), np.array([0, 1])


def ones(*shape, dtype="float32"):
    return jn.ones(shape, dtype, device="reference")


def variable(*shape):
    return jn.Variable(ones(*shape))


def model(**settings):
    text = "g (float[N, 3] x, int64[N] ids) => (float[N, 3] y) { r = Gather(t, ids) y = Add(x, r) }"
    return jn.load(parsed_with(text, t=np.ones((5, 3), "float32")), "reference", **settings)


def backward_twice():
    loss = (variable(2) * variable(2)).sum()
    loss.backward()
    loss.backward()


def step_before_backward():
    loss = ((weight := variable(2)) * weight).sum()
    weight.assign(ones(2))
    loss.backward()


TENSOR_CALLS = [
    (lambda: ones(2, 3) + ones(4), "(2, 3) and (4,) do not broadcast"),
    (lambda: ones(2, 3) @ ones(2, 3), "(2, 3) and (2, 3)", "3 is not 2"),
    (lambda: ones(2, 3).reshape(4, 2), "6 elements", "(4, 2)"),
    (lambda: ones(2, 3).sum(2), "axis 2", "2 axes"),
    (lambda: ones(2, 3).sum(dim=1), "sum(x, axis", "write axis= for dim="),
    (lambda: jn.mean(ones(2, 3), 1, keepdim=True), "write keepdims= for keepdim="),
    (lambda: jn.matmul(ones(2, 3)), "matmul(", "missing"),
    (lambda: jn.where(ones(2) > 0), "where(condition, x, y)", "missing"),
    (lambda: jn.exp(ones(2), ones(2)), "exp(x)", "too many"),
    (lambda: ones(2, 3).max(1, True), "amax(x, axis, keepdims)", "too many positional"),
    (lambda: ones(2, 3).sum(1, True), "True is not an element type"),
    (lambda: jn.silu(ones(2), True), "silu(x, alpha)", "too many positional"),
    (lambda: jn.batch_norm(ones(2, 3), *[None] * 4, True), "bias, eps)", "too many positional"),
    (lambda: ones(2, 3)[2], "index 2", "axis 0, of size 2"),
    (lambda: ones(2, 3)[ones(2)], "integers or booleans, not float32"),
    (lambda: ones(2, 3).item(), "one element", "(2, 3)"),
    (lambda: ones(2).__setitem__(0, 1), "jn.where or jn.scatter"),
    (lambda: ones(2) + jn.tensor([1.0, 2.0]), "reference and cpu", ".to()"),
    (lambda: ones(2).to("gpu"), "'gpu'", "there are cpu"),
    (lambda: ones(2).astype("flaot32"), "'flaot32' is not an element type"),
    (lambda: jn.concatenate([ones(2, 3), ones(2, 4)]), "(2, 3) and (2, 4) along axis 0"),
    (lambda: jn.concatenate(ones(2, 3), ones(2, 3)), "an axis must be an integer"),
    (lambda: jn.conv(ones(1, 8, 8, 3), ones(4, 3, 3, 3)), "takes 3 channels", "has 8"),
    (lambda: jn.einsum("ij,jk->ik", ones(2, 3), ones(4, 2)), "'j' has the sizes 3 and 4"),
    (lambda: jn.zeros((1 << 20, 1 << 24)), "out of memory", "64.0 TiB"),
]
TRAINING = [
    (lambda: optim.Optimizer([variable(2)], {}).step(), "no update rule", "Variable.assign"),
    (lambda: (variable(2) * 2).backward(), "shape (2,)", "such as a loss"),
    (lambda: ones(2).sum().backward(), "no_grad()", "detached"),
    (lambda: model()(X, IDS).sum().backward(), 'mode="train"'),
    (lambda: optim.SGD(model().parameters(), lr=0.1), 'mode="train"'),
    (lambda: optim.SGD(nn.Linear(2, 2), lr=0.1), "model.parameters(), not a Linear"),
    (lambda: optim.SGD([ones(2)], lr=0.1), "only Variables"),
    (backward_twice, "retain_graph=True"),
    (step_before_backward, "call backward() before"),
    (lambda: jn.Variable([1, 2]), "int64", "requires_grad=False"),
    (lambda: nn.Linear(3, 2).to("reference")(ones(4, 5)), "(4, 5) and (2, 3)"),
    (lambda: nn.BatchNorm2d(3)(X), "BatchNorm2d takes 4 axes", "(2, 3)"),
    (lambda: nn.LSTM(3, 2).to("reference")(ones(2, 1, 4)), "3 features, but the input has 4"),
    (lambda: nn.Sequential(nn.ReLU), "expected a Module", "ReLU"),
    (lambda: nn.cross_entropy(ones(4, 3), ones(4)), "integer classes (4,)", "float32 (4,)"),
    (lambda: nn.cross_entropy(ones(4, 1), ones(4, dtype="int64")), "cross_entropy", "out of range"),
    (lambda: nn.mse_loss(ones(4, 1), ones(4)), "(4, 1), not (4,)"),
    (lambda: nn.Linear(2, 2).load_state_dict({"w": X}), "missing 'weight'", "unexpected 'w'"),
    (lambda: jn.jit(lambda x: x.item())(ones()), "return it", __file__, "x.item()"),
    (lambda: jn.jit(lambda x: x if x > 0 else -x)(ones()), "jn.where", __file__, "if x > 0"),
]
MODEL_INPUTS = [
    (lambda: model().run({"x": X}), "missing input 'ids'"),
    (lambda: model().run({"X": X, "ids": IDS}), "no tensor 'X'", "its inputs are 'x', 'ids'"),
    (lambda: model().run([X, IDS]), "a dict with the keys 'x', 'ids'"),
    (lambda: model().run({"x": X, "ids": IDS}, ["z"]), "no tensor 'z'", "its outputs 'y'"),
    (lambda: model()(X[0], IDS), "'x' must have rank 2 and shape [N, 3]"),
    (lambda: model()(X.T, IDS), "axis 1 of the input 'x' must be 3", "it is 2"),
    (lambda: model()(X, IDS[[0, 1, 0]]), "'N' is 2", "3 on axis 0 of the input 'ids'"),
    (lambda: model()(X, IDS * 1.0), "'ids' must be int64, but it is float64"),
    (lambda: model()(X, IDS * 9), "node 'r'", "out of range for shape [5, 3]"),
    (lambda: model()("cat.png", IDS), "'x' is not an array of numbers"),
    (lambda: model()(X, IDS, IDS), "takes 2 inputs", "got 3"),
    (lambda: model(mode="training"), "'inference' or 'train'"),
    (lambda: model(precision="fp16"), "32, 16, 'bf16' or 'tf32'"),
]


@pytest.mark.parametrize("case", TENSOR_CALLS + TRAINING + MODEL_INPUTS, ids=lambda case: case[1])
def test_a_mistake_is_named(case):
    mistake, *parts = case
    with pytest.raises(jn.JitnetError) as caught:
        mistake()
    assert [part for part in parts if part not in str(caught.value)] == [], caught.value
