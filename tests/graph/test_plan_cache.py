"""The plan cache: a second load neither parses nor traces, and no entry can give a wrong result."""

import copy
import errno
import itertools
import json
import os
import tempfile
import threading
import warnings

import decoders
import numpy as np
import onnx
import pytest
from devices import counted, gpu, in_new_process, normal
from onnx.helper import make_node
from onnx_models import graph_model
from onnx_texts import parsed_with

import jitnet as jn
from jitnet import cli
from jitnet.backends.cpu.targets import ARCHITECTURES, host
from jitnet.graph import loading
from jitnet.graph.execution.tracer import MOST_COND_NODES
from jitnet.graph.io import model_files
from jitnet.runtime import disk_cache, fingerprints

X, W = normal(3, 16), np.arange(16 * 32, dtype=np.float32).reshape(16, 32) / 512
KINDS = ("model", "index", "plan", "weights")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JITNET_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def dense(path, w=W, **saving):
    nodes = [make_node("MatMul", ["x", "w"], ["h"]), make_node("Relu", ["h"], ["y"])]
    model = graph_model(nodes, {"x": X}, ["y"], {"w": w})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, path, **saving)
    return path


@pytest.fixture
def path(tmp_path, folder):
    return dense(tmp_path / "dense.onnx")


def traces(model, x=X, w=W):
    """Checks a run of `dense`, and returns how often that traced."""
    with counted() as cost:
        y = (model if hasattr(model, "run") else jn.load(model)).run({"x": x})["y"]
    np.testing.assert_allclose(y, np.maximum(x.astype(float) @ w, 0), rtol=1e-5, atol=1e-5)
    return cost.traces


def is_deferred(model):
    return type(model) is loading.DeferredModel


def test_a_second_load_runs_the_saved_plan(path):
    assert traces(path) == 1
    for source in (path, str(path), path.read_bytes()):
        assert traces(model := jn.load(source)) == 0
        assert traces(model, -X) == 0 and is_deferred(model)
        assert model.inputs == jn.load(onnx.load(path)).inputs


def test_sizes_specialize_alike_with_a_cold_and_a_warm_cache(path):
    batches = [normal(n, 16) for n in (3, 5, 3, 9)]
    cold, warm = jn.load(path), None
    assert [traces(cold, x) for x in batches] == [1, 1, 0, 0]
    assert [traces(warm := warm or jn.load(path), x) for x in batches] == [0] * 4
    assert all(np.array_equal(*(m.run({"x": x})["y"] for m in (cold, warm))) for x in batches)


def test_a_gpu_runs_its_own_saved_plans(path):
    batches = [X, normal(5, 16), normal(9, 16)]
    traces(path)
    for expected in ([1, 1, 0], [0, 0, 0]):
        model = jn.load(path, gpu(80))
        assert [traces(model, x) for x in batches] == expected


def test_each_option_has_its_own_entry(path):
    traces(path)
    for options in ({"size_hint": 7}, {"mode": "train"}, {"device": "reference"}):
        assert traces(jn.load(path, **options)) == 1
    assert not is_deferred(jn.load(path, precision=16))
    doubling = {"::Relu": jn.op(lambda x: x * 2)}
    np.testing.assert_allclose(
        jn.load(path, ops=doubling).run({"x": X})["y"], X @ W * 2, 1e-4, 1e-5
    )


def test_other_code_has_other_entries(path, monkeypatch):
    traces(path)
    monkeypatch.setattr(fingerprints, "source", lambda: b"another version")
    assert traces(path) == 1


@pytest.mark.parametrize("is_external", [False, True])
def test_a_weight_that_changes_in_place_with_its_time_kept_is_seen(tmp_path, folder, is_external):
    saving = {"save_as_external_data": True, "location": "w.data"} if is_external else {}
    path = dense(tmp_path / "dense.onnx", **saving)
    assert [traces(path), traces(path)] == [1, 0]
    earlier, file, changed = jn.load(path), tmp_path / "w.data" if is_external else path, W.copy()
    changed[5, 7], status = 100, file.stat()
    with file.open("r+b") as opened:
        opened.seek(file.read_bytes().index(W.tobytes()))
        opened.write(changed.tobytes())
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert traces(path, w=changed) == 1
    file.unlink()
    assert traces(earlier, normal(4, 16)) == 1  # it is parsed only now, from its own copy
    with pytest.raises(jn.ModelError):
        jn.load(path)


def test_a_model_that_is_replaced_during_a_warm_load_is_an_error(tmp_path, folder, monkeypatch):
    def meddle(*given, locate=model_files.locate):
        path.write_bytes(b"")
        return locate(*given)

    path = dense(tmp_path / "dense.onnx", save_as_external_data=True, location="w.data")
    assert [traces(path), traces(path)] == [1, 0]
    monkeypatch.setattr(model_files, "locate", meddle)
    with pytest.raises(jn.ModelError, match="changed while they were read"):
        jn.load(path)


def test_a_large_file_is_hashed_to_its_last_byte(tmp_path, folder):
    def saved(last):
        table = np.zeros(5 << 19, np.float32)
        table[-1] = last
        nodes = [make_node("Gather", ["table", "at"], ["y"])]
        onnx.save(graph_model(nodes, {"at": at}, ["y"], {"table": table}), tmp_path / "m.onnx")
        return jn.load(tmp_path / "m.onnx")

    at = np.array([-1])
    assert [saved(n).run({"at": at})["y"].item() for n in (1, 2, 1)] == [1, 2, 1]
    assert saved(2).constant("table")[-1] == 2
    with pytest.raises(jn.BoundsError, match="in gather"):
        saved(2).run({"at": np.array([1 << 30])})


DAMAGE = {
    "flipped": lambda content: content[:99] + bytes([content[99] ^ 4]) + content[100:],
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("damage", [*DAMAGE, "removed"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(path, folder, kind, damage):
    traces(path)
    [entry] = folder.glob(f"*.{kind}")
    content = entry.read_bytes()
    entry.unlink()
    if damage in DAMAGE:
        entry.touch(0o600)
        entry.write_bytes(DAMAGE[damage](content))
    assert traces(path) == (kind != "model")
    assert traces(model := jn.load(path)) == 0 and is_deferred(model)


@pytest.mark.parametrize("kind", KINDS)
def test_swapped_entries_are_misses(path, folder, kind):
    other = dense(path.with_name("other.onnx"), -W)
    traces(path), traces(other, w=-W)
    first, second = folder.glob(f"*.{kind}")
    first.rename(spare := folder / "spare"), second.rename(first), spare.rename(second)
    assert traces(path) == traces(other, w=-W) == (kind != "model")


def test_racing_loads_and_removals_give_right_results(path):
    other, errors = dense(path.with_name("other.onnx"), -W), []

    def work(number):
        try:
            for turn in range(4):
                traces(*((path, X, W), (other, X, -W))[(number + turn) % 2])
                if number == 0:
                    disk_cache.trim(3000)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert not errors


@pytest.mark.parametrize("room", range(4))
def test_a_full_disk_only_loses_entries(path, folder, monkeypatch, room):
    usual, turns = tempfile.mkstemp, iter(range(room))

    def filling(*args):
        handle, name = usual(*args)
        if next(turns, None) is None:
            os.close(handle)
            handle = os.open("/dev/full", os.O_WRONLY)
        return handle, name

    traces(onnx.load(path))  # which compiles the kernel
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "mkstemp", filling)
        assert traces(path) == 1
    assert not list(folder.glob("*.partial"))
    assert [traces(path), traces(path)] == [1, 0]


def test_a_model_loads_with_no_room_for_its_copy(tmp_path, folder, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = dense(tmp_path / "wide.onnx")
    model = onnx.load(path)
    model.doc_string = "x" * (3 << 20)
    onnx.save(model, path)
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    assert traces(path) == 1


def test_the_size_limit(path, folder, monkeypatch):
    traces(onnx.load(path))
    monkeypatch.setenv("JITNET_CACHE_SIZE", "30K")
    for n in range(8):
        traces(dense(path, W + n), w=W + n)
        assert sum(x.stat().st_size for x in folder.iterdir()) <= 30 << 10
    assert traces(path, w=W + 7) == 0
    monkeypatch.setenv("JITNET_CACHE_SIZE", "0")
    assert traces(path, w=W + 7) == 1
    monkeypatch.setenv("JITNET_CACHE_SIZE", "lots")
    with pytest.raises(jn.ArgumentError, match="JITNET_CACHE_SIZE"):
        jn.load(path)


def test_entries_that_others_may_write_are_ignored_with_one_warning(path, folder):
    traces(path)
    for entry in folder.iterdir():
        entry.chmod(0o666)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert traces(path) == 1
    assert ["others may write" in str(x.message) for x in caught] == [True]


def test_a_deferred_model_does_all_that_a_model_does(path, tmp_path):
    def deferred():
        model = jn.load(path)
        assert is_deferred(model)
        return model

    traces(path)
    expected = np.maximum(X @ W, 0)
    assert isinstance(deferred(), jn.Model) and repr(deferred()) == repr(jn.load(onnx.load(path)))
    assert [node.op_type for node in deferred().nodes] == ["MatMul", "Relu"]
    assert len(jn.explain(deferred(), X)) == 1 and traces(copy.deepcopy(deferred())) == 1
    np.testing.assert_allclose(deferred().run({"x": X.tolist()})["y"], expected, 1e-4, 1e-5)
    np.testing.assert_allclose(deferred()(X), expected, 1e-4, 1e-5)
    assert traces(deferred().to("reference")) == 1
    deferred().save(tmp_path / "saved.onnx")
    assert onnx.load(tmp_path / "saved.onnx") == onnx.load(path)
    with pytest.raises(jn.ShapeError, match="must be 16"):
        deferred().run({"x": normal(3, 4)})
    model = deferred()
    for _ in range(2):
        traces(model), traces(model), traces(model)
        with jn.profile() as profile:
            traces(model)
        assert [kernel.launches for kernel in profile.kernels] == [1]
    for net in (deferred(), jn.nn.Sequential(deferred()), copy.copy(deferred())):
        twice = jn.jit(lambda x, net=net: net(x) * 2)
        for _ in range(3):
            with counted() as cost:
                np.testing.assert_allclose(twice(X), expected * 2, 1e-4, 1e-5)
        assert cost.traces == 0
    jn.export(jn.nn.Sequential(deferred()), tmp_path / "exported.onnx", X)
    np.testing.assert_allclose(jn.load(tmp_path / "exported.onnx")(X), expected, 1e-4, 1e-5)
    (model := deferred()).release()
    with pytest.raises(jn.ModelError, match="released"):
        model.run({"x": X})


def test_changed_statistics_are_not_served_from_the_cache(tmp_path, folder):
    one = np.ones(16, np.float32)
    weights = {"scale": one, "bias": one * 0, "mean": one * 2, "variance": one * 4}
    nodes = [make_node("BatchNormalization", ["x", *weights], ["y"], epsilon=0.0)]
    onnx.save(graph_model(nodes, {"x": X}, ["y"], weights), path := tmp_path / "norm.onnx")
    for _ in range(2):
        model = jn.load(path)
        np.testing.assert_allclose(model.run({"x": X})["y"], (X - 2) / 2, 1e-5)
        dict(model.named_buffers())["mean"].assign(one * 5)
        np.testing.assert_allclose(model.run({"x": X})["y"], (X - 5) / 2, 1e-5)


def test_a_model_whose_shapes_depend_on_data_is_saved_whole(tmp_path, folder):
    nodes = [
        make_node("Greater", ["x", "zero"], ["positive"]),
        make_node("NonZero", ["positive"], ["at"]),
        make_node("Gather", ["x", "at"], ["y"]),
        make_node("Shape", ["y"], ["shape"]),
        make_node("Identity", ["x"], ["same"]),
    ]
    model = graph_model(nodes, {"x": X[0]}, ["y", "shape", "same"], {"zero": np.float32(0)})
    onnx.save(model, path := tmp_path / "positives.onnx")
    for is_warm in (False, True):
        model = jn.load(path)
        with counted() as cost:
            for count in (3, 5, 3, 9 + is_warm):
                x = np.arange(16, dtype=np.float32) - 15 + count
                y, shape, same = model.run({"x": x}).values()
                assert y.tolist() == [x[x > 0].tolist()] and shape.tolist() == [1, count]
                assert np.array_equal(same, x) and not np.shares_memory(same, x)
    assert cost.traces == 0 and is_deferred(model)


def test_the_body_of_an_interpreted_loop_is_saved(tmp_path, folder):
    text = """growing (int64 n, float[1] x) => (float[m] last, float[n] sums) {
        last, sums = Loop(n, "", x) <body = step (int64 i, bool go, float[k] a)
            => (bool again, float[l] b, float sum) {
            again = Identity(go)
            b = Concat <axis = 0> (a, a)
            sum = ReduceSum <keepdims = 0> (b)
        }>
    }"""
    onnx.save(parsed_with(text), path := tmp_path / "growing.onnx")
    for _ in range(2):
        with counted() as cost:
            last, sums = jn.load(path).run({"n": np.array(5), "x": np.ones(1, "f")}).values()
        assert last.tolist() == [1] * 32 and sums.tolist() == [2, 4, 8, 16, 32]
    assert cost.traces == 0


def test_each_way_of_a_large_if_is_saved(tmp_path, folder):
    def branch(op):
        names = ["x", *(f"{op}{n}" for n in range(MOST_COND_NODES))]
        nodes = [make_node(op, [a], [b]) for a, b in itertools.pairwise(names)]
        return onnx.helper.make_graph(nodes, op, [], [onnx.ValueInfoProto(name=names[-1])])

    nodes = [
        make_node("Equal", ["rate", "high"], ["is_high"]),
        make_node("If", ["is_high"], ["y"], then_branch=branch("Abs"), else_branch=branch("Relu")),
    ]
    model = graph_model(nodes, {"x": X, "rate": np.array(1)}, ["y"], {"high": np.array(16)})
    onnx.save(model, path := tmp_path / "branches.onnx")
    for rates in ((16, 8), (4, 16, 8)):
        model = jn.load(path)
        with counted() as cost:
            for rate in rates:
                y = model.run({"rate": np.array(rate), "x": X})["y"]
                assert np.array_equal(y, abs(X) if rate == 16 else np.maximum(X, 0))
    assert cost.traces == 0 and is_deferred(model)


def test_a_session_on_images_of_any_size_compiles_once(tmp_path, folder):
    model = graph_model([make_node("Neg", ["x"], ["y"])], {"x": normal(1, 3, 4, 4)}, ["y"], {})
    for axis, name in ((2, "height"), (3, "width")):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    onnx.save(model, path := tmp_path / "image.onnx")
    with counted() as cost:
        for size in (4, 9, 6):
            x, session = normal(1, 3, size, size + 3), jn.InferenceSession(path)
            assert np.array_equal(session.run(None, {"x": x})[0], -x)
    assert cost.traces == 1 and session.get_inputs()[0].shape == [1, 3, "height", "width"]


def test_a_session_compiles_once_for_texts_of_any_length(tmp_path, folder):
    nodes = [make_node("Gather", ["w", "ids"], ["y"])]
    model = graph_model(nodes, {"ids": np.zeros((1, 3), np.int64)}, ["y"], {"w": W})
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    onnx.save(model, path := tmp_path / "text.onnx")
    with counted() as cost:
        for length in (4, 9, 6):
            ids, session = np.arange(length)[None], jn.InferenceSession(path)
            assert np.array_equal(session.run(None, {"ids": ids})[0], W[ids])
    assert cost.traces == 1


@pytest.mark.skipif(not host().runs(ARCHITECTURES["avx2"]), reason="needs AVX2")
def test_plans_for_a_generic_processor_serve_this_one(path, folder):
    assert cli.main(["compile", str(path), "--arch", "avx2"]) == 0
    assert [traces(path, normal(n, 16)) for n in (1, 7)] == [0, 0]


def test_compile_says_when_it_cannot_save(path, monkeypatch, capsys):
    monkeypatch.setattr(disk_cache, "write_chunks", lambda *_: False)
    assert cli.main(["compile", str(path)]) == 2
    assert "cannot save the plans" in capsys.readouterr().err


def test_a_compiled_folder_serves_a_process_with_no_compiler(path, tmp_path):
    image, language = tmp_path / "image", tmp_path / "decoder.onnx"
    onnx.save(proto := decoders.decoder("genai", layers=1), language)
    assert cli.main(["compile", str(path), "--cache", str(image)]) == 0
    assert cli.main(["compile", str(language), "--cache", str(image), "--max-length", "32"]) == 0
    names = sorted(os.listdir(image))
    image.chmod(0o555)
    source = f"""
        import json, sys
        sys.modules["numba"] = sys.modules["onnx"] = sys.modules["jitnet.compiler.pipeline"] = None
        import numpy as np
        import jitnet as jn

        model, session = jn.load({str(path)!r}), jn.InferenceSession({str(path)!r})
        ys = [model.run({{"x": np.ones((n, 16), "f")}})["y"] for n in (1, 11)]
        ys += session.run(None, {{"x": np.ones((4, 16), "f")}})
        decoder = jn.Decoder({str(language)!r}, 32)
        tokens = [*decoder.generate([3, 1, 4], 4), *decoder.generate([1, 5], 4)]
        print(json.dumps([[y[-1].tolist() for y in ys], tokens]))
    """
    rows, tokens = json.loads(in_new_process(source, JITNET_CACHE_DIR=image))
    image.chmod(0o755)
    np.testing.assert_allclose(rows, [W.sum(0)] * 3, 1e-5)
    text = np.array([[3, 1, 4, *tokens[:4], 1, 5, *tokens[4:]]])
    likeliest = decoders.expected_logits(proto, text)[0].argmax(-1)
    assert tokens == [*likeliest[2:6], *likeliest[8:12]] and sorted(os.listdir(image)) == names
