"""The tile, shared-memory layout and occupancy of a FlashAttention kernel."""

from __future__ import annotations

from typing import NamedTuple

from jitnet.backends.cuda.codegen.gemm.config import PADDING, SMEM_LINE, TileConfig
from jitnet.backends.cuda.targets import VECTOR, Target

STAGES = 2
"""A third stage would cost a block of occupancy, which hides more latency."""


class FlashConfig(NamedTuple):
    """The tile of attention or another back-to-back GEMM: `block_m` queries by `block_n` keys."""

    atom: str
    """As in `TileConfig`."""
    dtype: str
    """The type of P and V."""
    block_m: int
    block_n: int
    threads: int
    q_in_registers: bool
    """Whether Q stays in registers, which saves shared memory and its bandwidth."""
    qk: tuple[tuple[str, int], ...]
    """The type and head dimension, rounded up to 16, of each inner GEMM (QK^T; also dO V^T)."""
    v_dim: int
    """The head dimension of V, rounded up."""
    v_index: int
    """The inner GEMM whose K tile is also V; `len(qk)` if V is loaded separately."""
    spare: int
    """The registers that a thread needs besides its tiles and their addresses."""

    @property
    def tiling(self) -> TileConfig:
        """The tile of the output. FMAs keep their accumulators where `mma.sync` does."""
        atom = "mma.sync" if self.atom == "fma" else self.atom
        shape = self.block_m, self.v_dim, self.threads, STAGES
        return TileConfig(atom, self.dtype, *shape, whole_rows=True)

    @property
    def own_queries(self) -> int:
        """The queries of a thread, which it shares with the rest of its quad."""
        return 4 * self.block_m // self.threads

    @property
    def own_scores(self) -> int:
        """The registers per thread that hold a step's S."""
        return self.block_m * self.block_n // self.threads

    def q_registers(self, qk: int) -> int:
        """The registers per thread that hold the Q of inner GEMM `qk`."""
        size = self.block_m * self.qk[qk][1] * self.tiling.itemsize
        return size // (4 * self.threads) * self.q_in_registers

    def _line_bytes(self, count: int) -> int:
        """The bytes for one row of each of the first `count` tiles: each K, and then V."""
        lengths = [*(head_dim for _, head_dim in self.qk), self.v_dim]
        return sum(-(-length // self.tiling.k) * SMEM_LINE for length in lengths[:count])

    def k_offset(self, qk: int) -> int:
        """The offset in a stage of the K tile of inner GEMM `qk`."""
        return self.block_n * self._line_bytes(qk)

    @property
    def stage_bytes(self) -> int:
        """The size of a stage: one step's K and V. The stages start at offset zero."""
        return self.k_offset(max(len(self.qk), self.v_index + 1))

    def q_offset(self, qk: int) -> int:
        """The offset of a Q tile. On its way to registers it borrows the last stage."""
        start = (STAGES - self.q_in_registers) * self.stage_bytes
        return start + self.block_m * self._line_bytes(qk)

    @property
    def shared_bytes(self) -> int:
        """All shared memory. The epilogue reuses it for the output, transposed or not."""
        result = (self.block_m + PADDING) * (self.v_dim + PADDING) * 4
        return max(STAGES * self.stage_bytes, self.q_offset(len(self.qk)), result)

    @property
    def registers(self) -> int:
        """An estimate of the registers that a thread needs."""
        held = sum(self.own_scores + self.q_registers(n) for n in range(len(self.qk)))
        addresses = self.stage_bytes // (self.threads * VECTOR)
        return self.tiling.accumulators + held + addresses + self.spare

    def occupancy(self, target: Target) -> int:
        """The blocks that should fit on an SM."""
        return target.occupancy(self.shared_bytes, self.threads * self.registers)
