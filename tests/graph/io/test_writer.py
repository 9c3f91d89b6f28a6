"""Saving and exporting leave every other model intact, and never a mixture of old and new."""

import contextlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from graph.io.test_ppljs import described, layer
from onnx import helper, numpy_helper
from onnx_models import graph_model, normal

import jitnet as jn

X, W = normal(1, 32), normal(32, 32)


def stored(path="model.onnx", location="model.onnx.data"):
    proto = graph_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, ["y"], {"w": W})
    onnx.save(proto, path, save_as_external_data=True, location=location)
    return proto


def scaled(path, scale):
    model = jn.load(path, "reference", mode="train")
    model.parameters()[0].assign(scale * W)
    return model


def holds(path, scale):
    return np.array_equal(jn.load(path).constant("w"), scale * W)


def contents():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jitnet.graph.io.external_data._LARGEST_FILE", 1000)


@pytest.fixture(params=["save", "export"])
def write(request):
    def export(net, path):
        jn.export(net, path, X, dynamic_axes={})

    return jn.Model.save if request.param == "save" else export


@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
@pytest.mark.parametrize("name", ["original.onnx", "model.onnx.bak"])
def test_a_renamed_or_copied_model_keeps_its_data(write, keep, name):
    stored("first.onnx", "first.data")
    write(scaled("first.onnx", 1), "model.onnx")
    keep("model.onnx", name)
    for scale in (2, 3, 4):
        write(scaled("first.onnx", scale), "model.onnx")
        assert holds("model.onnx", scale) and holds(name, 1)
        assert len(os.listdir()) == 6


def test_a_file_that_only_has_the_name_of_data_is_spared(write):
    stored("first.onnx", "first.data")
    for name in ("model.onnx.data", "model.onnx.0123456789abcdef.data"):
        Path(name).write_text("notes")
    before = contents()
    for scale in (2, 3):
        write(scaled("first.onnx", scale), "model.onnx")
    assert before.items() <= contents().items() and holds("model.onnx", 3)


def test_data_is_not_written_through_a_link():
    stored("other.onnx", "other.data")
    stored()
    os.remove("model.onnx.data")
    os.symlink("other.data", "model.onnx.data")
    scaled("model.onnx", 2).save("model.onnx")
    assert holds("model.onnx", 2) and holds("other.onnx", 1)


def test_a_source_in_the_folder_above_keeps_its_data():
    os.mkdir("sub")
    proto = stored("sub/model.onnx")
    proto.graph.initializer[0].external_data[0].value = "sub/model.onnx.data"
    Path("top.onnx").write_bytes(proto.SerializeToString())
    scaled("top.onnx", 2).save("sub/model.onnx")
    assert holds("sub/model.onnx", 2) and holds("top.onnx", 1)


@pytest.mark.parametrize("beside_link", ["nothing", "link", "copy"])
def test_a_model_is_written_through_a_link_with_its_data(write, beside_link):
    os.mkdir("store")
    stored("store/model.onnx")
    os.symlink("store/model.onnx", "model.onnx")
    if make := {"link": os.symlink, "copy": shutil.copy}.get(beside_link):
        make("store/model.onnx.data", "model.onnx.data")
    write(scaled("model.onnx", 2), "model.onnx")
    assert os.path.islink("model.onnx") and holds("model.onnx", 2) and holds("store/model.onnx", 2)
    assert onnx.load("store/model.onnx").graph.initializer[0].raw_data == (2 * W).tobytes()


def test_other_revisions_in_a_hugging_face_cache_stay_as_they_are(write):
    os.mkdir("blobs")
    stored("blobs/1")
    os.rename("blobs/model.onnx.data", "blobs/2")
    for revision in "ab":
        os.makedirs(f"snapshots/{revision}")
        os.symlink("../../blobs/1", f"snapshots/{revision}/model.onnx")
        os.symlink("../../blobs/2", f"snapshots/{revision}/model.onnx.data")
    write(scaled("snapshots/a/model.onnx", 2), "snapshots/a/model.onnx")
    assert holds("snapshots/a/model.onnx", 2) and holds("snapshots/b/model.onnx", 1)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_the_model_is_old_or_new_at_every_step(write, monkeypatch, error):
    """A look after each step shows what a killed process would leave. Then that step fails."""
    stored()
    model, steps = scaled("model.onnx", 2), []

    def watched(function):
        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            steps.append(function)
            assert holds("model.onnx", 1) or holds("model.onnx", 2)
            if len(steps) == failing:
                raise error
            return result

        return call

    for failing in range(1, 13):  # noqa: B007
        for file in os.listdir():
            os.remove(file)
        stored()
        steps.clear()
        with monkeypatch.context() as patch, contextlib.suppress(error):
            for name in ("replace", "link", "unlink", "fsync"):
                patch.setattr(os, name, watched(getattr(os, name)))
            write(model, "model.onnx")
        assert holds("model.onnx", 2) or (holds("model.onnx", 1) and len(os.listdir()) == 2)
    assert len(steps) < failing


def test_saving_needs_no_hard_links_and_keeps_permissions(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    stored()
    os.chmod("model.onnx.data", 0o640)
    for scale in (2, 3, 4):
        scaled("model.onnx", scale).save("model.onnx")
        [data] = Path().glob("*.data")
        assert holds("model.onnx", scale) and data.stat().st_mode & 0o777 == 0o640


def test_several_writers_leave_one_whole_model():
    stored()
    models = [scaled("model.onnx", scale) for scale in (2, 3, 4)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda model: model.save("model.onnx"), models * 5))
    assert sorted(os.listdir()) == ["model.onnx", "model.onnx.data"]
    assert any(holds("model.onnx", scale) for scale in (2, 3, 4))


@pytest.mark.parametrize("name", ["model.onnx.data", "link", "m.json", "m.bin", "NEW.JSON"])
def test_a_part_of_a_source_is_not_replaced(write, name):
    stored()
    os.symlink("model.onnx.data", "link")
    content, weights = described([layer("Fc", blobs={"weight": W}, num_output=32)], {"x": X.shape})
    Path("m.json").write_text(json.dumps(content))
    Path("m.bin").write_bytes(weights)
    model, before = jn.load("m.json" if name.startswith("m.") else "model.onnx"), contents()
    with pytest.raises(jn.ArgumentError, match="cannot write"):
        write(model, name)
    assert contents() == before


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_a_checkpoint_does_not_replace_the_model(name):
    stored()
    with pytest.raises(jn.ArgumentError, match="cannot write"):
        jn.save_checkpoint(name, jn.nn.Sequential(scaled("model.onnx", 2)))
    assert holds("model.onnx", 1)


def test_the_external_data_of_a_sparse_tensor_is_saved():
    proto, values = stored(), numpy_helper.from_array(W.ravel(), "w")
    onnx.external_data_helper.set_external_data(values, "model.onnx.data")
    values.ClearField("raw_data")
    positions = numpy_helper.from_array(np.arange(W.size))
    proto.graph.initializer.pop()
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, positions, W.shape))
    Path("model.onnx").write_bytes(proto.SerializeToString())
    os.mkdir("elsewhere")
    jn.load("model.onnx").save("elsewhere/model.onnx")
    assert holds("elsewhere/model.onnx", 1)


def test_a_layer_list_does_not_take_another_models_weights():
    content, weights = described([layer("Fc", blobs={"weight": W}, num_output=32)], {"x": X.shape})
    stored()
    for name in ("a.json", "B.JSON"):
        Path(name).write_text(json.dumps(content))
    Path("B.bin").write_bytes(weights)
    with pytest.raises(jn.ModelError, match="are missing"):
        jn.load("a.json")
