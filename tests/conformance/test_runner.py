"""The runner's own parts: its strictness, and its survival of a crash or a hang."""

import signal
import time

import numpy as np
import pytest
from conformance import checking, workers

ONE = np.ones(2, "float32")


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (ONE * 1.01, ONE),
        (ONE * np.nan, ONE),
        (ONE[:1], ONE),
        (ONE.astype("float64"), ONE),
        (np.array([100_001]), np.array([100_000])),
        ([ONE], [ONE, ONE]),
        ([ONE], ONE),
        ([], None),
    ],
)
def test_a_difference_of_any_kind_fails(actual, expected):
    checking.compare(expected, expected, 1e-3, 1e-7)
    with pytest.raises(AssertionError):
        checking.compare(actual, expected, 1e-3, 1e-7)


def test_a_crash_loses_no_other_task():
    tasks = [signal.SIGKILL, signal.SIGCHLD]  # a process ignores the second
    outcomes = list(workers.each(signal.raise_signal, tasks, jobs=1, timeout=60))
    assert outcomes == [(signal.SIGKILL, "its process ended with SIGKILL"), (signal.SIGCHLD, None)]


def test_a_hang_loses_no_other_task():
    outcomes = list(workers.each(time.sleep, [600, 0], jobs=1, timeout=1))
    assert outcomes == [(600, "it ran out of time"), (0, None)]
