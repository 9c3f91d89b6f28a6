"""The contraction schedule: a block for each tile, and a pipeline along the depth."""

from __future__ import annotations

import functools
import itertools
from typing import TypeAlias

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.codegen.gemm import config, persistent, persistent_config
from jitnet.backends.cuda.codegen.gemm.config import SMEM_LINE, Problem, TileConfig
from jitnet.backends.cuda.codegen.gemm.operands import GemmOperands
from jitnet.backends.cuda.codegen.gemm.persistent_config import PersistentConfig
from jitnet.backends.cuda.codegen.gemm.shared_tiles import (
    TileEmitter,
    TileRange,
    with_epilogue_type,
)
from jitnet.backends.cuda.targets import SM_COUNT, Target
from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.contraction import Contraction, match_contraction
from jitnet.compiler.ir.expr import Expr, const
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import index
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.shape_env import SIZE_HINT, estimate

Config: TypeAlias = TileConfig | PersistentConfig

_SMALL_SIZES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64
_MIN_SPEEDUP = 1.3  # times as quick


def schedule(kernel: Kernel, target: Target) -> CudaEmitter | None:
    """The writer that holds the source; None unless this is a contraction that suits tiles."""
    kernel = loops.merge_reductions(kernel)
    if (gemm := match_contraction(kernel)) is None:
        return None
    operands = GemmOperands.of(kernel, gemm, config.select_atom(kernel, gemm, target)[1])
    if not (costs := _costs(kernel, gemm, operands, target)):
        return None
    usual = min(costs, key=costs.__getitem__)
    emitter = _emitter(kernel, operands, usual, target)
    if Problem.of(kernel, gemm, 1) != Problem.of(kernel, gemm):
        emitter.small_version = _for_small_sizes(kernel, gemm, operands, usual, target)
    return emitter


def _emitter(kernel: Kernel, operands: GemmOperands, chosen: Config, target: Target) -> CudaEmitter:
    if isinstance(chosen, PersistentConfig):
        return persistent.PersistentEmitter(kernel, operands.row_major(), chosen)
    return _MultistageEmitter(kernel, operands, chosen, target)


def _for_small_sizes(
    kernel: Kernel, gemm: Contraction, operands: GemmOperands, usual: Config, target: Target
) -> CudaEmitter | None:
    """Tiles that suit a typical size would leave most of the GPU idle at a small one."""
    costs = functools.cache(functools.partial(_costs, kernel, gemm, operands, target))
    small = min((x for x in costs(1) if isinstance(x, TileConfig)), key=costs(1).__getitem__)
    if costs(1)[usual] < _MIN_SPEEDUP * costs(1)[small]:
        return None
    wins = [*itertools.takewhile(lambda n: costs(n)[small] < costs(n)[usual], _SMALL_SIZES)]
    emitter = _MultistageEmitter(kernel, operands, small, target)
    emitter.max_blocks = max(estimate(emitter.blocks, symbol=wins[-1]), SM_COUNT)
    return emitter


def _costs(
    kernel: Kernel,
    gemm: Contraction,
    operands: GemmOperands,
    target: Target,
    symbol: int = SIZE_HINT,
) -> dict[Config, float]:
    """The cycles of each way to run the product, with each symbol counting as `symbol`."""

    def fitted(tiling: TileConfig, operands: GemmOperands) -> TileConfig:
        return with_epilogue_type(
            tiling._replace(transposed=operands.transposes), kernel, gemm.reduction
        )

    problem, row_major = Problem.of(kernel, gemm, symbol), operands.row_major()
    options = list(config.options(kernel, gemm, target, operands.transposes))
    costs: dict[Config, float] = {fitted(x, operands): problem.cycles(x) for x in options}
    if options and persistent.is_supported(kernel, row_major):
        oriented = gemm.swapped() if operands.transposed else gemm
        found = persistent_config.options(
            Problem.of(kernel, oriented), fitted(options[0], row_major), target
        )
        problem = Problem.of(kernel, oriented, symbol)
        costs.update((x, x.cycles(problem)) for x in found)
    return costs


class _MultistageEmitter(TileEmitter):
    def __init__(
        self, kernel: Kernel, operands: GemmOperands, tiling: TileConfig, target: Target
    ) -> None:
        super().__init__(kernel, tiling, mul(*operands.grid(tiling.m, tiling.n)), target)
        operands.bind_packed(self)
        self.batch, row, column = operands.origin(self, self.block, tiling.m, tiling.n)
        self._operands = a, b = operands.a, operands.b
        self._ranges = TileRange(a.mn, row, tiling.m), TileRange(b.mn, column, tiling.n)
        self._mainloop(index.ceildiv(coalescing.vectors(a.k), tiling.k))
        self.epilogue(kernel, operands.total, *self._ranges)

    def _mainloop(self, steps: Expr) -> None:
        """Writes the pipeline: the first steps are fetched, then one more for each that runs."""
        function, tiling = self.function, self.tiling
        with self.steps(const(tiling.lookahead)) as step:
            self._load_stage(step, steps)
        function.line("acc = zero_acc()")
        with self.steps(steps) as step:
            function.line("cp_async_wait()")
            if tiling.atom == "wgmma":  # they work while the threads go on
                function.line(f"acc = mma(acc, {self.value(step)})")
                self._load_stage(add(step, tiling.lookahead), steps)
                function.line("wgmma_wait()")
            else:
                self._load_stage(add(step, tiling.lookahead), steps)
                with function.block("for k_block in range(K_BLOCKS)"):
                    function.line(f"acc = mma(acc, {self.value(step)}, k_block)")

    def _load_stage(self, wanted: Expr, steps: Expr) -> None:
        tiling = self.tiling
        for step in self.if_below(wanted, steps):
            offset = mul(index.mod(step, const(tiling.stages)), tiling.stage_bytes)
            for operand, mn in zip(self._operands, self._ranges, strict=True):
                k_range = TileRange(operand.k, mul(step, tiling.k), tiling.k)
                self.load_tile(
                    operand.value, offset, *((k_range, mn) if operand.transposed else (mn, k_range))
                )
                offset = add(offset, mn.size * SMEM_LINE)
        self.function.line("cp_async_commit()")
