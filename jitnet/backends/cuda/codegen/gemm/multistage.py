"""The "contraction" schedule: picks a GEMM configuration, and emits the multistage kernel."""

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
from jitnet.backends.cuda.codegen.gemm.shared_tiles import TileEmitter, TileRange, for_epilogue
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
_MIN_SPEEDUP = 1.3  # that a second version for small sizes must give


def schedule(kernel: Kernel, target: Target) -> CudaEmitter | None:
    """Emits the kernel, or returns None unless it is a GEMM that suits tiles."""
    kernel = loops.merge_reductions(kernel)
    if (gemm := match_contraction(kernel)) is None:
        return None
    operands = GemmOperands.of(kernel, gemm, config.select_atom(kernel, gemm, target)[1])
    if not (costs := _costs(kernel, gemm, operands, target, SIZE_HINT)):
        return None
    usual = min(costs, key=costs.__getitem__)
    emitter: CudaEmitter
    if isinstance(usual, PersistentConfig):
        emitter = persistent.PersistentEmitter(kernel, operands.row_major(), usual)
    else:
        emitter = _MultistageEmitter(kernel, operands, usual, target)
    if Problem.of(kernel, gemm, 1) != Problem.of(kernel, gemm):
        emitter.small_version = _for_small_sizes(kernel, gemm, operands, usual, target)
    return emitter


def _for_small_sizes(
    kernel: Kernel, gemm: Contraction, operands: GemmOperands, usual: Config, target: Target
) -> CudaEmitter | None:
    """A version with smaller tiles, if the usual ones would leave SMs idle at small sizes."""
    costs = functools.cache(functools.partial(_costs, kernel, gemm, operands, target))
    small = min((x for x in costs(1) if isinstance(x, TileConfig)), key=costs(1).__getitem__)
    if costs(1)[usual] < _MIN_SPEEDUP * costs(1)[small]:
        return None
    wins = [*itertools.takewhile(lambda n: costs(n)[small] < costs(n)[usual], _SMALL_SIZES)]
    emitter = _MultistageEmitter(kernel, operands, small, target)
    emitter.max_blocks = max(estimate(emitter.blocks, symbol=wins[-1]), SM_COUNT)
    return emitter


def _costs(
    kernel: Kernel, gemm: Contraction, operands: GemmOperands, target: Target, symbol: int
) -> dict[Config, float]:
    """The cycles of each configuration, with each symbolic dimension taken as `symbol`."""

    def fitted(tiling: TileConfig, operands: GemmOperands) -> TileConfig:
        return for_epilogue(tiling._replace(transposed=operands.transposes), kernel, gemm.reduction)

    problem, row_major = Problem.of(kernel, gemm, symbol), operands.row_major()
    options = list(config.options(kernel, gemm, target, operands.transposes))
    costs: dict[Config, float] = {fitted(x, operands): problem.cycles(x) for x in options}
    if options and persistent.is_supported(kernel, row_major):
        oriented = gemm.swapped() if operands.transposed else gemm
        like = fitted(options[0], row_major)
        found = persistent_config.options(Problem.of(kernel, oriented), like, target)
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
        self.epilogue(kernel, operands.result, *self._ranges)

    def _mainloop(self, steps: Expr) -> None:
        """Emits the software pipeline: `lookahead` stages are loaded, then one more per step."""
        function, tiling = self.function, self.tiling
        with self.steps(const(tiling.lookahead)) as step:
            self._load_stage(step, steps)
        function.line("acc = zero_acc()")
        with self.steps(steps) as step:
            function.line("cp_async_wait()")
            if tiling.atom == "wgmma":  # it is asynchronous, so the loads overlap it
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
                ranges = (k_range, mn) if operand.transposed else (mn, k_range)
                self.load_tile(operand.value, offset, *ranges)
                offset = add(offset, mn.size * SMEM_LINE)
        self.function.line("cp_async_commit()")
