"""The signal nodes against numpy and onnxruntime."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx_models import assert_same, check_node, node_model, normal, run_node

import jitnet as jn


def parts(z, dtype="float32"):
    return np.stack([z.real, z.imag], -1).astype(dtype)


X = normal(2, 9, 6, 2)
Z = X[..., 0] + 1j * X[..., 1].astype(float)


@pytest.mark.parametrize(
    ("inputs", "settings", "expected"),
    [
        ([X], {"opset": 17}, parts(np.fft.fft(Z, axis=1))),
        ([X, 4], {"opset": 17, "axis": 2, "inverse": 1}, parts(np.fft.ifft(Z, 4, 2))),
        ([X], {}, parts(np.fft.fft(Z))),
        ([X[..., :1], 12, 1], {"onesided": 1}, parts(np.fft.rfft(Z.real, 12, 1))),
        ([X, None, 1], {"onesided": 1, "inverse": 1}, np.fft.irfft(Z, axis=1)[..., None]),
        ([X, 11], {"onesided": 1, "inverse": 1}, np.fft.irfft(Z, 11)[..., None]),
    ],
)
def test_dft(inputs, settings, expected):
    actual = run_node("DFT", *inputs, device="reference", **settings)
    assert_same(actual, np.float32(expected), atol=1e-5)


@pytest.mark.parametrize("count", [1, 2])
def test_stft_frames_a_signal_of_any_length_with_one_plan(count):
    window = normal(10)
    model, _ = node_model(
        "STFT", normal(2, 30, count), 4, window.tolist(), onesided=2 - count, dynamic=True
    )
    model, traces = jn.load(model, "reference"), []
    for samples in (30, 41, 57):
        x = normal(2, samples, count)
        frames = sliding_window_view(x @ [1, 1j][:count], 10, 1)[:, ::4] * window
        expected = np.fft.rfft(frames) if count == 1 else np.fft.fft(frames)
        assert_same(model(x), parts(expected), atol=1e-5)
        traces.append(jn.stats().traces)
    assert traces[1] == traces[2]


def test_stft_takes_a_real_signal_without_its_last_axis():
    check_node("STFT", normal(2, 20), 3, None, 8, device="reference", atol=1e-5)


@pytest.mark.parametrize("node", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(node, periodic):
    check_node(node, np.int64(11), periodic=periodic, device="reference")


@pytest.mark.parametrize(("bands", "length", "rate"), [(8, 16, 8192), (80, 400, 16000)])
def test_mel_weight_matrix(bands, length, rate):
    check_node("MelWeightMatrix", bands, length, rate, 20.0, 3800.0, device="reference")


@pytest.mark.parametrize(
    ("node", "inputs", "message"),
    [
        ("DFT", [normal(2, 4, 3)], "1 or 2 parts"),
        ("DFT", [X, None, -1], "holds the parts"),
        ("STFT", [normal(1, 8, 1), 2, None, 9], "no frames of 9"),
        ("STFT", [normal(1, 8, 1), 2, normal(3), 4], "do not fit a window"),
    ],
)
def test_mistakes_are_named(node, inputs, message):
    with pytest.raises(jn.JitnetError, match=message):
        run_node(node, *inputs, device="reference")
