"""Silero's voice activity detector: the steady time of one call, beside onnxruntime's."""

import importlib.util
from pathlib import Path

import numpy as np
import onnxruntime

import jitnet as jn
import jitnet.ort
from bench.libraries import inputs
from bench.support import harness

_WINDOW, _CONTEXT = 512, 64


def stream(ort, path, audio):
    """A function that gives the probability of each window, as silero-vad calls its session."""
    options = ort.SessionOptions()
    options.inter_op_num_threads = options.intra_op_num_threads = 1
    session, rate = ort.InferenceSession(path, options), np.array(inputs.RATE)
    starts = range(0, audio.size - _WINDOW - _CONTEXT, _WINDOW)
    windows = [audio[None, start : start + _CONTEXT + _WINDOW].copy() for start in starts]

    def run():
        state, probabilities = np.zeros((2, 1, 128), np.float32), []
        for window in windows:
            probability, state = session.run(None, {"input": window, "state": state, "sr": rate})
            probabilities.append(probability)
        return probabilities

    return run


def main():
    options = harness.parser(__doc__).parse_args()
    (folder := options.models / "libraries").mkdir(parents=True, exist_ok=True)
    path = Path(importlib.util.find_spec("silero_vad").origin).parent / "data" / "silero_vad.onnx"
    ours, theirs = (stream(ort, path, inputs.speech(folder)) for ort in (jitnet.ort, onnxruntime))
    harness.checked_error("Silero", ours(), expected := theirs())
    with jn.profile() as profile:
        for _ in range(20):
            ours()
    times = *harness.race(ours, theirs, rounds=options.rounds), profile.seconds / 20
    own, peer, kernels = (seconds / len(expected) * 1e6 for seconds in times)
    columns = "jitnet", "its kernels", "onnxruntime", "speed-up"
    harness.Table("Silero, µs a call on 1 thread", *columns).row(own, kernels, peer, peer / own)
    harness.print_hardware("onnxruntime", "silero-vad")


if __name__ == "__main__":
    main()
