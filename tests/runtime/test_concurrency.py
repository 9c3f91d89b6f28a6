"""Threads, processes and signals around a model or a training step."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from devices import in_new_process, normal
from onnx_texts import parsed_with

import jitnet as jn
import jitnet.lang as jl
from jitnet.backends import cores
from jitnet.utils import locks

ENDLESS = """g (float x, int64 n) => (float y) {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float s) => (bool d, float t) {
        d = Identity(c)  t = Add(s, x) }> }"""
LAYER = "g (float[N, 40] x) => (float[N, 24] y) { h = MatMul(x, w)  y = Softmax(h) }"


def test_eight_threads_get_the_serial_bits_from_a_model_that_is_still_compiling():
    shared, serial = (jn.load(parsed_with(LAYER, w=normal(40, 24))) for _ in range(2))
    batches, start = [normal(300, 40) + n for n in range(64)], threading.Barrier(8)
    with ThreadPoolExecutor(8, initializer=start.wait) as callers:
        results = list(callers.map(lambda x: shared(x).numpy().tobytes(), batches))
    assert results == [serial(x).numpy().tobytes() for x in batches]


def test_threads_that_step_the_same_variables_lose_no_step():
    count, total = (jn.Variable(np.zeros(n, "int64"), requires_grad=False) for n in (1, 50_000))

    @jn.jit
    def step():
        total.assign(total + count)
        return count.assign(count + 1) + 0

    with ThreadPoolExecutor(8) as callers:
        seen = sorted(callers.map(lambda _: step().item(), range(400)))
    assert seen == list(range(1, 401))
    assert set(total.numpy()) == {sum(range(400))}


def test_ctrl_c_in_the_middle_of_a_steps_writes_lets_all_of_them_land(monkeypatch):
    weights, commit = (
        [jn.Variable([0.0], device="reference") for _ in range(3)],
        jn.Variable._commit,
    )
    step = jn.jit(lambda: [weight.assign(weight + 1) for weight in weights] and None)
    calls = iter(range(100))

    def interrupted(*given):
        if next(calls) == 1:
            raise KeyboardInterrupt
        commit(*given)

    monkeypatch.setattr(jn.Variable, "_commit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        step()
    assert [weight.item() for weight in weights] == [1, 1, 1]


@contextlib.contextmanager
def ctrl_c_after(seconds):
    """Expects a block to end by Ctrl-C, which comes after that much processor time."""
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_PROF, seconds)
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


@pytest.mark.parametrize("optimize", [True, False])
def test_ctrl_c_stops_an_endless_loop_and_leaves_the_model_usable(optimize):
    model = jn.load(parsed_with(ENDLESS), optimize=optimize)
    assert model(1.0, 3).item() == 4
    with ctrl_c_after(0.1):
        model(1.0, 2**62)
    assert model(1.0, 5).item() == 6


def test_ctrl_c_stops_one_kernel_that_would_take_an_hour():
    @jn.op
    def sines(x, n):
        return jl.compute(x.shape, lambda i: jl.sum(jl.sin(x[i] * k) for k in jl.range(n.shape[0])))

    for length in 5, 6, 7:  # after which nothing is left to compile
        sines(normal(length + 9), normal(length))
    x, n = np.ones(1 << 21, "f4"), np.ones(1 << 21, "f4")
    with ctrl_c_after(0.5):
        sines(x, n)
    np.testing.assert_allclose(sines(x[:3], n[:2]), [np.sin(1)] * 3, rtol=1e-6)


def test_idle_threads_come_to_rest():
    before = jn.get_threads()
    jn.set_threads(3)
    try:
        jn.tanh(normal(300_001))
        threads = [thread for thread in threading.enumerate() if thread.name == "jitnet"]
        clocks, times = [time.pthread_getcpuclockid(thread.ident) for thread in threads[-2:]], []
        while len(times) < 100 and (len(times) < 3 or times[-1] != times[-3]):
            time.sleep(0.1)
            times.append([time.clock_gettime_ns(clock) for clock in clocks])
        assert len(clocks) == 2 and times[-1] == times[-3]
    finally:
        jn.set_threads(before)


def test_a_fork_in_the_middle_of_another_threads_trace_and_a_spawn_both_work(tmp_path):
    source = """
        import multiprocessing, signal, threading, time
        import numpy as np
        import jitnet as jn

        signal.alarm(120)
        x, tracing = np.arange(3.0), threading.Event()

        @jn.op
        def slow(x):
            tracing.set()
            time.sleep(0.3)
            return x + 1

        threading.Thread(target=slow, args=(x,)).start()
        tracing.wait()
        for method in "fork", "spawn":
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(pool.apply_async(jn.cumsum, (x,)).get(120).numpy().tolist())
    """
    assert in_new_process(source, JITNET_CACHE_DIR=tmp_path).splitlines() == ["[0.0, 1.0, 3.0]"] * 2


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/jobs/7", {"jobs/cpu.max": "400000 100000", "jobs/7/cpu.max": "max 100000"}, 4),
        ("0::/jobs/7", {"jobs/7/cpu.max": "50000 100000", "jobs/8/cpu.max": "1 1"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 16),
        (
            "3:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "20\n", "cpu/a/cpu.cfs_period_us": "10"},
            2,
        ),
        ("3:cpu:/host/a", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "10"}, 16),
    ],
)
def test_cores_follow_affinity_and_quotas(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(cores, "_GROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "membership")
    assert cores.cores() == expected


def test_training_gives_the_same_bits_cold_and_warm_at_any_number_of_threads(tmp_path):
    source = """
        import hashlib
        import numpy as np
        import jitnet as jn
        from devices import normal

        jn.seed(0)
        net = jn.nn.Sequential(jn.nn.Embedding(9, 64), jn.nn.Dropout(), jn.nn.Linear(64, 9))
        optimizer, tokens = jn.optim.SGD(net.parameters(), lr=0.1), np.arange(3000) % 9

        @jn.jit
        def step(tokens):
            optimizer.zero_grad()
            jn.nn.cross_entropy(net(tokens), tokens).backward()
            optimizer.step()

        step(tokens), step(tokens)
        print(hashlib.sha256(b"".join(w.numpy().tobytes() for w in net.parameters())).hexdigest())
        print(jn.stats().compiles > 0)
    """
    cold, warm = (
        in_new_process(
            source, JITNET_CACHE_DIR=tmp_path, JITNET_THREADS=n, PYTHONHASHSEED=n
        ).split()
        for n in (1, 3)
    )
    assert (cold[1], warm) == ("True", [cold[0], "False"])


def test_a_compiled_step_runs_while_another_thread_traces_or_compiles():
    w = jn.Variable(np.ones(3, np.float32), device="reference")
    optimizer = jn.optim.SGD([w], lr=0.1)

    @jn.jit
    def step(x):
        optimizer.zero_grad()
        (x * w).sum().backward()
        optimizer.step()

    def work(rows):
        x = jn.rand((rows, 3), device="reference")
        step(x)
        (x * w).sum().backward()

    for rows in 2, 3, 4:
        work(rows)
    worker = threading.Thread(target=work, args=(17,), daemon=True)
    with locks.TRACE, locks.COMPILE:
        worker.start()
        worker.join(60)
        assert not worker.is_alive()
