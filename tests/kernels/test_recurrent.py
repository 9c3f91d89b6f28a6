"""Recurrent layers against a loop in numpy, with PyTorch's order of gates."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_models import assert_same, normal
from sampling import examples

import jitnet as jn
from jitnet.errors import ShapeError
from jitnet.kernels import recurrent


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rnn_step(given, recalled, h, c):
    return np.tanh(given + recalled), c


def gru_step(given, recalled, h, c):
    r, z, _ = np.split(sigmoid(given + recalled), 3)
    return (1 - z) * np.tanh(np.split(given, 3)[2] + r * np.split(recalled, 3)[2]) + z * h, c


def lstm_step(given, recalled, h, c):
    i, f, g, o = np.split(given + recalled, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


@pytest.mark.parametrize(
    ("layer", "step", "gates"),
    [(recurrent.rnn, rnn_step, 1), (recurrent.gru, gru_step, 3), (recurrent.lstm, lstm_step, 4)],
)
@examples(3)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=3), st.booleans())
def test_layers_follow_a_python_loop(layer, step, gates, lengths, reverse):
    x = normal(max(lengths), len(lengths), 3)
    w, r, b, d = normal(gates * 5, 3), normal(gates * 5, 5) / 2, *normal(2, gates * 5)
    expected, finals = np.zeros((*x.shape[:2], 5), np.float32), []
    for n, length in enumerate(lengths):
        h = c = np.zeros(5)
        for t in range(length)[:: -1 if reverse else 1]:
            h, c = step(w @ x[t, n] + b, r @ h + d, h, c)
            expected[t, n] = h
        finals.append((h, c))
    outputs, state = jn.op(layer)(x, w, r, b, d, lengths=np.array(lengths), reverse=reverse)
    assert_same(outputs, expected, atol=1e-5)
    for k, part in enumerate(state if gates == 4 else [state]):
        assert_same(part, np.float32(finals)[:, k], atol=1e-5)


def test_a_weight_of_the_wrong_shape_is_named():
    with pytest.raises(ShapeError, match=r"the input's weight must have the shape \(8, 3\)"):
        jn.op(recurrent.lstm)(normal(4, 1, 3), normal(6, 3), normal(8, 2))
