"""RNN, GRU and LSTM modules against PyTorch's formulas, written out in numpy."""

import numpy as np
import onnxruntime
import pytest
from devices import normal

import jitnet as jn
from jitnet import nn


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
