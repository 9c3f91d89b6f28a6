"""Cutting a kernel's independent axes into tasks. No result depends on where the cuts fall."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from jitnet.compiler.ir.expr import Expr
from jitnet.compiler.symbolic.shape_env import ShapeEnv

_LEAST_WORK = 1 << 14  # simple operations; a smaller task costs more to hand over than to do
_TASKS_A_THREAD = 8
_WAVE, _MOST_WAVES = 1 << 30, 1 << 16  # simple operations, which take a tenth of a second or so
_FEWEST_STEPS = 12  # in a block that is cut for the cache; fewer would starve on the other operand


class Axis(NamedTuple):
    """An axis that tasks share."""

    length: Expr
    step: int = 1
    """Blocks are whole numbers of steps."""
    footprint: Expr | None = None
    """The bytes for each position that should stay in cache through a task, if any."""
    budget: int = 0
    """How many such bytes a task may have."""


@dataclass(frozen=True)
class Grid:
    """The axes, in the order in which tasks run through them, and the work of the whole."""

    axes: tuple[Axis, ...]
    work: Expr
    """In simple operations."""

    def time_slices(self, sizes: ShapeEnv) -> int:
        """In how many goes the tasks run, so that a long kernel can be interrupted."""
        return min(max(int(sizes[self.work]) // _WAVE, 1), _MOST_WAVES)

    def blocks(self, sizes: ShapeEnv, threads: int) -> list[tuple[int, int, int]]:
        """For each axis: its length, the length of a block, and the number of blocks."""
        wave = _TASKS_A_THREAD * threads if threads > 1 else 1
        wanted = max(1, min(sizes[self.work] // _LEAST_WORK, wave * self.time_slices(sizes)))
        steps = [-(-sizes[axis.length] // axis.step) for axis in self.axes]
        if min(steps, default=1) <= 0:  # a gradient's bound on a dependent range can be empty
            return [(0, 1, 0)] * len(steps)
        counts = [self._for_cache(axis, sizes) for axis in self.axes]
        # An axis that fills the cache is cut last: each cut reads the other operand once more.
        for n in sorted(range(len(steps)), key=lambda n: self.axes[n].footprint is not None):
            counts[n] = min(steps[n], counts[n] * -(-wanted // math.prod(counts)))
        blocks = []
        for axis, total, count in zip(self.axes, steps, counts, strict=True):
            size = -(-total // count)
            blocks.append((sizes[axis.length], size * axis.step, -(-total // size)))
        return blocks

    @staticmethod
    def _for_cache(axis: Axis, sizes: ShapeEnv) -> int:
        if axis.footprint is None:
            return 1
        most = max(axis.budget // max(sizes[axis.footprint], 1), _FEWEST_STEPS * axis.step)
        return int(-(-sizes[axis.length] // most))
