"""Tiles the scores that a GPU recomputes for the gradient of a bias, so they are never whole.

The blocks divide their axis, since a GPU's kernels take no sizes that an earlier one computes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from jitnet.compiler.analysis.attention import Recomputed
from jitnet.compiler.ir.expr import Const, const
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.ir.kernel import Launch, Step, Steps
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.passes.tiling.blocks import axis_of, tile_regions
from jitnet.compiler.passes.tiling.regions import Axis, Dataflow, Region, bytes_of, size_of
from jitnet.compiler.passes.tiling.tiler import Tiler


def tile_scores(steps: Steps, outputs: Collection[Node]) -> Steps:
    """Runs the launches around large recomputed scores on one block of those at a time."""
    has_scores = any(_scores(step) for step in steps if isinstance(step, Launch))
    return tile_regions(steps, outputs, _regions) if has_scores else steps


def _scores(launch: Launch) -> Node | None:
    found = (x.target for x in launch.kernel.stores if isinstance(x.target, Recomputed))
    return next((node for node in found if bytes_of(node) > OPTIONS.score_block_bytes), None)


def _regions(flow: Dataflow) -> Iterator[tuple[Region, list[Step]]]:
    for launch in flow.run:
        if (node := _scores(launch)) and (region := flow.region(launch, size_of(*node.shape))):
            axes = (axis_of(region, launch, var) for var in launch.kernel.axes)
            options = [_option(region, rows, node) for rows in axes if rows and rows.is_plain]
            if options and node in region.private:
                _, rows, block = min(options, key=lambda option: option[0])
                yield region, Tiler(region, rows, const(block)).add(region.inside).finish()


def _option(region: Region, rows: Axis, node: Node) -> tuple[tuple[int, bool], Axis, int]:
    """The cost of tiling by `rows` (bytes first, then accumulators), that axis, and the block."""
    length = node.shape[rows.positions[node]]
    row = bytes_of(node) // size_of(length)
    most = max(OPTIONS.score_block_bytes // row, 1) if isinstance(length, Const) else 1
    block = next(n for n in range(most, 0, -1) if size_of(length) % n == 0)
    accumulates = not all(map(rows.is_axis_of, region.inside))
    misfit = max(
        row * block // OPTIONS.score_block_bytes, OPTIONS.score_block_bytes // (row * block)
    )
    return (misfit, accumulates), rows, block
