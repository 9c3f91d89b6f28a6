"""A session's options: overrides, files, profiles and threads."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from devices import in_new_process, normal
from onnx_texts import parsed_with

import jitnet as jn
import jitnet.ort
from jitnet.backends.cpu.runtime import execution, threads
from jitnet.ort.capi import onnxruntime_pybind11_state as state

TEXT = """g (float[n, 128] x) => (float[n, 256] y) {
    [project] h = MatMul(x, w)
    [shift] y = Add(h, b)
}"""
X, W, B = normal(64, 128), normal(128, 256), normal(256)
MODEL = parsed_with(TEXT, w=W, b=B)
value = jitnet.ort.OrtValue.ortvalue_from_numpy
on_both = pytest.mark.parametrize("ort", [jitnet.ort, onnxruntime], ids=["jitnet", "onnxruntime"])


def check(session, w=W, b=B):
    np.testing.assert_allclose(session.run(None, {"x": X})[0], X @ w + b, atol=1e-3)


@pytest.fixture
def external(tmp_path):
    """The path of the model, with `w` in the file "weights"."""
    model, path = parsed_with(TEXT, w=W, b=B), tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=4096)
    return path


@on_both
@pytest.mark.parametrize("by, key", [("name", "n"), ("denotation", "data_batch")])
def test_a_free_dimension_is_fixed(ort, by, key):
    model, options = parsed_with(TEXT, w=W, b=B), ort.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    getattr(options, f"add_free_dimension_override_by_{by}")(key, 64)
    check(session := ort.InferenceSession(model.SerializeToString(), options))
    assert (session.get_inputs()[0].shape, session.get_outputs()[0].shape) == ([64, 128], [64, 256])
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, {"x": X[:2]})


@on_both
def test_initializers_are_replaced(ort):
    options, arrays = ort.SessionOptions(), {"w": 2 * W, "b": -B, "unused": B}
    values = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in arrays.items()}
    for name in values:
        options.add_initializer(name, values[name])
    check(ort.InferenceSession(MODEL.SerializeToString(), options), 2 * W, -B)


def test_an_initializer_must_keep_its_shape_and_type():
    for wrong in B[:5], B.astype("float64"):
        (options := jn.SessionOptions()).add_initializer("b", value(wrong))
        with pytest.raises(state.InvalidArgument, match=r"'b' is float32 of shape \(256,\)"):
            jn.InferenceSession(MODEL, options)


@on_both
def test_external_data_is_given_in_memory(ort, external):
    external.with_name("weights").unlink()
    by_value, by_file = ort.SessionOptions(), ort.SessionOptions()
    given, content = ort.OrtValue.ortvalue_from_numpy(w := 2 * W), (3 * W).tobytes()
    by_value.add_external_initializers(["w"], [given])
    by_file.add_external_initializers_from_files_in_memory(["weights"], [content], [len(content)])
    check(ort.InferenceSession(external, by_value), w)
    check(ort.InferenceSession(external.read_bytes(), by_file), 3 * W)


def test_external_data_that_does_not_fit_the_model(external):
    (options := jn.SessionOptions()).add_external_initializers(["b"], [value(B)])
    with pytest.raises(state.Fail, match="no initializer 'b' in external data"):
        jn.InferenceSession(external, options)
    options = jn.SessionOptions()
    options.add_external_initializers_from_files_in_memory(["weights"], [bytes(8)], [8])
    with pytest.raises(state.Fail, match="the buffer for 'weights' has 8"):
        jn.InferenceSession(external, options)


@on_both
def test_a_model_in_memory_finds_its_data_in_a_folder(ort, external):
    options, key = ort.SessionOptions(), "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(external.parent))
    check(ort.InferenceSession(external.read_bytes(), options))


def test_the_model_is_saved_with_its_overrides(tmp_path):
    options = jn.SessionOptions(optimized_model_filepath=str(tmp_path / "saved.onnx"))
    options.add_initializer("w", value(2 * W))
    options.add_initializer("b", value(-B))
    jn.InferenceSession(MODEL, options)
    check(onnxruntime.InferenceSession(tmp_path / "saved.onnx"), 2 * W, -B)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: x.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "4"),
        lambda x: x.add_session_config_entry("optimization.enable_gelu_approximation", "1"),
        lambda x: x.register_custom_ops_library("ops.so"),
        lambda x: jn.RunOptions().add_active_adapter(None),
        lambda x: jn.InferenceSession(MODEL, jn.SessionOptions(optimized_model_filepath="m.ort")),
    ],
)
def test_what_would_change_results_is_refused(attempt):
    with pytest.raises(state.NotImplemented, match="jitnet does not support"):
        attempt(jn.SessionOptions())


@on_both
def test_a_profile_has_the_runs_of_its_own_session(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session, other = (ort.InferenceSession(MODEL.SerializeToString(), x) for x in (options, None))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, [session, other] * 3))
    with open(name := session.end_profiling()) as file:
        events = json.load(file)
    runs = [x for x in events if x["name"] == "model_run"]
    nodes = [x for x in events if x["cat"] == "Node"]
    assert name.startswith(str(tmp_path / "trace_")) and session.end_profiling() == ""
    assert len(runs) == len(nodes) == 3 and session.get_profiling_start_time_ns() > 0
    for node in nodes:
        assert node["name"].endswith("_kernel_time") and node["args"]["op_name"]
        assert any(0 <= node["ts"] - run["ts"] <= run["dur"] for run in runs)


def test_a_profile_that_is_not_ended_is_written_with_its_session(tmp_path):
    options = jn.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    check(jn.InferenceSession(MODEL, options))
    gc.collect()
    [trace] = tmp_path.iterdir()
    assert "MatMul+Add" in [x["args"].get("op_name") for x in json.loads(trace.read_text())]


def test_each_session_has_its_own_threads(monkeypatch):
    before, seen, meeting = jn.get_threads(), {}, threading.Barrier(3, timeout=60)
    call = execution.CpuRunner.__call__

    def observed(runner, *arguments):
        meeting.wait()  # so all three are inside their runs
        launches = call(runner, *arguments)
        seen[threading.get_ident()] = runner._program.pool.threads
        return launches

    def threads_of(count):
        check(jn.InferenceSession(MODEL, jn.SessionOptions(intra_op_num_threads=count)))
        return seen[threading.get_ident()], jn.get_threads()

    monkeypatch.setattr(execution.CpuRunner, "__call__", observed)
    with ThreadPoolExecutor(3) as pool:
        counts = list(pool.map(threads_of, [1, before + 1, 0]))
    assert counts == [(1, before), (before + 1, before), (before, before)]
    assert threads.pool().threads == before


def test_denormals_are_flushed_in_one_session_alone():
    model = parsed_with("g (float[n] x) => (float[n] y) { y = Add(x, x) }")
    options, x = jn.SessionOptions(intra_op_num_threads=3), np.full(1 << 21, 1e-40, np.float32)
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    flushing, usual = jn.InferenceSession(model, options), jn.InferenceSession(model)
    for _ in range(3):
        assert not flushing.run(None, {"x": x})[0].any()
        assert (usual.run(None, {"x": x})[0].view("int32") == 2 * x.view("int32")).all()
        assert (x[:1] + x[:1]).view("int32") == 2 * x[:1].view("int32")


def test_workers_survive_a_fork_and_end_with_their_session(tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    script = f"""
        import gc, os, threading, numpy as np, jitnet as jn
        session = jn.InferenceSession({str(path)!r}, jn.SessionOptions(intra_op_num_threads=3))
        feeds = {{"x": np.ones((64, 128), "f")}}
        [y] = session.run(None, feeds)
        if not os.fork():
            same = (session.run(None, feeds)[0] == y).all()
            os._exit(0 if same and threading.active_count() == 3 else 1)
        workers = [x for x in threading.enumerate() if x.name == "jitnet"]
        del session
        gc.collect()
        [x.join(60) for x in workers]
        print(os.wait()[1], len(workers), threading.active_count())
    """
    assert in_new_process(script).split() == ["0", "2", "1"]
