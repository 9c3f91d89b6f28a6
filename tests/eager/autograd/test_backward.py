"""The tape: what it records, what it keeps, and what it frees."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from devices import counted

import jitnet as jn


def variable(data=(1.0, 2.0), device="reference"):
    return jn.Variable(data, device=device)


@pytest.fixture(params=[lambda f: f, jn.jit], ids=["eager", "jit"])
def run(request):
    """Runs a function of nothing, on the tape or as a jitted step."""
    return lambda f: request.param(f)()


def test_gradients_add_up_over_uses_and_passes(run):
    x = variable()

    def step():
        y = x * x
        (y * y + y + x).sum().backward()
        x.backward(np.float64([10, 20]))

    run(step)
    assert (x.grad.tolist(), x.grad.dtype, x.grad.requires_grad) == ([17, 57], np.float32, False)


def test_some_of_several_results(run):
    x = variable([1.0, 2.0, 3.0])
    run(lambda: (jn.split(x, 3)[2] + jn.topk(x, 2)[0]).sum().backward())
    assert x.grad.tolist() == [0, 1, 3]


def test_no_grad_and_detach_cut_the_graph(run):
    x = variable()

    @jn.no_grad()
    def doubled(y):
        return y * 2

    def step():
        with jn.no_grad():
            y = x * x
        (x * (y + doubled(x) + jn.no_grad(jn.abs)(x) + x.detach())).sum().backward()

    run(step)
    assert x.grad.tolist() == [5, 12]


def test_no_grad_ends_with_its_block_even_by_an_error():
    with pytest.raises(RuntimeError), jn.no_grad():
        raise RuntimeError
    assert (variable() * 2).requires_grad


def test_only_what_leads_to_a_variable_is_recorded():
    x = variable()
    results = *jn.jit(lambda x: (x * 2, x.detach() * 2))(x), x > 1, jn.zeros_like(x)
    assert [result.requires_grad for result in results] == [True, False, False, False]


def test_mistakes(run):
    x = variable()
    with pytest.raises(jn.ShapeError, match="needs a gradient"):
        run(lambda: (x * 2).backward())
    with pytest.raises(jn.ShapeError, match=r"shape \(3,\)"):
        run(lambda: (x * 2).backward(np.ones(3)))
    with pytest.raises(jn.GradientError, match="does not depend"):
        run(lambda: x.detach().sum().backward())


def test_a_flat_function_is_no_mistake(run):
    x = variable()
    run(lambda: jn.floor(x).sum().backward())
    assert x.grad is None


def test_an_empty_batch_is_no_mistake():
    x = variable()
    (np.zeros((0, 2), "float32") @ x).sum().backward()
    x[:0].sum().backward()
    assert x.grad is None


def test_a_graph_is_freed_unless_retained():
    x = variable()
    y = x * x
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    with pytest.raises(jn.GradientError, match="retain_graph"):
        (y + x).sum().backward()
    assert x.grad.tolist() == [4, 8]


def test_backward_frees_memory_without_the_collector():
    x = variable(np.ones(1 << 21, "float32"))  # too large to be recycled, so tracemalloc sees it

    def loss():
        y = x
        for _ in range(10):
            y = jn.sin(y)
        return y.sum()

    loss().backward()
    gc.disable()
    tracemalloc.start()
    try:
        kept = loss()
        held = tracemalloc.get_traced_memory()[0]
        kept.backward()
        loss()
        left = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held > 9 * x.nbytes
    assert left < 2 * x.nbytes


def test_an_overwritten_value_is_an_error_only_where_it_is_needed(run):
    x = variable()

    def step(f):
        loss = f(x).sum()
        x.assign(x + 1)
        loss.backward()

    with pytest.raises(jn.GradientError, match="overwritten"):
        run(lambda: step(jn.square))
    assert x.grad is None
    run(lambda: step(jn.negative))
    assert x.grad.tolist() == [-1, -1]


@pytest.mark.parametrize(
    "multiply",
    [
        lambda x, array: x * array,
        lambda x, array: x * jn.from_dlpack(array),
        lambda x, array: jn.jit(lambda x: x * array)(x),
    ],
    ids=["passed", "shared", "captured"],
)
def test_an_array_that_changes_after_the_call_changes_no_gradient(multiply):
    x, array, seed = variable(device="cpu"), np.float32([3, 4]), np.float32([1, 1])
    y = multiply(x, array)
    array[:] = 0
    y.backward(seed)
    x.backward(seed)
    seed[:] = 0
    assert x.grad.tolist() == [4, 5]


def test_a_long_chain_meets_no_recursion_limit():
    def chain(y):
        for _ in range(10_000):
            y = -y
        return y

    x = variable(1.0, "cpu")
    chain(x).backward()
    chain(x)  # dropping one unused must not overflow the stack either
    assert x.grad.item() == 1


def test_gradients_cross_devices():
    x = variable()
    y = x.to("cpu")
    ((y * y).to("reference") + x).backward(jn.tensor([1.0, 1.0]))
    assert (x.grad.tolist(), x.grad.device) == ([3, 5], "reference")


def test_a_jitted_function_is_differentiable_at_new_sizes_without_tracing():
    w = variable(3.0)
    f = jn.jit(lambda x: (w * x * x).mean())
    for length in (2, 4):
        f(variable(np.ones(length, "float32"))).backward()
    x, w.grad = variable(np.full(8, 2, "float32")), None
    with counted() as moved:
        f(x).backward()
    assert (moved.traces, moved.compiles) == (0, 0)
    assert (x.grad.tolist(), w.grad.item()) == ([1.5] * 8, 4)


def test_a_jitted_function_follows_no_grad():
    w = variable()
    f = jn.jit(lambda: w * 2)
    with jn.no_grad():
        assert not f().requires_grad
    assert f().requires_grad


def test_threads_share_a_variable_but_not_no_grad():
    x = variable(1.0, "cpu")
    with jn.no_grad(), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (-x).backward(), range(2000)))
    assert x.grad.item() == -2000
