"""Lets an emulated Python compile its kernels in a native one, which is many times faster."""

import os
import subprocess
import sys
from unittest import mock

from jitnet.backends import compilation
from jitnet.backends.compile_server import CompileServer


def compile_in(python):
    """From now on, kernels are compiled by a server that runs in the interpreter `python`."""
    emulated = compilation.Toolchain.object_code

    def start(toolchain):
        environment = {name: x for name, x in os.environ.items() if name != "PYTHONHOME"}
        as_native = mock.patch.multiple(sys, executable=python, path=native_path)
        with as_native, mock.patch.dict(os.environ, environment, clear=True):
            return CompileServer(toolchain, 1)

    def object_code(toolchain, source):
        server = CompileServer.idle(toolchain) or start(toolchain)
        [(_, code)] = server.compile([source])
        return code or emulated(toolchain, source)  # which raises the error

    listing = [python, "-I", "-c", "import sys; print(*sys.path, sep='\\n')"]
    native_path = subprocess.check_output(listing, text=True).splitlines()
    compilation.Toolchain.object_code, compilation._MAX_WORKERS = object_code, 1
