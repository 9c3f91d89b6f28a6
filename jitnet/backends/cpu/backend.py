"""Implements the backend protocol for CPUs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from jitnet.backends.compilation import Toolchain
from jitnet.backends.cpu import targets
from jitnet.backends.cpu.codegen import attention, attention_decode, gemm, gemm_config, loop_nest
from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.backends.cpu.codegen.tasks import Grid
from jitnet.backends.cpu.cost_model import CpuCostModel
from jitnet.backends.cpu.runtime import linking
from jitnet.backends.cpu.runtime.assembler import Bytecode, CpuKernel
from jitnet.backends.cpu.runtime.execution import CpuRunner
from jitnet.backends.cpu.targets import RUNNER, Target
from jitnet.backends.host import HostStorage
from jitnet.backends.protocol import CommandList, Compiled, Runner, ScheduledKernel
from jitnet.compiler.analysis.attention import Attention
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.loops import schedule_name
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic.shape_env import ShapeEnv


class CpuBackend(HostStorage):
    """A `Backend` that generates and runs kernels for a CPU, by default this machine's."""

    def __init__(self, machine: Target | None = None) -> None:
        self._machine = machine or targets.host()
        self.cost_model = CpuCostModel(self._machine)
        self.target = f"cpu:{self._machine.cpu}"
        self._toolchain = Toolchain("jitnet.backends.cpu.llvm.toolchain", self._machine)

    @cached_property
    def runtime_library(self) -> Sequence[ScheduledKernel]:
        """The native plan runner."""
        digest = self._toolchain.digest(RUNNER)
        return [ScheduledKernel(Kernel((), ()), "", RUNNER, digest, (), ())]

    def schedule(self, kernel: Kernel) -> ScheduledKernel:
        """Picks a schedule from the kernel's structure, and emits its source."""
        kernel = replace(kernel, tiles=self._choose_tiles(kernel))
        name, (emitter, grid) = self._emit(kernel)
        source, needs = emitter.text(), emitter.function.needs()
        return CpuKernel(kernel, name, source, self._toolchain.digest(source), **needs, grid=grid)

    def _choose_tiles(self, kernel: Kernel) -> object:
        match kernel.pattern:
            case Attention() as pattern:
                few_queries = attention_decode.choose(kernel, pattern)
                return few_queries or attention.choose(kernel, pattern, self._machine)
            case Contraction() as pattern:
                return gemm_config.choose(kernel, pattern, self._machine)
        return None

    def _emit(self, kernel: Kernel) -> tuple[str, tuple[CpuEmitter, Grid]]:
        match kernel.tiles:
            case attention.AttentionConfig() as config:
                return "attention", attention.schedule(kernel, config, self._machine)
            case attention_decode.DecodeConfig() as config:
                return "attention", attention_decode.schedule(kernel, config, self._machine)
            case gemm_config.GemmConfig() as config:
                name = "fallback" if kernel.is_fallback else "contraction"
                return name, gemm.schedule(kernel, config, self._machine)
        return schedule_name(kernel), loop_nest.schedule(kernel, self._machine)

    def compile(self, kernels: Sequence[ScheduledKernel]) -> Compiled:
        return self._toolchain.compile(kernels)

    def load(self, kernel: ScheduledKernel, code: bytes) -> Any:
        symbols = ("jitnet_run", "jitnet_serve") if kernel.source == RUNNER else ("kernel",)
        return linking.link(code, *symbols)

    def assembly(self, kernel: ScheduledKernel) -> str:
        return self._toolchain.assembly(kernel.source)

    def prepare(self, commands: CommandList) -> Callable[[ShapeEnv], Runner]:
        return partial(CpuRunner, Bytecode(commands))
