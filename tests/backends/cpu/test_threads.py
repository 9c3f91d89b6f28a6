"""Threads and processes: no result depends on how many there are, or on who calls."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import user_ops
from devices import counted, in_new_process, normal, whole
from properties import assert_equal

import jitnet as jn
import jitnet.lang as jl
from jitnet.compiler.options import OPTIONS


@pytest.fixture(autouse=True)
def restored_threads():
    before = jn.get_threads()
    yield
    jn.set_threads(before)


@jn.op
def accumulate(x, indices):
    return jl.scatter(x, x.shape, lambda i, j: ((indices[i], j), x[i, j]))


@jn.op
def gather(x, indices):
    return jl.compute(indices.shape, lambda i: x[indices[i]])


WORK = {
    "map": lambda: jn.tanh(normal(300_001)),
    "rows": lambda: user_ops.softmax(normal(301, 515)),
    "one long sum": lambda: jn.sum(normal(1_000_003)),
    "column sums": lambda: jn.sum(normal(2001, 131), axis=0),
    "matmul": lambda: user_ops.matmul(normal(203, 301), normal(301, 157)),
    "convolution": lambda: user_ops.conv2d(normal(2, 9, 31, 33), normal(35, 9, 3, 3)),
    "scan": lambda: user_ops.decay(normal(301, 515)),
    "scatter": lambda: accumulate(normal(301, 515), np.arange(301) % 7),
    "sort": lambda: jn.argsort(whole(101, 515)),
}


@pytest.mark.parametrize("work", WORK)
def test_bits_are_equal_at_any_number_of_threads(work):
    results = set()
    for threads in 1, 2, 3, 3, 1:
        jn.set_threads(threads)
        results.add(WORK[work]().numpy().tobytes())
    assert len(results) == 1


def test_a_bounds_error_in_any_task_reaches_the_caller_and_spoils_no_later_call():
    jn.set_threads(3)
    x, indices = whole(10), np.arange(400_000) % 10
    for bad in 0, 200_000, 399_999:
        with pytest.raises(jn.BoundsError):
            gather(x, np.where(np.arange(400_000) == bad, 10, indices))
        assert_equal(gather(x, indices), x[indices])


@pytest.mark.parametrize("threads", [1, 3])
def test_python_threads_share_an_op_from_its_first_call(threads):
    jn.set_threads(threads)
    gemms = jn.jit(lambda a, b: user_ops.matmul(user_ops.matmul(a, b), b))

    def work(number):
        a, b = whole(60 + number % 3, 70) + number % 5, whole(70, 70)
        return np.array_equal(gemms(a, b), a @ b @ b)

    with counted() as cost, ThreadPoolExecutor(4) as callers:
        assert all(callers.map(work, range(200)))
    assert cost.traces == 2


def test_a_forked_child_runs_old_kernels_and_compiles_new_ones():
    source = """
        import os, signal
        import numpy as np
        import jitnet as jn
        from devices import whole
        from user_ops import axpy, matmul

        a = whole(200, 200)
        matmul(a, a)
        if (child := os.fork()) == 0:
            signal.alarm(120)
            right = np.array_equal(matmul(a, a), a @ a) and np.array_equal(axpy(a, a), 4 * a)
            os._exit(0 if right and jn.get_threads() == 3 else 1)
        print(os.waitpid(child, 0)[1], np.array_equal(matmul(a, a), a @ a))
    """
    assert in_new_process(source, JITNET_THREADS=3).split() == ["0", "True"]


@pytest.mark.parametrize("count", [0, -1, 1.5, "many", None])
def test_the_number_of_threads_must_be_a_positive_integer(count):
    with pytest.raises(jn.ArgumentError, match="number of threads"):
        jn.set_threads(count)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_time_sliced_kernel_covers_its_grid_and_counts_as_one_launch(threads, monkeypatch):
    monkeypatch.setattr(OPTIONS, "time_slice_work", 1 << 17)
    jn.set_threads(threads)
    a, b = whole(301, 70), whole(70, 500)
    with jn.profile() as profile:
        assert_equal(jn.op(user_ops.matmul.__wrapped__)(a, b), a @ b)
    assert [kernel.launches for kernel in profile.kernels] == [1]
