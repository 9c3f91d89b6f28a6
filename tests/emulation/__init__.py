"""A GPU on the host, so that the CUDA schedules and runtime are tested where there is no card.

It checks their logic against our reading of PTX. Only a run on a card checks that reading.
"""

import contextlib
import ctypes
import functools
import itertools
import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

import jitnet as jn
from jitnet.backends.compilation import Toolchain
from jitnet.backends.cuda.backend import CudaBackend
from jitnet.backends.cuda.runtime import driver
from jitnet.backends.cuda.runtime.driver import Handle
from jitnet.backends.cuda.targets import Target
from jitnet.utils.memory import aligned_empty

CAPACITY = 1 << 33
_RUNNING, _NAMES = threading.RLock(), itertools.count()


@functools.cache
def _linker():
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("gpu.c"), f"{folder}/gpu.so"
        flags = "-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fcf-protection=none"
        subprocess.run(["cc", *flags, source, "-o", built, "-lm"], check=True)
        llvm.load_library_permanently(built)
        library = ctypes.CDLL(built)
    library.launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 3
    return library


class Driver:
    """Replaces `jitnet.backends.cuda.runtime.driver.Driver`. Fresh memory is full of NaNs."""

    ordinal, is_capturing = 0, False

    def __init__(self, capability):
        self.target, self.capacity, self.replays = Target.typical(capability), CAPACITY, 0
        self._library, self._blocks, self._captured = _library(), {}, None

    def __enter__(self):
        _RUNNING.acquire()

    def __exit__(self, *_):
        _RUNNING.release()

    def synchronize(self):
        """All work is done at once."""

    record_event = wait_event = wait_for_others = make_others_wait = synchronize
    current, fenced = contextlib.nullcontext, driver.Driver.fenced

    def order(self, first, second):
        """There is only one stream."""

    def allocate(self, size):
        if size > self.memory()[0]:
            raise jn.OutOfMemoryError
        block = aligned_empty((size,), np.dtype("uint8"))
        block[:] = 0xFF
        self._blocks[block.ctypes.data] = block
        return block.ctypes.data

    pinned = allocate

    def free(self, address):
        del self._blocks[address]

    def memory(self):
        return self.capacity - sum(map(len, self._blocks.values())), self.capacity

    def copy(self, target, source, size):
        ctypes.memmove(target, source, size)

    def load(self, code, shared_bytes):
        """By LLVM's linker, since tensor maps are writable data, which no CPU kernel has."""
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        return Handle(library.export_symbol("start").link(_linker(), f"kernel{next(_NAMES)}"))

    def _start(self, action, waits=True):
        """A launch that does not wait runs first in its level, to expose a missed dependency."""
        if self._captured is None:
            action()
        elif waits:
            self._captured.append([action])
        else:
            self._captured[-1].insert(0, action)

    def launch(self, kernel, shape, words):
        assert shape.blocks > 0
        for copy in range(shape.copies):
            own = [word + 8 * (copy and copy * self._is_entry(word)) for word in words]
            table = (ctypes.c_int64 * len(words))(*own)
            start = functools.partial(self._library.launch, kernel.value["start"], table)
            self._start(functools.partial(start, *shape[:3]), words[-1] and not copy)

    def _is_entry(self, word):
        """Whether `word` points to an entry of a graph's argument table."""
        return word % 2 and any(0 < word - at < len(block) for at, block in self._blocks.items())

    def capture(self, work):
        self._captured = []
        work()
        graph, self._captured = Handle(self._captured), None
        return graph

    def replay(self, graph):
        self.replays += 1
        for action in itertools.chain(*graph.value):
            action()

    def timing_event(self):
        event = Handle(None)
        self._start(lambda: setattr(event, "value", time.perf_counter_ns()))
        return event

    def nanoseconds(self, start, stop):
        return stop.value - start.value


def backend(capability):
    """A new backend on an emulated GPU."""
    emulated = CudaBackend.on(Driver(capability))
    emulated._toolchain = Toolchain("emulation.toolchain", emulated._machine)
    emulated.plan_targets = [f"emulated {name}" for name in emulated.plan_targets]
    return emulated


def device(capability=90):
    """The name of an emulated GPU. Without a C compiler the test is skipped."""
    if not shutil.which("cc"):
        pytest.skip("the emulated GPU needs a C compiler")
    if (name := f"emulated-sm_{capability}") not in jn.devices():
        jn.register_backend(name, backend(capability))
    return name
