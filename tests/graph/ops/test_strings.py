"""Strings and encoded images, against onnxruntime and numpy."""

import io
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from onnx import TensorProto
from onnx_models import node_model, oracle, run_node
from onnx_texts import parsed_with
from PIL import Image

import jitnet as jn
from jitnet.backends.reference import ReferenceBackend

WORDS = np.array([["pear", "Äpfel", ""], ["a b  c", "pear", "x,y,,z"]], object)
TEXTS = arrays(object, array_shapes(min_dims=0, min_side=0), elements=st.text("ab é", max_size=4))
some = settings(max_examples=30, derandomize=True, deadline=None)


class NumbersOnly(ReferenceBackend):
    """A device that, like a GPU, cannot hold Python's objects."""

    def write(self, array):
        assert not array.dtype.hasobject
        return super().write(array)

    def read(self, storage):
        assert not storage.dtype.hasobject
        return storage


@pytest.fixture(scope="module")
def device():
    if "numbers-only" not in jn.devices():
        jn.register_backend("numbers-only", NumbersOnly())
    return "numbers-only"


def assert_equal(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("StringConcat", [WORDS, WORDS[0]], {}),
        ("StringSplit", [WORDS], {"outputs": 2}),
        ("StringSplit", [WORDS], {"outputs": 2, "delimiter": ",", "maxsplit": 2}),
        ("RegexFullMatch", [WORDS], {"pattern": r"\w+(,\w*)*"}),
        ("Equal", [WORDS, WORDS[0]], {}),
        ("Transpose", [WORDS], {}),
        ("Gather", [WORDS, np.int64([2, 0])], {"axis": 1}),
        ("Gather", [WORDS[0], 1], {}),
        ("Concat", [WORDS, WORDS[:1]], {"axis": 0}),
        ("Reshape", [WORDS, [3, -1]], {}),
        ("Slice", [WORDS, [1], [3], [1]], {}),
        ("Split", [WORDS], {"outputs": 2, "num_outputs": 2}),
        ("Where", [np.array([True, False, True]), WORDS, WORDS[::-1].copy()], {}),
        ("Shape", [WORDS], {}),
        ("Unique", [WORDS], {"outputs": 4}),
        ("Cast", [np.float32([0.1, 1e-9, 3, np.nan, -np.inf])], {"to": TensorProto.STRING}),
        ("Cast", [np.int64([-3, 2**62])], {"to": TensorProto.STRING}),
        ("Cast", [np.array(["1e3", "-INF", "nan", ".5"], object)], {"to": TensorProto.FLOAT}),
        ("Cast", [np.array(["-7", "100.5", str(2**62 + 1)], object)], {"to": TensorProto.INT64}),
        ("CastLike", [np.uint8([3]), WORDS], {}),
    ],
)
def test_nodes(op_type, inputs, attributes, device):
    model, feeds = node_model(op_type, *inputs, **attributes)
    results = jn.load(model, device=device).run(feeds).values()
    for actual, expected in zip(results, oracle(model, feeds), strict=True):
        assert_equal(actual, expected)


@some
@given(TEXTS)
def test_any_shape_is_joined_compared_and_split(x):
    def node(*arguments, **settings):
        return run_node(*arguments, device="reference", **settings)

    assert_equal(node("StringConcat", x, x), np.asarray(x + x, object))
    assert_equal(node("Equal", x, np.array("a", object)), np.asarray(x == "a"))
    _, counts = node("StringSplit", x, outputs=2)
    assert counts.shape == x.shape
    assert counts.ravel().tolist() == [len(text.split()) for text in x.flat]


def test_padding_is_the_empty_string():
    assert run_node("Pad", WORDS[0, :1], [1, 0], device="reference").tolist() == ["", "pear"]


def test_stopwords_are_dropped_whatever_their_case():
    settings = {"stopwords": ["äPFEL"], "case_change_action": "UPPER"}
    assert run_node("StringNormalizer", WORDS[:1], **settings).tolist() == [["PEAR", ""]]
    assert run_node("StringNormalizer", WORDS[0, 1:2], **settings).tolist() == [""]


LOOP = """g (string start, int64 n) => (string last, string[] all, string[] fixed) {
    last, all = Loop(n, "", start) <body = b (int64 k, bool c, s) => (d, t, u) {
        d = Identity(c)
        digit = Cast<to = 8>(k)
        t = StringConcat(s, digit)
        u = Gather(names, k)
    }>
    fixed = Identity(names)
}"""


def test_strings_go_through_a_loop_and_belong_to_the_caller(device):
    model = jn.load(parsed_with(LOOP, names=WORDS[0]), device=device)
    for _ in range(2):
        results = model.run({"start": "k", "n": 2})
        assert [x.tolist() for x in results.values()] == ["k01", ["pear", "Äpfel"], list(WORDS[0])]
        results["fixed"][0] = "changed"


def test_a_call_gives_arrays_for_strings_and_tensors_for_numbers():
    model = jn.load(node_model("StringSplit", WORDS[0], outputs=2, dynamic=True)[0])
    model.prepare({"input0": (2,)})
    for words in (["a b"], np.array(["a b"]), np.array([b"a b"])):
        pieces, counts = model(words)
        assert (pieces.tolist(), counts.tolist(), type(counts)) == ([["a", "b"]], [2], jn.Tensor)


def test_new_strings_compile_nothing():
    model = jn.load(node_model("Transpose", WORDS, dynamic=True)[0])
    for words in (WORDS, WORDS.T):
        model(words)
    before = jn.stats().compiles
    assert_equal(model(np.tile(WORDS, (3, 2))), np.tile(WORDS, (3, 2)).T)
    assert jn.stats().compiles == before


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Add", [WORDS, WORDS], {}, "Add node .* does not take strings"),
        ("Equal", [WORDS, np.uint32(1)], {}, "cannot mix strings with numbers"),
        ("Identity", [np.array(["a", 1], object)], {}, "'input0' must hold strings, not int"),
        ("Identity", [np.array([b"\xff"], object)], {}, "not UTF-8"),
        ("StringConcat", [WORDS, WORDS.T], {}, "do not broadcast"),
        ("StringConcat", [WORDS, np.int64(1)], {}, "expected strings, but got int64"),
        ("StringNormalizer", [WORDS], {}, r"\(1, C\), but got \(2, 3\)"),
        ("RegexFullMatch", [WORDS], {"pattern": "[[:alpha:]]"}, "must be spelled out"),
        ("Cast", [WORDS], {"to": TensorProto.FLOAT}, "cannot read a string as float32.*pear"),
    ],
)
def test_mistakes(op_type, inputs, attributes, message):
    with pytest.raises(jn.JitnetError, match=message):
        run_node(op_type, *inputs, **attributes)


def test_a_node_on_the_host_cannot_be_jitted():
    model = jn.load(node_model("Cast", np.int64([1]), to=TensorProto.STRING)[0])
    with pytest.raises(jn.TraceError, match="runs on the host"):
        jn.jit(lambda x: model(x))(np.int64([1]))


def test_images_are_decoded():
    pixels, file = np.arange(24, dtype=np.uint8).reshape(2, 4, 3), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    stream = np.frombuffer(file.getvalue(), np.uint8)
    assert_equal(run_node("ImageDecoder", stream, pixel_format="BGR"), pixels[..., ::-1])
    assert run_node("ImageDecoder", stream[:30]).shape == (0, 0, 3)


def test_without_pillow_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(jn.UnsupportedError, match=r"jitnet\[images\]"):
        run_node("ImageDecoder", np.uint8([0]))
