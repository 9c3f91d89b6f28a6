"""Uniform weights that an exporter merged: untying, saving, and checkpoints of the tied form."""

import numpy as np
import onnx
import pytest
from onnx_models import assert_same, normal, oracle
from onnx_texts import parsed_with

import jitnet as jn

X = normal(2, 3)
ONES, ZEROS = np.ones(3, "f4"), np.zeros((3, 3), "f4")
NET = """a = LayerNormalization(x, ones)  p = MatMul(a, w)  b = LayerNormalization(p, ones)
    other = Identity(zeros)  c = MatMul(a, zeros)  d = MatMul(b, other)  q = MatMul(b, w)
    y = Sum(c, d, q)"""


def graph(nodes, **weights):
    return parsed_with(f"g (float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}", **weights)


def net(ones=ONES, zeros=ZEROS):
    return graph(NET, ones=ones, w=normal(3, 3), zeros=zeros)


def loaded(proto):
    return jn.load(proto, "reference", mode="train")


def names(model):
    return [name for name, _ in model.named_parameters()]


def train(model, optimizer):
    optimizer.zero_grad()
    ((model(X) - 1) ** 2).sum().backward()
    optimizer.step()


CASES = {
    "readers and identities": (net(), ["ones", "ones.1", "w", "zeros", "other"]),
    "a shared view": (
        graph("[t] t = Transpose(z)  a = MatMul(x, t)  b = Add(a, x)  y = MatMul(b, t)", z=ZEROS),
        ["z", "z.1"],
    ),
    "a Constant node": (
        graph("""c = Constant <value = float[3] {1, 1, 1}> ()
            a = LayerNormalization(x, c)  y = LayerNormalization(a, c)"""),
        ["c", "c.1"],
    ),
    "two slots of a layer": (graph("y = LayerNormalization(x, g, g)", g=ONES), ["g", "g.1"]),
    "a subgraph": (
        graph(
            """a = Mul(x, g)  y = If(yes) <then_branch = t () => (float[2, 3] r) { r = Mul(a, g) },
                else_branch = e () => (float[2, 3] r) { r = Neg(a) }>""",
            g=ONES,
            yes=np.array(True),
        ),
        ["g", "g.1"],
    ),
    "a square": (graph("s = Mul(g, g)  y = Mul(x, s)", g=ONES), ["g"]),
    "a shape": (graph("s = Shape(g)  e = Expand(x, s)  y = Mul(e, g)", g=ONES), ["g"]),
    "a setting": (graph("a = Pow(x, g)  y = Pow(a, g)", g=ONES), []),
}


@pytest.mark.parametrize("case", CASES)
def test_each_layer_trains_and_saves_its_own_weight(case, tmp_path):
    proto, expected = CASES[case]
    model = loaded(proto)
    assert names(model) == expected
    assert_same(model(X), oracle(proto, {"x": X})[0], atol=1e-5)
    for seed, weight in enumerate(model.parameters()):
        before = model(X).numpy() if seed else None
        weight.assign(normal(*weight.shape, seed=seed))
        assert not np.array_equal(model(X).numpy(), before)
    model.save(path := tmp_path / "tuned.onnx")
    onnx.checker.check_model(saved := onnx.load(path))
    assert_same(model(X), oracle(saved, {"x": X})[0], atol=1e-5)
    assert names(loaded(path)) == expected


def test_a_file_that_lists_its_weights_as_inputs_lists_the_copies(tmp_path):
    text = "g (float[2, 3] x, float[3] g) => (float[2, 3] y) { a = Mul(x, g)  y = Add(a, g) }"
    proto = parsed_with(text, 8, g=ONES)
    proto.ir_version = 3
    loaded(proto).save(path := tmp_path / "old.onnx")
    onnx.checker.check_model(saved := onnx.load(path))
    assert [info.name for info in saved.graph.input] == ["x", "g", "g.1"]


def ungrouped(model):
    return jn.nn.Sequential(model), lambda net: net.parameters()


def grouped(model):
    def groups(net):
        vectors, matrices = ([p for p in net.parameters() if p.ndim == n] for n in (1, 2))
        return [{"params": matrices, "lr": 0.5}, {"params": vectors}]

    return model, groups


def without_the_origins(model):
    return model.prune(["d"], inputs=["p"]), lambda net: net.parameters()


@pytest.mark.parametrize("arrange", [ungrouped, grouped, without_the_origins])
def test_a_checkpoint_of_the_tied_form_loads_whole(arrange, tmp_path):
    tied, select = arrange(loaded(net(normal(3), normal(3, 3, seed=1))))  # these are not uniform
    old = jn.optim.Adam(select(tied), lr=0.1)
    train(tied, old)
    jn.save_checkpoint(path := tmp_path / "run.safetensors", tied, old)
    model, _ = arrange(loaded(net()))
    new = jn.optim.Adam(select(model))
    jn.load_checkpoint(path, model, new)
    assert_same(model(X), tied(X))
    assert [g["lr"] for g in new.param_groups] == [g["lr"] for g in old.param_groups]
    for name, weight in model.named_parameters():
        origin = dict(tied.named_parameters())[name.removesuffix(".1").replace("other", "zeros")]
        for part, value in old.state[origin].items():
            np.testing.assert_array_equal(new.state[weight][part].numpy(), value.numpy())


def test_a_checkpoint_of_the_untied_form_keeps_the_copies_apart(tmp_path):
    model, again = loaded(net()), loaded(net())
    train(model, optimizer := jn.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    jn.save_checkpoint(path := tmp_path / "run.safetensors", model, optimizer)
    jn.load_checkpoint(path, again, jn.optim.SGD(again.parameters(), lr=0.1))
    state = again.state_dict()
    assert not np.allclose(state["zeros"], state["other"])
    assert_same(again(X), model(X))


def test_a_partial_state_sets_only_what_it_names():
    model = loaded(net())
    model.load_state_dict({"ones": ONES * 2}, strict=False)
    assert model.constant("ones.1").tolist() == [1, 1, 1]
