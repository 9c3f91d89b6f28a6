"""The GPUs that kernels are written for."""

from __future__ import annotations

from typing import NamedTuple

WARP = 32
VECTOR = 16
"""The bytes that a thread can load or store at once. Every buffer starts on a multiple of it."""
PROCESSORS = 132
"""Schedules aim to fill this many multiprocessors on any card, so bits follow from shapes alone."""

_SHARED_KILOBYTES = {60: 48, 61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99}
_SHARED_KILOBYTES |= {90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


class Target(NamedTuple):
    """A generation of GPU."""

    capability: int

    @property
    def name(self) -> str:
        """What the compilers call it. The suffix unlocks Hopper's own instructions."""
        return f"sm_{self.capability}{'a' * self.has_warpgroups}"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block can have."""
        return _SHARED_KILOBYTES.get(self.capability, 48) << 10

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it has `mma.sync` for all three input types, and asynchronous copies."""
        return self.capability >= 80

    @property
    def has_warpgroups(self) -> bool:
        """Whether it has `wgmma`."""
        return self.capability == 90

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can be set up while the one before it is still running."""
        return self.capability >= 90


ARCHITECTURES = {f"sm_{capability}": Target(capability) for capability in _SHARED_KILOBYTES}
