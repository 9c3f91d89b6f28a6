"""`jl.while_loop`: each element stops by itself."""

import threading
from concurrent.futures import CancelledError

import numpy as np
import onnxruntime
import pytest
from devices import counted, gpu, in_new_process, normal, on_each_device, runner

import jitnet as jn
import jitnet.lang as jl
from jitnet.backends import cancellation


def steps_to_one(n):
    def step(state):
        n, steps = state
        return jl.where(n % 2 == 0, n // 2, 3 * n + 1), steps + 1

    return jl.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def collatz(n):
    return jl.compute(n.shape, lambda i: steps_to_one(n[i]))


def exact_collatz(n):
    return 0 if n == 1 else 1 + exact_collatz(3 * n + 1 if n % 2 else n // 2)


STARTS = np.arange(1, 38)  # a vector's spare lanes, and padding, hold 0, which never reaches 1
STEPS = [exact_collatz(n) for n in STARTS]


@pytest.mark.parametrize("device", ["reference", "cpu", "gpu"])
def test_each_element_stops_by_itself(device):
    def padded(n):
        steps = collatz(n)
        return jl.compute((40,), lambda i: jl.load(steps, (i - 1,), other=-1))

    run = runner(padded, gpu() if device == "gpu" else device)
    assert run(STARTS).tolist() == [-1, *STEPS, -1, -1]


@on_each_device
def test_loops_nest_and_an_inner_one_does_not_outlive_the_outer(device):
    def total(n):
        def step(state):
            return state[0] - 1, state[1] + steps_to_one(state[0])

        return jl.compute(n.shape, lambda i: jl.while_loop(lambda s: s[0] > 0, step, (n[i], 0))[1])

    assert runner(total, device)(STARTS).tolist() == np.cumsum(STEPS).tolist()


def find(items, wanted, *, is_guarded):
    def process(i):
        def proceed(j):
            differs = (items[j] != wanted[i]) & (items[j] >= 0)
            return (j < items.shape[0]) & differs if is_guarded else ~(items[j] == wanted[i])

        return jl.while_loop(proceed, lambda j: j + 1, 0)

    return jl.compute(wanted.shape, process)


@on_each_device
def test_a_search_that_runs_off_its_array_raises(device):
    run, items = runner(find, device), np.array([5, 3, 9])
    assert run(items, np.array([9, 5, 7]), is_guarded=True).tolist() == [2, 0, 3]
    with pytest.raises(IndexError, match="out of range"):
        run(items, np.array([9, 5, 7]), is_guarded=False)


def shrink(x, rate):
    def process(i):
        return jl.while_loop(lambda y: y > 1, lambda y: y * rate[i] - 0.01 * jl.sin(y), x[i])

    return jl.compute(x.shape, process)


@on_each_device
def test_the_gradient_follows_each_elements_own_steps(device):
    x, rate = np.array([0.5, 3.0, 40.0, 7.0]), np.array([0.5, 0.6, 0.7, 0.2])
    jn.testing.check_gradients(jn.op(shrink), *(jn.tensor(a, device=device) for a in (x, rate)))


def test_the_gradient_stores_only_the_longest_run():
    def moved(start):
        x, rate = jn.tensor(np.full(100, start), device="reference"), np.full(100, 0.5)
        with jn.profile() as profile, counted() as stats:
            gradient(x, rate).numpy()
        return max(kernel.bytes for kernel in profile.kernels), stats.traces

    gradient = jn.jit(jn.grad(lambda x, rate: jn.op(shrink)(x, rate).sum()))
    (short, _), (long, _), (_, traces) = moved(2.0**4), moved(2.0**40), moved(2.0**20)
    assert 4 * short < long < 4 * 41 * 100 * 8
    assert not traces


def test_a_gradient_that_cannot_be_counted_is_refused():
    def inside_loop(x):
        return jl.loop(2, x, lambda y: shrink(y, x * 0 + 0.5))

    with pytest.raises(jn.GradientError, match="while_loop"):
        jn.grad(lambda x: jn.op(inside_loop)(x).sum())(normal(3))


def test_ctrl_c_stops_an_endless_loop():
    script = """
        import os, signal, threading
        import numpy as np, jitnet as jn
        from lang.test_while_loops import collatz
        op, n = jn.op(collatz), np.ones(5000, np.int64)
        op(n)
        n[-1] = 0
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            op(n)
        except KeyboardInterrupt:
            print(op(n + 1).numpy()[0])
    """
    assert in_new_process(script, JITNET_THREADS=2).strip() == "1"


def test_cancellation_stops_an_endless_loop():
    token = cancellation.STOP.set(stop := threading.Event())
    stop.set()
    try:
        with pytest.raises(CancelledError):
            jn.op(collatz)(np.zeros(5000, np.int64))
    finally:
        cancellation.STOP.reset(token)


def test_it_exports(tmp_path):
    jn.export(jn.op(collatz), path := tmp_path / "collatz.onnx", STARTS)
    session = onnxruntime.InferenceSession(path)
    assert session.run(None, {session.get_inputs()[0].name: STARTS})[0].tolist() == STEPS


def test_it_can_be_mapped_and_differentiated_both_ways():
    x, rate = (
        jn.tensor(a, device="reference") for a in (np.array([[0.5, 3], [90, 7]]), np.full(2, 0.97))
    )
    gradient = jn.grad(lambda x: jn.op(shrink)(x, rate).sum())
    expected = np.stack([gradient(row).numpy() for row in x])
    np.testing.assert_allclose(jn.vmap(gradient)(x).numpy(), expected)
    _, tangent = jn.jvp(jn.vmap(lambda x: jn.op(shrink)(x, rate)), (x,), (jn.ones_like(x),))
    np.testing.assert_allclose(tangent.numpy(), expected)
