"""Running a model: feeds, fetches, checks, settings, and its life cycle."""

import asyncio
import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx_models import assert_same, normal, oracle

import jitnet as jn
import jitnet.lang as jl
from jitnet.backends.reference import ReferenceBackend
from jitnet.runtime import devices


def parsed(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21, "my": 1]>' + text)


NET = parsed("""g (float[N, 2] x, int64[N] k) => (float[N, 2] y, int64[N] j)
    <float[2, 2] w = {1, 2, 3, -4}> {
    [matmul] h = MatMul(x, w)  [rectifier] r = Relu(h)  y = Add(r, x)  j = Neg(k) }""")
SELECTING = parsed("""g (float[B, N] x) => (float[?] y, float[N, B] z) <float zero = {0}> {
    shape = Shape(x)  back = Constant <value_ints = [1, 0]> ()  flipped = Gather(shape, back)
    keep = Greater(x, zero)  indices = NonZero(keep)  rows = Transpose(indices)
    y = GatherND(x, rows)  total = ReduceSum <keepdims = 0> (y)  z = Expand(total, flipped) }""")
W = np.float32([[1, 2], [3, -4]])


def feed(rows=3):
    return {"x": normal(rows, 2), "k": np.arange(rows)}


def assert_right(results, inputs, proto=NET):
    for actual, expected in zip(results, oracle(proto, inputs), strict=True):
        assert_same(actual, expected, 1e-4, 1e-5)


def test_a_model_describes_its_ends():
    model = jn.load(NET)
    described = [(info.name, info.dtype, info.shape) for info in model.inputs + model.outputs]
    assert described[::3] == [("x", np.float32, ("N", 2)), ("j", np.int64, ("N",))]


def test_new_shapes_cost_no_trace_after_a_warm_up_even_past_a_graph_break():
    model = jn.load(SELECTING)
    for shape in [(2, 5), (3, 7), (1, 2), (8, 40), (5, 6)]:
        model.run({"x": normal(*shape)})
    before = jn.stats()
    for shape in [(b, n) for b in (2, 4, 7) for n in (9, 16, 33)]:
        inputs = {"x": normal(*shape)}
        assert_right(model.run(inputs).values(), inputs, SELECTING)
    assert (jn.stats().compiles, jn.stats().traces) == (before.compiles, before.traces)


def test_what_is_held_stays_bounded_over_many_shapes():
    model = jn.load(NET)

    def objects_after(sizes):
        for rows in sizes:
            model.run({"x": np.ones((rows, 2), np.float32), "k": np.arange(rows)})
        for _ in range(8):  # each collection stops tracking one more level of nested plain tuples
            gc.collect()
        return len(gc.get_objects())

    full = objects_after(range(1, 1400))  # by then, no cache holds anything from the first shapes
    assert abs(objects_after(range(1400, 2400)) - full) < 500


def test_any_tensor_is_fed_or_fetched():
    model, x = jn.load(NET), normal(3, 2)
    assert_same(model.run({"h": x}, ["r"])["r"], np.maximum(x, 0))
    assert_same(model.run({"x": x, "w": -W}, "h")["h"], x @ -W)
    assert_same(model.run({}, ["w"])["w"], W)
    for _ in range(2):  # the second is a replay
        results = model.run({"k": np.arange(3), "x": x}, iter(["j", "h", "j"]))
        assert list(results) == ["j", "h"]
        assert_same(results["h"], x @ W)


REFUSALS = [
    ({"x": normal(3, 2)}, jn.InputError, "missing input 'k'"),
    ({**feed(), "q": 1}, jn.InputError, "no tensor 'q'; its inputs are 'x', 'k'"),
    ([normal(3, 2)], jn.InputError, "dict with the keys 'x', 'k'"),
    ({**feed(), "x": None}, jn.InputError, "'x' is None"),
    ({**feed(), "x": normal(3)}, jn.ShapeError, "'x' must have rank 2"),
    ({**feed(), "x": normal(3, 5)}, jn.ShapeError, "axis 1 of the input 'x' must be 2"),
    ({**feed(), "k": normal(3)}, jn.DTypeError, "'k' must be int64, but it is float32"),
    ({**feed(), "x": np.ones((3, 2), int)}, jn.DTypeError, "'x' must be float32"),
    ({**feed(), "x": np.full((3, 2), 1e300)}, jn.DTypeError, "overflow"),
    ({**feed(), "k": np.full(3, 2**63, np.uint64)}, jn.DTypeError, "overflow"),
    ({**feed(), "x": [[1.0], [2.0, 3.0]]}, jn.DTypeError, "not an array of numbers"),
    ({**feed(), "k": ["a"] * 3}, jn.DTypeError, "not an array of numbers"),
]


@pytest.mark.parametrize(("inputs", "error", "message"), REFUSALS)
def test_a_bad_input_is_refused_before_anything_runs(inputs, error, message):
    model = jn.load(NET)
    model.run(feed())
    before = jn.stats().launches
    with pytest.raises(error, match=message):
        model.run(inputs)
    assert jn.stats().launches == before
    assert_right(model.run(feed()).values(), feed())


JOINED = parsed("""g (float[batch, length] past, float[batch, length] new) => (float[?, ?] y) {
    y = Concat <axis = 1> (past, new) }""")


def test_axes_that_share_a_name_may_differ():
    model = jn.load(JOINED, "reference")
    for lengths in [
        (2, 2),
        (3, 3),
        (4, 4),
        (7, 1),
        (5, 5),
        (0, 3),
    ]:  # equal when they turn symbolic
        past, new = (normal(2, n, seed=k) for k, n in enumerate(lengths))
        assert_same(model.run({"past": past, "new": new})["y"], np.hstack([past, new]))


@pytest.mark.parametrize("way", [lambda m: m, jn.jit, lambda m: lambda *xs: jn.explain(m, *xs)])
def test_a_failure_names_the_axes_that_differ(way):
    inputs = (jn.tensor(normal(rows, 4), device="reference") for rows in (2, 3))
    message = "(?s)Concat.*'batch' is 2 on axis 0 of the input 'past', but 3 on .* 'new'"
    with pytest.raises(jn.ShapeError, match=message):
        way(jn.load(JOINED, "reference"))(*inputs)


def test_an_empty_declared_shape_takes_any_rank():
    proto = parsed("g (float x) => (float y) { y = Relu(x) }")
    model = jn.load(proto, "reference")
    for x in normal(), normal(1), normal(2, 3):
        assert_right(model.run({"x": x}).values(), {"x": x}, proto)


FORMS = {
    "list": lambda a: a.tolist(),
    "strided": lambda a: np.repeat(a, 2, 0)[::2],
    "fortran": np.asfortranarray,
    "read-only": lambda a: np.broadcast_to(a, a.shape),
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "other width": lambda a: a.astype("f8" if a.dtype.kind == "f" else "i4"),
    "tensor": jn.tensor,
}


@pytest.mark.parametrize("form", FORMS)
def test_an_input_in_another_form_gives_the_same(form):
    model, odd = jn.load(NET), {name: FORMS[form](array) for name, array in feed().items()}
    for inputs in (odd, odd, feed(), odd):
        assert_right(model.run(inputs).values(), feed())


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("outputs", [["x", "same", "w", "c", "d", "shape", "a", "b"], ["a", "b"]])
def test_results_belong_to_the_caller(outputs, optimize):
    proto = parsed("""g (float[2] x) => (float[2] a) <float[2] w = {1, 2}> { same = Identity(x)
        c = Constant <value_floats = [3.0, 4.0]> ()  d = Identity(w)  shape = Shape(x)
        a = Neg(x)  b = Identity(a) }""")
    model, x = jn.load(proto, optimize=optimize), np.float32([5, 6])
    first, second = model.run({"x": x}, outputs), model.run({"x": x}, outputs)
    expected = {name: array.copy() for name, array in first.items()}
    for results in (first, second, model.run({"x": x}, outputs)):
        for name, array in results.items():
            assert_same(array, expected[name])
            array[...] = 0
    assert x.tolist() == [5, 6]


def test_a_model_is_called_by_position_or_name():
    model, (x, k) = jn.load(NET), feed().values()
    for results in (model(x, k), model(jn.tensor(x), k=k), model.forward(feed())):
        assert all(isinstance(result, jn.Tensor) for result in results)
        assert_right(results, feed())
    with pytest.raises(jn.InputError, match="takes 2 inputs"):
        model(x, k, k)
    with pytest.raises(jn.InputError, match="both by position and by name"):
        model(x, x=x)


def test_a_model_runs_under_jit_with_the_same_checks():
    model, (x, k) = jn.load(NET), feed().values()
    assert_right(jn.jit(lambda x, k: model(-x, k))(-x.astype("f8"), k.astype("i4")), feed())
    assert_right(jn.jit(lambda x: model(x, [0, 1, 2]))(x), feed())
    with pytest.raises(jn.DTypeError, match="'k' must be int64"):
        jn.jit(model.forward)(x, x[:, 0])
    with pytest.raises(jn.ShapeError, match="'x' must be 2"):
        jn.jit(model.forward)(x[:, :1], k)
    selecting = jn.load(SELECTING)
    assert_right(jn.jit(lambda x: selecting(x))(x), {"x": x}, SELECTING)


def test_explain_and_profile_name_the_nodes_of_what_runs():
    model, before = jn.load(NET), jn.stats()
    kernels = jn.explain(model, *feed().values())
    assert (jn.stats().compiles, jn.stats().launches) == (before.compiles, before.launches)
    with jn.profile() as profile:
        model.run(feed()), model.run(feed())
    assert [(k.key, 2) for k in kernels] == [(k.key, k.launches) for k in profile.kernels]
    assert any({"matmul", "rectifier"} <= set(kernel.nodes) for kernel in profile.kernels)


def test_explain_goes_past_a_graph_break():
    model, x = jn.load(SELECTING), normal(3, 2)
    keys = [kernel.key for kernel in jn.explain(model, x)]
    with jn.profile() as profile:
        model(x)
    assert keys == [kernel.key for kernel in profile.kernels]


def test_without_optimizing_each_node_has_its_own_kernel():
    model = jn.load(NET, optimize=False)
    assert [len(kernel.nodes) for kernel in jn.explain(model, feed())] == [1] * 4
    assert_right(model.run(feed()).values(), feed())


def test_prepare_compiles_ahead():
    model = jn.load(NET)
    model.prepare([{"x": (rows, 2), "k": (rows,)} for rows in (2, 9)])
    before = jn.stats()
    for rows in (2, 9, 17):
        assert_right(model.run(feed(rows)).values(), feed(rows))
    assert (jn.stats().compiles, jn.stats().traces) == (before.compiles, before.traces)
    with pytest.raises(jn.InputError, match="missing inputs"):
        model.prepare()
    with pytest.raises(jn.InputError, match="no shape for the input 'k'"):
        model.prepare({"x": (1, 2), "k": ("N",)})


def test_a_pruned_model_is_smaller_and_shares_the_weights():
    model, x = jn.load(NET), normal(3, 2)
    head, tail = model.prune(["h"]), model.prune(["y"], ["h"])
    assert head.constant("w") is model.constant("w")
    assert ([info.name for info in tail.inputs], len(tail.nodes)) == (["h", "x"], 2)
    model.release()
    assert_same(tail(head(x), x), np.maximum(x @ W, 0) + x)


def test_release_frees_the_weights():
    gc.collect()
    before, model = jn.memory().bytes, jn.load(NET)
    model.run(feed())
    assert jn.memory().bytes == before + W.nbytes
    model.release()
    assert jn.memory().bytes == before
    with pytest.raises(jn.ModelError, match="released"):
        model.run(feed())


@pytest.mark.parametrize("pinned", ["matmul", "w"])
def test_a_registered_device_runs_all_but_what_is_kept_on_the_cpu(monkeypatch, pinned):
    monkeypatch.setattr(devices, "_BACKENDS", dict(devices._BACKENDS))
    jn.register_backend("other", ReferenceBackend())
    model = jn.load(NET, device="other", keep_on_cpu=[pinned])
    on_cpu = [k.nodes for k in jn.explain(model, feed()) if "|cpu:" in k.key]
    assert on_cpu == [("matmul",)]
    assert_right(model.run(feed()).values(), feed())
    assert model(feed())[0].device == "other"
    assert model.to("cpu")(feed())[0].device == "cpu"
    with pytest.raises(jn.InputError, match="'absent'"):
        jn.load(NET, keep_on_cpu=["absent"])


def test_a_custom_op_takes_its_attributes_as_keywords():
    @jn.op
    def scale(x, *, by):
        return jl.compute(x.shape, lambda i: x[i] * by), -x

    proto = parsed("g (float[N] x) => (float[N] y, float[N] z) { y, z = my.Scale <by = 3.0> (x) }")
    x = normal(5)
    assert_same(jn.load(proto, ops={"my::Scale": scale})(x), (3 * x, -x))
    with pytest.raises(jn.UnsupportedError, match="'by'"):
        jn.load(proto, ops={"my::Scale": lambda x: x})
    with pytest.raises(jn.TraceError, match="must return a value"):
        jn.load(proto, ops={"my::Scale": lambda x, by: None})(x)


@pytest.mark.parametrize("optimize", [True, False])
def test_an_endless_loop_leaves_the_event_loop_free_and_can_be_cancelled(optimize):
    proto = parsed("""g (float x, int64 n) => (float y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float s) => (bool d, float t) {
            d = Identity(c)  t = Add(s, x) }> }""")
    model = jn.load(proto, optimize=optimize)

    async def serve():
        assert (await model.run_async({"x": 1.0, "n": 3}))["y"] == 4
        task = asyncio.create_task(model.run_async({"x": 1.0, "n": 2**62}))
        for _ in range(10):
            await asyncio.sleep(0.01)
        assert not task.done()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    start = time.monotonic()
    asyncio.run(serve())  # which waits for the thread of the run
    assert time.monotonic() - start < 30
    assert model.run({"x": 1.0, "n": 1})["y"] == 2


def test_threads_share_a_model_from_its_first_run():
    model = jn.load(SELECTING)
    feeds = [{"x": normal(2 + k % 3, 4 + k % 7, seed=k)} for k in range(60)]
    with ThreadPoolExecutor(6) as pool:
        for inputs, results in zip(feeds, pool.map(model.run, feeds), strict=True):
            assert_right(results.values(), inputs, SELECTING)


@pytest.mark.parametrize("terminal", [True, False])
def test_only_a_terminal_gets_a_progress_bar(tmp_path, terminal):
    four = """g (float[2] x) => (float[1] a, float[1] b, float[2] c, float[4] d) {
        a = ReduceSum(x)  b = ReduceMax(x)  c = Neg(x)  d = Concat <axis = 0> (x, x) }"""
    onnx.save(parsed(four), tmp_path / "net.onnx")
    program = "import jitnet, sys; jitnet.load(sys.argv[1])([1, 2])"
    reader, writer = os.openpty() if terminal else os.pipe()
    environment = os.environ | {"JITNET_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", program, tmp_path / "net.onnx"]
    subprocess.run(command, stderr=writer, env=environment, check=True)
    os.write(writer, b".")
    shown = os.read(reader, 1 << 16)
    os.close(reader), os.close(writer)
    assert b"compiling [" in shown if terminal else shown == b"."
