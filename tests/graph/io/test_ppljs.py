"""Layer lists against numpy versions of Caffe's layers, and the files that must be refused."""

import json

import numpy as np
import onnx
import pytest
from devices import on_each_device
from numpy.lib.stride_tricks import sliding_window_view
from onnx_models import normal, oracle

import jitnet as jn
from jitnet.graph.io.ppljs.layers import LAYERS

X, OTHER = normal(2, 4, 6, 8), normal(2, 4, 6, 8, seed=1)
W, B, POSITIVE = normal(6, 4, 3, 3), normal(6), abs(normal(4)) + 0.5
GROUPED, DENSE, SHIFT = normal(6, 2, 2, 3), normal(6, 192), normal(4)


def layer(kind, inputs="x", outputs="y", blobs=None, **attributes):
    return kind, inputs.split(), outputs.split(), blobs or {}, attributes


def described(layers, shapes, units=(1, 1)):
    """The JSON and the weights. A float counts as `units` in an offset and in a size."""

    def port(name):
        return {
            "name": name,
            "tensorInfo": {"name": name, "shape": shapes.get(name), "precision": 0},
        }

    ops, weights = [], b""
    for number, (kind, inputs, outputs, blobs, attributes) in enumerate(layers):
        data = {k: {"size": np.size(v) * units[1], "precision": "FP32"} for k, v in blobs.items()}
        ops.append(
            {
                "props": {"type": kind, "name": f"layer{number}"},
                "attrs": attributes,
                "inputs": list(map(port, inputs)),
                "outputs": list(map(port, outputs)),
                "hostDataOffset": len(weights) // 4 * units[0],
                "data": data,
            }
        )
        weights += b"".join(np.asarray(blob, "<f4").tobytes() for blob in blobs.values())
    return {"ops": ops}, weights


@pytest.fixture
def written(tmp_path):
    def write(*layers, units=(1, 1), **shapes):
        content, weights = described(layers, {"x": X.shape, "other": X.shape} | shapes, units)
        (tmp_path / "model.json").write_text(json.dumps(content, indent=1))
        (tmp_path / "model.bin").write_bytes(weights)
        return tmp_path / "model.json"

    return write


def conv(x, w, bias=0, stride=(1, 1), dilation=(1, 1), pads=(0, 0, 0, 0)):
    x = np.pad(x, [(0, 0), (0, 0), pads[::2], pads[1::2]])
    reach = [(taps - 1) * gap + 1 for taps, gap in zip(w.shape[2:], dilation, strict=True)]
    windows = sliding_window_view(x, reach, (2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    groups = x.shape[1] // w.shape[1]
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,fcij->nfhw", *p) for p in pairs], 1) + channel(bias)


def channel(vector):
    return np.reshape(vector, (-1, 1, 1))


def pooled(reduce, fill, rows, columns, pad=0):
    """Windows of 3 at a stride of 2. Padding counts in a mean, and an overhang does not."""
    x = np.pad(X, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    cells = [
        [reduce(x[..., 2 * i : 2 * i + 3, 2 * j : 2 * j + 3], (2, 3)) for j in range(columns)]
        for i in range(rows)
    ]
    return np.transpose(cells, (2, 3, 0, 1))


def bilinear(x, height, width, corners=True):
    for axis, new in ((2, height), (3, width)):
        old = np.arange(x.shape[axis])
        centres = (np.arange(new) + 0.5) * len(old) / new - 0.5
        coordinates = np.linspace(0, old[-1], new) if corners else centres
        x = np.apply_along_axis(lambda line: np.interp(coordinates, old, line), axis, x)  # noqa: B023
    return x


def normalized(mean, variance, eps=1e-5):
    return (X - channel(mean)) / np.sqrt(channel(variance) + eps)


CASES = [
    (layer("Convolution", blobs={"w": W, "b": B}, kernel_shape=3), conv(X, W, B)),
    (
        layer("Convolution", blobs={"w": W, "bias": B}, kernel_shape=[3], reluFuseType=1, pads=1),
        np.maximum(conv(X, W, B, pads=(1, 1, 1, 1)), 0),
    ),
    (
        layer(
            "Convolution", blobs={"w": GROUPED}, kernel_shape=[2, 3], group=2, bias_term=False,
            strides=[2, 1], dilations=[1, 2], pads=[0, 1, 2, 3], reluFuseType="ReLU6",
        ),
        np.clip(conv(X, GROUPED, 0, (2, 1), (1, 2), (0, 1, 2, 3)), 0, 6),
    ),
    (layer("Pooling", window=3, stride=2), pooled(np.max, 0, 3, 4)),
    (layer("Pooling", window=[3, 3], stride=2, ceil_mode=0), pooled(np.max, 0, 2, 3)),
    (layer("Pooling", window=3, stride=2, pads=1, pooling_mode=1), pooled(np.mean, 0, 4, 5, 1)),
    (layer("Pooling", window=3, stride=2, pads=[1, 1]), pooled(np.max, -np.inf, 4, 5, 1)),
    (layer("Pooling", global_pooling=True, pooling_mode="AVE"), X.mean((2, 3), keepdims=True)),
    (layer("Fc", blobs={"w": DENSE, "b": B}, num_output=6), X.reshape(2, -1) @ DENSE.T + B),
    (
        layer("Fc", blobs={"w": DENSE[:, :48], "b": B}, num_output=6, axis=-2, bias_term=True),
        X.reshape(2, 4, -1) @ DENSE[:, :48].T + B,
    ),
    (layer("Batchnorm", blobs={"m": SHIFT, "v": POSITIVE}, eps=1), normalized(SHIFT, POSITIVE, 1)),
    (
        layer("Batchnorm", blobs={"m": SHIFT, "v": POSITIVE, "count": [4]}, use_global=True),
        normalized(SHIFT / 4, POSITIVE / 4),
    ),
    (layer("Batchnorm", use_global=False), normalized(X.mean((0, 2, 3)), X.var((0, 2, 3)))),
    (
        layer("Scale", blobs={"s": POSITIVE, "b": SHIFT}, bias=True),
        X * channel(POSITIVE) + channel(SHIFT),
    ),
    (layer("Scale", blobs={"s": OTHER[0, 0]}, axis=2, num_axis=-1), X * OTHER[0, 0]),
    (layer("Scale", blobs={"s": [3]}, num_axis=0), X * 3),
    (layer("Scale", "x other", axis=0), X * OTHER),
    (layer("Elewise", "x other"), X + OTHER),
    (layer("Elewise", "x other", mode="SUM", coeff=[2, -0.5]), 2 * X - OTHER / 2),
    (layer("Elewise", "x other x", mode=0), X * OTHER * X),
    (layer("Elewise", "x other", mode=2, coeff=[]), np.maximum(X, OTHER)),
    (layer("Softmax"), np.exp(X) / np.exp(X).sum(1, keepdims=True)),
    (layer("Softmax", axis=2), np.exp(X) / np.exp(X).sum(2, keepdims=True)),
    (layer("PReLU", blobs={"s": SHIFT}), np.where(X > 0, X, X * channel(SHIFT))),
    (layer("PReLU", blobs={"s": [0.25]}, channel_shared=True), np.where(X > 0, X, X / 4)),
    (layer("Clip", min=-0.5, max=1), np.clip(X, -0.5, 1)),
    (layer("Clip", min=0), np.maximum(X, 0)),
    (layer("Log", shift=9), np.log(X + 9)),
    (layer("Log", base=10, scale=2, shift=20), np.log10(2 * X + 20)),
    (layer("Concat", "x other"), np.concatenate([X, OTHER], 1)),
    (layer("Concat", "x other", axis=-1), np.concatenate([X, OTHER], 3)),
    (layer("Concat", "x other", axis=1, concat_dim=0), np.concatenate([X, OTHER], 0)),
    (layer("Slice", outputs="a b"), np.split(X, 2, 1)),
    (layer("Slice", outputs="a b c", axis=3, slice_point=[1, 5]), np.split(X, [1, 5], 3)),
    (layer("Tile", axis=2, tiles=3), np.tile(X, (1, 1, 3, 1))),
    (layer("ChannelShuffle", group=2), X[:, [0, 2, 1, 3]]),
    (
        layer("SubpixelUp", upsample=2),
        X.reshape(2, 1, 2, 2, 6, 8).transpose(0, 1, 4, 2, 5, 3).reshape(2, 1, 12, 16),
    ),
    (
        layer("SubpixelDown", downsample=2),
        X.reshape(2, 4, 3, 2, 4, 2).transpose(0, 1, 3, 5, 2, 4).reshape(2, 16, 3, 4),
    ),
    (layer("ReflectionPad", pad_h=1, pad_w=3), np.pad(X, [[0], [0], [1], [3]], "reflect")),
    (layer("Interp", zoom_factor=2), bilinear(X, 11, 15)),
    (layer("Interp", shrink_factor=2, pad_beg=-1, pad_end=-2), bilinear(X[..., 1:-2, 1:-2], 2, 3)),
    (layer("Interp", interp_height=9, interp_width=5, align_corners=0), bilinear(X, 9, 5, False)),
    (
        layer("Interp", interp_height=12, interp_width=16, mode="nearest", align_corners=False),
        X.repeat(2, 2).repeat(2, 3),
    ),
]  # fmt: skip


def test_every_layer_and_attribute_has_a_case():
    for kind, function in LAYERS.items():
        used = {name for entry, _ in [*CASES, (NET[1], 0)] if entry[0] == kind for name in entry[4]}
        code = function.__code__
        assert used == set(code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount])


@pytest.mark.parametrize(("entry", "expected"), CASES, ids=[entry[0] for entry, _ in CASES])
def test_a_layer_computes_what_caffes_does_and_saves_as_onnx(entry, expected, written, tmp_path):
    model = jn.load(written(entry), device="reference")
    feeds = {info.name: {"x": X, "other": OTHER}[info.name] for info in model.inputs}
    expected = expected if isinstance(expected, list) else [expected]
    assert [info.shape for info in model.outputs] == [array.shape for array in expected]
    model.save(tmp_path / "saved.onnx")
    onnx.checker.check_model(saved := onnx.load(tmp_path / "saved.onnx"), full_check=True)
    for results in (model.run(feeds).values(), oracle(saved, feeds)):
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, 1e-4, 2e-5)


HEAD, STATISTICS = normal(3, 6) / 3, {"mean": B, "variance": B**2 + 30}
NET = [
    layer("Convolution", "x", "h", {"w": W}, kernel_shape=3),
    layer("Batchnorm", "h", "h", STATISTICS, moving_average_fraction=0.5),
    layer("Scale", "h", "h", {"s": np.ones(6), "b": np.zeros(6)}),
    layer("Pooling", "h", "pooled", global_pooling=True),
    layer("Fc", "pooled", "y", {"w": HEAD, "b": B[:3]}, num_output=3),
]
FEATURES = (conv(X, W) - channel(B)) / np.sqrt(channel(B**2 + 30) + 1e-5)
LOGITS = FEATURES.max((2, 3)) @ HEAD.T + B[:3]


def check(path, device="reference"):
    np.testing.assert_allclose(jn.load(path, device)(X), LOGITS, 1e-4, 1e-5)


@on_each_device
def test_layers_may_work_in_place(device, written):
    check(written(*NET), device)
    last = jn.load(written(*NET), "reference").run({"x": X}, ["h"])["h"]
    np.testing.assert_allclose(last, FEATURES, 1e-4, 1e-5)


def test_layers_may_come_in_any_order(written):
    check(written(NET[4], *NET[:4]))


def test_the_order_of_keys_and_the_spelling_of_numbers_do_not_matter(written):
    path = written(*NET)
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float), sort_keys=True))
    check(path)


def test_an_input_that_is_changed_in_place_keeps_its_name(written):
    model = jn.load(written(layer("Clip", "x", "x", min=0)), "reference")
    np.testing.assert_array_equal(model.run({"x": X})["x#1"], np.maximum(X, 0))


@pytest.mark.parametrize("units", [(4, 1), (4, 4)])
def test_offsets_and_sizes_may_count_bytes(units, written):
    check(written(*NET, units=units))


def test_a_size_may_be_open_and_a_result_may_have_trailing_ones(written):
    model = jn.load(written(*NET, x=[-1, 4, 6, 8], y=[-1, 3, 1, 1]), "reference")
    np.testing.assert_allclose(model(X[:1]), LOGITS[:1, :, None, None], 1e-4, 1e-5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_loads_as_windows_saves_it(encoding, tmp_path):
    layers = [(kind.swapcase(), *rest) for kind, *rest in NET]
    content, weights = described(layers, {"x": X.shape})
    for entry in content["ops"]:
        entry["props"]["name"] += " é"
        entry["data"] = [{"name": name, **blob} for name, blob in entry["data"].items()]
    (folder := tmp_path / "mes modèles").mkdir()
    text = json.dumps(content, indent=1, ensure_ascii=False)
    (folder / "réseau v1.2.JSON").write_text(text, encoding, newline="\r\n")
    (folder / "poids.DAT").write_bytes(weights)
    check(str(folder / "réseau v1.2.JSON"))


def test_it_trains_and_saves(written, tmp_path):
    model, labels = jn.load(written(*NET), "reference", mode="train").train(), np.array([2, 0])
    names = "layer0.weight layer2.scale layer2.bias layer4.weight layer4.bias"
    assert [name for name, _ in model.named_parameters()] == names.split()
    optimizer, losses = jn.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = jn.nn.cross_entropy(model(X), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if len(losses) == 1:
            moved = (B + conv(X, W).mean((0, 2, 3))) / 2
            np.testing.assert_allclose(model.constant("layer1.mean"), moved, 1e-4, 1e-5)
    assert losses[-1] < losses[0] / 2
    model.save(tmp_path / "tuned.onnx")
    [saved] = oracle(onnx.load(tmp_path / "tuned.onnx"), {"x": X})
    np.testing.assert_allclose(saved, model.run({"x": X})["y"], 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("layers", "shapes", "message"),
    [
        ([layer("Lstm")], {}, r"\['Lstm'\] are none of Convolution"),
        ([layer("Clip", "typo")], {}, r"no layer makes \['typo'\]"),
        ([layer("Clip", "a", "b"), layer("Clip", "b", "a")], {}, "cycle"),
        ([layer("Clip"), layer("Log")], {}, "'y' is defined twice"),
        ([layer("Clip", "")], {}, "at least one input"),
        ([layer("Clip", "x other")], {}, "2 inputs"),
        ([layer("Clip", "x", "y z")], {}, "makes 1 outputs, but names 2"),
        (
            [layer("Clip", minimum=0)],
            {},
            r"Clip layer 'layer0'.*\['minimum'\] are none of min, max",
        ),
        ([layer("Clip", min="low")], {}, "min takes a number, not 'low'"),
        ([layer("Clip", blobs={"w": B})], {}, "no use for the blobs"),
        ([layer("Clip")], {"y": [2, 4, 6, 9]}, r"declared as \(2, 4, 6, 9\)"),
        ([layer("Clip")], {"x": [2, "4"]}, "a shape of integers"),
        ([layer("Convolution", blobs={"w": W})], {}, "'kernel_shape'"),
        ([layer("Convolution", kernel_shape=3)], {}, "no blob for the weight"),
        ([layer("Convolution", blobs={"w": B}, kernel_shape=3)], {}, "6 numbers.*multiple of 36"),
        ([layer("Convolution", blobs={"w": W, "b": SHIFT}, kernel_shape=3)], {}, "bias needs 6"),
        ([layer("Convolution", blobs={"w": W}, kernel_shape=3, group=3)], {}, "4 channels"),
        ([layer("Convolution", blobs={"w": W}, kernel_shape=3, strides=0)], {}, "positive"),
        ([layer("Convolution", blobs={"w": W}, kernel_shape=3)], {"x": [1, 4, 2, 2]}, "would have"),
        ([layer("Fc", blobs={"w": DENSE}, num_output=6)], {"x": [2, 4, -1, 8]}, "leaves open"),
        ([layer("Pooling")], {}, "window wider than its pads"),
        ([layer("Pooling", window=2, pooling_mode=2)], {}, "0 or 'max', 1 or 'ave', not 2"),
        ([layer("Elewise", "x other")], {"other": [2, 3, 6, 8]}, "does not fit the shapes"),
        ([layer("Elewise", "x other", coeff=[1])], {}, "as many numbers"),
        ([layer("Softmax", axis=4)], {}, "axis 4 is out of range"),
        ([layer("Slice", "x", "a b", slice_point=4)], {}, "must rise within the 4"),
        ([layer("SubpixelDown", downsample=4)], {}, "6 pixels do not divide by 4"),
        ([layer("ReflectionPad", pad_h=6)], {}, "cannot be mirrored"),
        ([layer("Interp", pad_beg=1)], {}, "can only crop"),
        ([layer("Log", base=1)], {}, "base must be"),
    ],
)
def test_a_bad_layer_is_named(layers, shapes, message, written):
    with pytest.raises(jn.ModelError, match=message):
        jn.load(written(*layers, **shapes))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('{"ops": [', "not valid JSON.*line 1"),
        ("[]", "must be a JSON object"),
        ('{"graph": {}}', "has no 'ops'"),
        ('{"ops": []}', "no layers"),
        ('{"ops": [{"props": {"type": 3}}]}', r"'type' of ops\[0\].props must be a string"),
    ],
)
def test_a_bad_list_is_named(text, message, tmp_path):
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(jn.ModelError, match=message):
        jn.load(tmp_path / "model.json")


def test_bad_weights_are_named(written):
    path = written(*NET)
    weights = path.with_suffix(".bin")
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(jn.ModelError, match=r"end at byte 1044, but .* has 1040 bytes"):
        jn.load(path)
    path.with_suffix(".dat").touch()
    with pytest.raises(jn.ModelError, match=r"could be model\.bin or model\.dat"):
        jn.load(path)
    with pytest.raises(FileNotFoundError, match=r"weights of copy\.json are missing"):
        (copy := path.with_stem("copy")).write_text(path.read_text())
        jn.load(copy)
    path.write_text(path.read_text().replace("FP32", "FP16"))
    with pytest.raises(jn.UnsupportedError, match="must be float32, not 'FP16'"):
        jn.load(path)
    with pytest.raises(jn.ModelError, match="loaded by its path"):
        jn.load(path.read_bytes())
