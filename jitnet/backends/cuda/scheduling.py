"""Chooses a GPU kernel's schedule from its structure, and emits its source."""

from __future__ import annotations

from dataclasses import dataclass, replace

from jitnet.backends.compilation import Toolchain
from jitnet.backends.cuda.codegen import (
    atomic,
    counting_sort,
    depthwise,
    loop_nest,
    row_scan,
    scatter,
    sort,
    transpose,
)
from jitnet.backends.cuda.codegen.attention import flash
from jitnet.backends.cuda.codegen.attention.config import FlashConfig
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.codegen.gemm import gemv, mma_gemv
from jitnet.backends.cuda.codegen.gemm import select as gemm
from jitnet.backends.cuda.runtime.execution import Geometry
from jitnet.backends.cuda.targets import Target
from jitnet.backends.protocol import KernelSpec, ScheduledKernel, SizeOf
from jitnet.compiler.analysis.attention import BackToBackGemm
from jitnet.compiler.analysis.contraction import Contraction, Gemvs
from jitnet.compiler.analysis.loops import schedule_name
from jitnet.compiler.ir.expr import Expr
from jitnet.compiler.ir.kernel import Kernel


@dataclass(frozen=True, eq=False)
class CudaKernel(ScheduledKernel):
    """A scheduled kernel with its launch dimensions."""

    blocks: Expr
    threads: int
    shared_bytes: int
    max_blocks: int
    """For a small version: the largest grid at which it is the faster one."""


def schedule(kernel: Kernel, target: Target, toolchain: Toolchain) -> ScheduledKernel:
    """Picks a schedule for `kernel`, and emits its source."""
    match kernel.pattern:
        case Contraction() as found if gemv.suits(kernel, found):
            kernel = replace(kernel, pattern=Gemvs((found,)))
        case Contraction():
            kernel = gemm.configure(kernel, target)
        case BackToBackGemm() as pattern:
            kernel = flash.configure(kernel, pattern, target)
    return _package(toolchain, kernel, *_emit(kernel, target))


def _package(toolchain: Toolchain, kernel: Kernel, name: str, emitter: CudaEmitter) -> CudaKernel:
    source, other = emitter.text(), emitter.small_version
    return CudaKernel(
        kernel,
        name,
        source,
        toolchain.digest(source),
        **emitter.function.needs(),
        small_version=_package(toolchain, kernel, name, other) if other else None,
        blocks=emitter.blocks,
        threads=emitter.threads,
        shared_bytes=emitter.shared_bytes,
        max_blocks=emitter.max_blocks,
    )


def describe(kernel: ScheduledKernel, size: SizeOf) -> KernelSpec:
    """The kernel with its `Geometry`."""
    assert isinstance(kernel, CudaKernel)
    extents = tuple(size(axis.extent) for axis in kernel.kernel.axes if axis.extent.is_size)
    limits = kernel.threads, kernel.shared_bytes, kernel.max_blocks
    return KernelSpec.of(kernel, size, Geometry(size(kernel.blocks), *limits, extents))


def _emit(kernel: Kernel, target: Target) -> tuple[str, CudaEmitter]:
    """Returns the name and the emitter of the first schedule that accepts `kernel`."""
    match kernel.pattern, kernel.tiles:
        case Gemvs() as gemvs, _:
            on_tensor_cores = mma_gemv.schedule(kernel, gemvs, target)
            return "contraction", on_tensor_cores or gemv.FmaGemvEmitter(kernel, gemvs, target)
        case _, gemm.GemmTiles() as tiles:
            return "contraction", gemm.schedule(kernel, tiles, target)
        case BackToBackGemm() as pattern, FlashConfig() as config:
            return "attention", flash.schedule(kernel, pattern, config, target)
    if kernel.sorts:
        return "ordered", counting_sort.schedule(kernel) or sort.schedule(kernel)
    special = (
        atomic.schedule(kernel, target)
        or scatter.schedule(kernel, target)
        or depthwise.schedule(kernel, target)
        or row_scan.schedule(kernel, target)
        or transpose.schedule(kernel)
    )
    return schedule_name(kernel), special or loop_nest.schedule(kernel, target)
