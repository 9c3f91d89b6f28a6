"""Compiling in worker processes gives the same code as compiling in this one, even if they fail."""

import dataclasses
import shutil
import sys

import pytest
from devices import whole

import jitnet as jn
from jitnet.backends import compilation
from jitnet.backends.compilation import Toolchain
from jitnet.backends.cpu.targets import host
from jitnet.backends.llvm import numba_frontend
from jitnet.backends.llvm.tiles import TileType
from jitnet.eager.jit.explain import plans_of
from jitnet.errors import CompileError

TOOLCHAIN = Toolchain("jitnet.backends.cpu.llvm.toolchain", host())


@pytest.fixture
def kernels():
    """Enough kernels for two workers."""
    plans = [plan for n in range(2, 10) for plan in plans_of(jn.op(lambda x: x * x), whole(n))]
    return [kernel for plan in plans for kernel in plan.kernels]


@pytest.fixture
def compiled_here(monkeypatch):
    """The sources that this process compiles itself, with two workers at hand."""
    monkeypatch.setattr(compilation, "cores", lambda: 2)
    monkeypatch.setattr(compilation, "_MAX_WORKERS", 2)
    sources, object_code = [], Toolchain.object_code

    def noted(self, source):
        sources.append(source)
        return object_code(self, source)

    monkeypatch.setattr(Toolchain, "object_code", noted)
    return sources


def test_workers_give_each_kernel_its_own_code(kernels, compiled_here):
    found = {kernel.source: code for kernel, code in TOOLCHAIN.compile(kernels)}
    assert not compiled_here
    assert found == {kernel.source: TOOLCHAIN.object_code(kernel.source) for kernel in kernels}


def test_a_kernel_that_fails_in_a_worker_raises_here(kernels, compiled_here):
    broken = dataclasses.replace(kernels[0], source="not a kernel")
    with pytest.raises(CompileError, match="not a kernel"):
        list(TOOLCHAIN.compile([*kernels, broken]))
    assert compiled_here == [broken.source]


def test_the_work_of_workers_that_die_is_done_here(kernels, compiled_here, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    finished = [kernel.source for kernel, _ in TOOLCHAIN.compile(kernels)]
    assert sorted(finished) == sorted(compiled_here) == sorted(r.source for r in kernels)


def test_lowered_integer_arithmetic_may_wrap():
    source = "def f(n):\n    for i in range(n):\n        n = n * i + i - 1\n    return n"
    module, _ = numba_frontend.lower(numba_frontend.evaluate(source)["f"], [TileType("i64")], "")
    assert " mul i64 " in str(module)
    assert " nsw " not in str(module)
