"""Compute capabilities, and the hardware features and limits that the schedules depend on."""

from __future__ import annotations

from typing import NamedTuple

WARP = 32
VECTOR = 16
"""The bytes that a thread can load or store at once. Every buffer starts on a multiple of it."""
REGISTERS = 1 << 16
"""The registers of an SM, on every card."""

_SM_COUNT = 132  # an H100's
_SHARED_KILOBYTES = {60: 48, 61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 88: 99, 89: 99}
_SHARED_KILOBYTES |= {90: 227, 100: 227, 103: 227, 107: 227, 110: 227, 120: 99, 121: 99}
_LLVM_CAPABILITIES = _SHARED_KILOBYTES.keys() - {107}
_RESERVED = 1 << 10  # bytes of shared memory that the driver takes for each block


class Target(NamedTuple):
    """A GPU. The driver describes a card that is present, and `typical` any other."""

    capability: int
    """90 for sm_90."""
    sm_count: int
    shared_bytes: int
    """The most shared memory that a block can have."""
    sm_shared_bytes: int
    """The shared memory of an SM, which its blocks divide among them."""
    runs_on: int | None = None
    """The capability of a newer card that is to run these schedules."""

    @classmethod
    def typical(cls, capability: int) -> Target:
        """A card of this generation. An unknown one gets the least shared memory of its era."""
        shared = _SHARED_KILOBYTES.get(capability, 99 if capability >= 80 else 48) << 10
        return cls(capability, _SM_COUNT, shared, shared + _RESERVED)

    def as_generation(self, capability: int) -> Target:
        """This card, held to the instructions and the shared memory of an older generation."""
        older = Target.typical(capability)
        shared = min(older.shared_bytes, self.shared_bytes)
        return older._replace(sm_count=self.sm_count, shared_bytes=shared, runs_on=self.capability)

    def occupancy(self, shared_bytes: int, registers: int) -> int:
        """The blocks that fit on an SM, if each has so much shared memory and so many registers."""
        by_memory = self.sm_shared_bytes // (shared_bytes + _RESERVED)
        return max(1, min(by_memory, REGISTERS // registers))

    @property
    def name(self) -> str:
        """The name for ptxas. The suffix "a" enables Hopper's own instructions."""
        return f"sm_{self.runs_on or self.capability}{'a' * self.has_wgmma}"

    @property
    def ptx_name(self) -> str:
        """The newest target up to this one that LLVM knows. Its PTX assembles for this one."""
        known = max(number for number in _LLVM_CAPABILITIES if number <= self.capability)
        return f"sm_{known}{'a' * self.has_wgmma}"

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


ARCHITECTURES = {f"sm_{number}": Target.typical(number) for number in _SHARED_KILOBYTES}
