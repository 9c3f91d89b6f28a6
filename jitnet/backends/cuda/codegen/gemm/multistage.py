"""The contraction schedule: a block for each tile, and a pipeline along the depth."""

from __future__ import annotations

import functools
import itertools
from typing import TypeAlias

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import ThreadWriter
from jitnet.backends.cuda.codegen.gemm import config, persistent, persistent_config
from jitnet.backends.cuda.codegen.gemm.config import LINE, Problem, Tiling
from jitnet.backends.cuda.codegen.gemm.operands import Matrices
from jitnet.backends.cuda.codegen.gemm.persistent_config import Conveyor
from jitnet.backends.cuda.codegen.gemm.shared_tiles import Span, TileWriter, for_result
from jitnet.backends.cuda.targets import PROCESSORS, Target
from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.contraction import Contraction, match_contraction
from jitnet.compiler.ir.expr import Expr, const
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import index
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.shape_env import SIZE_HINT, estimate

Way: TypeAlias = Tiling | Conveyor

_SMALL_SIZES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64
_WORTH_A_KERNEL = 1.3  # times as quick


def schedule(kernel: Kernel, target: Target) -> ThreadWriter | None:
    """The writer that holds the source; None unless this is a contraction that suits tiles."""
    kernel = loops.merge_reductions(kernel)
    if (whole := match_contraction(kernel)) is None:
        return None
    matrices = Matrices.of(kernel, whole, config.factor_type(kernel, whole, target)[1])
    if not (costs := _costs(kernel, whole, matrices, target)):
        return None
    usual = min(costs, key=costs.__getitem__)
    writer = _writer(kernel, matrices, usual, target)
    if Problem.of(kernel, whole, 1) != Problem.of(kernel, whole):
        writer.small_version = _for_small_sizes(kernel, whole, matrices, usual, target)
    return writer


def _writer(kernel: Kernel, matrices: Matrices, way: Way, target: Target) -> ThreadWriter:
    if isinstance(way, Conveyor):
        return persistent.ConveyorWriter(kernel, matrices.upright(), way)
    return _ProductWriter(kernel, matrices, way, target)


def _for_small_sizes(
    kernel: Kernel, whole: Contraction, matrices: Matrices, usual: Way, target: Target
) -> ThreadWriter | None:
    """Tiles that suit a typical size would leave most of the GPU idle at a small one."""
    costs = functools.cache(functools.partial(_costs, kernel, whole, matrices, target))
    small = min((x for x in costs(1) if isinstance(x, Tiling)), key=costs(1).__getitem__)
    if costs(1)[usual] < _WORTH_A_KERNEL * costs(1)[small]:
        return None
    wins = [*itertools.takewhile(lambda n: costs(n)[small] < costs(n)[usual], _SMALL_SIZES)]
    writer = _ProductWriter(kernel, matrices, small, target)
    writer.most_blocks = max(estimate(writer.blocks, symbol=wins[-1]), PROCESSORS)
    return writer


def _costs(
    kernel: Kernel,
    whole: Contraction,
    matrices: Matrices,
    target: Target,
    symbol: int = SIZE_HINT,
) -> dict[Way, float]:
    """The cycles of each way to run the product, with each symbol counting as `symbol`."""

    def fitted(tiling: Tiling, matrices: Matrices) -> Tiling:
        return for_result(tiling._replace(turned=matrices.turns), kernel, whole.reduction)

    problem, upright = Problem.of(kernel, whole, symbol), matrices.upright()
    options = list(config.options(kernel, whole, target, matrices.turns))
    costs: dict[Way, float] = {fitted(x, matrices): problem.cycles(x) for x in options}
    if options and persistent.suits(kernel, upright):
        oriented = whole.swapped() if matrices.turned else whole
        found = persistent_config.options(
            Problem.of(kernel, oriented), fitted(options[0], upright), target
        )
        problem = Problem.of(kernel, oriented, symbol)
        costs.update((conveyor, conveyor.cycles(problem)) for conveyor in found)
    return costs


class _ProductWriter(TileWriter):
    def __init__(self, kernel: Kernel, matrices: Matrices, tiling: Tiling, target: Target) -> None:
        super().__init__(kernel, tiling, mul(*matrices.grid(tiling.rows, tiling.columns)), target)
        matrices.bind_tables(self)
        self.batch, row, column = matrices.corner(self, self.block, tiling.rows, tiling.columns)
        self._factors = left, right = matrices.left, matrices.right
        self._spans = Span(left.own, row, tiling.rows), Span(right.own, column, tiling.columns)
        self._multiply(index.ceildiv(coalescing.vectors(left.depth), tiling.depth))
        self.finish(kernel, matrices.total, *self._spans)

    def _multiply(self, steps: Expr) -> None:
        """Writes the pipeline: the first steps are fetched, then one more for each that runs."""
        function, tiling = self.function, self.tiling
        with self.steps(const(tiling.ahead)) as step:
            self._fetch_step(step, steps)
        function.line("sums = no_sums()")
        with self.steps(steps) as step:
            function.line("arrive()")
            if tiling.engine == "warpgroups":  # they work while the threads go on
                function.line(f"sums = multiply(sums, {self.value(step)})")
                self._fetch_step(add(step, tiling.ahead), steps)
                function.line("retire()")
            else:
                self._fetch_step(add(step, tiling.ahead), steps)
                with function.block("for part in range(PARTS)"):
                    function.line(f"sums = multiply(sums, {self.value(step)}, part)")

    def _fetch_step(self, wanted: Expr, steps: Expr) -> None:
        tiling = self.tiling
        for step in self.if_below(wanted, steps):
            offset = mul(index.mod(step, const(tiling.stages)), tiling.stage_bytes)
            for factor, own in zip(self._factors, self._spans, strict=True):
                deep = Span(factor.depth, mul(step, tiling.depth), tiling.depth)
                self.fetch(factor.value, offset, *((deep, own) if factor.turned else (own, deep)))
                offset = add(offset, own.size * LINE)
        self.function.line("commit()")
