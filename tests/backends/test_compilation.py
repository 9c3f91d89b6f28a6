"""Compiling in worker processes gives the same code as compiling in this one, even if they fail."""

import dataclasses
import shutil
import sys

import numpy as np
import onnx
import pytest
from devices import in_new_process, whole

import jitnet as jn
from jitnet.backends import compilation, compile_server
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
    compile_server._stop_idle()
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


def test_a_server_takes_the_next_batch_and_then_ends(kernels, compiled_here, monkeypatch):
    list(TOOLCHAIN.compile(kernels))
    server = compile_server._IDLE[TOOLCHAIN]
    monkeypatch.setattr(compile_server, "_IDLE_SECONDS", 0)
    assert len(list(TOOLCHAIN.compile(kernels[:2]))) == 2
    server._timer.join()
    assert (compiled_here, server._process.returncode) == ([], 0)


def test_kernels_that_were_submitted_early_are_claimed_by_a_later_batch(kernels, compiled_here):
    others = [dataclasses.replace(x, source=x.source + "# again") for x in kernels]
    list(TOOLCHAIN.compile(others))
    for kernel in kernels[:5]:
        TOOLCHAIN.submit([kernel])
    found = {kernel.source: code for kernel, code in TOOLCHAIN.compile(kernels[3:])}
    assert not compiled_here
    assert found == {kernel.source: TOOLCHAIN.object_code(kernel.source) for kernel in kernels[3:]}


def test_a_batch_that_is_abandoned_does_not_answer_the_next(kernels, compiled_here):
    next(abandoned := TOOLCHAIN.compile(kernels))
    abandoned.close()
    assert TOOLCHAIN not in compile_server._IDLE
    for kernel, code in TOOLCHAIN.compile(kernels[:2]):
        assert code == TOOLCHAIN.object_code(kernel.source)


def test_a_large_model_starts_the_server_as_it_loads(tmp_path):
    weights = onnx.numpy_helper.from_array(np.ones((256, 256), np.float32), "w")
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[1,256] x) => (float[1,256] y) '
        "{ y = MatMul(x, w) }"
    )
    model.graph.initializer.append(weights)
    onnx.save(model, path := str(tmp_path / "model.onnx"))
    source = f"""
        import sys, numpy as np, jitnet as jn
        from jitnet.backends import compilation, compile_server

        compilation.cores, compile_server._IDLE_SECONDS = lambda: 2, 600
        y = jn.load({path!r}).run(dict(x=np.ones((1, 256), np.float32)))["y"]
        print(y.min(), y.max(), "numba" in sys.modules)
    """
    assert (
        in_new_process(source, JITNET_CACHE_DIR=tmp_path / "cache").strip() == "256.0 256.0 False"
    )


def test_lowered_integer_arithmetic_may_wrap():
    source = "def f(n):\n    for i in range(n):\n        n = n * i + i - 1\n    return n"
    module, _ = numba_frontend.lower(numba_frontend.evaluate(source)["f"], [TileType("i64")], "")
    assert " mul i64 " in str(module)
    assert " nsw " not in str(module)
