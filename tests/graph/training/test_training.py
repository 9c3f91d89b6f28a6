"""Training a loaded model: which constants are weights, their gradients, and the two modes."""

import copy

import numpy as np
import pytest
from onnx_models import assert_same, normal, oracle
from onnx_texts import parsed_with

import jitnet as jn

X = normal(6, 3)


def layers():
    text = """g (float[N, 3] x) => (float[N, 2] y) {
        [first] xw = MatMul(x, w)
        [norm] normed = BatchNormalization <momentum = 0.75> (xw, scale, shift, mean, var)
        hidden = Tanh(normed)
        [head] y = Gemm(hidden, v, b) }"""
    vectors = {name: normal(4, seed=n) for n, name in enumerate(["scale", "shift", "mean"])}
    return parsed_with(
        text, w=normal(3, 4), v=normal(4, 2), b=normal(2), var=normal(4) ** 2 + 1, **vectors
    )


def names(model):
    return {name for name, _ in model.named_parameters()}


def check_gradients(proto, *inputs, device="reference"):
    """Compares each weight's gradient, in a random direction, with differences of `run`."""
    model = jn.load(proto, device, mode="train")
    feeds = {info.name: x for info, x in zip(model.inputs, inputs, strict=True)}
    (model(*inputs) ** 2).sum().backward()
    assert model.parameters()
    for weight in model.parameters():
        start, direction, losses = weight.numpy(), normal(*weight.shape, seed=9), []
        for step in (3e-3, -3e-3, 0):
            weight.assign(start + step * direction)
            losses.append(np.square(model.run(feeds)["y"], dtype=float).sum())
        found = 0 if weight.grad is None else (weight.grad.numpy() * direction).sum()
        assert found == pytest.approx((losses[0] - losses[1]) / 6e-3, rel=1e-2, abs=2e-3)
    return model


def test_only_the_weights_are_parameters():
    text = """g (float[N, 3] x) => (float[?, ?] y) <float half = {0.5}, int64[2] shape = {-1, 3}> {
        dense = Constant <value = float[3, 3] {1, 2, 3, 4, 5, 6, 7, 8, 9}> ()
        a = MatMul(x, dense)  b = Mul(a, half)  c = Add(b, mask)  d = Mul(c, keep)
        e = Mul(d, gain)  f = Pow(e, powers)  h = Resize(f, "", scales)  y = Reshape(h, shape) }"""
    floats = {"mask": [0, -1e9, 0], "keep": [1, 0, 1], "gain": [1, 1, 1], "powers": [1, 2, 3]}
    proto = parsed_with(
        text, scales=np.float32([1, 2]), **{n: np.float32(x) for n, x in floats.items()}
    )
    assert names(jn.load(proto, mode="train")) == {"dense", "gain"}
    assert names(jn.load(proto)) == set()


def test_a_file_with_merged_nodes_trains_its_weights_and_not_its_angles():
    text = """g (float[N, 3, 4] x) => (float[N, 3, 4] y) <int64[1] start = {1}> {
        rotated = com.microsoft.RotaryEmbedding(x, start, cos, sin)
        seen = com.microsoft.Attention <num_heads = 2> (rotated, w, b)
        hidden = com.microsoft.BiasGelu(seen, shift)
        y = com.microsoft.SkipLayerNormalization(hidden, x, gamma) }"""
    weights = {"w": normal(4, 12) / 2, "b": normal(12), "shift": normal(4)}
    weights["gamma"] = np.float32([1, 0, 1, 1])  # which would pass for a mask anywhere else
    proto = parsed_with(text, cos=np.cos(normal(5, 1)), sin=np.sin(normal(5, 1)), **weights)
    assert names(check_gradients(proto, normal(2, 3, 4))) == set(weights)


def test_a_model_is_a_module_that_starts_in_eval():
    model = jn.load(layers(), "reference", mode="train")
    assert isinstance(model, jn.nn.Module) and not model.training and model.children() == []
    assert names(model) == {"w", "scale", "shift", "v", "b"}
    assert set(model.state_dict()) == names(model) | {"mean", "var"}
    assert_same(model(X), oracle(layers(), {"x": X})[0])
    model.load_state_dict(model.state_dict() | {"v": np.zeros((4, 2), "f4")})
    assert_same(model.run({"x": X})["y"], np.tile(normal(2), (6, 1)))
    assert not model.constant("v").any()


def test_gradients_reach_every_weight():
    check_gradients(layers(), X)


def test_freezing_goes_by_the_name_of_a_weight_or_of_a_node():
    model = jn.load(layers(), "reference", mode="train").freeze("no*").freeze("w")
    model(X).sum().backward()
    assert {name for name, p in model.named_parameters() if p.grad is not None} == {"v", "b"}
    with pytest.raises(jn.ArgumentError, match="no parameter matches 'tail'"):
        model.freeze("tail")


def test_a_pruned_model_shares_its_variables():
    model = jn.load(layers(), "reference", mode="train")
    part = dict(model.prune(["y"], inputs=["hidden"]).named_parameters())
    assert set(part) == {"v", "b"} and part["v"] is dict(model.named_parameters())["v"]


def test_a_deep_copy_has_variables_of_its_own():
    model = jn.load(layers(), "reference", mode="train")
    snapshot = copy.deepcopy(model)
    model.load_state_dict({"v": np.zeros((4, 2), "f4")}, strict=False)
    assert_same(snapshot(X), oracle(layers(), {"x": X})[0])


def test_a_transposed_copy_is_tied_to_its_original():
    text = "g (int64[N] x) => (float[N, 5] y) { rows = Gather(table, x)  y = MatMul(rows, head) }"
    proto = parsed_with(text, table=normal(5, 3), head=normal(5, 3).T)
    model = check_gradients(proto, np.array([4, 1, 1]))
    assert names(model) == {"table"}
    model.parameters()[0].assign(table := normal(5, 3, seed=1))
    assert_same(model.run({"x": np.arange(5)})["y"], table @ table.T)


def test_weights_that_were_merged_for_being_equal_are_set_apart():
    text = """g (float[N, 3] x) => (float[N, 3] y) {
        bias = Identity(zeros)  moved = Add(x, bias)
        y = BatchNormalization(moved, ones, zeros, zeros, ones) }"""
    proto = parsed_with(text, zeros=np.zeros(3, "f4"), ones=np.ones(3, "f4"))
    model = jn.load(proto, "reference", mode="train")
    assert names(model) == {"bias", "zeros", "ones"} and len(model.buffers()) == 2


def test_an_inference_model_is_differentiable_in_its_input():
    proto = parsed_with("g (float[N, 3] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=normal(3, 4))
    x = jn.Variable(X)
    jn.load(proto)(x).sum().backward()
    assert_same(x.grad, np.tile(normal(3, 4).sum(1), (6, 1)))


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_batch_normalization_measures_its_batch_in_training(mode):
    model = jn.load(layers(), "reference", mode).prune(["normed"])
    w, scale, shift, mean, var = map(model.constant, ["w", "scale", "shift", "mean", "var"])
    xw = X @ w

    def normed(mean, var):
        return (xw - mean) / np.sqrt(var + 1e-5) * scale + shift

    assert_same(model.train()(X), normed(xw.mean(0), xw.var(0)), atol=1e-5)
    moved = 0.75 * mean + 0.25 * xw.mean(0), 0.75 * var + 0.25 * xw.var(0)
    assert_same(model.run({"x": X})["normed"], normed(*moved), atol=1e-5)
    assert_same(model.eval()(X), normed(*moved), atol=1e-5)


@pytest.mark.parametrize(
    ("opset", "node"),
    [(9, "Dropout <ratio = 0.25> (x)"), (17, "Dropout(x, ratio)"), (17, "Dropout(x, ratio, on)")],
)
def test_dropout_follows_the_mode_under_jit(opset, node):
    text = f"g (float[N] x) => (float[N] y, float[N] z) {{ y = {node}  z = {node} }}"
    proto = parsed_with(text, opset, ratio=np.float32(0.25), on=np.array(True))
    model, x = jn.load(proto, "reference", mode="train"), jn.ones(4000, device="reference")
    both = jn.jit(lambda x: jn.stack(model(x)))
    assert (both(x).numpy() == 1).all()
    model.train()
    masks = np.concatenate([both(x).numpy(), both(x).numpy()])
    assert_same(np.unique(masks), np.float32([0, 4 / 3]))
    assert np.abs(masks.mean(1) - 1).max() < 0.06
    assert np.abs(np.corrcoef(masks) - np.eye(4)).max() < 0.1


def test_a_jitted_step_trains_as_eager_steps_do_and_is_not_compiled_again():
    results = []
    for device, wrap in (("reference", lambda f: f), ("cpu", jn.jit)):
        model = jn.load(layers(), device, mode="train").train()
        optimizer = jn.optim.SGD(model.parameters(), lr=0.05)

        @wrap
        def step(x, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            loss = (model(x) ** 2).mean()
            loss.backward()
            optimizer.step()
            return loss

        first, compiles = step(X).item(), jn.stats().compiles
        assert [step(X).item() for _ in range(4)][-1] < first and jn.stats().compiles == compiles
        results.append(model.state_dict())
    for name, expected in results[0].items():
        assert_same(results[1][name], expected, 1e-4, 1e-5)


def test_gradients_flow_through_an_lstm():
    text = """g (float[T, 2, 3] x) => (float[T, 2, 2, 2] y) {
        y = LSTM <hidden_size = 2, direction = "bidirectional"> (x, w, r, b) }"""
    proto = parsed_with(text, w=normal(2, 8, 3), r=normal(2, 8, 2), b=normal(2, 16))
    check_gradients(proto, normal(4, 2, 3))


@pytest.mark.parametrize("taken", [True, False])
def test_gradients_reach_the_weights_of_the_branch_that_is_taken(taken):
    text = """g (float[N, 3] x, bool c) => (float[N, 1] y) { y = If(c) <
        then_branch = a () => (float[N, 1] r) <float[3, 1] w = {1, 2, 3}> { r = MatMul(x, w) },
        else_branch = b () => (float[N, 1] r) <float[3, 1] w = {3, 1, 2}> { r = MatMul(x, w) }> }"""
    model = check_gradients(parsed_with(text), X, np.array(taken))
    assert sorted(p.grad is None for p in model.parameters()) == [False, True]


LOOPS = {
    "counted": ("y", '""', "more = Identity(going)", "", ""),
    "stacking": ("last, y", '""', "more = Identity(going)", ", float[N, 3] out", "out = Neg(next)"),
    "conditional": ("y", "yes", "more = Less(k, two)", "", ""),
    "stacking until": (
        "last, y",
        "yes",
        "more = Less(k, two)",
        ", float[N, 3] out",
        "out = Neg(next)",
    ),
}


@pytest.mark.parametrize("kind", LOOPS)
def test_gradients_flow_through_a_loop(kind):
    outputs, condition, more, stacked, stacking = LOOPS[kind]
    text = f"""g (float[N, 3] x, int64 n) => (float[] y) <bool yes = {{1}}, int64 two = {{2}}> {{
        {outputs} = Loop(n, {condition}, x) <body = b (int64 k, bool going, float[N, 3] h)
            => (bool more, float[N, 3] next{stacked}) <float[3] bias = {{0.1, -0.2, 0.3}}> {{
            p = MatMul(h, w)  q = Add(p, bias)  next = Tanh(q)  {more}  {stacking} }}> }}"""
    model = check_gradients(parsed_with(text, w=normal(3, 3) / 2), X, np.array(4))
    assert names(model) == {"w", "bias"}


def test_each_iteration_of_a_loop_drops_other_elements():
    text = """g (float[N] x) => (float[2, N] y) <int64 n = {2}> {
        y = Loop(n, "") <body = b (int64 k, bool going) => (bool more, float[N] out) {
            more = Identity(going)  out = Dropout(x) }> }"""
    first, second = jn.load(parsed_with(text), "reference").train()(np.ones(99, "f4")).numpy()
    assert set(first) == {0, 2} and (first != second).any()


def test_mistakes_are_refused_by_name():
    with pytest.raises(jn.ArgumentError, match="'inference' or 'train', not 'training'"):
        jn.load(layers(), mode="training")
    model = jn.load(layers(), "reference", mode="train")
    with pytest.raises(jn.InputError, match="no tensor 'z'; its inputs are 'x', and"):
        model(z=X)
    with pytest.raises(jn.ShapeError, match="axis 1 of the input 'x' must be 3"):
        model(normal(2, 4))
