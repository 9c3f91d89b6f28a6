"""`model.save`: the file holds the current weights, and is otherwise as it was."""

import os

import numpy as np
import onnx
import pytest
from onnx_models import assert_same, normal
from onnx_texts import parsed_with
from onnxruntime import InferenceSession

import jitnet as jn

X = normal(5, 128)


def network():
    """`w` is large enough to be kept apart from the parsed file, and `back` is tied to it."""
    text = """g (float[batch, 128] x) => (float[batch, 128] y) <float half = {0.5}> {
        [first] xw = MatMul(x, w)  hidden = Tanh(xw)
        left, right = Split <axis = 1, num_outputs = 2> (hidden)  halved = Mul(right, half)
        joined = Concat <axis = 1> (left, halved)  y = Gemm(joined, back, b) }"""
    w = normal(128, 160) / 12
    proto = parsed_with(text, w=w, back=w.T, b=normal(128))
    onnx.helper.set_model_props(proto, {"licence": "none"})
    return proto


def tuned(source):
    model = jn.load(source, "reference", mode="train")
    for weight in model.parameters():
        weight.assign(weight.numpy() + normal(*weight.shape, seed=1) / 20)
    return model


def check_saved(model, path, feeds):
    model.save(path)
    onnx.checker.check_model(path)
    theirs, again = InferenceSession(path).run(None, feeds), jn.load(path, "reference").run(feeds)
    for (name, ours), expected in zip(model.run(feeds).items(), theirs, strict=True):
        assert_same(ours, expected, 1e-4, 1e-5)
        assert_same(again[name], expected, 1e-4, 1e-5)
    return onnx.load(path)


@pytest.mark.parametrize("form", ["path", "bytes", "proto"])
def test_only_the_weights_change(form, tmp_path):
    proto, path = network(), tmp_path / "model.onnx"
    onnx.save(proto, path)
    model = tuned({"path": path, "bytes": proto.SerializeToString(), "proto": proto}[form])
    proto.graph.Clear()
    saved, original = check_saved(model, path, {"x": X}), network()
    pairs = zip(saved.graph.initializer, original.graph.initializer, strict=True)
    assert [new.name for new, old in pairs if new != old] == ["w", "back", "b"]
    for tensor in (*saved.graph.initializer, *original.graph.initializer):
        tensor.ClearField("raw_data")
    assert saved == original


@pytest.mark.parametrize("mode", ["inference", "train"])
def test_an_untrained_model_is_saved_byte_for_byte(mode, tmp_path):
    jn.load(network(), mode=mode).save(tmp_path / "same.onnx")
    assert (tmp_path / "same.onnx").read_bytes() == network().SerializeToString()


def test_external_data_stays_external_and_can_be_overwritten(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(network(), path, save_as_external_data=True, location="model.onnx.data")
    model = tuned(path)
    for _ in range(2):
        check_saved(model, path, {"x": X})
    assert path.stat().st_size < 2000
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "model.onnx.data"]


def test_weights_too_large_for_one_file_go_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("jitnet.graph.io.external_data._LARGEST_FILE", 10_000)
    check_saved(tuned(network()), tmp_path / "model.onnx", {"x": X})
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "model.onnx.data"]


@pytest.mark.parametrize(
    ("outputs", "feeds", "weights"),
    [
        (["hidden"], {"x": X}, {"w"}),
        (["y"], {"joined": normal(7, 160)}, {"back", "b"}),
        (["y", "halved"], {"left": normal(5, 80), "x": X}, {"w", "half", "back", "b"}),
    ],
)
def test_a_pruned_model_is_saved_with_only_what_it_needs(outputs, feeds, weights, tmp_path):
    saved = check_saved(tuned(network()).prune(outputs, feeds), tmp_path / "part.onnx", feeds)
    assert {tensor.name for tensor in saved.graph.initializer} == weights
    assert saved.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_weights_in_branches_constant_nodes_and_functions_are_saved(tmp_path):
    text = """g (float[N, 2] x, bool c) => (float[N, 2] y) {
        once = local.Layer(x)  twice = local.Layer(once)  y = If(c) <
        then_branch = a () => (float[N, 2] r) <float[2] w = {1, 2}> { r = Mul(twice, w) },
        else_branch = b () => (float[N, 2] r) {
            w = Constant <value = float[2] {3, 4}> ()  r = Mul(twice, w) }> }
        <domain: "local", opset_import: ["": 21]> Layer (x) => (y) {
            w = Constant <value = float[2, 2] {1, 2, 3, 5}> ()  y = MatMul(x, w) }"""
    model = tuned(parsed_with(text))
    assert len(model.parameters()) == 3
    for taken in (True, False):
        check_saved(model, tmp_path / "model.onnx", {"x": normal(3, 2), "c": np.array(taken)})


def test_running_statistics_are_saved(tmp_path):
    text = "g (float[N, 128] x) => (float[N, 128] y) { y = BatchNormalization(x, s, b, m, v) }"
    proto = parsed_with(text, **{name: normal(128, seed=ord(name)) ** 2 for name in "sbmv"})
    model = jn.load(proto, "reference", mode="train").train()
    model(X)
    assert check_saved(model, tmp_path / "model.onnx", {"x": X}) != proto


@pytest.mark.parametrize("external", [False, True])
def test_a_failure_leaves_the_old_files_whole(external, tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    onnx.save(network(), path, save_as_external_data=external, location="model.onnx.data")
    model, before = tuned(path), {file: file.read_bytes() for file in tmp_path.iterdir()}

    def full(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space left"):
        model.save(path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
