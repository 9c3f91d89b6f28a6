"""RNN, GRU and LSTM modules against PyTorch's formulas, written out in numpy."""

import numpy as np
import onnx
import onnxruntime
import pytest
from devices import counted, gpu, normal

import jitnet as jn
from jitnet import nn
from jitnet.kernels import recurrent_stacks
from jitnet.utils import pytree


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gru(given, recalled, h):
    (r, z, n), (from_r, from_z, from_n) = np.split(given, 3), np.split(recalled, 3)
    update = sigmoid(z + from_z)
    return [(1 - update) * np.tanh(n + sigmoid(r + from_r) * from_n) + update * h]


def lstm(given, recalled, h, c):
    i, f, g, o = np.split(given + recalled, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return [sigmoid(o) * np.tanh(c), c]


CELLS = {nn.RNN: lambda given, recalled, h: [np.tanh(given + recalled)], nn.GRU: gru, nn.LSTM: lstm}


def one_sample(module, x, start):
    """The outputs and the last states for `x` (steps, features) and `start` (parts, layers, …)."""
    weights, finals = {name: p.numpy() for name, p in module.named_parameters()}, []
    for layer in range(module.num_layers):
        directions = []
        for suffix, way in [("", 1), ("_reverse", -1)][: 1 + module.bidirectional]:

            def linear(v, kind, end=f"l{layer}{suffix}"):
                return weights[f"weight_{kind}_{end}"] @ v + weights.get(f"bias_{kind}_{end}", 0)

            state, outputs = start[:, len(finals)], []
            for step in x[::way]:
                state = CELLS[type(module)](linear(step, "ih"), linear(state[0], "hh"), *state)
                outputs.append(state[0])
            directions.append(outputs[::way])
            finals.append(state)
        x = np.concatenate(directions, 1)
    return x, np.swapaxes(finals, 0, 1)


def assert_near(actual, expected):
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-6)


@pytest.mark.parametrize("kind", CELLS)
def test_stacked_layers_in_both_directions_stop_at_each_length(kind):
    module = kind(3, 4, 2, batch_first=True, bidirectional=True, device="reference")
    x, start, lengths = normal(2, 5, 3), normal(kind._state_parts, 4, 2, 4), [5, 2]
    given = [jn.tensor(array, device="reference") for array in (x, *start)]
    y, final = module(given[0], given[1:] if kind is nn.LSTM else given[1], lengths=lengths)
    for n, length in enumerate(lengths):
        outputs, states = one_sample(module, x[n, :length], start[:, :, n])
        assert_near(y[n], np.pad(outputs, [(0, 5 - length), (0, 0)]))
        assert_near(np.reshape(final, start.shape)[:, :, n], states)


@pytest.mark.parametrize("lengths", [None, np.array([9, 2, 0])], ids=["whole", "packed"])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("kind", recurrent_stacks.CELLS)
def test_cells_that_share_a_loop_give_the_same_results_and_gradients(kind, bidirectional, lengths):
    cells, rows = 3 + bidirectional, 4 * recurrent_stacks.CELLS[kind].gates
    random, has_bias = np.random.default_rng(0), lengths is None

    def drawn(*shape):
        return jn.tensor(random.normal(size=shape) / 2, "float64", device="reference")

    features = [3, 3, 8, 8] if bidirectional else [3, 4, 4]
    biases = [[drawn(rows) if has_bias else None for _ in "ih"] for _ in features]
    weights = [
        [drawn(rows, n), drawn(rows, 4), *own] for n, own in zip(features, biases, strict=True)
    ]
    operands = drawn(5, 3, 3), weights, [drawn(cells, 3, 4) for _ in range(1 + (kind == "lstm"))]
    stack = jn.op(recurrent_stacks.recurrent_stack)

    def results(batches_cells):
        def loss(operands):
            y, final = stack(*operands, lengths, kind, bidirectional, batches_cells)
            return sum(jn.sin(part).sum() for part in (y, *final)), (y, final)

        return pytree.flatten(jn.jit(jn.value_and_grad(loss, has_aux=True))(operands))[0]

    for actual, expected in zip(results(True), results(False), strict=True):
        if expected is not None:
            np.testing.assert_allclose(actual, expected, 1e-9, 1e-12)


@pytest.mark.parametrize(("bidirectional", "steps"), [(False, 20 + 2), (True, 3 * 20)])
def test_on_a_gpu_each_step_advances_several_cells(bidirectional, steps):
    module, x = nn.LSTM(3, 8, 3, bidirectional=bidirectional, device=gpu()), normal(20, 1, 3)
    with jn.no_grad(), counted() as moved:
        y, _ = module(jn.tensor(x, device=gpu()))
    assert moved.launches <= 3 * steps + 40
    start = np.zeros((2, 3 * (1 + bidirectional), 8))
    assert_near(y[:, 0].numpy(), one_sample(module, x[:, 0], start)[0])


@pytest.mark.parametrize("kind", CELLS)
def test_one_sample_needs_no_batch_axis_state_or_bias(kind):
    module, x = kind(3, 4, bias=False, device="reference"), normal(5, 3)
    y, final = module(jn.tensor(x, device="reference"))
    outputs, states = one_sample(module, x, np.zeros((kind._state_parts, 1, 4)))
    assert_near(y, outputs)
    assert_near(final, states if kind is nn.LSTM else states[0])


def test_dropout_acts_between_layers_and_only_in_training():
    x = jn.tensor(normal(5, 2, 3), device="reference")
    for layers, varies in ((1, False), (2, True)):
        module = nn.RNN(3, 8, layers, "relu", dropout=0.5, device="reference")
        assert (module(x)[0].tolist() != module(x)[0].tolist()) == varies
        assert module.eval()(x)[0].tolist() == module(x)[0].tolist()


def test_a_stack_on_a_gpu_still_exports_a_node_for_each_cell(tmp_path):
    module, x = nn.LSTM(3, 4, 2, bidirectional=True, device=gpu()), normal(5, 2, 3)
    jn.export(module, tmp_path / "lstm.onnx", jn.tensor(x, device=gpu()))
    assert [node.op_type for node in onnx.load(tmp_path / "lstm.onnx").graph.node].count(
        "LSTM"
    ) == 4
    y = onnxruntime.InferenceSession(tmp_path / "lstm.onnx").run(None, {"x": x})[0]
    assert_near(y[:, 0], one_sample(module, x[:, 0], np.zeros((2, 4, 4)))[0])


def test_it_trains_under_jit_and_exports(tmp_path):
    jn.seed(0)
    module, x = nn.GRU(3, 4, device="reference"), jn.tensor(normal(4, 2, 3), device="reference")
    optimizer = jn.optim.Adam(module.parameters(), lr=0.1)

    @jn.jit
    def step(x):
        optimizer.zero_grad()
        loss = ((module(x)[1] - 0.5) ** 2).mean()
        loss.backward()
        optimizer.step()
        return loss

    losses = [step(x).item() for _ in range(8)]
    assert losses[-1] < losses[0] / 2
    jn.export(module, tmp_path / "gru.onnx", x)
    session = onnxruntime.InferenceSession(tmp_path / "gru.onnx")
    assert_near(session.run(None, {"x": x.numpy()})[0], module(x)[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.GRU(3, 0), jn.ArgumentError, "must be positive"),
        (lambda: nn.RNN(3, 4, nonlinearity="elu"), jn.ArgumentError, "'elu'"),
        (lambda: nn.LSTM(3, 4)(normal(5, 2, 3), normal(1, 2, 4)), jn.ShapeError, "must be 2 of"),
        (lambda: nn.GRU(3, 4)(normal(5, 2, 7)), jn.ShapeError, "the input's weight"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
