"""One program gives the same answers with onnxruntime and with jitnet for its import."""

import queue
from concurrent.futures import CancelledError

import numpy as np
import onnx
import onnxruntime
import pytest
from devices import HAS_GPU, needs_gpu, normal
from onnx_texts import parsed_with

import jitnet as jn
import jitnet.ort

TEXT = """
tagger (float[batch, 3] x, float[3] bias, string[?] words, seq(int64[2]) pairs,
        optional(float16[1]) spare)
    => (float[batch, 3] y, string[?] same, bool given, seq(map(int64, float)) maps) {
    y = Add(x, bias)
    same = Identity(words)
    given = OptionalHasElement(spare)
    maps = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 5, 6]>(y)
}"""
FEEDS = {"x": normal(2, 3), "words": np.array(["fig"], object), "pairs": [np.arange(2)]}


@pytest.fixture
def path(tmp_path):
    model = parsed_with(TEXT, bias=normal(3))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    model.producer_name, model.doc_string, model.graph.doc_string = "us", "Tags.", "Inner."
    onnx.helper.set_model_props(model, {"labels": "a,b,c"})
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def program(ort, path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = jn.get_threads(), 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(path, sess_options=options, providers=["CPUExecutionProvider"])
    sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    meta = session.get_modelmeta()
    return {
        "sides": [[(x.name, x.type, x.shape) for x in side] for side in sides],
        "meta": {
            name: getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"
        },
        "providers": session.get_providers(),
        "provider options": session.get_provider_options(),
        "path": session._model_path,
        "no profile": (session.end_profiling(), session.get_profiling_start_time_ns()),
        "lists": session.run(["y"], FEEDS | {"x": FEEDS["x"].tolist()}),
        "available": "CPUExecutionProvider" in ort.get_available_providers(),
        "entry": options.get_session_config_entry("session.intra_op.allow_spinning"),
        "all": session.run(None, FEEDS),
        "some": session.run(["same", "y"], FEEDS, ort.RunOptions()),
        "overridden": session.run(output_names=["y"], input_feed=FEEDS | {"bias": normal(3) + 1}),
    }


@pytest.mark.parametrize("name", ["y", "unknown"])
def test_only_inputs_may_be_fed(path, name):
    with pytest.raises(jn.InputError, match=f"no input '{name}'; its inputs are 'x', 'bias'"):
        jn.InferenceSession(path).run(None, FEEDS | {name: normal(2, 3)})


@pytest.mark.parametrize("ort", [jn, jitnet.ort])
def test_a_program_runs_with_only_its_import_changed(ort, path):
    np.testing.assert_equal(program(ort, path), program(onnxruntime, path))


def test_the_package_has_the_same_objects():
    shared = set(jn.__all__) & set(jitnet.ort.__all__)
    assert len(shared) == 7 and all(getattr(jn, x) is getattr(jn.ort, x) for x in shared)


def test_output_shapes_are_inferred():
    text = """g (float[n, 3] x) => (float[?, ?] y, float[rows, unknown] z, int64[1, ?] found) {
        y = Relu(x)
        z = MatMul(x, w)
        flat = ReduceSum<keepdims=0>(x, one)
        found = NonZero(flat)
    }"""
    model = parsed_with(text, w=normal(3, 5), one=[1]).SerializeToString()
    ours, theirs = (ort.InferenceSession(model).get_outputs() for ort in (jn, onnxruntime))
    assert [x.shape for x in ours] == [x.shape for x in theirs]


def test_before_ir_version_4_no_initializer_can_be_overridden():
    model = parsed_with(
        "g (float[3] x, float[3] b) => (float[3] y) {y = Add(x, b)}", 8, b=normal(3)
    )
    model.ir_version = 3
    for ort in jn, onnxruntime:
        assert not ort.InferenceSession(model.SerializeToString()).get_overridable_initializers()


def test_run_async_reports_results_and_failures_to_its_callback(path):
    session, calls = jn.InferenceSession(path), queue.Queue()
    session.run_async(["y"], FEEDS, lambda *given: calls.put(given), "first")
    np.testing.assert_equal(calls.get(timeout=60), ([FEEDS["x"] + normal(3)], "first", ""))
    session.run_async(["y"], FEEDS | {"x": normal(3)}, lambda *given: calls.put(given), None)
    outputs, _, error = calls.get(timeout=60)
    assert outputs == [] and "must have rank 2" in error
    with pytest.raises(ValueError, match="missing inputs 'x', 'words', 'pairs'"):
        session.run_async(None, {}, print, None)


def test_a_missing_provider_gives_way_to_the_next_with_a_warning(path):
    with pytest.warns(UserWarning, match="TensorrtExecutionProvider is not among"):
        session = jn.InferenceSession(path.read_bytes(), None, ["TensorrtExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert jn.get_device() == ("GPU" if HAS_GPU else "CPU")


@needs_gpu
def test_the_cuda_provider_is_the_gpu(path):
    session = jn.InferenceSession(path, providers=[("CUDAExecutionProvider", {"device_id": 0})])
    assert session.model.device == "cuda" and session.get_providers()[0] == "CUDAExecutionProvider"
    np.testing.assert_array_equal(session.run(["y"], FEEDS)[0], FEEDS["x"] + normal(3))
    session.set_providers(["CPUExecutionProvider"])
    assert session.model.device == "cpu"


def test_a_run_can_be_terminated(path):
    session, options = jn.InferenceSession(path), jn.RunOptions()
    options.terminate = True
    with pytest.raises(CancelledError):
        session.run(None, FEEDS, options)
    assert len(session.run(None, FEEDS)) == 4


def test_mistakes(path):
    with pytest.raises(jn.ArgumentError, match="must be a list"):
        jn.InferenceSession(path, providers="CPUExecutionProvider")
    with pytest.raises(jn.InputError, match="no tensor 'z'"):
        jn.InferenceSession(path).run(["z"], FEEDS)
