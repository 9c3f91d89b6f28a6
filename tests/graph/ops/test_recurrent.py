"""RNN, GRU and LSTM against onnxruntime."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import assert_same, check_node, node_model, normal, oracle, run_node
from sampling import examples

import jitnet as jn
from jitnet.errors import UnsupportedError

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
SWITCHES = {"RNN": [], "GRU": ["linear_before_reset"], "LSTM": ["input_forget"]}


def operands(op, directions=1, steps=4):
    """All the inputs of a node with 3 samples, 2 features and 5 hidden units."""
    rows, lengths = GATES[op] * 5, np.int32([steps, 1, 2])
    weights = (
        normal(directions, rows, 2),
        normal(directions, rows, 5) / 2,
        normal(directions, 2 * rows),
    )
    cell = [normal(directions, 3, 5, seed=1), normal(directions, 15)] if op == "LSTM" else []
    return [normal(steps, 3, 2), *weights, lengths, normal(directions, 3, 5), *cell]


@pytest.mark.parametrize("op", GATES)
@examples(12)
@given(
    st.sampled_from(["forward", "reverse", "bidirectional"]),
    st.sampled_from([None, 0.7]),
    st.data(),
)
def test_layers(op, direction, clip, data):
    inputs = operands(op, 1 + (direction == "bidirectional"))
    inputs[3:] = [x if data.draw(st.booleans()) else None for x in inputs[3:]]
    options = {name: data.draw(st.integers(0, 1)) for name in SWITCHES[op]}
    options |= {
        "direction": direction,
        "clip": clip,
        "hidden_size": 5,
        "outputs": 2 + (op == "LSTM"),
    }
    check_node(op, *inputs, **options, device="reference", atol=1e-5)


def test_activations_take_their_parameters_in_order():
    options = {
        "activations": ["HardSigmoid", "Softsign", "ScaledTanh", "Sigmoid", "LeakyRelu", "Elu"],
        "activation_alpha": [0.3, 0.9, 0.1, 0.8],
        "activation_beta": [0.4, 0.7],
        "direction": "bidirectional",
    }
    check_node("LSTM", *operands("LSTM", 2), **options, hidden_size=5, outputs=3, atol=1e-5)


def test_layout_puts_the_batch_first():
    x, w, r, b, lengths, h = operands("GRU", 2)
    options = {"direction": "bidirectional", "outputs": 2, "device": "reference"}
    y, last = run_node("GRU", x, w, r, b, lengths, h, **options)
    swapped = run_node(
        "GRU", x.swapaxes(0, 1), w, r, b, lengths, h.swapaxes(0, 1), layout=1, **options
    )
    assert_same(swapped[0], y.transpose(2, 0, 1, 3))
    assert_same(swapped[1], last.swapaxes(0, 1))


def test_new_lengths_stop_tracing():
    x, *weights = operands("GRU")[:4]
    model, _ = node_model("GRU", x, *(w.tolist() for w in weights), hidden_size=5, dynamic=True)
    loaded, traces = jn.load(model), []
    for steps in range(3, 9):
        feeds = {"input0": normal(steps, 3, 2)}
        assert_same(loaded.run(feeds)["output0"], oracle(model, feeds)[0], atol=1e-5)
        traces.append(jn.stats().traces)
    assert traces[1] == traces[-1]


def test_an_unknown_activation_is_named():
    with pytest.raises(UnsupportedError, match="'Swish'"):
        run_node("RNN", *operands("RNN"), activations=["Swish"])
