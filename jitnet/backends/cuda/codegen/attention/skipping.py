"""Which tiles of keys a block of queries must visit, and in which of those it needs its mask.

Affine conditions bound the range of tiles. Within it, a warp votes on 32 tiles at a time by the
conditions that are the same throughout a tile, such as a block-sparse layout.
"""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.backends.cuda.codegen.gemm.shared_tiles import TileEmitter, TileRange
from jitnet.backends.cuda.targets import WARP
from jitnet.compiler.analysis.masks import BLOCK, is_affine, is_blockwise
from jitnet.compiler.ir.expr import FALSE, ONE, TRUE, ZERO, Apply, Const, Expr, Var, const
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import substitute, substitute_where


def bounds_from(side: int, conditions: Sequence[Expr], key: Var) -> list[Expr]:
    """The conditions that bound the keys from below (`side` 1) or from above (-1)."""
    affine = (x for x in conditions if is_affine(x, [key]))
    return [x for x in affine if polynomials.stride(x.args[0], key) is const(side)]


class KeyTiles:
    """The tiles of `width` keys that `conditions` leave the block's `queries`: at least one."""

    def __init__(
        self,
        emitter: TileEmitter,
        conditions: Sequence[Expr],
        queries: TileRange,
        key: Var,
        width: int,
    ) -> None:
        self._emitter, self._conditions, self._queries = emitter, conditions, queries
        self._key, self._width, [*others, self._query] = key, width, queries.loops
        self._is_contiguous = not others or index.is_multiple(self._query.extent, queries.size)
        self._corner = {**emitter.batch, **queries.at(ZERO)[0]}
        self.total = index.maximum(index.ceildiv(key.extent, width), ONE)
        self._first, self._stop = self._range()
        self._sparse = [x for x in conditions if key in x.free and self._is_blockwise(x)]
        self.count = self._emit_count() if self._sparse else sub(self._stop, self._first)

    def _is_blockwise(self, condition: Expr) -> bool:
        return self._is_contiguous and is_blockwise(condition, [self._query, self._key])

    def _gap_bound(self, condition: Expr, keys: Expr, least: bool) -> Expr | None:
        """Bounds `gap` in the condition `gap >= 0`, over the block's queries and a tile's keys."""
        if not (self._is_contiguous and is_affine(condition, [self._query, self._key])):
            return None
        gap, values = condition.args[0], dict(self._corner)
        ends = {
            self._key: (keys, self._width),
            self._query: (values[self._query], self._queries.size),
        }
        for var, (first, size) in ends.items():
            stride = polynomials.stride(gap, var)
            assert isinstance(stride, Const)
            values[var] = add(first, (size - 1) * ((stride.value > 0) != least))
        return substitute([gap], values)[0]

    def _range(self) -> tuple[Expr, Expr]:
        start, stop, width = ZERO, self._key.extent, self._width
        for condition in bounds_from(-1, self._conditions, self._key):
            if gap := self._gap_bound(condition, ZERO, least=False):
                stop = index.minimum(stop, add(gap, 1))
        for condition in bounds_from(1, self._conditions, self._key):
            if gap := self._gap_bound(condition, const(1 - width), least=False):
                start = index.maximum(start, sub(0, gap))
        stop = index.maximum(index.ceildiv(index.maximum(stop, ZERO), width), ONE)
        first = index.minimum(index.floordiv(start, const(width)), sub(stop, 1))
        return self._emitter.named("first", first, self.total), stop

    def _in_blocks(self, op: str, condition: Expr, tile: Expr, exists: Expr = TRUE) -> Expr:
        """A blockwise `condition` in `tile`, joined by `op` over the blocks of the queries."""
        starts = (add(self._corner[self._query], n) for n in range(0, self._queries.size, BLOCK))
        rows = (index.minimum(start, sub(self._query.extent, 1)) for start in starts)
        corners = (
            self._corner | {self._query: row, self._key: mul(tile, self._width)} for row in rows
        )
        return build.combine(op, (substitute_where(condition, at, exists) for at in corners))

    def _votes(self, start: str) -> str:
        """A bit for each of the 32 tiles from `start` on, set if it is to be visited."""
        emitter = self._emitter
        name = emitter.function.assign("tile", f"{start} + (thread & {WARP - 1})")
        tile = emitter.bound(name, add(self.total, WARP))
        exists = index.at_least(self._stop, add(tile, 1))
        visible = self._in_blocks("or", build.all_of(self._sparse), tile, exists)
        return f"ballot({emitter.value(visible)})"

    def _emit_count(self) -> Expr:
        emitter, function = self._emitter, self._emitter.function
        ends = ", ".join(map(emitter.value, (self._first, self._stop)))
        function.line("visited = 0")
        with function.block(f"for start in range({ends}, {WARP})"):
            function.line(f"visited += popcount({self._votes('start')})")
        return add(
            emitter.bound(function.assign("extra", "maximum(visited, 1) - 1"), self.total), 1
        )

    def advance(self, step: Expr) -> Expr:
        """The tile of `step`, which must be the one after that of the last call."""
        emitter, function = self._emitter, self._emitter.function
        if self._sparse:
            stop = emitter.value(self._stop)
            function.line(
                f"ahead, votes = {emitter.value(self._first) if step is ZERO else 'ahead + 1'}, 0"
            )
            with function.block(f"while votes == 0 and ahead < {stop}"):
                function.line(f"votes = {self._votes('ahead')}")
                function.line("ahead += popcount((votes & -votes) - 1)")  # 32 if there is none
            function.line(f"ahead = minimum(ahead, {stop} - 1)")
        return self.current(step)

    def current(self, step: Expr) -> Expr:
        """The tile of `step`, which was the last to be given to `advance`."""
        if self._sparse:
            return self._emitter.bound(self._emitter.function.assign("taken", "ahead"), self.total)
        return self._emitter.named("taken", add(self._first, step), self.total)

    def is_unmasked(self, tile: Expr) -> Expr:
        """A condition under which every score in `tile` is real and visible."""
        first = mul(tile, self._width)

        def holds(condition: Expr) -> Expr:
            if least := self._gap_bound(condition, first, least=True):
                return index.at_least(least, 0)
            if self._is_blockwise(condition):
                return self._in_blocks("and", condition, tile)
            is_either = isinstance(condition, Apply) and condition.op == "or"
            return build.combine("or", map(holds, condition.args)) if is_either else FALSE

        is_full = index.is_multiple(self._key.extent, self._width)
        is_real = TRUE if is_full else index.at_least(self._key.extent, add(first, self._width))
        return build.all_of([*map(holds, self._conditions), is_real])
