"""`OrtValue` and `IOBinding`. On the CPU, each test also runs on onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from devices import needs_gpu, normal
from onnx_texts import parsed_with

import jitnet as jn
import jitnet.ort
from jitnet.ort import OrtValue

TEXT = """g (float[n, 3] x, float[n, 3] state) => (float[n, 3] y, float[n, 3] next) {
    y = Mul(x, state)
    next = Add(x, state)
}"""
MODEL = parsed_with(TEXT).SerializeToString()
X, STATE = normal(2, 3), normal(2, 3) + 1
PROVIDERS = {"cpu": ["CPUExecutionProvider"], "cuda": ["CUDAExecutionProvider"]}

everywhere = pytest.mark.parametrize(
    "ort, device",
    [(onnxruntime, "cpu"), (jitnet.ort, "cpu"), pytest.param(jitnet.ort, "cuda", marks=needs_gpu)],
    ids=["onnxruntime", "cpu", "cuda"],
)
on_each = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def bound(ort, device, on=None):
    """A session, and a binding of X and STATE, which are on the device `on`."""
    session = ort.InferenceSession(MODEL, providers=PROVIDERS[device])
    binding = session.io_binding()
    values = [ort.OrtValue.ortvalue_from_numpy(x.copy(), on or device) for x in (X, STATE)]
    for name, value in zip(("x", "state"), values, strict=True):
        binding.bind_ortvalue_input(name, value)
    return session, binding, values


@everywhere
def test_a_value_describes_itself_and_is_updated_in_place(ort, device):
    value = ort.OrtValue.ortvalue_from_numpy(X.copy(), device, 0)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.tensor_size_in_bytes()) == (device, 24)
    assert value.is_tensor() and value.has_value() and not value.is_tensor_sequence()
    address = value.data_ptr()
    value.update_inplace(STATE)
    assert value.data_ptr() == address
    np.testing.assert_array_equal(value.numpy(), STATE)
    empty = ort.OrtValue.ortvalue_from_shape_and_type([4, 0], onnx.TensorProto.BFLOAT16, device)
    assert (empty.shape(), empty.data_type()) == ([4, 0], "tensor(bfloat16)")


@everywhere
def test_values_are_fed_and_fetched(ort, device):
    session, _, (x, state) = bound(ort, device)
    np.testing.assert_array_equal(session.run(["y"], {"x": x, "state": STATE})[0], X * STATE)
    [y] = session.run_with_ort_values(["y"], {"x": x, "state": state})
    np.testing.assert_array_equal(y.numpy(), X * STATE)


@everywhere
def test_outputs_come_in_the_order_of_binding_and_are_overwritten(ort, device):
    session, binding, (x, _) = bound(ort, device)
    binding.bind_output("next", device)
    binding.bind_output("y")
    assert not binding.get_outputs()[0].has_value()
    session.run_with_iobinding(binding)
    held, copies = binding.get_outputs(), binding.copy_outputs_to_cpu()
    assert [value.device_name() for value in held] == [device, "cpu"]
    x.update_inplace(2 * X)
    session.run_with_iobinding(binding)
    np.testing.assert_equal(copies, [X + STATE, X * STATE])
    np.testing.assert_equal([value.numpy() for value in held], [2 * X + STATE, 2 * X * STATE])


@everywhere
def test_raw_pointers_are_read_and_written_by_each_run(ort, device):
    session, binding, (x, state) = bound(ort, device)
    y = ort.OrtValue.ortvalue_from_shape_and_type([3, 3], np.float32, device)
    y.update_inplace(np.full((3, 3), 7, np.float32))
    binding.clear_binding_inputs()
    binding.bind_input("x", device, 0, np.float32, X.shape, x.data_ptr())
    binding.bind_input("state", device, 0, onnx.TensorProto.FLOAT, X.shape, state.data_ptr())
    binding.bind_output("y", device, 0, np.float32, X.shape, y.data_ptr() + 12)
    for scale in range(1, 6):  # a GPU replays a graph from the third run
        x.update_inplace(scale * X)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        np.testing.assert_array_equal(y.numpy(), [[7] * 3, *(scale * X * STATE)])


@everywhere
def test_a_state_is_carried_in_one_buffer(ort, device):
    session, binding, (_, state) = bound(ort, device)
    binding.bind_ortvalue_output("next", state)
    for _ in range(4):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(state.numpy(), STATE + X + X + X + X)


@everywhere
def test_an_output_is_bound_as_the_next_input(ort, device):
    session, binding, _ = bound(ort, device)
    binding.bind_cpu_input("x", X)
    states = []
    for _ in range(3):
        binding.bind_output("next", device)
        session.run_with_iobinding(binding)
        states.append(binding.get_outputs()[0].numpy())
        binding.bind_ortvalue_input("state", binding.get_outputs()[0])
    np.testing.assert_equal(states, list(np.cumsum([STATE, X, X, X], 0)[1:]))


@everywhere
@pytest.mark.parametrize(
    "shape, dtype", [((3, 2), np.float32), ((4, 3), np.float32), ((2, 3), np.int32)]
)
def test_a_buffer_that_does_not_fit_is_refused(ort, device, shape, dtype):
    session, binding, _ = bound(ort, device)
    buffer = ort.OrtValue.ortvalue_from_numpy(np.zeros(shape, dtype), device)
    binding.bind_ortvalue_output("y", buffer)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    assert not buffer.numpy().any()


@everywhere
def test_mistakes(ort, device):
    session, binding, (x, _) = bound(ort, device)
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    with pytest.raises(RuntimeError, match="other"):
        binding.bind_cpu_input("other", X)
    with pytest.raises(RuntimeError):
        binding.bind_output("y", device, 0, np.float32, X.shape, 0)
    with pytest.raises(ValueError, match="element_type"):
        binding.bind_output("y", device, buffer_ptr=x.data_ptr())
    binding.bind_output("y")
    binding.bind_cpu_input("x", X.astype("int32"))
    with pytest.raises(RuntimeError, match="int32"):
        session.run_with_iobinding(binding)


@on_each
def test_shapes_may_change_and_be_empty(device):
    session, binding, _ = bound(jitnet.ort, device)
    binding.bind_output("y", device)
    session.run_with_iobinding(binding)
    [first] = binding.get_outputs()
    for name in "x", "state":
        binding.bind_input(name, device, 0, np.float32, (0, 3), 0)
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].shape == (0, 3)
    np.testing.assert_array_equal(first.numpy(), X * STATE)


@on_each
def test_dlpack_shares_memory_both_ways(device):
    tensor = jn.tensor(X, device=device)
    for source in tensor, tensor.__dlpack__(), tensor.__dlpack__(max_version=(1, 0)):
        (value := OrtValue.from_dlpack(source)).update_inplace(doubled := 2 * tensor.numpy())
        np.testing.assert_array_equal(tensor.numpy(), doubled)
    exported = jn.from_dlpack(value)
    value.update_inplace(OrtValue.ortvalue_from_numpy(STATE))
    assert value.device_name() == exported.device == device
    np.testing.assert_array_equal(exported.numpy(), STATE)


def test_a_value_on_the_cpu_shares_its_array():
    value = OrtValue.ortvalue_from_numpy(array := X.copy())
    assert value.data_ptr() == array.ctypes.data == np.from_dlpack(value).ctypes.data
    bits = X.astype(ml_dtypes.bfloat16).view(np.uint16)
    value = OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    np.testing.assert_array_equal(value.numpy(), X.astype(ml_dtypes.bfloat16))
    with pytest.raises(RuntimeError, match="only a contiguous array"):
        OrtValue.from_dlpack(X.T)


@on_each
def test_scalars_sequences_and_passed_inputs(device):
    text = """g (float[3] x) => (float[3] same, int64 size, seq(float[3]) both) {
        same = Identity(x)
        size = Size(x)
        both = SequenceConstruct(x, x)
    }"""
    session = jn.InferenceSession(parsed_with(text), providers=PROVIDERS[device])
    binding, x = session.io_binding(), OrtValue.ortvalue_from_numpy(X[0].copy(), device)
    size = OrtValue.ortvalue_from_shape_and_type([], np.int64, device)
    binding.bind_ortvalue_input("x", x)
    binding.bind_output("same", device)
    binding.bind_output("size", device, 0, np.int64, [], size.data_ptr())
    binding.bind_output("both", device)
    session.run_with_iobinding(binding)
    x.update_inplace(X[1])
    np.testing.assert_equal(binding.copy_outputs_to_cpu(), [X[0], 3, [X[0], X[0]]])
    assert binding.get_outputs()[2].data_type() == "seq(tensor(float))"


@needs_gpu
@pytest.mark.parametrize("device, on", [("cpu", "cuda"), ("cuda", "cpu")])
def test_values_may_be_on_another_device_than_the_session(device, on):
    session, binding, (_, state) = bound(jitnet.ort, device, on)
    binding.bind_output("y", on)
    binding.bind_ortvalue_output("next", state)
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == on
    np.testing.assert_equal(binding.copy_outputs_to_cpu(), [X * STATE, X + STATE])


@needs_gpu
def test_a_gpu_session_reports_its_options_and_gives_memory_back(tmp_path):
    options = jn.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    options.add_provider("CUDAExecutionProvider", {"enable_cuda_graph": True})
    session, shrinking = jn.InferenceSession(MODEL, options), jn.RunOptions()
    given = session.get_provider_options()["CUDAExecutionProvider"]
    assert given == {"enable_cuda_graph": "1", "device_id": "0"}
    shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0;gpu:0")
    for _ in range(5):
        [y] = session.run(["y"], {"x": X, "state": STATE}, shrinking)
        np.testing.assert_array_equal(y, X * STATE)
    assert (tmp_path / session.end_profiling()).read_text().count("CUDAExecutionProvider") == 5


@needs_gpu
def test_a_failed_bounds_check_is_raised_by_its_own_run():
    text = "g (float[2, 3] x, int64[1] i) => (float[1, 3] y) { y = Gather(x, i) }"
    session = jn.InferenceSession(parsed_with(text), providers=PROVIDERS["cuda"])
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_cpu_input("i", np.array([2]))
    binding.bind_output("y", "cuda")
    with pytest.raises(RuntimeError, match="out of range"):
        session.run_with_iobinding(binding)
