"""Launches that run concurrently or merged, and hoisted bounds checks.

The emulated GPU replays each dependency level backwards, so a missed dependency shows there too.
"""

from unittest import mock

import numpy as np
import pytest
from devices import gpu, normal, whole
from numpy.testing import assert_allclose, assert_array_equal

import jitnet as jn
import jitnet.lang as jl
from jitnet.backends.cuda.runtime import execution
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.eager.jit.explain import plans_of
from jitnet.runtime.devices import backend_of


def on_gpu(x):
    return jn.tensor(x, device=gpu())


def captured(function, *args):
    """For each launch in the graph of `function`: its copies, and whether it waits."""
    driver = backend_of(gpu()).memory.driver
    function(*args), function(*args)
    with mock.patch.object(driver, "launch", wraps=driver.launch) as launch:
        function(*args)
    return [(call.args[1].copies, call.args[2][-1] & 1) for call in launch.call_args_list]


def test_independent_launches_overlap_and_equal_ones_merge():
    function = jn.jit(lambda a, b, c: (a.cumsum(0) + b.cumsum(0) + c.cumsum(1)).cumsum(1))
    assert captured(function, *[on_gpu(whole(8, 8))] * 3) == [(2, True), (1, False), (1, True)]
    for n in range(3):
        a, b, c = whole(3, 8, 8) * n
        expected = (a.cumsum(0) + b.cumsum(0) + c.cumsum(1)).cumsum(1)
        assert_array_equal(function(*map(on_gpu, (a, b, c))).numpy(), expected)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_web_of_kernels_shares_its_arena_and_scratch_safely(seed):
    def web(*values):
        values, random = list(values), np.random.default_rng(seed)
        for _ in range(40):
            a, b = (values[n] for n in random.integers(-min(len(values), 6), 0, 2))
            values.append(jn.sort(a - b) if random.random() < 0.4 else (a - b).cumsum(0))
        return jn.stack(values[::5])

    function = jn.jit(web)
    for n in range(5):
        x = [*whole(3, 4, 24, dtype="int64") * n + 1]
        assert_array_equal(function(*map(on_gpu, x)).numpy(), web(*map(jn.tensor, x)).numpy())


def test_the_levels_of_a_loop_follow_its_swapped_carries():
    @jn.op
    def recur(x):
        def body(k, pair):
            a, b = pair
            return (
                jl.compute((8,), lambda i: b[7 - i] + x[k, i]),
                jl.compute((8,), lambda i: a[7 - i] + x[k, i]),
            )

        return jl.loop(x.shape[0], (jl.compute((8,), lambda i: x[0, i]),) * 2, body)

    for actual, expected in zip(recur(on_gpu(whole(9, 8))), recur(whole(9, 8)), strict=True):
        assert_array_equal(actual.numpy(), expected.numpy())


def test_the_launches_of_an_optimizer_do_not_grow_with_its_parameters():
    def trained(count, device):
        weights = [jn.Variable(row, device=device) for row in normal(count, 12)]
        optimizer = jn.optim.AdamW(weights, lr=0.1)

        @jn.jit
        def step(x):
            for weight in weights:
                weight.grad = weight.detach() * x
            optimizer.step()

        return step, weights

    x, (step, weights), (cpu_step, expected) = normal(12), trained(9, gpu()), trained(9, "cpu")
    assert len(captured(step, on_gpu(x))) == len(captured(trained(2, gpu())[0], on_gpu(x)))
    step(on_gpu(x))
    for _ in range(4):
        cpu_step(x)
    assert_allclose([w.numpy() for w in weights], [w.numpy() for w in expected], atol=1e-6)


def test_independent_work_does_not_all_come_alive_at_once():
    def sums(x):
        return [(x + n).cumsum(0).cumsum(1).sum(1) for n in range(30)]

    with OPTIONS.override(level_bytes=(size := whole(32, 32).nbytes)):
        [plan] = plans_of(jn.jit(sums), on_gpu(whole(32, 32)))
    assert plan.assign_buffers(ShapeEnv(())).arena <= 4 * size


def test_a_long_step_checks_its_inputs_first_and_commits_nothing_if_they_fail():
    table, good = jn.Variable(whole(5, 3), device=gpu()), np.array([4, 0])
    step = jn.jit(lambda i: table.assign(table + jn.take(table.cumsum(0).cumsum(1), i, 0).sum(0)))
    with OPTIONS.override(min_launches_to_hoist_checks=1):
        [plan] = plans_of(step, on_gpu(good))
    assert [number for number, kernel in enumerate(plan.kernels) if kernel.errors] == [0]
    expected = whole(5, 3)
    for _ in range(3):
        step(on_gpu(good))
        expected += expected.cumsum(0).cumsum(1)[good].sum(0)
        with pytest.raises(IndexError, match="take"):
            step(on_gpu(good + 1))
    assert_array_equal(table.numpy(), expected)


def test_a_check_of_what_the_plan_computes_stays_in_its_kernel():
    function = jn.jit(lambda x, i: jn.take(x, i.cumsum(0)))
    with OPTIONS.override(min_launches_to_hoist_checks=1), pytest.raises(IndexError):
        function(on_gpu(whole(5)), on_gpu(np.array([3, 3]))).numpy()


def test_the_counters_of_many_layers_advance_in_one_launch():
    def layers(x, counters):
        advanced = []
        for counter in counters:
            x = x.cumsum(0).cumsum(1)
            advanced.append(counter + 1)
        return x, advanced

    counters = [on_gpu(np.array(n)) for n in range(9)]
    launches = captured(jn.jit(layers), on_gpu(whole(2, 2)), counters)
    assert sorted(copies for copies, _ in launches)[-2:] == [1, 9]


def test_the_small_maps_of_a_level_are_one_kernel():
    def maps(x, y, i):
        return x * 2, y.T + 1, jn.take(x, i, 1)

    function, x, y, i = jn.jit(maps), whole(3, 50), whole(7, 2), np.array([49, 0, -1])
    for actual, expected in zip(
        function(*map(on_gpu, (x, y, i))), (x * 2, y.T + 1, x[:, i]), strict=True
    ):
        assert_array_equal(actual.numpy(), expected)
    assert len(jn.explain(function, *map(on_gpu, (x, y, i)))) == 1
    with pytest.raises(IndexError, match="take"):
        function(*map(on_gpu, (x, y, i + 1)))[0].numpy()


def test_the_host_waits_only_for_the_checks_of_a_step_that_commits_halfway(monkeypatch):
    weights = jn.Variable(normal(64, 64), device=gpu())

    @jn.jit
    def step(i):
        weights.grad = None
        (jn.take(weights, i, 0).cumsum(0).cumsum(1) ** 2).sum().backward()
        weights.assign(weights.detach() - weights.grad.cumsum(0).cumsum(1).cumsum(0))

    driver = backend_of(gpu()).memory.driver
    with OPTIONS.override(min_launches_to_hoist_checks=1):
        [plan] = plans_of(step, i := on_gpu(np.arange(64)))
        checks = sum(bool(kernel.errors) for kernel in plan.kernels)
        assert plan.data.commit_point() > checks
        monkeypatch.setattr(execution, "_LONG_TAIL", len(plan.kernels) - checks)
        with mock.patch.multiple(driver, launch=mock.DEFAULT, record_event=mock.DEFAULT) as mocks:
            mocks["record_event"].side_effect = lambda: counts.append(mocks["launch"].call_count)
            counts = []
            step(i)
    assert counts == [checks]
