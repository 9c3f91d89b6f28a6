"""Running index functions on each device, and counting what that took."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import emulation
import numpy as np
import pytest
from aarch64 import cross

import jitnet as jn
from jitnet.backends.cpu.backend import CpuBackend
from jitnet.backends.cpu.targets import ARCHITECTURES, host
from jitnet.backends.cuda.backend import CudaBackend
from jitnet.runtime.devices import backend_of
from jitnet.utils import pytree

if native := os.environ.get("NATIVE_PYTHON"):  # set by `make aarch64`
    cross.compile_in(native)

HAS_GPU = "cuda" in jn.devices()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
CUDA = pytest.param("cuda", marks=needs_gpu)
COMPILED = "cuda" if HAS_GPU else "cpu"
"""The device for tests that compile on only one."""

on_each_device = pytest.mark.parametrize("device", ["reference", "cpu", CUDA])


def with_vectors_of(arch):
    """The name of a device that runs here, with the vector width and registers of `arch`."""
    name, other = f"cpu-as-{arch}", ARCHITECTURES[arch]
    if name not in jn.devices():
        machine = host()._replace(vector_bytes=other.vector_bytes, registers=other.registers)
        jn.register_backend(name, CpuBackend(machine))
    return name


def without_fma():
    """The name of a device that runs here, with the instructions of an x86 from before AVX."""
    if not host().triple.startswith("x86"):
        pytest.skip("it needs an x86 processor")
    if (name := "cpu-as-westmere") not in jn.devices():
        machine = host()._replace(cpu="westmere", features="", vector_bytes=16, registers=16)
        jn.register_backend(name, CpuBackend(machine))
    return name


def gpu(capability=90):
    """The name of a device with the schedules of a GPU generation: a card, or else an emulation."""
    if not HAS_GPU or os.environ.get("EMULATED_GPU"):
        return emulation.device(capability)
    driver = backend_of("cuda").memory.driver
    card = driver.target
    if capability > card.capability or (capability == 90 and card.capability != 90):
        pytest.skip(f"this card cannot run sm_{capability}")
    if capability == card.capability:
        return "cuda"
    if (name := f"cuda-as-sm_{capability}") not in jn.devices():
        jn.register_backend(name, CudaBackend.on(driver, capability))
    return name


def runner(function, device):
    """`function` as an op that takes and returns arrays, and runs on `device`."""
    op = jn.op(function)

    def placed(x):
        return jn.tensor(x, device=device) if isinstance(x, np.ndarray) else x

    def fetched(x):
        return x.numpy() if isinstance(x, jn.Tensor) else x

    def run(*args, **statics):
        return pytree.map_leaves(fetched, op(*pytree.map_leaves(placed, args), **statics))

    return run


def whole(*shape, dtype="float32"):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.asarray(np.random.default_rng([7, *shape]).integers(-4, 5, shape), dtype)


def normal(*shape, dtype="float32"):
    return np.asarray(np.random.default_rng([7, *shape]).standard_normal(shape), dtype)


@contextlib.contextmanager
def counted():
    """How far each of `jn.stats()` moved in a block; read it after the block."""
    before, moved = dataclasses.asdict(jn.stats()), types.SimpleNamespace()
    yield moved
    vars(moved).update({name: getattr(jn.stats(), name) - old for name, old in before.items()})


def in_new_process(script, **environment):
    """What `script` prints, in a fresh interpreter that imports this very package."""
    paths = os.pathsep.join([str(Path(jn.__file__).parents[1]), str(Path(__file__).parent)])
    settings = {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=os.environ | {"PYTHONPATH": paths} | settings,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
