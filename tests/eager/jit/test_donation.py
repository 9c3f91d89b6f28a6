"""Steps that overwrite their Variables: what they cost, and that nobody else can tell."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from devices import COMPILED, CUDA, gpu, whole

import jitnet as jn
import jitnet.lang as jl
from jitnet.backends import reference
from jitnet.runtime.devices import backend_of

WIDE = 4096  # float32 elements from which an elementwise update is made in place
on_all = pytest.mark.parametrize("device", ["reference", "cpu", "gpu"])


def named(device):
    return gpu() if device == "gpu" else device


def variable(data, device="reference"):
    return jn.Variable(data, requires_grad=False, device=device)


def address(x):
    data = x._data
    return data.ctypes.data if isinstance(data, np.ndarray) else data.address


def bytes_moved(call):
    with jn.profile() as profile:
        call()
    return sum(kernel.bytes for kernel in profile.kernels)


@pytest.mark.parametrize("wrap", [lambda f: f, jn.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("device", ["reference", CUDA])
def test_writing_one_token_moves_the_same_bytes_at_any_cache_size(device, wrap):
    def cost(length):
        cache, token = variable(np.zeros((4, length, 8), "f4"), device), whole(4, 8)

        @wrap
        def write(position, token):
            cache[:, position] = token
            cache[:, position] += 1

        before, operands = address(cache), [jn.tensor(x, device=device) for x in (5, token)]
        moved = bytes_moved(lambda: write(*operands))
        assert address(cache) == before
        np.testing.assert_array_equal(cache.numpy()[:, 5], token + 1)
        assert np.count_nonzero(np.delete(cache.numpy(), 5, axis=1)) == 0
        return moved

    assert cost(16) == cost(4096) < 16 * 4 * 8 * 4


def test_inner_scatters_and_a_loops_state_are_copied_once():
    @jn.op
    def filled(x):
        def body(k, state):
            return jl.scatter(state, (4,), lambda j: ((k + 1, j), state[k, j] + 1), "set")

        y = jl.scatter(x, (4,), lambda j: ((0, j), 1.0), "set")
        return jl.scatter(jl.loop(50, y, body), (), lambda: ((0, 0), 7.0), "add")

    x, expected = np.zeros((1000, 4), "f4"), np.zeros((1000, 4), "f4")
    expected[:51], expected[0, 0] = np.arange(1, 52)[:, None], 8
    np.testing.assert_array_equal(filled(x), expected)
    assert sum(kernel.bytes for kernel in jn.explain(filled, x)) < 3 * x.nbytes  # a copy is 2
    assert not x.any()


@pytest.mark.parametrize("wrap", [lambda f: f, jn.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("kind", [jn.optim.Adam, jn.optim.SGD])
def test_an_optimizer_updates_weights_and_moments_where_they_are(kind, wrap):
    net = jn.nn.Sequential(*(jn.nn.Linear(64, 64, device="reference") for _ in range(2)))
    optimizer, x = kind(net.parameters()), jn.tensor(whole(3, 64), device="reference")

    @wrap
    def step(x):
        optimizer.zero_grad()
        net(x).sum().backward()
        optimizer.step()

    def addresses():
        states = ([p, *optimizer.state.get(p, {}).values()] for p in net.parameters())
        return [address(v) for state in states for v in state if v.ndim == 2]

    step(x)
    before = addresses()
    step(x)
    assert addresses() == before and before


@on_all
def test_an_elementwise_step_reads_all_old_values_before_it_writes(device):
    a, b = whole(WIDE), whole(WIDE + 1)[1:]
    x, y = (variable(data, named(device)) for data in (a, b))

    @jn.jit
    def step():
        old = x + 0
        x.assign(x + y)
        y.assign(y - old)
        return old[::-1] * y

    places = address(x), address(y)
    for _ in range(4):
        a, b, expected = a + b, b - a, a[::-1] * (b - a)
        np.testing.assert_array_equal(step().numpy(), expected)
    np.testing.assert_array_equal([x.numpy(), y.numpy()], [a, b])
    assert address(x) in places or address(y) in places


@pytest.mark.parametrize(
    "hold",
    [jn.Tensor.detach, lambda x: x.reshape(2, -1), np.asarray, np.from_dlpack, variable],
    ids=["tensor", "reshape", "numpy", "dlpack", "variable"],
)
def test_what_was_taken_earlier_keeps_its_elements(hold):
    x = variable(np.zeros(WIDE, "f4"))
    first = hold(x)
    x[3] = 1
    second = hold(x)
    x += 1
    assert [np.asarray(y).sum() for y in (first, second, x)] == [0, 1, WIDE + 1]


def test_the_tape_keeps_the_elements_that_it_saved():
    weight, x = jn.Variable(np.ones(4, "f4"), device="reference"), variable(whole(4))

    @jn.jit
    def step():
        loss = (weight * x).sum()
        x[0] = 50
        return loss

    eager, traced = (weight * x).sum(), step()
    x[1] = 60
    (eager + traced).backward()
    np.testing.assert_array_equal(weight.grad.numpy(), 2 * whole(4))


@on_all
def test_a_check_that_depends_on_the_writes_undoes_them(device):
    device = named(device)
    cache, total = variable(whole(50, 4), device), variable(whole(WIDE), device)
    table = jn.tensor(np.arange(9), device=device)

    @jn.jit
    def step(rows, value):
        nonlocal total
        cache[rows] = value
        total += value
        cache[0] = -value
        return table[(cache.max() + total[0] * 0).astype("int64")]

    def run(rows, value):
        return step(*(jn.tensor(x, device=device) for x in (rows, value))).item()

    place, expected = address(cache), whole(50, 4)
    for _ in range(4):  # on a GPU, the third run is a graph
        for rows, value in ([0, 7, 7], 20.0), ([0, 7, 50], 1.0):
            with pytest.raises(IndexError):
                run(rows, value)
    np.testing.assert_array_equal(cache.numpy(), expected)
    np.testing.assert_array_equal(total.numpy(), whole(WIDE))
    assert run([0, 7, 7], 8.0) == 8 and address(cache) == place
    expected[7], expected[0] = 8, -8
    np.testing.assert_array_equal(cache.numpy(), expected)


@on_all
def test_a_step_is_atomic_although_its_only_write_in_place_changes_nothing(device):
    same, counts = (variable(np.zeros(8, "f4"), named(device)) for _ in "ab")

    @jn.jit
    def step(rows):
        same[:0] = 1
        counts.assign(counts + counts[rows] + 1)

    with pytest.raises(IndexError):
        step(jn.tensor([8], device=named(device)))
    assert not counts.numpy().any()


def table_and_step(device):
    table = jn.Variable(np.ones((WIDE, 2), "f4"), device=device)

    @jn.jit
    def step(rows):
        table.grad = None
        table[rows].sum().backward()
        with jn.no_grad():
            table.assign(table - table.grad)

    return table, lambda *rows: step(jn.tensor(rows, device=device))


@on_all
def test_a_gradient_takes_the_memory_of_the_last_one_unless_the_step_fails(device):
    table, step = table_and_step(named(device))
    step(0, 1)
    before = address(table.grad)
    step(2, 2)
    with pytest.raises(IndexError):
        step(3, WIDE)
    assert address(table.grad) == before
    assert table.grad.numpy()[:4, 0].tolist() == [0, 0, 2, 0]
    assert table.numpy()[:4, 0].tolist() == [0, 0, -1, 1]


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x.reshape(-1, 2), np.from_dlpack])
def test_a_gradient_that_was_taken_keeps_its_elements(hold):
    table, step = table_and_step("cpu")
    step(0, 1)
    held = hold(table.grad)
    step(2, 2)
    assert np.asarray(held)[:3, 0].tolist() == [1, 1, 0]
    assert table.grad.numpy()[:3, 0].tolist() == [0, 0, 2]


def test_another_thread_never_sees_half_of_a_gradient():
    table, step = table_and_step("cpu")
    step(0, 1)
    with ThreadPoolExecutor(1) as pool:
        steps = pool.submit(lambda: [step(n, -n) for n in range(500)])
        while not steps.done():
            assert table.grad.numpy().sum() == 4
    steps.result()


def test_a_failed_allocation_writes_nothing(monkeypatch):
    x = variable(np.zeros(8, "f4"))

    @jn.jit
    def step():
        x[2] += 1
        return x * 2

    def refuse(*_):
        raise jn.OutOfMemoryError

    monkeypatch.setattr(backend_of("reference"), "empty", refuse, raising=False)
    with pytest.raises(MemoryError):
        step()
    assert not x.numpy().any()


def test_ctrl_c_after_the_first_write_lets_the_step_finish(monkeypatch):
    first, second, count = (variable(np.zeros(n, "f4")) for n in (WIDE, 9, ()))

    @jn.jit
    def step():
        first.assign(first + 1)
        second[3] = first.sum()
        count.assign(count + 1)

    def interrupted(*given, interpret=reference._interpret):
        interpret(*given)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(reference, "_interpret", interrupted)
    with pytest.raises(KeyboardInterrupt):
        step()
    assert (first.numpy().min(), second.numpy().sum(), count.item()) in [(1, WIDE, 1), (0, 0, 0)]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_stops_an_endless_loop_after_a_write_and_undoes_that():
    x = variable(np.zeros(9, "f4"), "cpu")

    @jn.op
    def endless(x):
        return jl.compute((), lambda: jl.while_loop(lambda s: s > 0, lambda s: s * 1, x[3]))

    @jn.jit
    def step(value):
        x[3] = value
        return endless(x)

    assert step(jn.tensor(-1.0)).item() == -1
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        step(jn.tensor(1.0))
    assert x.tolist() == [0, 0, 0, -1, 0, 0, 0, 0, 0]


def test_threads_lose_no_write_and_never_see_half_of_one():
    x = variable(np.zeros(1 << 17, "f4"), "cpu")
    step = jn.jit(lambda: x.assign(x + 1) is None)

    def work(number):
        if number % 2:
            return step()
        taken = x.detach()
        first = taken.numpy()
        return first.min() != first.max() or (taken.numpy() != first).any()

    with ThreadPoolExecutor(4) as callers:
        assert not any(callers.map(work, range(400)))
    assert set(x.numpy()) == {200}


def test_a_gemm_is_scattered_row_by_row_where_a_condition_holds():
    @jn.op
    def project(cache, x, w):
        def step(i, j):
            return (i, j), jl.sum(x[i, k] * w[k, j] for k in jl.range(8)), x[i, 0] > 0

        return jl.scatter(cache, (11, 16), step, "set")

    cache, x, w = whole(20, 16), whole(11, 8), whole(8, 16)
    expected = cache.copy()
    expected[:11] = np.where(x[:, :1] > 0, x @ w, cache[:11])
    np.testing.assert_array_equal(
        project(*(jn.tensor(a, device=COMPILED) for a in (cache, x, w))), expected
    )
