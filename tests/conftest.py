"""Settings that all tests share. This folder is on `sys.path`, for the shared helpers."""

import gc
import importlib
import os
import signal
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

# A shell's background job ignores Ctrl-C, so the tests that press it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

if "JITNET_CACHE_DIR" not in os.environ:  # a test run neither reads nor fills the user's cache
    _CACHE = tempfile.TemporaryDirectory(prefix="jitnet-tests-")
    os.environ["JITNET_CACHE_DIR"] = _CACHE.name

importlib.import_module("jitnet.compiler.options").OPTIONS.verify = True

if "PYTEST_XDIST_WORKER" in os.environ:  # every core is busy, so more compilers would only cost
    importlib.import_module("jitnet.backends.compilation")._MAX_WORKERS = 1

if capability := os.environ.get("EMULATED_GPU"):  # such as 90: "cuda" is then a GPU on the host
    jitnet, emulation = map(importlib.import_module, ("jitnet", "emulation"))
    jitnet.register_backend("cuda", emulation.backend(int(capability)))


def pytest_collection_finish():
    """Spares the garbage collector a tenth of the run: compiling makes many objects that stay."""
    gc.freeze()
    gc.set_threshold(100_000)
