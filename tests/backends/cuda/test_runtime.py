"""Memory, CUDA graphs, bounds errors and moves between devices, on a card or the emulated GPU."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from devices import counted, gpu, in_new_process, needs_gpu, normal, whole
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper
from onnx_models import graph_model

import jitnet as jn
import jitnet.lang as jl
from jitnet import nn
from jitnet.runtime.devices import backend_of


def on_gpu(x):
    return jn.tensor(x, device=gpu())


def spy(method):
    driver = backend_of(gpu()).memory.driver
    return mock.patch.object(driver, method, wraps=getattr(driver, method))


def test_a_plan_is_replayed_as_one_graph_over_operands_that_move():
    function = jn.jit(lambda a, b: (a @ b @ b).cumsum(1))
    operands = [(whole(20, 16) + n, whole(16, 16)) for n in range(6)]
    tensors = [[on_gpu(x) for x in pair] for pair in operands]
    results = [function(*pair) for pair in tensors[:3]]
    with spy("launch") as launch, spy("replay") as replay:
        results += [function(*pair) for pair in tensors[3:5]]
    assert (launch.call_count, replay.call_count) == (0, 2)
    with (memory := backend_of(gpu()).memory).driver:
        memory.arena(1 << 26)  # the graph's buffers move
    results.append(function(*tensors[5]))
    for result, (a, b) in zip(results, operands, strict=True):
        assert_array_equal(result.numpy(), (a @ b @ b).cumsum(1))


@pytest.mark.parametrize("steps", [8, 9])
def test_a_loop_becomes_one_graph_with_its_counter_and_its_swapped_carries(steps):
    @jn.op
    def recur(x, w):
        def body(k, state):
            mixed = jl.compute(
                state.shape, lambda i: jl.max(w[i, j] + state[j] for j in jl.range(8))
            )
            return jl.compute(state.shape, lambda i: mixed[i] - mixed[7 - i] + x[k, i])

        return jl.loop(x.shape[0], jl.compute((8,), lambda i: 0.0), body)

    for x, w in zip(whole(5, steps, 8), whole(5, 8, 8), strict=True):
        with spy("replay") as replay:
            assert_array_equal(recur(on_gpu(x), on_gpu(w)).numpy(), recur(x, w).numpy())
    assert replay.call_count == 1


def test_dropped_memory_is_used_again():
    x = on_gpu(whole(1000))
    x + x + x
    with spy("allocate") as allocate:
        for _ in range(20):
            x + x + x
    assert allocate.call_count == 0


def test_a_released_model_gives_its_memory_back():
    nodes, w = [helper.make_node("MatMul", ["x", "w"], ["y"])], whole(8, 8)
    model = jn.load(graph_model(nodes, {"x": w}, ["y"], {"w": w}), gpu())
    model.run({"x": w})
    with spy("free") as free:
        model.release()
    assert free.call_count >= 3  # the weights, the input and the result


def test_a_transfer_longer_than_the_pinned_buffer():
    x = np.arange(9_000_001, dtype=np.int32)
    assert_array_equal(on_gpu(x).numpy(), x)
    assert_array_equal(on_gpu(x[:99:3].astype(">i4")).numpy(), x[:99:3])


def test_running_out_of_memory_is_an_error_that_passes():
    x = on_gpu(whole(4))
    with pytest.raises(jn.OutOfMemoryError, match=r"1024\.00 GiB more are needed") as caught:
        jn.zeros(1 << 38, device=gpu())
    assert isinstance(caught.value, MemoryError)
    assert_array_equal((x + 1).numpy(), whole(4) + 1)


def test_a_bad_index_is_raised_by_the_next_read_and_only_once():
    x = on_gpu(whole(5))
    with pytest.raises(IndexError, match="take"):
        (jn.take(x, on_gpu(np.array([1, 5]))) + 1).numpy()
    assert jn.take(x, on_gpu(np.array([4]))).item() == whole(5)[4]


@pytest.mark.parametrize("export", [lambda x: x.__dlpack__(), lambda x: x.__cuda_array_interface__])
def test_a_bad_index_is_raised_before_another_library_gets_the_result(export):
    with pytest.raises(IndexError, match="take"):
        export(jn.take(on_gpu(whole(5)), on_gpu(np.array([1, 5]))) + 1)


def test_a_step_with_a_bad_index_commits_nothing():
    weights = jn.Variable(whole(5), device=gpu())
    step = jn.jit(lambda i: weights.assign(weights + jn.take(weights, i).sum()))
    with pytest.raises(IndexError):
        step(on_gpu(np.array([7])))
    assert_array_equal(weights.numpy(), whole(5))


def test_operands_on_different_devices_are_refused():
    x, layer = on_gpu(whole(2, 3)), nn.Linear(3, 2)
    with pytest.raises(jn.DeviceError, match="different devices"):
        x + jn.tensor(whole(2, 3))
    with pytest.raises(jn.DeviceError, match="different devices"):
        jn.jit(lambda x: layer(x))(x)
    assert_array_equal((x + whole(2, 3)).numpy(), 2 * whole(2, 3))


def test_training_goes_on_across_moves_and_follows_its_variables():
    def losses(devices):
        jn.seed(3)
        net = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.25), nn.Linear(8, 3))
        optimizer = jn.optim.AdamW(net.parameters(), lr=0.05)

        @jn.jit
        def step(x, labels):
            optimizer.zero_grad()
            (loss := nn.cross_entropy(net(x), labels)).backward()
            optimizer.step()
            return loss

        for device in devices:
            (optimizer if device == "reference" else net).to(device)
            loss = step(normal(10, 6), abs(whole(10, dtype="int64")) % 3)
            assert loss.device == device
            yield loss.item()

    expected = list(losses(["reference"] * 7))
    assert_allclose(list(losses(["reference", *[gpu()] * 5, "reference"])), expected, rtol=1e-5)


def test_a_model_keeps_tensors_on_the_gpu_and_shapes_on_the_host():
    nodes = [
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("MatMul", ["x", "w"], ["xw"]),
        helper.make_node("Reshape", ["xw", "shape"], ["y"]),
    ]
    w = whole(8, 8)
    model = jn.load(graph_model(nodes, {"x": whole(3, 8)}, ["y"], {"w": w}, dynamic=True)).to(gpu())
    for rows in (3, 5):
        model(on_gpu(whole(rows, 8)))
    x = on_gpu(whole(11, 8))
    with counted() as moved, spy("copy") as copy:
        y = model(x)
    assert (y.device, moved.compiles, moved.launches, copy.call_count) == (gpu(), 0, 1, 0)
    assert_array_equal(y.numpy(), whole(11, 8) @ w)


def test_a_profile_times_each_kernel():
    x = on_gpu(whole(64, 64))
    with jn.profile() as profile:
        jn.jit(lambda x: (x @ x).cumsum(0))(x)
    assert [kernel.launches for kernel in profile.kernels] == [1, 1]
    assert all(kernel.seconds > 0 for kernel in profile.kernels)


def test_threads_share_a_gpu():
    function, x = jn.jit(lambda a: (a @ a).cumsum(1)), on_gpu(whole(16, 16)).numpy()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: function(on_gpu(x + n)).numpy(), range(24)))
    assert_array_equal(results, [((x + n) @ (x + n)).cumsum(1) for n in range(24)])


@pytest.mark.parametrize(
    ("hidden", "advice"), [("cuda.bindings", r"jitnet[cuda13]"), ("", "driver")]
)
def test_a_missing_extra_or_driver_is_named(hidden, advice):
    program = f"""
        import sys
        sys.modules[{hidden!r}] = None
        import jitnet as jn
        try:
            jn.tensor([1.0], device="cuda")
        except jn.DeviceError as error:
            print(error, jn.devices(), jn.tensor([1.0]).item())
    """
    printed = in_new_process(program, CUDA_VISIBLE_DEVICES="")
    assert advice in printed
    assert printed.endswith("['cpu', 'reference'] 1.0\n")


@needs_gpu
def test_the_first_gpu_has_two_names():
    x, y = (jn.tensor([1.0], device=name) for name in ("cuda", "cuda:0"))
    assert (x + y).to("cuda:0").device == "cuda"
    with pytest.raises(jn.DeviceError, match="no device 'cuda:99'"):
        x.to("cuda:99")


@needs_gpu
def test_tensors_past_two_to_the_31_elements():
    with (driver := backend_of("cuda").memory.driver):
        if driver.memory()[1] < 2**34:
            pytest.skip("it needs a GPU of 16 GiB")
    rows, length = 33_000, 66_000

    @jn.op
    def table(seed):
        return jl.compute(
            (rows, length), lambda i, j: jl.cast((i + 3 * j + seed[0]) % 5, "float16")
        )

    x = table(on_gpu(np.array([0])))
    last = ((rows - 1 + 3 * np.arange(length)) % 5).astype("f4")
    assert_array_equal((x + 1)[-1].numpy(), last + 1)
    assert_array_equal(x.T[:, -1].numpy(), last)
    assert jn.jit(lambda x: x.astype("float32").sum(1))(x)[-1].item() == last.sum()
    picks = np.eye(8, length, length - 8, "float16").T
    assert_array_equal((x @ picks)[-1].numpy(), last[-8:])
