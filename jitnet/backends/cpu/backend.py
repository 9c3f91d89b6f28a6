"""Implements the backend protocol for CPUs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from jitnet.backends.cpu import targets
from jitnet.backends.cpu.runtime import loader
from jitnet.backends.cpu.runtime.assembler import Bytecode
from jitnet.backends.cpu.runtime.execution import CpuRunner
from jitnet.backends.cpu.targets import Target
from jitnet.backends.host import HostStorage
from jitnet.backends.protocol import (
    CommandList,
    Compiled,
    KernelSpec,
    Runner,
    ScheduledKernel,
    SizeOf,
    Sizes,
)
from jitnet.utils.lazy import LazyModule

if TYPE_CHECKING:
    from jitnet.backends import compilation
    from jitnet.backends.cpu import cost_model as costs
    from jitnet.backends.cpu import scheduling
    from jitnet.compiler.ir.kernel import Kernel
else:
    compilation = LazyModule("jitnet.backends.compilation")
    costs = LazyModule("jitnet.backends.cpu.cost_model")
    scheduling = LazyModule("jitnet.backends.cpu.scheduling")


class CpuBackend(HostStorage):
    """A `Backend` that generates and runs kernels for a CPU, by default this machine's."""

    def __init__(self, machine: Target | Callable[[], Target] = targets.host) -> None:
        """A function is called when the machine is first needed."""
        self._given = machine

    @cached_property
    def _machine(self) -> Target:
        return self._given() if callable(self._given) else self._given

    @cached_property
    def target(self) -> str:
        return f"cpu:{self._machine.cpu}"

    @cached_property
    def cost_model(self) -> costs.CpuCostModel:
        return costs.CpuCostModel(self._machine)

    @cached_property
    def plan_targets(self) -> Sequence[str]:
        generic = [x for x in targets.ARCHITECTURES.values() if self._machine.runs(x)]
        generic.sort(key=lambda x: -x.vector_bytes)
        return list(map(repr, dict.fromkeys([self._machine, *generic])))

    @cached_property
    def _toolchain(self) -> compilation.Toolchain:
        return compilation.Toolchain("jitnet.backends.cpu.llvm.toolchain", self._machine)

    @cached_property
    def runtime_library(self) -> Sequence[ScheduledKernel]:
        """The native plan runner."""
        return [scheduling.runner(self._toolchain)]

    def schedule(self, kernel: Kernel) -> ScheduledKernel:
        return scheduling.schedule(kernel, self._machine, self._toolchain)

    def describe(self, kernel: ScheduledKernel, size: SizeOf) -> KernelSpec:
        return scheduling.describe(kernel, size)

    def warm_up(self, kernels: Sequence[ScheduledKernel]) -> None:
        self._toolchain.warm_up(kernels)

    def submit(self, kernels: Iterable[ScheduledKernel]) -> None:
        self._toolchain.submit(kernels)

    def compile(self, kernels: Sequence[ScheduledKernel]) -> Compiled:
        return self._toolchain.compile(kernels)

    def load(self, kernel: KernelSpec, code: bytes) -> Any:
        return loader.Library(code)

    def assembly(self, kernel: ScheduledKernel) -> str:
        return self._toolchain.assembly(kernel.source)

    def prepare(self, commands: CommandList) -> Callable[[Sizes], Runner]:
        return partial(CpuRunner, Bytecode(commands))
