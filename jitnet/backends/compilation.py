"""Compiles kernel source to object code, in this process or in a compile server."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.backends.compile_server import CompileServer
from jitnet.backends.cores import cores
from jitnet.backends.fingerprint import generator_digest
from jitnet.backends.protocol import Compiled, ScheduledKernel
from jitnet.errors import CompileError, JitnetError

_WORTH_A_SERVER = 8  # kernels
_MAX_WORKERS = 16


@dataclass(frozen=True)
class Toolchain:
    """A target, and a module with `object_code(source, target)` and `assembly(source, target)`.

    The module is imported lazily because it imports numba, which a warm start never needs.
    """

    module: str
    target: tuple[Any, ...]
    tools: str = ""
    """Identifies the external tools that the module runs."""

    def digest(self, source: str) -> str:
        """The cache key of `source`, which changes whenever its object code could."""
        text = repr((source, self)).encode()
        return hashlib.sha256(generator_digest() + text).hexdigest()[:32]

    def assembly(self, source: str) -> str:
        """The assembly text of `source`."""
        return str(self.load().assembly(source, self.target))

    def warm_up(self, kernels: Sequence[ScheduledKernel]) -> None:
        """Starts a compile server on `kernels`, if this process has yet to import numba."""
        if self.module not in sys.modules and (server := self._server(True, kernels)):
            server.release()

    def submit(self, kernels: Iterable[ScheduledKernel]) -> None:
        """Starts compiling `kernels`, if a server is waiting. Only then are they looked at."""
        if server := CompileServer.idle(self):
            server.submit([kernel.source for kernel in kernels])

    def compile(self, kernels: Sequence[ScheduledKernel]) -> Compiled:
        """Compiles `kernels`, in parallel if there are enough of them or a server is waiting."""
        pending = dict(enumerate(sorted(kernels, key=lambda kernel: -len(kernel.source))))
        is_quick = len(kernels) <= (self.module in sys.modules)
        if not is_quick and (server := self._server(len(kernels) >= _WORTH_A_SERVER)):
            for number, code in server.compile([kernel.source for kernel in pending.values()]):
                if code is not None:
                    yield pending.pop(number), code
        for kernel in pending.values():  # includes what failed in a worker, to raise its error
            yield kernel, self.object_code(kernel.source)

    def _server(
        self, may_start: bool, warm_up: Sequence[ScheduledKernel] = ()
    ) -> CompileServer | None:
        server, workers = CompileServer.idle(self), min(cores(), _MAX_WORKERS)
        can_start = workers > 1 and sys.executable and not getattr(sys, "frozen", False)
        if server is None and may_start and can_start:
            with contextlib.suppress(OSError):
                return CompileServer(self, workers, [kernel.source for kernel in warm_up])
        return server

    def load(self) -> Any:
        """Imports the module."""
        return importlib.import_module(self.module)

    def object_code(self, source: str) -> bytes:
        """Compiles `source` in this process."""
        try:
            return bytes(self.load().object_code(source, self.target))
        except JitnetError:
            raise
        except Exception as error:
            raise CompileError(f"this kernel did not compile: {error}\n{source}") from error
