"""The multistage GEMM: a `cp.async` pipeline through shared memory, on any MMA atom."""

from __future__ import annotations

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.gemm.config import SMEM_LINE, TileConfig
from jitnet.backends.cuda.codegen.gemm.operands import GemmOperands
from jitnet.backends.cuda.codegen.gemm.shared_tiles import TileEmitter, TileRange
from jitnet.backends.cuda.targets import Target
from jitnet.compiler.ir.expr import Expr, const
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import index
from jitnet.compiler.symbolic.polynomials import add, mul


class MultistageEmitter(TileEmitter):
    """Emits a kernel in which each block computes one output tile."""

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
