"""The CPU as a backend."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from jitnet.backends.cpu import compilation, linking, nests, products, targets, threads
from jitnet.backends.cpu.encoding import CpuRoutine
from jitnet.backends.cpu.execution import Execution
from jitnet.backends.cpu.targets import RUNNER, Target
from jitnet.backends.host import HostStorage
from jitnet.backends.protocol import Routine, Runner, Script
from jitnet.compiler.contraction import contraction_of
from jitnet.compiler.program import Kernel


class CpuBackend(HostStorage):
    """Generates kernels for a processor: by default, this machine's."""

    def __init__(self, machine: Target | None = None) -> None:
        self._machine = machine or targets.host()
        self.target = f"cpu:{self._machine.cpu}"

    @cached_property
    def support(self) -> Sequence[Routine]:
        """The runner."""
        digest = compilation.digest(RUNNER, self._machine)
        return [Routine(Kernel((), ()), "", RUNNER, digest, (), ())]

    def schedule(self, kernel: Kernel) -> Routine:
        """Picks the schedule from the kernel's structure, and writes its source."""
        product = contraction_of(kernel)
        tiled = product and products.schedule(kernel, product, self._machine)
        name, function, grid = tiled or nests.schedule(kernel, self._machine)
        source = function.text()
        return CpuRoutine(
            kernel,
            name,
            source,
            compilation.digest(source, self._machine),
            operands=tuple(function.operands),
            faults=tuple(function.faults),
            scratch=tuple(size for _, size in function.scratch.values()),
            uniforms=tuple(function.uniforms),
            grid=grid,
        )

    def compile(self, routines: Sequence[Routine]) -> Iterator[tuple[Routine, bytes]]:
        """The object code of each routine."""
        sources = [routine.source for routine in routines]
        for position, code in compilation.compile_all(sources, self._machine, threads.cores()):
            yield routines[position], code

    def load(self, routine: Routine, code: bytes) -> Any:
        """Links the code into this process."""
        symbols = ("jitnet_run", "jitnet_serve") if routine.source == RUNNER else ("kernel",)
        return linking.link(code, *symbols)

    def assembly(self, routine: Routine) -> str:
        """The routine's instructions."""
        return str(compilation.toolchain().assembly(routine.source, self._machine))

    def prepare(self, script: Script) -> Runner:
        """The script as a table for the native runner."""
        return Execution(script)
