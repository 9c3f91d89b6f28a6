"""Chooses a CPU kernel's schedule from its structure, and emits its source."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jitnet.backends.compilation import Toolchain
from jitnet.backends.cpu.codegen import attention, attention_decode, loop_nest
from jitnet.backends.cpu.codegen.emitter import CpuEmitter
from jitnet.backends.cpu.codegen.gemm import blis, dot_products, tilings
from jitnet.backends.cpu.codegen.tasks import Grid
from jitnet.backends.cpu.targets import RUNNER, Target
from jitnet.backends.protocol import (
    KernelSpec,
    ScheduledKernel,
    SizeOf,
)
from jitnet.compiler.analysis.attention import Attention
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.loops import schedule_name
from jitnet.compiler.ir.kernel import Kernel


@dataclass(frozen=True, eq=False)
class CpuKernel(ScheduledKernel):
    """A scheduled kernel with its grid of tasks."""

    grid: Grid


def runner(toolchain: Toolchain) -> ScheduledKernel:
    """The native plan runner."""
    return ScheduledKernel(Kernel((), ()), "", RUNNER, toolchain.digest(RUNNER), (), ())


def schedule(kernel: Kernel, machine: Target, toolchain: Toolchain) -> CpuKernel:
    """Picks a schedule from the kernel's structure, and emits its source."""
    kernel = replace(kernel, tiles=_choose_tiles(kernel, machine))
    name, (emitter, grid) = _emit(kernel, machine)
    source, needs = emitter.text(), emitter.function.needs()
    return CpuKernel(kernel, name, source, toolchain.digest(source), **needs, grid=grid)


def describe(kernel: ScheduledKernel, size: SizeOf) -> KernelSpec:
    """Its geometry is the fields of its `Grid`. The runner has none."""
    if not isinstance(kernel, CpuKernel):
        return KernelSpec.of(kernel, size, None)
    axes = tuple(
        (size(length), step, None if footprint is None else size(footprint), budget)
        for length, step, footprint, budget in kernel.grid.axes
    )
    return KernelSpec.of(kernel, size, (axes, size(kernel.grid.work), kernel.grid.is_uneven))


def _choose_tiles(kernel: Kernel, machine: Target) -> object:
    match kernel.pattern:
        case Attention() as pattern:
            few_queries = attention_decode.choose(kernel, pattern)
            return few_queries or attention.choose(kernel, pattern, machine)
        case Contraction() as pattern:
            few_rows = dot_products.choose(kernel, machine)
            return few_rows or tilings.choose(kernel, pattern, machine)
    return dot_products.choose(kernel, machine)


def _emit(kernel: Kernel, machine: Target) -> tuple[str, tuple[CpuEmitter, Grid]]:
    match kernel.tiles:
        case attention.AttentionConfig() as config:
            return "attention", attention.schedule(kernel, config, machine)
        case attention_decode.DecodeConfig() as config:
            return "attention", attention_decode.schedule(kernel, config, machine)
        case dot_products.DotConfig() as config:
            name = "contraction" if kernel.pattern else "row"
            return name, dot_products.schedule(kernel, config, machine)
        case tilings.GemmConfig() as config:
            name = "fallback" if kernel.is_fallback else "contraction"
            return name, blis.schedule(kernel, config, machine)
    return schedule_name(kernel), loop_nest.schedule(kernel, machine)
