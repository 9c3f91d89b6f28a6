"""`jitnet run` gives the model's answers, and one clear line for each mistake."""

import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from graph.io.test_loader import saved_with_external
from onnx import TensorProto, helper
from onnx_models import graph_model, normal

from jitnet.cli import archives

X = normal(2, 3)


def save(nodes, inputs, outputs, path="model.onnx"):
    model = graph_model(nodes, {}, outputs)
    model.graph.input.extend(inputs)
    onnx.save(model, path)


def floats(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder with a model that adds `x` and `y`, and inputs for it."""
    monkeypatch.chdir(tmp_path)
    inputs = [floats("x", ["batch", 3]), floats("y", ["batch", 3])]
    save([helper.make_node("Add", ["x", "y"], ["sum"])], inputs, ["sum"])
    np.savez("in.npz", x=X, y=2 * X)
    return tmp_path


def saved(path="out.npz"):
    with np.load(path) as archive:
        return dict(archive)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_outputs_are_saved_and_listed(jitnet, folder, device):
    result = jitnet(f"run model.onnx --inputs in.npz --output out --device {device}")
    assert result == (0, "sum: float32[2, 3]\n", "")
    np.testing.assert_array_equal(saved("out")["sum"], X + 2 * X, strict=True)
    assert sorted(os.listdir(folder)) == ["in.npz", "model.onnx", "out"]


def test_random_inputs_are_seeded_and_announced(jitnet):
    status, out, err = jitnet("run model.onnx --output a.npz")
    assert (status, out) == (0, "sum: float32[1, 3]\n")
    assert "random" in err and "x: float32[1, 3]" in err
    jitnet("run model.onnx --output b.npz")
    np.testing.assert_array_equal(saved("a.npz")["sum"], saved("b.npz")["sum"])
    assert saved("a.npz")["sum"].std() > 0


def test_one_shape_sets_every_axis_of_the_same_name(jitnet):
    assert jitnet("run model.onnx --shape y=5x3")[:2] == (0, "sum: float32[5, 3]\n")


def test_open_axes_get_sizes_that_agree(jitnet):
    inputs = [floats("x", ["batch", "depth"]), floats("y", ["depth", None])]
    save([helper.make_node("MatMul", ["x", "y"], ["z"])], inputs, ["z"])
    assert jitnet("run model.onnx --device reference")[:2] == (0, "z: float32[1, 32]\n")


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (4,)])
def test_random_inputs_have_the_declared_form(jitnet, dtype, shape):
    node = helper.make_node("Identity", ["x"], ["y"])
    onnx.save(graph_model([node], {"x": np.zeros(shape, dtype)}, ["y"]), "model.onnx")
    assert jitnet("run model.onnx --device reference")[:2] == (0, f"y: {dtype}{list(shape)}\n")


def test_odd_names_survive(jitnet):
    names = ["file", "allow_pickle", "/a/b:0", "../up", "new\nline", "größe", "a\\b", "z.npy"]
    save([helper.make_node("Neg", ["a=b"], [n]) for n in names], [floats("a=b", None)], names)
    np.savez("in.npz", **{"a=b": X})
    status, out, _ = jitnet("run model.onnx --inputs in.npz --output out.npz --device reference")
    assert (status, len(out.splitlines()), list(saved())) == (0, len(names), names)
    np.testing.assert_array_equal([*saved().values()], [-X] * len(names))
    assert "file: float32[4]" in jitnet("run model.onnx --shape a=b=4 --device reference")[1]


def test_a_sequence_is_kept_item_by_item(jitnet):
    sequence = helper.make_tensor_sequence_value_info("s", TensorProto.FLOAT, [3])
    node = helper.make_node("SequenceInsert", ["s", "x"], ["t"])
    save([node], [sequence, floats("x", [3])], ["t"])
    np.savez("in.npz", **{"s/0": X[0], "x": X[1]})
    assert jitnet("run model.onnx --inputs in.npz --output out.npz")[1] == "t: a sequence of 2\n"
    np.testing.assert_array_equal([saved()["t/0"], saved()["t/1"]], X)


def test_strings_sub_byte_types_and_maps_are_saved_in_numpys_own_types():
    nibbles, words = np.array([-3], ml_dtypes.int4), np.array(["pear"], object)
    archives.write(Path("out.npz"), {"n": nibbles, "w": words, "m": {"b": 0.5, "a": 2.0}})
    assert [saved()[name].tolist() for name in "nwm"] == [[-3], ["pear"], [0.5, 2.0]]


def test_bfloat16_is_saved_as_float32():
    bfloats = X.astype(ml_dtypes.bfloat16)
    archives.write(Path("out.npz"), {"x": bfloats})
    np.testing.assert_array_equal(saved()["x"], bfloats.astype(np.float32), strict=True)


def test_a_failed_write_leaves_the_old_file(jitnet, folder, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    Path("out.npz").write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array", full)
    status, _, err = jitnet("run model.onnx --inputs in.npz --output out.npz")
    assert (status, Path("out.npz").read_text()) == (2, "old") and "No space" in err
    assert sorted(os.listdir(folder)) == ["in.npz", "model.onnx", "out.npz"]


@pytest.mark.parametrize("line", ["run --output", "profile --trace", "explain --graphviz"])
@pytest.mark.parametrize("name", ["model.onnx", "w.bin", "in.npz", "./in.npz", "soft", "hard"])
def test_no_file_that_is_read_is_written(jitnet, folder, line, name):
    normal(4).tofile("w.bin")
    saved_with_external(folder, "w.bin")
    np.savez("in.npz", x=normal(4))
    os.symlink("w.bin", "soft")
    os.link("model.onnx", "hard")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    status, _, err = jitnet(f"{line} {name} model.onnx --inputs in.npz --device reference")
    assert status == 2 and "cannot write to" in err
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_log_that_is_printed_to_is_not_replaced():
    Path("log").write_text("earlier\n")
    line = "-m jitnet run model.onnx --device reference --output /dev/stdout"
    with open("log", "a") as log:
        done = subprocess.run([sys.executable, *line.split()], stdout=log, stderr=log)
    assert done.returncode == 2 and Path("log").read_text().startswith("earlier\njitnet: error")


@pytest.mark.parametrize("name", ["inner", "y"])
def test_an_array_cannot_replace_what_the_model_computes(jitnet, name):
    nodes = [helper.make_node("Neg", [a], [b]) for a, b in [("x", "inner"), ("inner", "y")]]
    save(nodes, [floats("x", [2, 3])], ["y"])
    np.savez("in.npz", x=X, **{name: 7 * X})
    status, out, err = jitnet("run model.onnx --inputs in.npz --check")
    assert (status, out) == (2, "") and f"holds {name!r}" in err


def test_a_link_is_written_through(jitnet):
    Path("link.npz").symlink_to("out.npz")
    jitnet("run model.onnx --inputs in.npz --output link.npz")
    assert Path("link.npz").is_symlink() and list(saved()) == ["sum"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("walk", "'walk'"),
        ("run", "MODEL"),
        ("run absent.onnx", "absent.onnx"),
        ("run in.npz", "not an ONNX model"),
        ("run unknown.onnx", "Levitate"),
        ("run shapeless.onnx", "--shape x="),
        ("run model.onnx --device abacus", "abacus"),
        ("run model.onnx --inputs absent.npz", "absent.npz"),
        ("run model.onnx --inputs model.onnx", "not an .npz"),
        ("run model.onnx --inputs cut.npz", "not an .npz"),
        ("run model.onnx --inputs objects.npz", "Object arrays"),
        ("run model.onnx --inputs unnamed.npz", "'x', 'y'; it holds 'arr_0'"),
        ("run model.onnx --inputs extra.npz", "'z'"),
        ("run model.onnx --inputs text.npz", "'y'"),
        ("run model.onnx --inputs in.npz --shape x=1x3", "not allowed"),
        ("run model.onnx --shape x=1,3", "1x3x224x224"),
        ("run model.onnx --shape z=1x3", "'z'"),
        ("run model.onnx --shape x=1x4", "must be 3"),
        ("run model.onnx --shape x=3", "the inputs are random"),
        ("run model.onnx --shape x=99999999999999999999x3", "too large"),
        ("run model.onnx --output absent/out.npz", "no folder absent"),
        ("run model.onnx --output .", "is a folder"),
    ],
)
def test_a_mistake_gets_one_message(jitnet, line, cause):
    save([helper.make_node("Levitate", ["x"], ["y"])], [floats("x", [1])], ["y"], "unknown.onnx")
    save([helper.make_node("Neg", ["x"], ["y"])], [floats("x", None)], ["y"], "shapeless.onnx")
    Path("cut.npz").write_bytes(Path("in.npz").read_bytes()[:100])
    np.savez("objects.npz", x=X, y=np.array([{}]))
    np.savez("unnamed.npz", X)
    np.savez("extra.npz", x=X, y=X, z=X)
    np.savez("text.npz", x=X, y=np.array(["a"]))
    status, out, err = jitnet(line)
    assert (status, out) == (2, "")
    assert err.startswith("jitnet: error: ") and err.count("jitnet: error") == 1 and cause in err


def imports_of(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "jitnet", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_the_version_needs_no_onnx():
    out, imported = imports_of("--version")
    assert out.startswith("jitnet ") and "jitnet.cli" in imported and "onnx" not in imported


def test_a_second_process_needs_no_numba(folder, monkeypatch):
    monkeypatch.setenv("JITNET_CACHE_DIR", str(folder / "cache"))
    assert "numba" in imports_of("run", "model.onnx")[1]
    assert "numba" not in imports_of("run", "model.onnx")[1]
