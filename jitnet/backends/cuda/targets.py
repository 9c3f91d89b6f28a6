"""Compute capabilities, and the hardware features that the schedules depend on."""

from __future__ import annotations

from typing import NamedTuple

WARP = 32
VECTOR = 16
"""The bytes that a thread can load or store at once. Every buffer starts on a multiple of it."""
SM_COUNT = 132
"""An H100's. Schedules assume it on every card, so that results depend on shapes alone."""

_SHARED_KILOBYTES = {60: 48, 61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 88: 99, 89: 99}
_SHARED_KILOBYTES |= {90: 227, 100: 227, 103: 227, 107: 227, 110: 227, 120: 99, 121: 99}
_LLVM_CAPABILITIES = _SHARED_KILOBYTES.keys() - {107}


class Target(NamedTuple):
    """A compute capability: 90 for sm_90."""

    capability: int

    @property
    def name(self) -> str:
        """The name for ptxas. The suffix "a" enables Hopper's own instructions."""
        return f"sm_{self.capability}{'a' * self.has_wgmma}"

    @property
    def ptx_name(self) -> str:
        """The newest target up to this one that LLVM knows. Its PTX assembles for this one."""
        known = max(number for number in _LLVM_CAPABILITIES if number <= self.capability)
        return self.name if known == self.capability else f"sm_{known}"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block can have; for a new card, the least of its era."""
        return _SHARED_KILOBYTES.get(self.capability, 99 if self.has_tensor_cores else 48) << 10

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it has `cp.async`, and `mma.sync` for float16, bfloat16 and tf32."""
        return self.capability >= 80

    @property
    def has_wgmma(self) -> bool:
        """Whether it has `wgmma` and TMA."""
        return self.capability == 90

    @property
    def has_pdl(self) -> bool:
        """Whether it has programmatic dependent launch, which overlaps consecutive kernels."""
        return self.capability >= 90


ARCHITECTURES = {f"sm_{capability}": Target(capability) for capability in _SHARED_KILOBYTES}
