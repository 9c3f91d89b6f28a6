"""The "contraction" schedule: chooses between the GEMM kernels, and their tile configurations."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.codegen.gemm import config, persistent, persistent_config
from jitnet.backends.cuda.codegen.gemm.config import Problem, TileConfig
from jitnet.backends.cuda.codegen.gemm.multistage import MultistageEmitter
from jitnet.backends.cuda.codegen.gemm.operands import GemmOperands
from jitnet.backends.cuda.codegen.gemm.persistent_config import PersistentConfig
from jitnet.backends.cuda.codegen.gemm.shared_tiles import for_epilogue
from jitnet.backends.cuda.targets import Target
from jitnet.compiler.analysis.attention import matched
from jitnet.compiler.analysis.contraction import Contraction, gemm_of
from jitnet.compiler.analysis.loops import merge_reductions
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic.shape_env import SIZE_HINT, estimate

Config: TypeAlias = TileConfig | PersistentConfig

_SMALL_SIZES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64
_MIN_SPEEDUP = 1.3  # that a second version for small sizes must give
_GATHER_COST = 1.2  # of an implicit GEMM's addresses and masks, which TMA saves


class GemmTiles(NamedTuple):
    """A GEMM's configuration, and a second one if the first would leave SMs idle at small sizes."""

    operands: GemmOperands
    usual: Config
    small: TileConfig | None = None
    max_small_size: int = 0
    """The largest value of the symbolic dimensions at which `small` is the faster."""


def configure(plain: Kernel, target: Target) -> Kernel:
    """Collapses a GEMM's K axes and records its `tiles`, unless plain loops suit it better."""
    if (gemm := gemm_of(kernel := matched(merge_reductions(plain)))) is None or gemm.blocks:
        return plain
    operands = GemmOperands.of(kernel, gemm, config.select_atom(kernel, gemm, target)[1])
    costs = functools.cache(functools.partial(_costs, kernel, gemm, operands, target))
    if not costs(SIZE_HINT):
        return plain
    tiles = GemmTiles(operands, usual := min(costs(SIZE_HINT), key=costs(SIZE_HINT).__getitem__))
    if Problem.of(kernel, gemm, 1) != Problem.of(kernel, gemm):
        small = min((x for x in costs(1) if isinstance(x, TileConfig)), key=costs(1).__getitem__)
        if costs(1)[usual] >= _MIN_SPEEDUP * costs(1)[small]:
            wins = itertools.takewhile(lambda n: costs(n)[small] < costs(n)[usual], _SMALL_SIZES)
            tiles = GemmTiles(operands, usual, small, max(wins))
    return replace(kernel, tiles=tiles)


def schedule(kernel: Kernel, tiles: GemmTiles, target: Target) -> CudaEmitter:
    """Emits the kernel, and its version for small sizes if it has one."""
    operands, usual, small, max_small_size = tiles
    emitter: CudaEmitter
    if isinstance(usual, PersistentConfig):
        emitter = persistent.PersistentEmitter(kernel, operands.row_major(), usual, target)
    else:
        emitter = MultistageEmitter(kernel, operands, usual, target)
    if small:
        emitter.small_version = other = MultistageEmitter(kernel, operands, small, target)
        other.max_blocks = max(estimate(other.blocks, symbol=max_small_size), target.sm_count)
    return emitter


def _costs(
    kernel: Kernel, gemm: Contraction, operands: GemmOperands, target: Target, symbol: int
) -> dict[Config, float]:
    """The cycles of each configuration, with each symbolic dimension taken as `symbol`."""

    def fitted(tiling: TileConfig, operands: GemmOperands) -> TileConfig:
        tiling = tiling._replace(transposed=operands.transposes, unsigned=operands.unsigned)
        return for_epilogue(tiling, kernel, gemm.reduction)

    problem, row_major = Problem.of(kernel, gemm, symbol), operands.row_major()
    options = list(config.options(kernel, gemm, target, operands.transposes))
    costs: dict[Config, float] = {fitted(x, operands): problem.cycles(x, target) for x in options}
    if options:
        oriented = gemm.swapped() if operands.transposed else gemm
        like = fitted(options[0], row_major)
        found = persistent_config.options(Problem.of(kernel, oriented), like, target)
        problem = Problem.of(kernel, oriented, symbol)
        describe = functools.cache(functools.partial(persistent.describe, kernel, row_major))
        for option in found:
            if boxed := describe(option.tiling.m, option.tiling.k):
                m = estimate(*(var.extent for var in boxed.operands.a.mn), symbol=symbol)
                k = estimate(boxed.steps, symbol=symbol) * option.tiling.k
                cycles = option.cycles(problem._replace(m=m, k=k), target)
                cycles /= 1 if config.is_plain(gemm) else _GATHER_COST
                costs[option] = 0 if OPTIONS.force_persistent else cycles
    return costs
