"""Getting source compiled: here if there is little of it, and otherwise by several processes."""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import json
import os
import selectors
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import llvmlite

from jitnet.backends.cpu.targets import Target
from jitnet.errors import CompileError

_KERNELS_A_WORKER = 4  # fewer would not pay for starting a process
_MOST_WORKERS = 16
_NATIVE = "jitnet.backends.cpu.native"
_HERE = Path(__file__).parent


def toolchain() -> Any:
    """The module that compiles. Importing it imports numba, which a warm start never does."""
    return importlib.import_module(f"{_NATIVE}.toolchain")


@functools.cache
def _toolchain_digest() -> bytes:
    """Covers all that turns source into code: our own part, and the versions of the rest."""
    numba = importlib.util.find_spec("numba")
    if numba is None or numba.origin is None:
        raise CompileError("numba is not installed, and the cpu device needs it")
    files = [*sorted(_HERE.glob("native/*.py")), _HERE / "words.py"]
    files.append(Path(numba.origin).with_name("_version.py"))
    return hashlib.sha256(
        b"\0".join([llvmlite.__version__.encode(), *map(Path.read_bytes, files)])
    ).digest()


def digest(source: str, target: Target) -> str:
    """A name for the code of `source` that changes whenever that code could."""
    return hashlib.sha256(_toolchain_digest() + repr((source, target)).encode()).hexdigest()[:32]


def compile_all(sources: Sequence[str], target: Target, cores: int) -> Iterator[tuple[int, bytes]]:
    """The position and the object code of each source, as they are finished."""
    pending = dict(
        sorted(enumerate(sources), key=lambda item: len(item[1]))
    )  # the longest go first
    workers = min(cores, len(sources) // _KERNELS_A_WORKER, _MOST_WORKERS)
    if workers > 1 and sys.executable and not getattr(sys, "frozen", False):
        yield from _in_workers(pending, target, workers)
    for position, source in pending.items():  # with whatever a worker failed at, for its error
        try:
            yield position, toolchain().object_code(source, target)
        except Exception as error:
            raise CompileError(f"this kernel did not compile: {error}\n{source}") from error


def _in_workers(pending: dict[int, str], target: Target, count: int) -> Iterator[tuple[int, bytes]]:
    """Empties `pending` in fresh interpreters, which never import the user's script."""
    start = f"import sys; sys.path[:] = sys.argv[1:]; import {_NATIVE}.worker as w; w.main()"
    command = [sys.executable, "-c", start, str(_HERE.parents[2]), *map(str, sys.path)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    queue = list(pending)

    def assign(worker: Any) -> None:
        if queue:
            worker.stdin.write(json.dumps([pending[queue[-1]], target]).encode() + b"\n")
            worker.stdin.flush()
            busy.register(worker.stdout, selectors.EVENT_READ, (worker, queue.pop()))

    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
        busy = stack.enter_context(selectors.DefaultSelector())
        for _ in range(count):
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            worker = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL, **pipes)
            stack.enter_context(worker)
            stack.callback(worker.kill)
            assign(worker)
        while busy.get_map():
            for key, _ in busy.select():
                worker, position = busy.unregister(key.fileobj).data
                reply = json.loads(worker.stdout.readline())
                assign(worker)
                if "code" in reply:
                    del pending[position]
                    yield position, base64.b64decode(reply["code"])
