"""`jn.jit`: a function of tensors, traced once and fused."""

import gc
import queue
import weakref

import numpy as np
import pytest
import user_ops
from devices import counted, normal, on_each_device, whole
from properties import assert_close, assert_equal

import jitnet as jn


@on_each_device
def test_a_jitted_function_equals_the_eager_one_in_fewer_launches(device):
    def network(x, layers):
        for w, bias in layers:
            x = jn.tanh(x @ w + bias)
        return {"scores": x, "chances": user_ops.softmax(x)}

    layers, fused = [(normal(9, 20), normal(20)), (normal(20, 7), normal(7))], jn.jit(network)
    for rows in 5, 1, 12:
        x = normal(rows, 9).astype(float)
        for w, bias in layers:
            x = np.tanh(x @ w + bias)
        with counted() as cost:
            result = fused(jn.tensor(normal(rows, 9), device=device), layers)
        assert_close(result["scores"], x, "float32")
        assert_close(result["chances"], user_ops.numpy_softmax(x), "float32")
        assert result["scores"].device == device and cost.launches <= 3


def test_side_effects_happen_only_while_tracing():
    calls, shapes = 0, []

    @jn.jit
    def noisy(x):
        nonlocal calls
        calls += 1
        shapes.append(x.shape)
        return x + 1

    for _ in range(4):
        assert_equal(noisy(whole(5)), whole(5) + 1)
    assert (calls, shapes) == (1, [(5,)])


@pytest.mark.parametrize(
    "peek",
    [
        lambda x: x.sum().item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: float(x[0]),
        lambda x: x.numpy(),
        lambda x: np.asarray(x),
    ],
)
def test_looking_at_a_traced_tensor_is_refused_with_the_line(peek):
    with pytest.raises(jn.TraceError, match=f"line {peek.__code__.co_firstlineno}"):
        jn.jit(peek)(whole(5))


def test_a_tensor_that_leaks_from_a_trace_is_refused():
    leaked = queue.SimpleQueue()
    jn.jit(lambda x: leaked.put(x + 1))(whole(5))
    with pytest.raises(jn.TraceError):
        leaked.get() + 1


def test_a_failed_trace_leaves_nothing_behind():
    add = jn.jit(lambda x, y: x + y)
    with pytest.raises(jn.ShapeError):
        add(whole(5), whole(4))
    assert_equal(add(whole(5), whole(5)), 2 * whole(5))


@on_each_device
def test_a_captured_tensor_is_followed_when_its_name_is_bound_anew(device):
    w = jn.tensor(whole(6, 20), device=device)
    project, x = jn.jit(lambda x: x @ w), jn.tensor(whole(3, 6), device=device)
    assert_equal(project(x), whole(3, 6) @ whole(6, 20))
    w = w + 1
    assert_equal(project(x), whole(3, 6) @ (whole(6, 20) + 1))


def test_a_captured_tensor_that_shares_memory_is_read_at_each_call():
    memory = whole(5)
    shared = jn.from_dlpack(memory)
    add = jn.jit(lambda x: x + shared)
    assert_equal(add(whole(5)), 2 * whole(5))
    memory += 1
    assert_equal(add(whole(5)), 2 * whole(5) + 1)


def test_a_setting_deep_in_a_captured_object_is_followed():
    class Layer:
        def __init__(self, factor, inner=None):
            self.factor, self.inner = factor, inner

        def __call__(self, x):
            return (self.inner(x) if self.inner else x) * self.factor

    net, x = Layer(2, Layer(3)), jn.tensor(whole(5), device="reference")
    run = jn.jit(lambda x: net(x))
    assert_equal(run(x), whole(5) * 6)
    net.inner.factor = 5
    assert_equal(run(x), whole(5) * 10)


def test_jitted_functions_nest_into_one_kernel():
    inner = jn.jit(lambda x, k: x * k)
    outer = jn.jit(lambda x: inner(inner(x, 2) + 1, 3))
    with counted() as cost:
        assert_equal(outer(whole(5)), (whole(5) * 2 + 1) * 3)
    assert cost.launches == 1


@on_each_device
def test_a_shape_may_depend_on_data(device):
    positive = jn.jit(lambda x: x[x > 0] * 2)
    for x in whole(19), -whole(19), -abs(whole(19)), whole(7):
        assert_equal(positive(jn.tensor(x, device=device)), x[x > 0] * 2)


def test_a_long_chain_needs_no_deep_recursion():
    def long(x):
        for step in range(1500):
            x = (x + step) % 17
        return x

    x = whole(5, dtype="int32")
    assert_equal(jn.jit(long)(jn.tensor(x, device="reference")), long(x))


def test_the_call_that_traces_a_step_keeps_no_old_weights_alive():
    layer = jn.nn.Linear(4, 1)
    optimizer = jn.optim.SGD(layer.parameters(), lr=0.1)

    @jn.jit
    def step(x):
        layer(x).sum().backward()
        optimizer.step()

    gc.disable()
    try:
        step(x := normal(2, 4))
        first = weakref.ref(layer.weight._data)
        step(x)
        assert first() is None
    finally:
        gc.enable()
