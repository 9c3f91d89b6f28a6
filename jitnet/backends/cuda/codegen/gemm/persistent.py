"""The contraction schedule on sm_90, for large products of factors that are plain strided reads.

Each block stays for many tiles. Two *producer* warps have the copy engine fill the stages, and run
ahead into the next tile while this one is finished. The *consumers* only multiply and finish: each
warp passes its sums through shared memory piece by piece, so that what follows them is an ordinary
map. What else that map reads is on its way to registers while the tensor cores work.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from jitnet.backends.codegen.vectorization import can_vectorize
from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.emitter import ThreadWriter
from jitnet.backends.cuda.codegen.gemm.operands import Factor, Matrices
from jitnet.backends.cuda.codegen.gemm.persistent_config import HEIGHT, PRODUCERS, WIDTH, Conveyor
from jitnet.backends.cuda.codegen.gemm.shared_tiles import rounded
from jitnet.backends.cuda.targets import PROCESSORS, VECTOR, WARP
from jitnet.compiler.ir.expr import ONE, TRUE, ZERO, Expr, Load, Source, Var, const, walk
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite, substitute

_FEWEST_LANES, _MOST_AXES = 4, 5
_LONGEST = 2**31  # steps along an axis of a map
_ROOMY = 128  # bytes of a stride that no card has room for so many times


class _Map(NamedTuple):
    """A factor as the copy engine sees it: axes from the one that runs along memory outwards."""

    source: Source
    start: Expr
    extents: list[Expr]
    strides: list[Expr]
    batch: list[Var]
    """The axes behind the matrix's two."""


def _flat_stride(offset: Expr, loops: Sequence[Var]) -> Expr | None:
    """How far `offset` moves for each step of `loops` as one flat index, if that is steady."""
    step = polynomials.stride(offset, loops[-1]) if loops else None
    if step is None or not step.is_size:
        return None
    strides = index.strides([var.extent for var in loops])
    pairs = zip(loops, strides, strict=True)
    return step if all(polynomials.stride(offset, v) is mul(n, step) for v, n in pairs) else None


def _map_of(factor: Factor, batch: Sequence[Var]) -> _Map | None:
    """The map of `factor`, if it is a plain read whose lines all start on whole vectors."""
    load, own, depth, turned, _ = factor
    if not isinstance(load, Load) or load.mask is not TRUE or load.index[0].reads:
        return None
    [offset], size = load.index, load.dtype.itemsize
    batch = [axis for axis in batch if axis in offset.free]
    nests = [*((own, depth) if turned else (depth, own)), *([axis] for axis in batch)]
    strides = [step for nest in nests if (step := _flat_stride(offset, nest))]
    if not len(strides) == len(nests) <= _MOST_AXES or strides[0] is not ONE:
        return None
    [start] = substitute([offset], {var: ZERO for nest in nests for var in nest})
    extents = [coalescing.vectors(nest) for nest in nests]
    is_aligned = all(index.is_multiple(x, VECTOR // size) for x in (start, *strides[1:]))
    for extent, stride in zip(extents, strides, strict=True):
        (fewest, most), least = intervals.interval(extent), intervals.interval(stride)[0]
        if min(fewest, least) < 1 or (most >= _LONGEST and least * size < _ROOMY):
            return None
    return _Map(load.source, start, extents, strides, batch) if is_aligned else None


def _lanes(kernel: Kernel, last: Var) -> int:
    return coalescing.width(coalescing.accesses(kernel), last) if can_vectorize(kernel, last) else 1


def suits(kernel: Kernel, matrices: Matrices) -> bool:
    """Whether the copy engine can read both factors, and the columns are stored in vectors."""
    _, batch, left, right, _ = matrices
    has_maps = all(_map_of(factor, batch) for factor in (left, right))
    return has_maps and _lanes(kernel, right.own[-1]) >= _FEWEST_LANES


class _Tile(NamedTuple):
    """One of a block's tiles."""

    first_step: Expr
    """The steps of all of them are counted through."""
    batch: Mapping[Expr, Expr]
    row: Expr
    column: Expr


class _Piece(NamedTuple):
    """What a thread finishes of a piece of the tile: a vector in each of a few rows."""

    is_real: Expr
    values: Mapping[Expr, Expr]
    """Those of the kernel's axes. Past an edge, the last row and the last vector repeat."""
    line: Expr
    start: Expr
    """Where they lie within the piece."""


class ConveyorWriter(ThreadWriter):
    """Writes a kernel that `suits`."""

    own_parameters = "thread", "block", "waits"

    def __init__(self, kernel: Kernel, matrices: Matrices, conveyor: Conveyor) -> None:
        self._kernel, self._matrices, self._conveyor = kernel, matrices, conveyor
        self._tiling = tiling = conveyor.tiling
        self._tiles = mul(*matrices.grid(tiling.rows, tiling.columns))
        blocks = index.minimum(self._tiles, const(PROCESSORS))
        super().__init__(kernel, tiling.threads + PRODUCERS, blocks)
        self.settings |= {"RESIDENT": 1, "CONVEYOR": conveyor}
        self.shared_bytes = conveyor.shared_bytes
        matrices.bind_tables(self)
        self._steps = index.ceildiv(coalescing.vectors(matrices.left.depth), tiling.depth)
        self._lanes = _lanes(kernel, matrices.right.own[-1])
        turns = index.ceildiv(sub(self._tiles, self.block), PROCESSORS)
        self._turns = self.named("turns", turns, add(index.ceildiv(self._tiles, PROCESSORS), 1))
        self._write_roles()

    def _write_roles(self) -> None:
        """The consumers' is the outermost block, so that no read is hoisted above their wait."""
        function, consumers = self.function, self._tiling.threads
        function.line("set_up()")
        with function.block(f"if thread >= {consumers}"):
            function.line("lend_registers()")
            for side, factor in enumerate((self._matrices.left, self._matrices.right)):
                with function.block(f"if udiv32(thread, {WARP}) == {consumers // WARP + side}"):
                    self._produce(side, factor)
            function.line("return")
        function.lines("claim_registers()\nawait_kernels(waits)\nadmit_kernels()")
        with self._each_tile() as tile:
            self._consume(tile)

    @contextmanager
    def _each_tile(self) -> Iterator[_Tile]:
        with self.steps(self._turns, "turn") as turn:
            number = self.named("tile", add(mul(turn, PROCESSORS), self.block), self._tiles)
            corner = self._matrices.corner(self, number, self._tiling.rows, self._tiling.columns)
            yield _Tile(mul(turn, self._steps), *corner)

    def _produce(self, side: int, factor: Factor) -> None:
        """Writes what a producer does. A table is older than any kernel that may still run."""
        function, found = self.function, _map_of(factor, self._matrices.batch)
        assert found is not None
        base = f"at({self.pointer(found.source)}, {self.value(found.start)})"
        sizes = ", ".join(map(self.value, (*found.extents, *found.strides[1:])))
        function.line(f"slot = describe({side}, {base}, {sizes})")
        if factor.table is None:
            function.line("await_kernels(waits)")
        with function.block(f"if urem32(thread, {WARP}) == 0"):
            with self._each_tile() as tile, self.steps(self._steps) as step:
                deep, own = mul(step, self._tiling.depth), (tile.row, tile.column)[side]
                corner = [own, deep] if factor.turned else [deep, own]
                corner += [tile.batch[axis] for axis in found.batch]
                numbers = ", ".join(map(self.value, (add(tile.first_step, step), *corner)))
                function.line(f"request({side}, slot, {numbers})")
            function.line(f"vacate(slot, {self.value(sub(mul(self._turns, self._steps), 1))})")

    def _consume(self, tile: _Tile) -> None:
        function, first = self.function, tile.first_step
        function.line(f"sums = begin({self.value(first)})")
        pieces = list(self._pieces(tile))
        self._read_ahead(pieces, self._conveyor.spare_registers)
        if self._steps is not ONE:
            with self.steps(sub(self._steps, 1)) as step:
                function.line(f"sums = multiply(sums, {self.value(add(first, step, 1))})")
        function.line(f"sums = awaited(sums, {self.value(add(first, self._steps, -1))})")
        for number, piece in enumerate(pieces):
            self._finish(number, piece)

    def _pieces(self, tile: _Tile) -> Iterator[_Piece]:
        """The pieces of the warp's rows, from left to right."""
        rows, columns, lanes = self._matrices.left.own, self._matrices.right.own, self._lanes
        length, width = coalescing.vectors(rows), coalescing.vectors(columns, lanes)
        together, threads = WARP * lanes // WIDTH, self._tiling.threads
        shape = [const(n) for n in (threads // WARP, together, WIDTH // lanes)]
        warp, own, chunk = index.unravel(self.bound("thread", const(threads)), shape)
        top, lower = add(tile.row, mul(warp, HEIGHT)), mul(self.row(HEIGHT // together), together)
        row = self.named("i", index.minimum(add(top, lower, own), sub(length, 1)), length)
        line = add(lower, own) if index.is_multiple(length, self._tiling.rows) else sub(row, top)
        down = {**tile.batch, **self.position("i", rows, row)}
        for column in range(0, self._tiling.columns, WIDTH):
            left = index.floordiv(add(tile.column, column), const(lanes))
            vector = index.minimum(add(left, chunk), sub(width, 1))
            is_real = build.inside([top, left], [length, width])
            values = down | self.position("j", columns, vector, lanes)
            yield _Piece(is_real, values, line, mul(sub(vector, left), lanes))

    def _later_loads(self, piece: _Piece) -> list[Expr]:
        """The plain reads that finishing `piece` takes."""
        total = self._matrices.total
        after = walk(self._kernel.roots, lambda part: () if part is total else part.args)
        plain = [x for x in after if isinstance(x, Load) and not any(arg.reads for arg in x.args)]
        return substitute(plain, piece.values)

    def _read_ahead(self, pieces: Sequence[_Piece], registers: float) -> None:
        """Starts on the reads for `pieces`, as far as there are `registers` for them."""
        function = self.function
        for load in (load for piece in pieces for load in self._later_loads(piece)):
            if function.find(load) is None:
                lanes = self._lanes if function.lanes(load.free) else 1
                registers -= function.rows(load.free) * -(-lanes * load.dtype.itemsize // 4)
                if registers < 0:
                    return
                self.expect([load, load])  # so that it gets a name
                self.value(load)

    def _finish(self, number: int, piece: _Piece) -> None:
        """Writes the stores, as a map over a piece."""
        function, kernel, total = self.function, self._kernel, self._matrices.total
        self._read_ahead([piece], math.inf)
        with ExitStack() as nest:
            if piece.is_real is not TRUE:
                nest.enter_context(function.block(f"if {self.value(piece.is_real)}"))
            place = f"{number}, {self.value(piece.line)}, {self.value(piece.start)}"
            total = rounded(kernel, total) if self._tiling.rounds else total
            like = add(piece.line, piece.values[self._matrices.right.own[-1]])
            found = self.tile("acc", f"spilled(sums, {place}, {self._lanes})", total.dtype, like)
            roots = rewrite(kernel.roots, done={total: found})
            self.store_all(kernel.with_roots(roots).stores, piece.values)
