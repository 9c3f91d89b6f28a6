"""Files that are made to do harm, and files as people save them. Random damage is in fuzzing/."""

import json
import pickle

import numpy as np
import onnx
import pytest
from fuzzing.mutations import capped
from graph.io.test_loader import saved_with_external
from graph.io.test_ppljs import X as IMAGE
from graph.io.test_ppljs import described, layer
from onnx import helper
from onnx_models import assert_same, graph_model, node_model, normal
from onnx_texts import parsed_with

import jitnet as jn
from jitnet.cli import main

X = normal(2)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 16\n"


def doubling_functions(levels):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    calls = (f"c = local.f{n}(a)  b = local.f{n}(c)" for n in range(levels))
    functions = (
        f"{header} f{n} (a) => (b) {{ {x} }}" for n, x in enumerate(["b = Neg(a)", *calls])
    )
    main = f"g (float[2] x) => (float[2] y) {{ y = local.f{levels}(x) }}"
    return parsed_with(" ".join([main, *functions])), {"x": X}


def nested_gradients(order):
    settings = {"domain": "ai.onnx.preview.training", "xs": ["x"]}
    nodes = [helper.make_node("Sin", ["x"], ["d0"])]
    for n in range(order):
        nodes.append(helper.make_node("Gradient", ["x"], [f"d{n + 1}"], y=f"d{n}", **settings))
    return graph_model(nodes, {"x": X[:1]}, [f"d{order}"]), {"x": X[:1]}


def vast_sparse_weight():
    model = graph_model([helper.make_node("Neg", ["w"], ["y"])], {}, ["y"])
    parts = onnx.numpy_helper.from_array(X[:1], "w"), onnx.numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2**20, 2**20]))
    return model, {}


def sum_of_a_vast_view():
    text = "g (float[2] x) => (float y) { wide = Expand(x, shape)  y = ReduceSum(wide) }"
    return parsed_with(text, shape=[2**40, 2**40, 2]), {"x": X}


EXCESSES = {
    "expand to over 1,000,000 nodes": doubling_functions(40),
    "nest over 64 deep": doubling_functions(70),
    "nest over 8 deep": nested_gradients(40),
    "can have 64 axes, not 65": node_model("Reshape", X, [2] + [1] * 64),
    "1099511627776, 2.*too large": sum_of_a_vast_view(),
    ", 0.*too large": node_model("ConstantOfShape", [2**62, 2**62, 0]),
    "out of memory.*8.00 TiB": node_model("Range", 0, 2**40, 1),
    "out of memory.*4.00 TiB": vast_sparse_weight(),
    "out of memory.*GiB": node_model("DFT", normal(1, 4, 1), 2**31 - 1),
}


@pytest.mark.parametrize("message", EXCESSES)
def test_a_small_file_that_asks_for_too_much_is_refused(message):
    proto, feeds = EXCESSES[message]
    with capped(memory=True), pytest.raises(jn.JitnetError, match=message):
        jn.load(proto).run(feeds)


def test_what_lies_within_the_limits_runs():
    proto, feeds = node_model("Reshape", X, [2] + [1] * 63)
    assert_same(jn.load(proto).run(feeds)["output0"].ravel(), X)
    assert_same(jn.load(doubling_functions(6)[0], "reference")(X), X)
    assert_same(jn.load(nested_gradients(4)[0], "reference")(X[:1]), np.sin(X[:1]))


def test_a_file_that_is_cut_anywhere_is_called_truncated():
    content = node_model("Add", X, [1.0])[0].SerializeToString()
    for length in range(1, len(content)):
        with pytest.raises(jn.ModelError, match="truncated"):
            jn.load(content[:length])


OTHER_FORMATS = {
    "Git LFS": POINTER,
    "HTML": b"\xef\xbb\xbf<html>",
    "pickle": pickle.dumps({"weight": [1.0]}),
    "safetensors": (60).to_bytes(8, "little") + b'{"weight":{"dtype":"F32"',
    "TensorFlow Lite": b"\x1c\0\0\0TFL3" + bytes(40),
}


@pytest.mark.parametrize("name", ["model.onnx", "model.json"])
@pytest.mark.parametrize("kind", OTHER_FORMATS)
def test_another_format_is_named_under_either_suffix(tmp_path, kind, name):
    (tmp_path / name).write_bytes(OTHER_FORMATS[kind])
    with pytest.raises(jn.ModelError, match=f"it is an? (Python )?{kind}"):
        jn.load(tmp_path / name)


def test_a_pointer_in_the_place_of_weights_is_not_read_as_numbers(tmp_path):
    content, _ = described([layer("PReLU", blobs={"slope": normal(4)})], {"x": IMAGE.shape})
    (tmp_path / "w.json").write_text(json.dumps(content))
    (tmp_path / "w.bin").write_bytes(POINTER)
    for path in tmp_path / "w.json", saved_with_external(tmp_path, "w.bin"):
        with pytest.raises(jn.ModelError, match=r"w\.bin.*Git LFS pointer"):
            jn.load(path)


@pytest.mark.parametrize("path", ["/dev/zero", "a\0b.onnx"])
def test_what_is_no_file_is_not_read(path):
    with capped(memory=True), pytest.raises(jn.ModelError, match="no file"):
        jn.load(path)


@pytest.mark.parametrize("word", [b"\xff\xff\xff", b"\x1b[H"])
def test_a_type_that_is_not_plain_text_is_shown_escaped(word):
    with pytest.raises(jn.ModelError, match="for a type") as caught:
        jn.load(node_model("Neg", X)[0].SerializeToString().replace(b"Neg", word))
    assert str(caught.value).isprintable()


def test_two_inputs_cannot_share_a_name():
    with pytest.raises(jn.ModelError, match="'x' is defined twice"):
        jn.load(parsed_with("g (float x, int64 x) => (float y) { y = Neg(x) }"))


def test_an_attribute_must_have_its_type_but_an_integer_serves_as_a_float():
    with pytest.raises(jn.ModelError, match=r"'alpha' of Elu node .* FLOAT, but it is STRING"):
        jn.load(node_model("Elu", X, alpha="2")[0])
    assert_same(jn.load(node_model("LeakyRelu", X, alpha=1)[0], "reference")(X), X)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (node_model("Tanh", X, X), "takes 1 operand, not 2"),
        (node_model("StringConcat", None, np.array(["a"], object)), "is malformed"),
        (node_model("RegexFullMatch", np.array(["a"], object), pattern="a", outputs=2), "names 2"),
    ],
)
def test_a_node_with_the_wrong_inputs_or_outputs_is_refused(example, message):
    with pytest.raises(jn.JitnetError, match=message):
        jn.load(example[0]).run(example[1])


@pytest.mark.parametrize("arch", [None, "sm_90"])
def test_names_reach_no_source_and_no_key_and_messages_escape_them(arch):
    x, indices, node, y = (f'{n}"); EVIL(\n\x1b[2J../' for n in range(4))
    feeds = {x: X, indices: np.int64([0])}
    nodes = [helper.make_node("Gather", [x, indices], [y], name=node)]
    model = jn.load(graph_model(nodes, feeds, [y], dynamic=True))
    [kernel] = jn.explain(model, feeds, arch=arch)
    assert "EVIL" not in kernel.source + kernel.key
    for wrong in ({indices: np.int64([2])}, {x: X[None]}, {"other": X}):
        with pytest.raises(jn.JitnetError, match="EVIL") as caught:
            model.run(feeds | wrong)
        assert str(caught.value).isprintable()


def test_saved_inputs_load_in_either_byte_order_and_never_through_pickle(tmp_path, capsys):
    model, given, result = (str(tmp_path / f"à b.{end}") for end in ("onnx", "npz", "out.npz"))
    onnx.save(node_model("Neg", X)[0], model)
    line = ["run", model, "--inputs", given, "--output", result, "--device", "reference"]
    for order in "<>":
        np.savez(given, input0=X.astype(f"{order}f4"))
        assert main(line) == 0
        assert_same(np.load(result)["output0"], -X)
    np.savez(given, input0=X.astype(object))
    assert main(line) == 2
    assert "allow_pickle=False" in capsys.readouterr().err


def test_paths_may_hold_spaces_and_accents(tmp_path):
    path = saved_with_external(folder := tmp_path / "mes modèles 模型", "poids é.bin")
    normal(4).tofile(folder / "poids é.bin")
    jn.load(path.rename(folder / "réseau 1.ONNX")).save(folder / "copie é.onnx")
    assert_same(jn.load(folder / "copie é.onnx").constant("w"), normal(4))
    content, weights = described([layer("pRELU", blobs={"slope": [0] * 4})], {"x": IMAGE.shape})
    (folder / "liste é.JSON").write_text(json.dumps(content, indent=1), "utf-8-sig", newline="\r\n")
    (folder / "liste é.bin").write_bytes(weights)
    assert_same(jn.load(folder / "liste é.JSON", "reference")(IMAGE), np.maximum(IMAGE, 0))
