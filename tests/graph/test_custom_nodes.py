"""Nodes that a user supplies through `ops=` fuse and train as the built-in ones do."""

import numpy as np
import onnx
import pytest
from devices import counted, on_each_device
from onnx_models import assert_same, normal, oracle
from onnx_texts import parsed_with

import jitnet as jn
import jitnet.lang as jl

X = normal(6, 3)
WEIGHTS = {"w": normal(3, 4), "b": normal(4), "v": normal(4, 2)}


@jn.op
def dense(x, w):
    def process(i, j):
        return jl.sum(x[i, k] * w[k, j] for k in jl.range(x.shape[1]))

    return jl.compute((x.shape[0], w.shape[1]), process)


@jn.op
def leaky(x, *, alpha):
    return jl.compute(x.shape, lambda *i: jl.where(x[i] > 0, x[i], alpha * x[i]))


OPS = {"local::Dense": dense, "local::Leaky": leaky}


def network(matmul, activation):
    text = f"""g (float[N, 3] x) => (float[N, 2] y) {{
        p = {matmul}(x, w)  q = Add(p, b)  h = {activation} <alpha = 0.25> (q)
        y = MatMul(h, v) }}"""
    return parsed_with(text, **WEIGHTS)


CUSTOM, BUILT_IN = network("local.Dense", "local.Leaky"), network("MatMul", "LeakyRelu")


def trained(model):
    """The losses of a few steps, and how many kernels the last one launched."""
    optimizer = jn.optim.SGD(model.parameters(), lr=0.05)

    @jn.jit
    def step(x):
        optimizer.zero_grad()
        loss = (model(x) ** 2).mean()
        loss.backward()
        optimizer.step()
        return loss

    losses = [step(X).item() for _ in range(3)]
    with counted() as moved:
        losses.append(step(X).item())
    return losses, moved.launches


def test_custom_nodes_fuse_with_their_neighbours():
    model = jn.load(CUSTOM, ops=OPS)
    assert len(jn.explain(model, X)) == len(jn.explain(jn.load(BUILT_IN), X)) == 2
    assert_same(model(X), *oracle(BUILT_IN, {"x": X}))


@on_each_device
def test_custom_nodes_train_and_are_saved_as_they_came(device, tmp_path):
    custom, built_in = (jn.load(m, device, mode="train", ops=OPS) for m in (CUSTOM, BUILT_IN))
    (losses, launches), (expected, most) = trained(custom), trained(built_in)
    assert losses == pytest.approx(expected, rel=1e-5) and losses[-1] < losses[0] / 2
    assert launches <= most
    assert set(dict(custom.named_parameters())) == set(WEIGHTS)
    custom.save(path := tmp_path / "tuned.onnx")
    assert onnx.load(path).graph.node == CUSTOM.graph.node
    assert_same(jn.load(path, "reference", ops=OPS)(X), built_in(X).numpy())


def test_a_custom_node_keeps_its_own_gradient():
    @jn.op
    def rounded(x, *, alpha):
        return jl.round(x)

    @rounded.gradient
    def straight_through(grad, out, x, *, alpha):
        return grad * alpha

    model = jn.load(CUSTOM, "reference", mode="train", ops=OPS | {"local::Leaky": rounded})
    model(X).sum().backward()
    expected = len(X) * 0.25 * WEIGHTS["v"].sum(1)
    assert_same(dict(model.named_parameters())["b"].grad, np.float32(expected))


@pytest.mark.parametrize("source", ["x", "negated"])
def test_a_custom_node_may_share_its_type_with_a_standard_one(source):
    text = f"g (float[N] x) => (float[M] y) {{ negated = Neg(x)  y = local.If({source}) }}"

    @jn.op
    def front(x):
        """It reads data for its shape, as a standard If does for its branch."""
        [length] = jl.known(jl.compute((), lambda: abs(x[0]), "int64"))
        return jl.compute(length, lambda i: abs(x[i]))

    model = jn.load(parsed_with(text), "reference", ops={"local::If": front})
    assert model(np.float32([2, 5, 7])).tolist() == [2, 5]
