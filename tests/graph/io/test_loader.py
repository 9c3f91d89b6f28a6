"""Reading models: external data, large weights, and all that is refused at load."""

import re
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models import assert_same, graph_model, node_model, normal

import jitnet as jn
from jitnet.graph.io import snapshots

X, W = normal(4), normal(4, seed=1)
ADD = [helper.make_node("Add", ["x", "w"], ["y"])]


def saved_with_external(folder, location, **entries):
    proto = graph_model(ADD, {"x": X}, ["y"])
    weight = proto.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=[4])
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("offset", [0, 3, 2**32 + 64])
def test_external_data_is_found_at_any_offset(tmp_path, offset):
    with (tmp_path / "w.bin").open("wb") as file:  # a sparse file: the gap takes no room
        file.seek(offset)
        file.write(W.tobytes() + b"more")
    model = jn.load(saved_with_external(tmp_path, "w.bin", offset=offset))
    assert_same(model.run({"x": X})["y"], X + W)


@pytest.mark.parametrize("temporary", [".", "absent"])
@pytest.mark.parametrize("change", [b"", bytes(16), None])
def test_external_data_outlives_its_file(tmp_path, monkeypatch, change, temporary):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / temporary))
    W.tofile(data := tmp_path / "w.bin")
    model = jn.load(saved_with_external(tmp_path, "w.bin"), "reference")
    data.unlink() if change is None else data.write_bytes(change)
    assert_same(model.run({"x": X})["y"], X + W)
    model.save(tmp_path / "again.onnx")
    assert_same(jn.load(tmp_path / "again.onnx").constant("w"), W, 0, 0)


@pytest.mark.parametrize("name", ["w.bin", "model.onnx"])
@pytest.mark.parametrize("size", [0, 1000])
@pytest.mark.parametrize("cache_size", ["0", "1G"])
def test_a_change_during_the_load_is_an_error(tmp_path, monkeypatch, name, size, cache_size):
    def meddle(ranges, copies=snapshots.copies):
        if ranges:
            (tmp_path / name).write_bytes(bytes(size))
        return copies(ranges)

    W.tofile(tmp_path / "w.bin")
    monkeypatch.setenv("JITNET_CACHE_DIR", str(tmp_path / "cache"))  # a saved plan skips the parse
    monkeypatch.setenv("JITNET_CACHE_SIZE", cache_size)
    monkeypatch.setattr(snapshots, "copies", meddle)
    with pytest.raises(jn.ModelError, match="changed while they were read"):
        jn.load(saved_with_external(tmp_path, "w.bin"))


def test_data_is_found_beside_the_file_that_a_link_points_to(tmp_path):
    (tmp_path / "current.onnx").symlink_to(saved_with_external(tmp_path / "store", "w.bin"))
    W.tofile(tmp_path / "store" / "w.bin")
    assert_same(jn.load(tmp_path / "current.onnx").constant("w"), W)


def test_external_data_is_mapped(tmp_path):
    W.tofile(tmp_path / "w.bin")
    owner = jn.load(saved_with_external(tmp_path, "w.bin")).constant("w")
    while not isinstance(owner, np.memmap) and owner.base is not None:
        owner = owner.base
    assert isinstance(owner, np.memmap)


def test_a_hugging_face_cache_loads_through_its_links(tmp_path):
    snapshot = tmp_path / "snapshots" / "abc" / "onnx"
    snapshot.mkdir(parents=True)
    saved_with_external(tmp_path / "blobs", "w.bin").rename(tmp_path / "blobs" / "1")
    W.tofile(tmp_path / "blobs" / "2")
    (snapshot / "model.onnx").symlink_to("../../../blobs/1")
    (snapshot / "w.bin").symlink_to("../../../blobs/2")
    assert_same(jn.load(snapshot / "model.onnx").constant("w"), W)


@pytest.mark.parametrize("location", ["../w.bin", "sub/../../w.bin", "link", "{outside}"])
def test_external_data_cannot_leave_the_folder(tmp_path, monkeypatch, location):
    W.tofile(tmp_path / "w.bin")
    path = saved_with_external(tmp_path / "model", location.format(outside=tmp_path / "w.bin"))
    (path.parent / "link").symlink_to(tmp_path / "w.bin")
    monkeypatch.chdir(path.parent)
    with pytest.raises(jn.ModelError, match="leaves the model's folder"):
        jn.load("model.onnx")


def test_missing_or_short_external_data_is_named(tmp_path):
    path = saved_with_external(tmp_path, "w.bin", length=16)
    with pytest.raises(jn.ModelError, match="'w' is missing"):
        jn.load(path)
    W[:2].tofile(tmp_path / "w.bin")
    with pytest.raises(jn.ModelError, match="truncated"):
        jn.load(path)
    with pytest.raises(jn.ModelError, match="load the model by path"):
        jn.load(path.read_bytes())


@pytest.mark.parametrize("temporary", [".", "absent"])
def test_large_weights_outlive_their_file(tmp_path, monkeypatch, temporary):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / temporary))
    weights = {"w": normal(300_001), "v": normal(20_001)}
    onnx.save(graph_model(ADD, {"x": X[:1]}, ["y"], weights), tmp_path / "model.onnx")
    model = jn.load(tmp_path / "model.onnx")
    (tmp_path / "model.onnx").write_bytes(b"")
    for name, weight in weights.items():
        assert_same(model.constant(name), weight, 0, 0)
        assert model.constant(name).ctypes.data % 64 == 0
    assert_same(model.run({"x": X[:1]})["y"], X[:1] + weights["w"])


@pytest.mark.parametrize("temporary", [".", "absent"])
@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "float4_e2m1fn"])
def test_large_sub_byte_weights_are_read_and_saved(tmp_path, monkeypatch, dtype, temporary):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / temporary))
    shapes = {"w": (3, 100_001), "v": (9001,), "typed": (9003,)}
    weights = {k: (3 * normal(*x)).astype(getattr(ml_dtypes, dtype)) for k, x in shapes.items()}
    nodes = [helper.make_node("Cast", [name], [name * 2], to=TensorProto.FLOAT) for name in weights]
    proto = graph_model(nodes, {}, [name * 2 for name in weights], weights, opset=25)
    typed = proto.graph.initializer[-1]
    typed.int32_data.extend(typed.raw_data)
    typed.ClearField("raw_data")
    jn.load(proto, "reference").save(tmp_path / "model.onnx")
    found = jn.load(tmp_path / "model.onnx", "reference").run({})
    for name, weight in weights.items():
        assert_same(found[name * 2], weight.astype("float32"), 0, 0)
    proto.graph.initializer[0].dims[0] = 4
    with pytest.raises(jn.ModelError, match=f"'w' is no {dtype} tensor"):
        jn.load(proto)


SMAPS = Path("/proc/self/smaps")


def mapping_of(array):
    """The inode of the file that `array` is mapped from, and that mapping's resident bytes."""
    entries = re.findall(r"(?ms)^(\w+)-(\w+) \S+ \S+ \S+ (\d+).*?^Rss: +(\d+)", SMAPS.read_text())
    [found] = (x for x in entries if int(x[0], 16) <= array.ctypes.data < int(x[1], 16))
    return int(found[2]), int(found[3]) << 10


@pytest.mark.skipif(not SMAPS.exists(), reason="it reads Linux's account of memory")
def test_unpacked_four_bit_weights_share_a_file_and_leave_memory_once_prepacked():
    codes = np.random.default_rng(0).integers(-8, 8, (2, 1024, 2048), np.int8)
    weights = dict(zip("ab", codes.astype(ml_dtypes.int4), strict=True)) | {"s": normal(32, 2048)}
    nodes, feeds = [], {"x": normal(1, 1024)}
    for q in "ab":
        nodes.append(helper.make_node("DequantizeLinear", [q, "s"], [q * 2], axis=0, block_size=32))
        nodes.append(helper.make_node("MatMul", ["x", q * 2], [q * 3]))
    model = jn.load(graph_model(nodes, feeds, ["aaa", "bbb"], weights))
    expected = np.float64(feeds["x"]) @ (codes * weights["s"].repeat(32, 0))
    np.testing.assert_allclose([*model.run(feeds).values()], expected, atol=2e-3)
    first, second = (mapping_of(model.constant(name)) for name in "ab")
    assert first == second and first[0] and first[1] < codes.nbytes // 2


LARGE = graph_model(ADD, {"x": X}, ["y"], {"w": normal(50_000)}).SerializeToString()
OTHER_FORMATS = {
    "empty": b"",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "HTML": b"\n<!DOCTYPE html>",
    "zip": b"PK\x03\x04" + bytes(100_000),
    "truncated": LARGE[:100_000],
}


@pytest.mark.parametrize("kind", OTHER_FORMATS)
def test_a_file_that_is_no_model_is_told_apart(tmp_path, kind):
    (tmp_path / "model.onnx").write_bytes(OTHER_FORMATS[kind])
    for source in (tmp_path / "model.onnx", OTHER_FORMATS[kind]):
        with pytest.raises(jn.ModelError, match=f"not an ONNX model.*{kind}"):
            jn.load(source)


def test_a_source_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        jn.load(tmp_path / "absent")
    with pytest.raises(jn.ModelError, match="directory"):
        jn.load(tmp_path)
    with pytest.raises(jn.ArgumentError, match="not int"):
        jn.load(3)


def test_all_that_is_unsupported_is_listed_at_once():
    nodes = [
        helper.make_node("Invented", ["x"], ["a"]),
        helper.make_node("Invented", ["a"], ["b"]),
        helper.make_node("Relu", ["b"], ["c"], leak=1.0),
        helper.make_node("Gelu", ["c"], ["d"], approximate="cubic"),
        helper.make_node("Other", ["d"], ["y"], domain="my.domain"),
    ]
    with pytest.raises(jn.UnsupportedError) as caught:
        jn.load(graph_model(nodes, {"x": X}, ["y"]))
    for part in ("Invented", "'a' and 1 more", "'leak'", "'cubic'", "my.domain::Other"):
        assert part in str(caught.value)


def test_an_old_opset_serves_where_its_nodes_have_not_changed():
    proto, feeds = node_model("Not", X > 0, opset=1)
    assert_same(jn.load(proto).run(feeds)["output0"], X <= 0)
    for opset in (6, 1000):
        with pytest.raises(jn.UnsupportedError, match=f"Add at opset {opset}"):
            jn.load(node_model("Add", X, X, opset=opset)[0])


@pytest.mark.parametrize(
    ("domain", "op_type", "opset"),
    [
        ("", "Relu", 30),
        ("", "Mish", 30),
        ("ai.onnx.ml", "Binarizer", 6),
        ("com.microsoft", "Gelu", 2),
    ],
)
def test_a_newer_opset_is_refused(domain, op_type, opset):
    proto, _ = node_model(op_type, X, domain=domain)
    proto.opset_import[0].CopyFrom(helper.make_opsetid(domain, opset))
    with pytest.raises(jn.UnsupportedError, match=f"{op_type} at opset {opset}, newer than"):
        jn.load(proto)


@pytest.mark.parametrize(
    ("edges", "message"),
    [(["ay", "ya"], "cycle"), (["xy", "xy"], "defined twice"), (["qy"], "nothing .* defines 'q'")],
)
def test_a_malformed_graph_is_refused(edges, message):
    nodes = [helper.make_node("Neg", [source], [target]) for source, target in edges]
    with pytest.raises(jn.ModelError, match=message):
        jn.load(graph_model(nodes, {"x": X}, ["y"]))
