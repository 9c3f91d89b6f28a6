"""Partitions a kernel's parallel axes into tasks. No result depends on the partition."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeAlias

from jitnet.backends.protocol import Sizes
from jitnet.compiler.options import OPTIONS

Size: TypeAlias = Any
"""An expression while a kernel is scheduled, and its position in `Sizes` once it runs."""

_MIN_WORK = 1 << 14  # simple operations; a smaller task costs more to hand over than to do
_TASKS_PER_THREAD, _UNEVEN_TASKS_PER_THREAD = 8, 64
_MAX_SLICES = 1 << 16
_MIN_STEPS = 12  # in a cache block; with fewer, reloading the other operand dominates


class Axis(NamedTuple):
    """One axis of the task grid."""

    length: Size
    step: int = 1
    """Block sizes are multiples of this."""
    footprint: Size | None = None
    """The bytes per index that should stay in cache during a task, if any."""
    budget: int = 0
    """The most such bytes per task."""


class Grid(NamedTuple):
    """The task grid's axes, slowest first, and the kernel's total work."""

    axes: tuple[Axis, ...]
    work: Size
    """In simple operations."""
    is_uneven: bool = False
    """Whether the rows differ in their work. Tasks are then small, for idle threads to steal."""

    def time_slices(self, sizes: Sizes) -> int:
        """The number of batches that the tasks run in, so that a long kernel can be interrupted."""
        return min(max(int(sizes[self.work]) // OPTIONS.time_slice_work, 1), _MAX_SLICES)

    def blocks(self, sizes: Sizes, threads: int) -> list[tuple[int, int, int]]:
        """For each axis: its length, the block size, and the number of blocks."""
        per_thread = _UNEVEN_TASKS_PER_THREAD if self.is_uneven else _TASKS_PER_THREAD
        per_slice = per_thread * threads if threads > 1 else 1
        wanted = max(1, min(sizes[self.work] // _MIN_WORK, per_slice * self.time_slices(sizes)))
        steps = [-(-sizes[axis.length] // axis.step) for axis in self.axes]
        if min(steps, default=1) <= 0:  # a gradient's bound on a dependent range can be empty
            return [(0, 1, 0)] * len(steps)
        counts = [self._for_cache(axis, sizes) for axis in self.axes]
        # A cache-blocked axis is split last, since each block reads the other operand again.
        for n in sorted(range(len(steps)), key=lambda n: self.axes[n].footprint is not None):
            counts[n] = min(steps[n], counts[n] * -(-wanted // math.prod(counts)))
        blocks = []
        for axis, total, count in zip(self.axes, steps, counts, strict=True):
            size = -(-total // count)
            blocks.append((sizes[axis.length], size * axis.step, -(-total // size)))
        return blocks

    @staticmethod
    def _for_cache(axis: Axis, sizes: Sizes) -> int:
        if axis.footprint is None:
            return 1
        most = max(axis.budget // max(sizes[axis.footprint], 1), _MIN_STEPS * axis.step)
        return int(-(-sizes[axis.length] // most))
