"""Row tiling: runs a region on one block of rows at a time, so its large values are never whole.

    s[i, c] = x[i] @ w[c]; y[i] = add(exp(s[i, c]) for c); dw[c] = add(s[i, c] * x[i] for i)
    ->  for each block of i: s[r, c] = ...; y[i] = ...; dw[c] += add(s[r, c] * x[i] for r)

It is safe if every value that is passed within the region is read only in the row that wrote it. A
reduction over the rows is accumulated across blocks, which reassociates it.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

from jitnet.compiler.analysis.attention import match_back_to_back
from jitnet.compiler.analysis.contraction import match_contraction
from jitnet.compiler.analysis.loops import loops_in
from jitnet.compiler.ir.expr import ONE, Const, Expr, Var, const
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.ir.kernel import Kernel, Launch, Step, Steps, launches
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.tiling import masks, scans
from jitnet.compiler.passes.tiling.regions import (
    Axis,
    Dataflow,
    Region,
    bytes_of,
    is_large,
    nodes_of,
    size_of,
    written_by,
)
from jitnet.compiler.passes.tiling.tiler import Tiler, reductions_over
from jitnet.compiler.powers import floor_power_of_two
from jitnet.compiler.symbolic import index
from jitnet.compiler.symbolic.polynomials import mul, product
from jitnet.compiler.target import CostModel

Regions: TypeAlias = Callable[[Dataflow], Iterator[tuple[Region, list[Step]]]]
"""Yields the regions that would gain, each with its tiled form."""

_EXPANSION = 6  # how much larger than the region's operands a value must be
_BLOCKS_PER_CACHE = 8
_SMALL_BLOCK = 64  # the cache's bytes for each element of a block with short rows
_MIN_CHUNK = 8  # steps of a scan


def tile_rows(steps: Steps, outputs: Collection[Node], cost_model: CostModel) -> Steps:
    """Tiles each region that has a mask to skip by, or a value too large for the cache."""
    if not cost_model.has_runtime_sizes or not any(
        _is_seed(x) for x in steps if isinstance(x, Launch)
    ):
        return steps
    return tile_regions(
        steps, outputs, lambda x: itertools.chain(_masked_regions(x), _large_regions(x))
    )


def tile_regions(steps: Steps, outputs: Collection[Node], regions: Regions) -> Steps:
    """Replaces the `regions` of each straight run of launches."""
    runs = [list(run) for _, run in itertools.groupby(steps, lambda x: isinstance(x, Launch))]
    used = [nodes_of(run) for run in runs]
    counts = Counter([*outputs, *itertools.chain(*used)])
    tiled: list[Step] = []
    for run, nodes in zip(runs, used, strict=True):
        escaping = {node for node in nodes if counts[node] > 1}
        tiled += (
            _tiled(list(launches(run)), escaping, regions) if isinstance(run[0], Launch) else run
        )
    return tiled


def _is_seed(launch: Launch) -> bool:
    return _is_large(launch) or any(masks.candidates(launch.kernel))


def _is_large(launch: Launch) -> bool:
    return any(map(is_large, written_by([launch])))


def _tiled(run: list[Launch], escaping: set[Node], regions: Regions) -> list[Step]:
    """Tiles the first region of `run` that gains by it, and then those before and after that."""
    flow = Dataflow(run, escaping)
    for region, steps in regions(flow):
        if any(x.kernel.is_flash and not match_back_to_back(x.kernel) for x in launches(steps)):
            continue
        before, inside, after = map(nodes_of, (region.before, region.inside, region.after))
        first = _tiled(region.before, escaping | inside | after, regions)
        return [*first, *steps, *_tiled(region.after, escaping | before | inside, regions)]
    return list(run)


def _masked_regions(flow: Dataflow) -> Iterator[tuple[Region, list[Step]]]:
    for launch in flow.run:
        for mask in masks.candidates(launch.kernel):
            region = flow.region(launch, mask.elements)
            rows = region and axis_of(region, launch, mask.row)
            if (
                region
                and rows
                and rows.is_plain
                and (window := masks.window(region, rows, launch, mask))
            ):
                is_long = size_of(mask.row.extent) >= OPTIONS.min_masked_length
                is_tiled = any(_gemm_axes(x.kernel, rows.loops[x]) for x in region.inside)
                block = const(OPTIONS.block_rows if is_long or is_tiled else 1)
                yield region, Tiler(region, rows, block, window).add(region.inside).finish()


def _large_regions(flow: Dataflow) -> Iterator[tuple[Region, list[Step]]]:
    tried: set[Node] = set()
    for launch in filter(_is_large, flow.run):
        node = max(flow.writes[launch], key=lambda x: (bytes_of(x), x.serial))
        if node in tried or node not in flow.inner:
            continue
        if (region := flow.region(launch, size_of(*node.shape))) is None:
            tried.update(*(flow.writes[x] for x in flow.users[node]))
            continue
        tried.update(region.large)
        operands = nodes_of(region.inside) - region.private
        if bytes_of(node) >= _EXPANSION * max(map(bytes_of, operands), default=0):
            axes = filter(None, (axis_of(region, launch, var) for var in launch.kernel.axes))
            if options := [x for rows in axes if (x := _option(region, rows, node))]:
                _, rows, block = min(options, key=lambda option: option[0])
                if rows.shifts:
                    yield region, scans.tile_scans(region, rows, block)
                else:
                    yield region, Tiler(region, rows, block).add(region.inside).finish()


def axis_of(region: Region, launch: Launch, var: Var) -> Axis | None:
    """The axis of `var`, if every launch can run on a block of it."""
    passed = region.passed
    if (rows := region.follow(launch, var, passed)) is None or passed - rows.positions.keys():
        return None
    others = set(region.inside).difference(scans.scans_along(region, rows))
    fits = all(_can_block(x.kernel, rows.loops[x]) for x in others)
    return rows if fits and scans.can_tile(region, rows) else None


def _can_block(kernel: Kernel, loops: set[Var]) -> bool:
    """Whether the rows are one axis of `kernel`, or else are summed by independent reductions."""
    match [*loops]:
        case [var] if var in kernel.sequential:
            return not kernel.ragged and all(store.combine for store in kernel.stores)
        case [var] if var in kernel.axes:
            return all(var in store.index for store in kernel.stores)
    binding = reductions_over(kernel, loops)
    is_bound = loops and loops <= {var for x in binding for var in x.over} and not kernel.is_flash
    inner = {part for x in binding for part in loops_in(x.body)}
    dense = {*kernel.axes}.difference(kernel.ragged)  # which an accumulator can have as its axes
    return bool(is_bound) and all(
        x.free <= dense and x not in inner and len(loops & {*x.over}) == 1 for x in binding
    )


def _gemm_axes(kernel: Kernel, loops: set[Var]) -> Sequence[Var]:
    """All of a GEMM's M, N or K axes, if `loops` are among them."""
    gemm = match_contraction(kernel)
    return next((x for x in (gemm.m, gemm.n, gemm.k) if loops & {*x}), ()) if gemm else ()


def _option(region: Region, rows: Axis, node: Node) -> tuple[float, Axis, Expr] | None:
    """The estimated memory traffic of tiling by `rows`, that axis, and the rows in a block."""
    length, again, least = size_of(node.shape[rows.positions[node]]), 0, 1
    for launch in region.inside:
        loops, kernel = rows.loops[launch], launch.kernel
        shared = {
            x
            for x, position in region.flow.accesses[launch]
            if not any(loops & i.free for i in position)
        }
        again += sum(map(bytes_of, shared)) * (1 if loops & {*kernel.axes} else 3)
        if group := _gemm_axes(kernel, loops):  # each block packs an operand again
            others = size_of(*(var.extent for var in group if var not in loops))
            least = max(least, 2 * OPTIONS.block_rows // others)
    if rows.positions[node] == len(node.shape) - 1:
        least = max(least, OPTIONS.block_rows // 4)  # a vector's lanes
    total, budget = bytes_of(node) * len(region.large), OPTIONS.llc_bytes // _BLOCKS_PER_CACHE
    if rows.shifts:  # each chunk copies its states, and a gradient keeps one of each
        least, again = max(least, _MIN_CHUNK, math.isqrt(length) // 4), again + 2 * total // length
    wanted = max(budget * length // total, again // 2 * length // bytes_of(node))
    block = max(least, floor_power_of_two(wanted))
    if block >= length:
        return None
    spilled = total * max(total * block / length - budget, 0) / max(OPTIONS.llc_bytes, 1)
    return again * length / block + spilled, rows, _fitted(block, least, node, rows)


def _fitted(block: int, least: int, node: Node, rows: Axis) -> Expr:
    """`block` rows, or as many more as the actual sizes make them shorter than assumed."""
    row = product(size for n, size in enumerate(node.shape) if n != rows.positions[node])
    elements = max(size_of(row) * block if block > least else 0, OPTIONS.llc_bytes // _SMALL_BLOCK)
    if isinstance(row, Const):
        return const(block)
    times = index.floordiv(const(elements // least), index.maximum(row, ONE))
    return mul(index.maximum(times, ONE), least)
