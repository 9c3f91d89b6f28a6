"""The map, row and ordered schedules: a team of threads for each row, often a team of one.

A row that fits into its team's registers is loaded once, as one tile a thread. A longer one is
passed over for each reduction, or once for those that need nothing of each other.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from jitnet.backends.codegen.vectorization import can_vectorize, has_uniform_bounds
from jitnet.backends.cuda.codegen import coalescing, thread_groups
from jitnet.backends.cuda.codegen.emitter import ThreadWriter
from jitnet.backends.cuda.targets import WARP
from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.attention import loops_in
from jitnet.compiler.ir.expr import ZERO, Const, Expr, Reduce, Var, const, loads, serials, variables
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute

_MOST_HELD = 32  # elements of a row in each thread's registers
_SHORT = 1024  # steps of a sum that needs no parts for its accuracy
_PATCH = 16  # elements that neighbouring threads store side by side in a transposition


def schedule(kernel: Kernel) -> ThreadWriter:
    """The writer that holds the source."""
    kernel = _in_patches(loops.merge_reductions(kernel))
    rows = loops.row_axes(kernel)
    team = thread_groups.choose(kernel, rows)
    rest = [axis for axis in kernel.axes if axis not in rows]
    writer = _TeamWriter(kernel, team, coalescing.ending_in(team.across, rows))
    if kernel.sequential:
        with ExitStack() as nest:
            for axis in rest:
                nest.enter_context(writer.loop(axis, writer.function.fresh("k")))
            writer.store_all(kernel.stores, writer.rows)
    else:
        writer.write_row(kernel, rest)
    return writer


def _in_patches(kernel: Kernel) -> Kernel:
    """A map that reads along one axis and writes along another, with a warp on a patch of both."""
    if kernel.sequential or loops.inner_loops(kernel):
        return kernel
    stored = coalescing.contiguous(coalescing.accesses(kernel)[:1], kernel.axes)
    read = coalescing.contiguous(loads(*kernel.roots), kernel.axes)
    if stored is None or read is None or read is stored or not isinstance(stored.extent, Const):
        return kernel
    length = stored.extent.value
    patch = math.gcd(length, _PATCH)
    if 1 < patch < length:
        coarse, fine = (Var(next(serials), const(n)) for n in (length // patch, patch))
        kernel, stored = loops.reindexed(kernel, {stored: add(mul(coarse, patch), fine)}), fine
    return replace(
        kernel, axes=tuple(coalescing.ending_in(stored, coalescing.ending_in(read, kernel.axes)))
    )


class _TeamWriter(ThreadWriter):
    """The outermost block belongs to a row, and all of its team pass through all of it."""

    def __init__(self, kernel: Kernel, team: thread_groups.Team, rows: Sequence[Var]) -> None:
        count, together = coalescing.vectors(rows, team.lanes), team.threads // team.size
        super().__init__(kernel, team.threads, index.ceildiv(count, together))
        self._team = team
        self._tiles: dict[Expr, tuple[int, int]] = {}
        """The reductions over a tile that the thread holds, each with the tile's shape."""
        self._totals: list[Reduce] = []
        self._parts: dict[Expr, str] = {}
        """The text for this member's part of each of those totals that it has passed over."""
        shape = const(team.size), const(together)
        if team.interleaved:
            member, place = index.unravel(self.thread, shape)
        else:
            place, member = index.unravel(self.thread, shape[::-1])
        self._member = self.named("member", member, shape[0]) if team.size > 1 else ZERO
        number = add(mul(self.block, together), place if together > 1 else ZERO)
        if team.size == 1:
            self.leave_unless_below(number, count)
        else:  # spare teams must reach the barriers too, so they repeat the last row
            number = index.minimum(number, sub(count, 1))
        self.rows = self.position("i", rows, number, team.lanes)
        """The values of the axes that pick the row."""

    def write_row(self, kernel: Kernel, rest: Sequence[Var]) -> None:
        """Writes the row's reductions, and then the stores along the axes `rest`."""
        kernel = kernel.with_roots(substitute(kernel.roots, self.rows))
        if held := self._held(kernel, rest):
            kernel, rest = held, ()
        else:
            self.expect(kernel.roots)
        self._totals = [x for x in loops.inner_loops(kernel) if isinstance(x, Reduce)]
        self.hoist(kernel.roots)
        once = [store for store in kernel.stores if store.index[0].free.isdisjoint(rest)]
        self.store_all(once, {})
        if others := [store for store in kernel.stores if store not in once]:
            along = coalescing.contiguous(coalescing.accesses(kernel), rest)
            lanes = self._lanes(kernel, along)
            with self._share(coalescing.ending_in(along, rest), lanes) as values:
                self.store_all(others, values)

    def _lanes(self, kernel: Kernel, along: Var | None) -> int:
        if along is None or not self._team.runs_along or not can_vectorize(kernel, along):
            return 1
        return coalescing.width(coalescing.accesses(kernel), along)

    def _held(self, kernel: Kernel, rest: Sequence[Var]) -> Kernel | None:
        """`kernel` over one tile a thread, if all its loops run along one short row."""
        inner, team = loops.inner_loops(kernel), self._team
        totals = [x for x in inner if isinstance(x, Reduce) and len(x.over) == 1]
        along = [*rest, *(total.over[0] for total in totals)]
        if team.interleaved or len(totals) < len(inner) or len(rest) != 1:
            return None
        length = rest[0].extent
        if not isinstance(length, Const) or any(var.extent is not length for var in along):
            return None
        if not all(total.free.isdisjoint(along) for total in totals):
            return None
        count = length.value // (lanes := self._lanes(kernel, rest[0]))
        steps = -(-count // team.size)
        if steps * lanes > _MOST_HELD:
            return None
        number = add(mul(self.row(steps), team.size), self._member)
        [place] = self.position("k", rest, index.minimum(number, const(count - 1)), lanes).values()
        real = index.at_least(const(count - 1), number)  # the others repeat the row's end
        within = tuple(variables(add(place, number)))

        def over_tile(old: Expr, args: list[Expr]) -> Expr:
            if not isinstance(old, Reduce):
                return rebuild(old, args)
            term = build.apply(
                "where", real, args[-1], const(identity(old.op, old.dtype), old.dtype)
            )
            self._tiles[total := Reduce(old.op, within, term)] = steps, lanes
            return total

        roots = rewrite(kernel.roots, over_tile, done=dict.fromkeys(along, place))
        self.expect(roots)
        return kernel.with_roots(roots)

    @contextmanager
    def _share(self, nest: Sequence[Var], lanes: int) -> Iterator[dict[Expr, Expr]]:
        """A loop over this member's part of `nest`, which gives the values of its variables."""
        size, count = self._team.size, coalescing.vectors(nest, lanes)
        step = Var(next(serials), index.ceildiv(sub(count, self._member), size))
        with self.loop(step, self.function.fresh("step")):
            yield self.position("k", nest, add(mul(step, size), self._member), lanes)

    def _reduce(self, total: Reduce, own: int = 1) -> str:
        function, team = self.function, self._team
        if total in self._tiles:
            part = (
                f"{total.op}_lanes({self._broadcast(self.value(total.body), *self._tiles[total])})"
            )
        elif len(function.blocks) > 1 or self._is_plain(total):
            return super()._reduce(total)
        elif all(var.extent.is_size for var in total.over[1:]):
            part = self._parts.get(total) or self._partial(total)
        else:
            return super()._reduce(total)
        if team.size * team.spacing > WARP and team.size > 1:
            self.shared_bytes = team.threads * team.lanes * 8
        text = f"team_{total.op}({part}, {team.size}, {team.spacing})" if team.size > 1 else part
        return function.assign("acc", text)

    def _is_plain(self, total: Reduce) -> bool:
        """Whether one thread takes all of `total`, and in a loop of its own."""
        is_short = (
            all(isinstance(x.extent, Const) for x in total.over)
            and loops.trip_count(total.over) <= _SHORT
        )
        has_company = total in self._parts or (is_short and self._joining(total))
        return self._team.interleaved and self._team.size == 1 and not has_company

    def _partial(self, total: Reduce) -> str:
        """The text for this member's part of `total`. The same pass serves all that can join it."""
        totals = [total, *self._joining(total)]
        bodies = [
            substitute([x.body], dict(zip(x.over, total.over, strict=True)))[0] for x in totals
        ]
        found, movable = loads(*bodies), total.over[0].extent.is_size
        along = coalescing.contiguous(found, total.over if movable else total.over[-1:])
        wide = along and self._team.runs_along and has_uniform_bounds(bodies, along)
        lanes = coalescing.width(found, along) if along and wide else 1
        parts = [self.function.assign("part", self._identity(x, lanes)) for x in totals]
        with self._share(coalescing.ending_in(along, total.over), lanes) as values:
            self.expect(bodies := substitute(bodies, values))
            for each, body, part in zip(totals, bodies, parts, strict=True):
                self._step(Reduce(each.op, total.over, body), part)
                self._parts[each] = f"{each.op}_lanes({part})" if lanes > 1 else part
        return self._parts[total]

    def _joining(self, total: Reduce) -> list[Reduce]:
        """The reductions still to be written that have the loops of `total`, and wait for none."""
        lengths, written = [var.extent for var in total.over], self.function.find
        return [
            other
            for other in self._totals
            if other is not total and other not in self._parts and not written(other)
            if other.free == total.free and [var.extent for var in other.over] == lengths
            if all(map(written, loops_in(other.body)))
        ]
