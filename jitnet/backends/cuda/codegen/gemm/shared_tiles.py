"""Mainloop loads and the epilogue, shared by the multistage GEMM and attention.

M, N and K are each one flat index, so a convolution is an implicit GEMM. An operand in aligned
vectors is loaded by `cp.async`; any other expression is computed on its way to shared memory. The
accumulators are staged through shared memory, so that the epilogue is ordinary pointwise code.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import CudaEmitter
from jitnet.backends.cuda.codegen.gemm.config import SMEM_LINE, TileConfig
from jitnet.backends.cuda.targets import VECTOR, Target
from jitnet.compiler.ir.dtypes import is_half, short_name
from jitnet.compiler.ir.expr import ZERO, Apply, Expr, Load, Var, const, serials, walk
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, product, sub, terms
from jitnet.compiler.symbolic.rewriting import rewrite, substitute_where

_CHUNKS = SMEM_LINE // VECTOR
_STORED_AT_ONCE = 4  # vectors of the result that a thread has in flight


class TileRange(NamedTuple):
    """`size` flat indices of a loop nest, from `first` on. They may run past its end."""

    loops: Sequence[Var]
    first: Expr
    size: int

    def at(self, start: Expr, lane: Expr = ZERO, lanes: int = 1) -> tuple[dict[Expr, Expr], Expr]:
        """The loops' values at index `start + lane` of the range, and whether that is in bounds."""
        start = add(self.first, start)
        if lanes > 1 and not (self.loops and index.is_multiple(self.loops[-1].extent, lanes)):
            start, lane, lanes = add(start, lane), ZERO, 1
        shape = coalescing.vector_shape(self.loops, lanes)
        number = index.floordiv(start, const(lanes))
        digits = list(index.unravel(number, shape))
        digits[-1:] = [add(mul(digit, lanes), lane) for digit in digits[-1:]]
        values = dict[Expr, Expr](zip(self.loops, digits, strict=True))
        return values, build.inside([number], [product(shape)])


def downcast(kernel: Kernel, result: Expr) -> Expr:
    """The cast of `result` to a low-precision float, if that is its only use; else `result`."""
    uses = [part for part in walk(kernel.roots) if result in part.args]
    match uses:
        case [Apply("cast", _, dtype) as cast] if is_half(dtype) and result not in kernel.roots:
            return cast
    return result


def for_epilogue(tiling: TileConfig, kernel: Kernel, result: Expr) -> TileConfig:
    """Sets `tiling.downcasts` if the epilogue needs the accumulators only in 16 bits."""
    kept = downcast(kernel, result).dtype
    downcasts = is_half(kept) and short_name(kept) == tiling.dtype and not tiling.transposed[2]
    return tiling._replace(downcasts=downcasts)


class TileEmitter(CudaEmitter):
    """Emits a kernel in which each block computes one output tile."""

    def __init__(self, kernel: Kernel, tiling: TileConfig, blocks: Expr, target: Target) -> None:
        super().__init__(kernel, tiling.threads, blocks)
        self.tiling, self._has_cp_async = tiling, target.has_tensor_cores
        self.settings |= {"OCCUPANCY": tiling.occupancy(target), "TILE_CONFIG": tiling}
        self.shared_bytes = tiling.shared_bytes
        self.batch: Mapping[Expr, Expr] = {}
        """The values of the batch axes."""
        self._lane = self.lane(VECTOR // tiling.itemsize)
        self._chunk = self.named("chunk", index.mod(self.thread, const(_CHUNKS)), const(_CHUNKS))
        self._lines: dict[tuple[int, int], tuple[Expr, Expr, str]] = {}

    def _line(self, panels: int, count: int) -> tuple[Expr, Expr, str]:
        """The panels and lines in which the thread fills a 16-byte chunk, and their addresses."""
        if (panels, count) not in self._lines:
            with self.function.within(0):
                together, own = self.threads // _CHUNKS, index.floordiv(self.thread, const(_CHUNKS))
                number = add(mul(self.row(panels * count // together), together), own)
                if together % panels:
                    panel, line = index.unravel(number, [const(panels), const(count)])
                else:  # a warp then reads one contiguous range
                    line, panel = index.unravel(number, [const(count), const(panels)])
                address = self.value(add(mul(panel, count), line))
                text = f"swizzled({address}, {self.value(self._chunk)})"
                self._lines[panels, count] = panel, line, self.function.assign("addresses", text)
        return self._lines[panels, count]

    def load_tile(self, operand: Expr, offset: Expr, lines: TileRange, along: TileRange) -> None:
        """Emits the thread's share of loading an operand tile, to byte `offset` of shared memory.

        It becomes one panel of all `lines` for each 128 bytes `along` them, zero-filled out of
        bounds.
        """
        k, lanes = self.tiling.k, VECTOR // self.tiling.itemsize
        panel, line, addresses = self._line(-(-along.size // k), lines.size)
        down, is_line = lines.at(line)
        first = add(mul(panel, k), mul(self._chunk, lanes))
        address = addresses if offset is ZERO else f"{addresses} + {self.operand(offset)}"
        values = {**self.batch, **down}
        match along.loops:
            case [var] if not index.is_multiple(var.extent, lanes):  # the last vector is partial
                start = add(along.first, first)
                load = substitute_where(operand, values | {var: add(start, self._lane)}, is_line)
                if self._is_whole_vector(load):
                    left = index.maximum(index.minimum(sub(var.extent, start), const(lanes)), ZERO)
                    return self._copy(address, load, left)
        across, is_chunk = along.at(first, self._lane, lanes)
        value = substitute_where(operand, values | across, build.all_of([is_line, is_chunk]))
        self.expect([value])
        if self._is_whole_vector(value):
            return self._copy(address, value, None)
        return self.function.line(f"st_shared({address}, {self.value(value)})")

    def _copy(self, address: str, load: Expr, count: Expr | None) -> None:
        """Emits `cp.async` for the first `count` lanes of `load`, or for all."""
        assert isinstance(load, Load)
        start = self.poly(terms(sub(load.index[0], self._lane)))
        taken = load.mask if count is None else build.apply("where", load.mask, count, ZERO)
        source = f"at({self.pointer(load.source)}, {start})"
        self.function.line(f"cp_async({address}, {source}, {self.value(taken)})")

    def _is_whole_vector(self, load: Expr) -> bool:
        if not (self._has_cp_async and isinstance(load, Load)):
            return False
        lanes = self.function.lanes(load.free)
        uniform = self.function.lanes(load.mask.free) is None
        return lanes is not None and uniform and self.is_aligned(load.index[0], lanes)

    def epilogue(self, kernel: Kernel, result: Expr, rows: TileRange, columns: TileRange) -> None:
        """Stages the accumulators, and emits the pointwise epilogue with coalesced stores."""
        self.function.line("stage_acc(acc)")
        lines, along = (columns, rows) if self.tiling.transposed[2] else (rows, columns)
        last, width = along.loops[-1], along.size & -along.size
        lanes = min(coalescing.store_width(kernel, last), lines.size * width // self.threads)
        while width // lanes > self.threads:
            width //= 2
        together = self.threads * lanes // width
        line, chunk = index.unravel(self.thread, [const(together), const(width // lanes)])
        with ExitStack() as nest:
            if width < along.size:
                panel = nest.enter_context(self.steps(const(along.size // width), "panel"))
                chunk = add(mul(panel, width // lanes), chunk)
            number = add(index.floordiv(along.first, const(lanes)), chunk)
            self.exit_unless_below(number, coalescing.vectors(along.loops, lanes))
            values = {**self.batch, **self.position("j", along.loops, number, lanes)}
            line = nest.enter_context(self._epilogue_lines(lines, line, together))
            values |= self.position("i", lines.loops, add(lines.first, line))
            text = f"load_staged({self.value(line)}, {self.value(mul(chunk, lanes))}, {lanes})"
            result = downcast(kernel, result) if self.tiling.downcasts else result
            found = self.tile("acc", text, result.dtype, like=add(line, values[last]))
            roots = rewrite(kernel.roots, done={result: found})
            self.store_all(kernel.with_roots(roots).stores, values)

    @contextmanager
    def _epilogue_lines(self, lines: TileRange, own: Expr, together: int) -> Iterator[Expr]:
        """Loops over the thread's lines of the tile, a few at once. The last in bounds repeats."""
        height = min(lines.size // together, _STORED_AT_ONCE)
        real = index.minimum(const(lines.size), sub(coalescing.vectors(lines.loops), lines.first))
        part, row = Var(next(serials), index.ceildiv(real, height * together)), self.row(height)
        with self.loop(part, self.function.fresh("part")):
            line = add(mul(add(mul(part, height), row), together), own)
            yield self.named("line", index.minimum(line, sub(real, 1)), const(lines.size))
