"""Grouped GEMM as one batched GEMM: sorts the rows by their key, and pads each group to tiles.

    y[t, n] = add(x[t, k] * w[e[t], k, n] for k)    ->    ys[b] = xs[b] @ w[group[b]]
    dw[e[t], k, n] += x[t, k] * dy[t, n]            ->    dw[g] += add(xs[b].T @ dys[b] for b in g)

Padding adds at most one tile for each group, so every size is known on the host.
"""

from __future__ import annotations

from dataclasses import replace

from jitnet.compiler.analysis.contraction import split_factors
from jitnet.compiler.analysis.grouped import SORTING, Grouping, match_grouped
from jitnet.compiler.analysis.loops import inner_loops
from jitnet.compiler.ir.dtypes import INT64
from jitnet.compiler.ir.expr import ZERO, Expr, Reduce, Var, const, serials, variables
from jitnet.compiler.ir.graph import Node, Temporary
from jitnet.compiler.ir.kernel import Kernel, Launch, Step, Steps, Store
from jitnet.compiler.passes.hoist_checks import without_asserts
from jitnet.compiler.passes.launch_builder import LaunchBuilder, expand_launches, over
from jitnet.compiler.passes.parallel.primitives import Numbering
from jitnet.compiler.passes.parallel.sorts import radix_sort
from jitnet.compiler.powers import floor_power_of_two
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, mul, sub
from jitnet.compiler.symbolic.rewriting import rewrite
from jitnet.compiler.symbolic.shape_env import LONG_SYMBOL, estimate

_MIN_TILE, _MAX_TILE, _MAX_SUMMED_TILE = 16, 128, 1024  # rows
_TILES_PER_GROUP = 2  # at least, on average, so that padding adds at most half


def pad_groups(steps: Steps) -> Steps:
    """Replaces each launch that is a grouped GEMM."""
    return expand_launches(_padded, steps)


def _padded(launch: Launch) -> list[Step] | None:
    if (grouping := match_grouped(launch.kernel)) is None:
        return None
    tiles = _Tiles(launch, grouping)
    last = tiles.summed(launch.kernel) if launch.kernel.sequential else tiles.mapped(launch.kernel)
    return [*tiles.launches.steps, replace(launch, kernel=replace(last, precision=None))]


class _Tiles:
    """The rows of a grouped GEMM, in tiles that each lie within one group."""

    def __init__(self, launch: Launch, grouping: Grouping) -> None:
        self._launch, self._grouping = launch, grouping
        self.launches = launches = LaunchBuilder(launch.origins, SORTING)
        groups, number = grouping.groups, index.variable(grouping.height)
        most = _MAX_SUMMED_TILE if launch.kernel.sequential else _MAX_TILE
        wanted = estimate(grouping.height, symbol=LONG_SYMBOL) // groups.value // _TILES_PER_GROUP
        size = floor_power_of_two(min(max(wanted, _MIN_TILE), most))
        order = radix_sort(launches, (), number, grouping.group_of(number, launch.kernel), groups)
        group = index.variable(add(groups, 1))
        starts = launches.stored((group,), order.first_slot(group))

        def slots(group: Expr) -> tuple[Expr, Expr]:
            return build.load(starts, (group,)), build.load(starts, (add(group, 1),))

        start, stop = slots(group := Var(next(serials), groups))
        self._tiles = Numbering(launches, [group], index.ceildiv(sub(stop, start), size))
        most_tiles = add(index.floordiv(grouping.height, const(size)), groups)
        tile = self._tile = index.variable(most_tiles)
        self._row = index.variable(const(size))
        owner, within = self._tiles.owner(launches, tile, tile)
        self._group = owner[group]
        start, stop = slots(self._group)
        slot = add(start, mul(within, size), self._row)
        is_used = index.at_least(stop, add(slot, 1))
        position = order.position(index.minimum(slot, sub(order.entries.shape[0], 1)))
        numbers = launches.stored(
            (tile, self._row), build.apply("where", is_used, position, const(-1))
        )
        self._number = build.load(numbers, (tile, self._row))
        self._exists = index.at_least(self._number, 0)

    def _gathered(self, operand: Expr) -> Expr:
        """`operand` in each tile, from a copy with zeros for the padding if it reads the rows."""
        rows, narrow = self._grouping.rows, build.unwidened(operand)
        if operand.free.isdisjoint(rows):
            return operand
        axes = (self._tile, self._row, *(x for x in variables(operand) if x not in rows))
        value = self._grouping.at_row(index.maximum(self._number, ZERO), narrow, self._exists)
        return build.cast(build.load(self.launches.stored(axes, value), axes), operand.dtype)

    def _gemm(self, axes: tuple[Expr, ...], k: tuple[Expr, ...], term: Expr) -> Node:
        own = {*self._launch.kernel.axes, self._tile}.difference(
            self._grouping.rows if self._row in k else ()
        )
        operands = split_factors(term, frozenset(own))
        assert operands is not None
        total = build.reduce("add", k, build.apply("mul", *map(self._gathered, operands)))
        result = Temporary(tuple(map(build.extent, axes)), total.dtype)
        kernel = replace(
            over(axes, Store(result, axes, total)), precision=self._launch.kernel.precision
        )
        self.launches.add(replace(self._launch, kernel=kernel))
        return result

    def mapped(self, kernel: Kernel) -> Kernel:
        """`kernel`, reading its reduction from the GEMM over the tiles."""
        grouping, [reduction] = self._grouping, inner_loops(kernel)
        assert isinstance(reduction, Reduce)
        others = [axis for axis in kernel.axes if axis not in grouping.rows]
        [term] = grouping.with_operand(self._group, [reduction.body])
        results = self._gemm((self._tile, self._row, *others), reduction.over, term)
        size, places = build.extent(self._row), Temporary((grouping.height,), INT64)
        place = add(mul(self._tile, size), self._row)
        self.launches.add(
            over((self._tile, self._row), Store(places, (self._number,), place, self._exists))
        )
        own = index.maximum(
            build.load(places, (index.ravel(grouping.rows),), grouping.is_valid), ZERO
        )
        position = index.floordiv(own, size), index.mod(own, size), *others
        result = build.load(results, position, grouping.is_valid)
        return kernel.with_roots(rewrite(kernel.roots, done={reduction: result}))

    def summed(self, kernel: Kernel) -> Kernel:
        """The scatter `kernel`, as a sum over the tiles of each group."""
        [store], grouping = without_asserts(kernel).stores, self._grouping
        others = [axis for axis in kernel.axes if axis not in grouping.rows]
        others.sort(key=lambda axis: [axis in i.free for i in store.index], reverse=True)
        partials = self._gemm((self._tile, *others), (self._row,), store.value)
        group = index.variable(grouping.groups)
        first, end = (self._tiles.start(add(group, n)) for n in (0, 1))
        tile = index.variable(sub(end, first))
        total = build.reduce("add", [tile], build.load(partials, (add(first, tile), *others)))
        position = tuple(group if i is grouping.key else i for i in store.index)
        return over((group, *others), Store(store.target, position, total, combine="add"))
