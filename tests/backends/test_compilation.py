"""Compiling in several processes gives what compiling here gives, whatever befalls them."""

import dataclasses
import shutil
import sys

import pytest
from devices import whole

import jitnet as jn
from jitnet.backends import compilation
from jitnet.backends.compilation import Toolchain
from jitnet.backends.cpu.targets import host
from jitnet.eager.jit.explain import plans_of
from jitnet.errors import CompileError

TOOLCHAIN = Toolchain("jitnet.backends.cpu.llvm.toolchain", host())


@pytest.fixture
def routines():
    """Enough kernels for two workers."""
    plans = [plans_of(jn.op(lambda x: x * x), whole(n))[0] for n in range(2, 10)]
    return [routine for plan in plans for routine in plan.kernels]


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


def test_workers_give_each_routine_its_own_code(routines, compiled_here):
    found = {routine.source: code for routine, code in TOOLCHAIN.compile(routines)}
    assert not compiled_here
    assert found == {routine.source: TOOLCHAIN.object_code(routine.source) for routine in routines}


def test_a_kernel_that_fails_in_a_worker_raises_here(routines, compiled_here):
    broken = dataclasses.replace(routines[0], source="not a kernel")
    with pytest.raises(CompileError, match="not a kernel"):
        list(TOOLCHAIN.compile([*routines, broken]))
    assert compiled_here == [broken.source]


def test_the_work_of_workers_that_die_is_done_here(routines, compiled_here, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    finished = [routine.source for routine, _ in TOOLCHAIN.compile(routines)]
    assert sorted(finished) == sorted(compiled_here) == sorted(r.source for r in routines)
