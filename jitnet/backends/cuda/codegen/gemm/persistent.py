"""The persistent, warp-specialized sm_90 GEMM, for large operands that TMA can load.

Each block loops over many tiles. Two producer warps fill the stages by TMA, and run ahead into the
next tile during this one's epilogue. The consumer warps run `wgmma` and the epilogue: each stages
its accumulators through shared memory a subtile at a time, so that the epilogue is ordinary
pointwise code. Its other inputs are prefetched to registers during the mainloop.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.codegen.gemm import tensor_maps
from jitnet.backends.cuda.codegen.gemm.operands import GemmOperand, GemmOperands
from jitnet.backends.cuda.codegen.gemm.persistent_config import (
    EPI_M,
    EPI_N,
    PRODUCER_THREADS,
    PersistentConfig,
)
from jitnet.backends.cuda.codegen.gemm.shared_tiles import downcast
from jitnet.backends.cuda.codegen.gemm.tensor_maps import FIRST, STEP, TmaGemm
from jitnet.backends.cuda.targets import WARP, Target
from jitnet.compiler.ir.expr import ONE, Expr, Load, const, walk
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute


def describe(kernel: Kernel, operands: GemmOperands, m: int, k: int) -> TmaGemm | None:
    """The GEMM as it would run, if TMA can load both operands and the stores run along N."""
    if coalescing.contiguous(coalescing.accesses(kernel), operands.b.mn[-1:]) is None:
        return None
    return tensor_maps.describe(kernel, operands, m, k)


class _Tile(NamedTuple):
    """An output tile. Its K tiles are numbered consecutively across all of a block's tiles."""

    first_step: Expr
    batch: Mapping[Expr, Expr]
    row: Expr
    column: Expr


class _Subtile(NamedTuple):
    """A thread's share of one pass over an epilogue subtile: one vector in each of a few rows."""

    number: int
    in_bounds: Expr
    values: Mapping[Expr, Expr]
    """The values of the kernel's axes. Past an edge, the last row and the last vector repeat."""
    local_row: Expr
    local_column: Expr


class PersistentEmitter(CudaEmitter):
    """Emits a kernel for which `describe` gives a result."""

    own_parameters = "thread", "block", "waits"  # the last is the flag for `pdl_wait`

    def __init__(
        self, kernel: Kernel, operands: GemmOperands, config: PersistentConfig, target: Target
    ) -> None:
        found = describe(kernel, operands, config.tiling.m, config.tiling.k)
        assert found is not None
        kernel, operands, self._maps, self._steps, box = found
        config = config._replace(box=box)
        self._kernel, self._operands, self._config = kernel, operands, config
        self._tiling = tiling = config.tiling
        self._tiles = mul(*operands.grid(tiling.m, tiling.n))
        grid = self._grid_size = OPTIONS.persistent_blocks or target.sm_count
        blocks = index.minimum(self._tiles, const(grid))
        super().__init__(kernel, tiling.threads + PRODUCER_THREADS, blocks)
        self.settings |= {"OCCUPANCY": 1, "PERSISTENT_CONFIG": config}
        self.shared_bytes = config.shared_bytes
        operands.bind_packed(self)
        self._lanes = coalescing.store_width(kernel, operands.b.mn[-1])
        count = index.ceildiv(sub(self._tiles, self.block), grid)
        self._own_tiles = self.named("count", count, add(index.ceildiv(self._tiles, grid), 1))
        self._specialize_warps()

    def _specialize_warps(self) -> None:
        """Consumers run in the outermost scope, so that no load is hoisted above `pdl_wait`."""
        function, consumers = self.function, self._tiling.threads
        function.line("init_barriers()")
        with function.block(f"if thread >= {consumers}"):
            function.line("dealloc_registers()")
            for number, operand in enumerate((self._operands.a, self._operands.b)):
                with function.block(f"if udiv32(thread, {WARP}) == {consumers // WARP + number}"):
                    self._produce(number, operand)
            function.line("return")
        function.lines("alloc_registers()\npdl_wait(waits)\npdl_trigger()")
        with self._each_tile() as tile:
            self._consume(tile)

    @contextmanager
    def _each_tile(self) -> Iterator[_Tile]:
        with self.steps(self._own_tiles, "iteration") as iteration:
            number = self.named(
                "tile", add(mul(iteration, self._grid_size), self.block), self._tiles
            )
            origin = self._operands.origin(self, number, self._tiling.m, self._tiling.n)
            yield _Tile(mul(iteration, self._steps), *origin)

    def _produce(self, number: int, operand: GemmOperand) -> None:
        """Emits a producer warp. No kernel writes prepacked weights, so they need no wait."""
        function, found = self.function, self._maps[number]
        base = f"at({self.pointer(found.source)}, {self.value(found.start)})"
        extents, strides, corner, _ = zip(*found.axes, strict=True)
        sizes = ", ".join(map(self.value, (*extents, *strides[1:])))
        function.line(f"slot = make_tensor_map({number}, {base}, {sizes})")
        if operand.packed is None:
            function.line("pdl_wait(waits)")
        with function.block(f"if urem32(thread, {WARP}) == 0"):
            with self._each_tile() as tile, self.steps(self._steps) as step:
                place = {**tile.batch, FIRST: (tile.row, tile.column)[number], STEP: step}
                origin = substitute(corner, place)
                numbers = ", ".join(map(self.value, (add(tile.first_step, step), *origin)))
                function.line(f"tma_load({number}, slot, {numbers})")
            last = sub(mul(self._own_tiles, self._steps), 1)
            function.line(f"producer_tail(slot, {self.value(last)})")

    def _consume(self, tile: _Tile) -> None:
        function, first = self.function, tile.first_step
        function.line(f"acc = first_mma({self.value(first)})")
        subtiles = list(self._subtiles(tile))
        self._prefetch(subtiles, self._config.spare_registers)
        if self._steps is not ONE:
            with self.steps(sub(self._steps, 1)) as step:
                function.line(f"acc = mma(acc, {self.value(add(first, step, 1))})")
        function.line(f"acc = mma_tail(acc, {self.value(add(first, self._steps, -1))})")
        for subtile in subtiles:
            self._epilogue(subtile)

    def _subtiles(self, tile: _Tile) -> Iterator[_Subtile]:
        """Yields the subtiles of the warp's rows, along N. Scalar stores take two passes."""
        rows, columns, lanes = self._operands.a.mn, self._operands.b.mn, self._lanes
        length, width = coalescing.vectors(rows), coalescing.vectors(columns, lanes)
        span, threads = min(WARP * lanes, EPI_N), self._tiling.threads
        rows_per_pass = WARP * lanes // span
        shape = [const(n) for n in (threads // WARP, rows_per_pass, span // lanes)]
        warp, lane_row, lane_column = index.unravel(self.bound("thread", const(threads)), shape)
        top, row_offset = (
            add(tile.row, mul(warp, EPI_M)),
            mul(self.row(EPI_M // rows_per_pass), rows_per_pass),
        )
        row = self.named("i", index.minimum(add(top, row_offset, lane_row), sub(length, 1)), length)
        local = (
            add(row_offset, lane_row)
            if index.is_multiple(length, self._tiling.m)
            else sub(row, top)
        )
        row_values = {**tile.batch, **self.position("i", rows, row)}
        for column in range(0, self._tiling.n, span):
            left = index.floordiv(add(tile.column, column), const(lanes))
            vector = index.minimum(add(left, lane_column), sub(width, 1))
            in_bounds = build.inside([top, left], [length, width])
            values = row_values | self.position("j", columns, vector, lanes)
            number, start = divmod(column, EPI_N)
            yield _Subtile(
                number, in_bounds, values, local, add(mul(sub(vector, left), lanes), start)
            )

    def _epilogue_loads(self, subtile: _Subtile) -> list[Expr]:
        """The epilogue's loads for `subtile`, except for those with data-dependent addresses."""
        result = self._operands.result
        after = walk(self._kernel.roots, lambda part: () if part is result else part.args)
        plain = [x for x in after if isinstance(x, Load) and not any(arg.reads for arg in x.args)]
        return substitute(plain, subtile.values)

    def _prefetch(self, subtiles: Sequence[_Subtile], registers: float) -> None:
        """Issues the epilogue's loads for `subtiles` early, as far as `registers` allow."""
        function = self.function
        for load in (load for subtile in subtiles for load in self._epilogue_loads(subtile)):
            if function.find(load) is None:
                lanes = self._lanes if function.lanes(load.free) else 1
                registers -= function.rows(load.free) * -(-lanes * load.dtype.itemsize // 4)
                if registers < 0:
                    return
                self.expect([load, load])  # two uses force it into a variable
                self.value(load)

    def _epilogue(self, subtile: _Subtile) -> None:
        """Emits the pointwise epilogue and the stores for one subtile."""
        result = self._operands.result
        self._prefetch([subtile], math.inf)
        with self.only_if(subtile.in_bounds):
            row, column = subtile.local_row, subtile.local_column
            where = f"{subtile.number}, {self.value(row)}, {self.value(column)}"
            result = downcast(self._kernel, result) if self._tiling.downcasts else result
            shape_like = add(row, subtile.values[self._operands.b.mn[-1]])
            text = f"stage_subtile(acc, {where}, {self._lanes})"
            acc = self.tile("acc", text, result.dtype, shape_like)
            roots = rewrite(self._kernel.roots, done={result: acc})
            self.store_all(self._kernel.with_roots(roots).stores, subtile.values)
