"""Each failure has the class that onnxruntime raises for it, and jitnet's own as well."""

import importlib
import pickle

import numpy as np
import onnxruntime
import pytest
from devices import normal
from onnx_texts import parsed_with

import jitnet as jn
import jitnet.ort
from jitnet.ort.capi import onnxruntime_pybind11_state as state

REAL = importlib.import_module("onnxruntime.capi.onnxruntime_pybind11_state")
X = normal(2, 3)


def model(body, inputs="float[n, 3] x", opset=21):
    return parsed_with(f"g ({inputs}) => (float[?, ?] y) {{ {body} }}", opset).SerializeToString()


def check_same_class(attempt, own):
    with pytest.raises(Exception) as theirs:
        attempt(onnxruntime)
    is_status = hasattr(REAL, theirs.typename)
    with pytest.raises(getattr(state, theirs.typename) if is_status else theirs.type) as ours:
        attempt(jitnet.ort)
    assert isinstance(ours.value, own)
    if is_status:
        assert str(ours.value).split(" : ")[:3] == str(theirs.value).split(" : ")[:3]
    copy = pickle.loads(pickle.dumps(ours.value))
    assert (type(copy), str(copy)) == (ours.type, str(ours.value))


@pytest.mark.parametrize(
    "source, own",
    [
        ("absent.onnx", FileNotFoundError),
        (".", jn.ModelError),
        (b"not a model", jn.ModelError),
        (b"", jn.ModelError),
        (3, jn.ArgumentError),
        (model("y = Unheard(x)"), jn.UnsupportedError),
        (model("y = local.Unheard(x)"), jn.UnsupportedError),
        (model("y = Relu<slope=1>(x)"), jn.UnsupportedError),
        (model("y = Relu(x, x)"), jn.ModelError),
        (model("y = Relu(x)", opset=99), jn.UnsupportedError),
        (model("y = Pad<paddings=[0, 0, 0, 0]>(x)", opset=1), jn.UnsupportedError),
        (model("y = Relu(undefined)"), jn.ModelError),
        (model("y = Relu(z) z = Relu(y)"), jn.ModelError),
        (model("y = Relu(x) y = Neg(x)"), jn.ModelError),
    ],
    ids=lambda _: "",
)
def test_loading(source, own):
    check_same_class(lambda ort: ort.InferenceSession(source), own)


@pytest.mark.parametrize(
    "names, feeds, own",
    [
        (None, {}, jn.InputError),
        (None, {"x": X, "other": X}, jn.InputError),
        (["other"], {"x": X}, jn.InputError),
        (["inner"], {"x": X}, jn.InputError),
        ("y", {"x": X}, jn.JitnetError),
        (None, {"x": X.astype("float64")}, jn.DTypeError),
        (None, {"x": X.astype("int32")}, jn.DTypeError),
        (None, {"x": X[0]}, jn.ShapeError),
        (None, {"x": X.T}, jn.ShapeError),
    ],
)
def test_arguments(names, feeds, own):
    source = model("inner = Relu(x) y = Neg(inner)")
    check_same_class(lambda ort: ort.InferenceSession(source).run(names, feeds), own)


@pytest.mark.parametrize(
    "op, other, own",
    [
        ("Add", normal(4, 3), jn.ShapeError),
        ("MatMul", X, jn.ShapeError),
        ("Reshape", np.array([5, 1]), jn.ShapeError),
        ("Gather", np.array([5]), jn.BoundsError),
    ],
)
def test_nodes(op, other, own):
    kind = "float[?, ?]" if other.ndim == 2 else "int64[?]"
    source, feeds = model(f"y = {op}(x, z)", f"float[n, 3] x, {kind} z"), {"x": X, "z": other}
    check_same_class(lambda ort: ort.InferenceSession(source).run(None, feeds), own)


def test_terminating():
    def attempt(ort):
        options = ort.RunOptions()
        options.terminate = True
        ort.InferenceSession(model("y = Relu(x)")).run(None, {"x": X}, options)

    check_same_class(attempt, jn.JitnetError)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda ort: ort.SessionOptions().get_session_config_entry("absent"),
        lambda ort: ort.RunOptions().get_run_config_entry("absent"),
        lambda ort: ort.set_default_logger_severity(5),
        lambda ort: ort.OrtValue.ortvalue_from_numpy(np.array(["text"])),
        lambda ort: ort.OrtValue.ortvalue_from_numpy(X).update_inplace(X[0]),
    ],
)
def test_misuse(attempt):
    check_same_class(attempt, jn.JitnetError)


def test_every_exception_class_exists():
    names = [x for x, y in vars(REAL).items() if isinstance(y, type) and issubclass(y, Exception)]
    assert names and all(issubclass(getattr(state, name), jn.JitnetError) for name in names)
