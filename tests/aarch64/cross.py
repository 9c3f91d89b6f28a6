"""Lets an emulated Python compile its kernels in a native one, which is many times faster."""

import functools
import os
import pickle
import subprocess
import threading
from pathlib import Path

from jitnet.backends import compilation


def compile_in(python):
    """From now on, kernels are compiled by the interpreter `python`."""
    emulated = compilation.Toolchain.object_code

    @functools.cache
    def worker(_process, _thread):
        command = [python, "-c", "from jitnet.backends.worker import main; main()"]
        environment = {name: x for name, x in os.environ.items() if name != "PYTHONHOME"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **pipes)

    def object_code(toolchain, source):
        native = worker(os.getpid(), threading.get_ident())
        pickle.dump((toolchain, source), native.stdin)
        native.stdin.flush()
        return pickle.load(native.stdout) or emulated(toolchain, source)  # which raises the error

    compilation.Toolchain.object_code, compilation._MAX_WORKERS = object_code, 1
