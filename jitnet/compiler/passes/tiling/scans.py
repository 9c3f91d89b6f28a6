"""Tiles scans along their own axis, so that each state is stored for only a chunk of the steps.

    h[t] = a[t] * h[t - 1] + x[t]; y[t] = add(h[t, n] for n)
    ->  for each chunk: h[1..B] from h[0]; y[chunk] = ...; h[0] = h[B]

A chunk's buffer has one more row at each end, for the state of its neighbour. A gradient scans both
ways: a first loop keeps each chunk's last forward state as a checkpoint, and the second takes the
chunks in reverse and recomputes the rest. It is safe if only a scan's states are read at another
step, and only at the one before.
"""

from __future__ import annotations

from dataclasses import replace

from jitnet.compiler.ir.expr import ONE, ZERO, Expr, const
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.ir.kernel import Launch, Shrunk, Step, Store
from jitnet.compiler.passes.launch_builder import over
from jitnet.compiler.passes.tiling.regions import Axis, Region
from jitnet.compiler.passes.tiling.tiler import Tiler
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, sub

_CARRYING = "it carries a scan's state from chunk to chunk"


def scans_along(region: Region, steps: Axis) -> dict[Launch, bool]:
    """The region's scans along `steps`, each with whether it runs backwards."""
    return {
        launch: (launch, var) in steps.reversed
        for launch in region.inside
        for var in steps.loops[launch]
        if launch.kernel.sequential == (var,) and region.flow.writes[launch] & steps.shifts.keys()
    }


def can_tile(region: Region, steps: Axis) -> bool:
    """Whether each value that is read at another step is a private state, read from behind."""
    scans, private = scans_along(region, steps), region.private
    behind = {
        node: {1 if is_reversed else -1}
        for launch, is_reversed in scans.items()
        for node in region.flow.writes[launch] & private
    }
    if any(behind.get(node) != shifts for node, shifts in steps.shifts.items()):
        return False
    if steps.shifts and all(len(region.flow.users[node]) == 1 for node in steps.shifts):
        return False  # no state is stored as it is
    return not any(
        scans.get(x) or any(store.combine for store in x.kernel.stores) or not steps.is_axis_of(x)
        for x in _forward_pass(region, scans)
    )


def _forward_pass(region: Region, scans: dict[Launch, bool]) -> list[Launch]:
    """If there are scans both ways: the launches that the forward ones need."""
    forward = [launch for launch, is_reversed in scans.items() if not is_reversed]
    needed = region.flow.dependents(forward, region.inside[::-1]) if any(scans.values()) else ()
    return list(needed)[::-1]


def tile_scans(region: Region, steps: Axis, chunk: Expr) -> list[Step]:
    """The loops over the chunks."""
    scans = scans_along(region, steps)
    tiler = _ChunkTiler(region, steps, chunk, is_reversed=any(scans.values()))
    needed = _forward_pass(region, scans)
    is_folded = len(needed) == 1 and index.is_multiple(chunk, 2)
    first = (_FoldedTiler if is_folded else _ChunkTiler)(region, steps, chunk, is_reversed=False)
    states = {x: (y, scans[y]) for y in scans for x in steps.shifts if x in region.flow.writes[y]}
    first.add(needed)
    for state, (launch, _) in states.items():
        if launch in needed:
            tiler.restore(launch, state, first.save(launch, state))
            first.carry(launch, state, backwards=False)
    tiler.add(region.inside)
    for state, (launch, is_reversed) in states.items():
        if launch not in needed:
            tiler.carry(launch, state, backwards=is_reversed)
    return [*(first.finish() if needed else ()), *tiler.finish()]


class _ChunkTiler(Tiler):
    def _shrunk(self, node: Node) -> Node:
        if node not in self._rows.shifts:
            return super()._shrunk(node)
        return self._with_rows(node, add(self._block, 2))

    def _with_rows(self, node: Node, rows: Expr) -> Node:
        """A buffer like `node` that outlives an iteration."""
        along = self._rows.positions[node]
        shape = tuple(rows if n == along else size for n, size in enumerate(node.shape))
        return Shrunk(shape, node.dtype, origin=node.origin)

    def _small_row(self, node: Node, position: Expr) -> Expr:
        return add(super()._small_row(node, position), int(node in self._rows.shifts))

    def _last_row(self) -> Expr:
        return self._count

    def save(self, launch: Launch, state: Node) -> Node:
        """Stores the chunk's last state in a new buffer of checkpoints."""
        counter = self._loop.counter
        checkpoints = self._with_rows(state, build.extent(counter))
        self._copy(launch, state, (checkpoints, counter), (self._small[state], self._last_row()))
        return checkpoints

    def restore(self, launch: Launch, state: Node, checkpoints: Node) -> None:
        """Loads the state before the chunk. The first chunk reads none, and so any will do."""
        before = index.maximum(sub(self._number, 1), ZERO)
        self._copy(launch, state, (self._small[state], ZERO), (checkpoints, before))

    def carry(self, launch: Launch, state: Node, *, backwards: bool) -> None:
        """Moves the chunk's final state to where the next chunk reads it."""
        rows = (add(self._block, 1), ONE) if backwards else (ZERO, self._count)
        self._copy(launch, state, *((self._small[state], row) for row in rows))

    def _copy(self, launch: Launch, state: Node, *ends: tuple[Node, Expr]) -> None:
        along = self._rows.positions[state]
        axes = [ZERO if n == along else index.variable(size) for n, size in enumerate(state.shape)]
        target, source = ((node, (*axes[:along], row, *axes[along + 1 :])) for node, row in ends)
        kernel = over(axes, Store(*target, build.load(*source)))
        self._loop.add(replace(launch, kernel=kernel, reason=_CARRYING))


class _FoldedTiler(_ChunkTiler):
    """For a scan that only makes checkpoints: its states alternate between two rows, in cache."""

    def _shrunk(self, node: Node) -> Node:
        is_state = node in self._rows.shifts
        return self._with_rows(node, const(2)) if is_state else super()._shrunk(node)

    def _small_row(self, node: Node, position: Expr) -> Expr:
        row = super()._small_row(node, position)
        return index.mod(row, const(2)) if node in self._rows.shifts else row

    def _last_row(self) -> Expr:
        return ZERO  # but for a short last chunk, whose checkpoint is never read

    def carry(self, launch: Launch, state: Node, *, backwards: bool) -> None:
        """Nothing moves: a chunk ends in the row that the next one starts from."""
