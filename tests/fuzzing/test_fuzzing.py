"""A few seeds of each kind of trial, and proof that the guards catch what they are there for."""

import contextlib
import dataclasses
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from conformance import workers
from devices import gpu, whole
from fuzzing import guards, layers, trials

import jitnet as jn
from jitnet.backends.cpu.backend import CpuBackend

QUICK = [
    ("graph", "reference", range(20)),
    ("graph", "reference", [1033730]),  # a Concat with an empty part of other sizes
    ("graph", "cpu", range(20, 22)),
    ("tiles", "cpu", range(3)),
    ("nest", "reference", range(20)),
    ("layers", "cpu", range(2)),
    ("index", "oracle", range(10)),
    ("transform", "reference", range(4)),
    ("writes", "reference", range(6)),
    ("writes", "cpu", [1058]),  # an update that is split off a row's reduction
    ("function-gradient", "cpu", [1020042]),  # a fused scan that loads a 0-d operand
    ("program-gradient", "cpu", [1029975]),  # an argmax that computed its sums twice
    ("integers", "cpu", range(3)),
    ("quantized", "reference", range(40)),
    ("quantized", "cpu", range(8)),
    ("quantized", "cpu", [1042789]),  # blocks of weights that are decoded into a panel
    ("recurrence", "cpu", range(2)),
    ("filter", "cpu", range(43, 45)),  # the second runs Winograd between guard pages
    ("tiles", "sm_90", range(3, 5)),
    ("attention", "sm_90", range(1)),
    ("token", "sm_90", range(2)),
    ("bit-fields", "sm_90", range(3)),
    ("onnx-file", "reference", range(150)),
    ("layer-list", "reference", range(100)),
]


@pytest.mark.parametrize(("kind", "device", "seeds"), QUICK, ids=str)
def test_seeded_trials_pass(kind, device, seeds):
    faults = {seed: trials.failure_of((kind, seed), device) for seed in seeds}
    assert {seed: fault for seed, fault in faults.items() if fault} == {}


def test_a_failure_says_how_to_replay_it():
    command = [sys.executable, "-m", "tests.fuzzing", "--timeout=1e-6", "--replay=index:5"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "FAILED --device cpu --replay index:5  it ran out of time" in done.stdout


def sabotaged(task):
    """What a kernel gives between guards, if the text `right` in its source becomes `wrong`."""
    (right, wrong, at_end), schedule = task, CpuBackend.schedule

    def changed(backend, kernel):
        scheduled = schedule(backend, kernel)
        assert right in scheduled.source, scheduled.source
        source = scheduled.source.replace(right, wrong)
        return dataclasses.replace(
            scheduled, source=source, digest=backend._toolchain.digest(source)
        )

    try:
        with (
            mock.patch.object(CpuBackend, "schedule", changed),
            guards.guarded("cpu", at_end) as on,
        ):
            zeros = jn.tensor(whole(256) * 0, device=on)  # several tiles, even of 64 lanes
            return str(jn.op(lambda x: x + 1)(zeros).numpy().max())
    except AssertionError as error:
        return str(error)


def test_the_guards_catch_a_kernel_that_strays():
    crash = "its process ended with SIGSEGV"
    expected = {
        ("load(x0, i0,", "load(x0, i0,", True): "1.0",
        ("load(x0, i0,", "load(x0, i0 + 1,", True): crash,
        ("store(out0, i0,", "store(out0, i0 - 1,", False): crash,
        (
            "store(out0, i0,",
            "store(out0, i0 - 1,",
            True,
        ): "byte -4 of a buffer of 1024 bytes was written",
        ("store(out0, i0,", "store(out0, 0,", True): "nan",
    }
    assert dict(workers.each(sabotaged, list(expected), jobs=1, timeout=120)) == expected


def test_a_guarded_gpu_finds_a_write_beside_a_buffer():
    with (
        pytest.raises(AssertionError, match="byte 12 of a buffer of 12 bytes"),
        contextlib.ExitStack() as stack,
    ):
        x = jn.tensor(whole(3), device=stack.enter_context(guards.guarded(gpu())))._data
        with x.memory.driver:
            x.memory.driver.copy(x.address + 12, x.address, 4)


def test_a_gradient_may_take_either_side_of_a_near_tie_and_of_nothing_else():
    def check(gradient):
        x, numbers = np.float32([1, 1 + 1e-7, 0.999]), np.random.default_rng(0)
        layers.assert_equal_nearby([gradient], lambda x: [np.eye(3)[x.argmax()]], x, numbers, 12)

    check(np.eye(3)[0])
    check(np.eye(3)[1])
    with pytest.raises(AssertionError):
        check(np.eye(3)[2])
