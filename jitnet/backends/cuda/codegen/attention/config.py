"""Tile sizes, shared-memory layout and occupancy of the FlashAttention kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.gemm.config import (
    PADDING,
    SMEM_LINE,
    SPARSEST,
    TileConfig,
    mma_type,
)
from jitnet.backends.cuda.targets import VECTOR, Target
from jitnet.compiler.analysis.attention import Attention, BackToBackGemm
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.dtypes import DType, short_name
from jitnet.compiler.ir.expr import Const, loads, variables
from jitnet.compiler.ir.graph import Precision
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import substitute

# Tiles are small so that an SM holds several blocks: one's MMAs overlap another's softmax.
_BLOCK_M = _BLOCK_N = 64
_V_DIMS = 32, 64, 128, 192, 256
_MAX_Q_IN_REGISTERS = 192  # head dimension
_SPARE_REGISTERS = 24
_LOAD_REGISTERS = 16  # extra, to keep all of a step's loads in flight
_MIN_BLOCKS, _MAX_STEPS = 16, 64

STAGES = 2
"""A third stage would cost a block of occupancy, which hides more latency."""


class FlashConfig(NamedTuple):
    """The tile of attention or another back-to-back GEMM: `block_m` queries by `block_n` keys."""

    dtype: str
    """The type of P and V."""
    block_m: int
    block_n: int
    qk: tuple[tuple[str, int], ...]
    """The type and head dimension, rounded up to 16, of each inner GEMM (QK^T; also dO V^T)."""
    v_dim: int
    """The head dimension of V, rounded up to one of `_V_DIMS`."""
    v_index: int
    """The inner GEMM whose K tile is also V; `len(qk)` if V is loaded separately."""
    spare: int
    """The registers that a thread needs besides its tiles and their addresses."""

    @property
    def tiling(self) -> TileConfig:
        """The tile of the output."""
        return TileConfig("wgmma", self.dtype, self.block_m, self.v_dim, 2 * self.block_m, STAGES)

    @property
    def q_in_registers(self) -> bool:
        """Whether Q stays in registers, which saves shared memory and its bandwidth.

        The widest Q would crowd out the scores, and two inner GEMMs gain nothing. Where QK^T and PV
        have one shape, ptxas 13.0 overwrites Q's registers with P.
        """
        [(_, head_dim), *others] = self.qk
        fits = _BLOCK_N < head_dim <= _MAX_Q_IN_REGISTERS
        return fits and not others and self.v_dim != self.block_n

    @property
    def q_registers(self) -> int:
        """The registers per thread that hold Q."""
        return self.qk[0][1] // 4 * self.q_in_registers

    def _line_bytes(self, count: int) -> int:
        """The bytes for one row of each of the first `count` tiles: each K, and then V."""
        lengths = [*(head_dim for _, head_dim in self.qk), self.v_dim]
        return sum(-(-length // 64) * SMEM_LINE for length in lengths[:count])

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

    def occupancy(self, target: Target) -> int:
        """The blocks that should fit on an SM."""
        held = (self.v_dim + self.block_n * len(self.qk)) // 2 + self.q_registers
        threads = self.tiling.threads
        addresses = self.stage_bytes // (threads * VECTOR)
        registers = threads * (held + addresses + self.spare)
        return target.occupancy(self.shared_bytes, registers)


def operand_types(match: BackToBackGemm, precision: Precision, target: Target) -> list[DType]:
    """The 16-bit type of each inner GEMM and then of PV; empty if the kernel is unsupported."""
    pv = match.pv
    heads = map(coalescing.vectors, (*(qk.k for qk in match.inner), pv.n))
    fits = all(isinstance(head, Const) and head.value <= _V_DIMS[-1] for head in heads)
    fills = trip_count(match.queries) * trip_count(pv.k) * SPARSEST >= _BLOCK_M * _BLOCK_N
    if isinstance(match, Attention):
        operands = match.qk.a, match.qk.b, pv.b
        types = [mma_type(precision, *operands)] * 2
    else:  # recomputed scores keep the type that the forward pass gave them
        pairs = [(qk.a, qk.b) for qk in match.inner]
        types = [mma_type(None, *pair) or mma_type(precision, *pair) for pair in pairs]
        types.append(mma_type(precision, pv.b))
    found = [low for low in types if low is not None]
    return found if target.has_wgmma and fits and fills and len(found) == len(types) else []


def is_profitable(match: BackToBackGemm) -> bool:
    """Whether there are enough blocks or few enough steps, since the keys are never split."""
    pv = match.pv
    rows = trip_count(var for var in variables(pv.reduction) if var not in pv.n)
    return rows >= _MIN_BLOCKS * _BLOCK_M or trip_count(pv.k) <= _MAX_STEPS * _BLOCK_N


def _is_value(qk: Contraction, pv: Contraction, types: Sequence[DType]) -> bool:
    """Whether the K of `qk` is the V of `pv`, once both are cast to their `types`."""
    if len(qk.k) != 1 or [var.extent for var in pv.n] != [qk.k[0].extent]:
        return False
    [keys] = substitute([qk.b], {qk.k[0]: pv.n[0]})
    return build.cast(keys, types[0]) is build.cast(pv.b, types[1])


def _reads_keys(match: BackToBackGemm) -> bool:
    """Whether a backward kernel's P loads per-key values that its inner GEMMs do not."""
    own = set(loads(match.pv.a)).difference(loads(*(qk.reduction for qk in match.inner)))
    return not isinstance(match, Attention) and any(match.pv.k[0] in x.free for x in own)


def choose(match: BackToBackGemm, types: Sequence[DType], target: Target) -> FlashConfig:
    """Returns the configuration for `match`, with half the keys if the occupancy would be one."""
    pairs, dtype = list(zip(match.inner, types, strict=False)), types[-1]
    qk_types = tuple((short_name(low), -(-trip_count(qk.k) // 16) * 16) for qk, low in pairs)
    v_dim = next(n for n in _V_DIMS if n >= trip_count(match.pv.n))
    shared = [_is_value(qk, match.pv, (low, dtype)) for qk, low in pairs]
    v_index = [*shared, True].index(True)
    spare = _SPARE_REGISTERS + _LOAD_REGISTERS * _reads_keys(match)
    config = FlashConfig(short_name(dtype), _BLOCK_M, _BLOCK_N, qk_types, v_dim, v_index, spare)
    return config if config.occupancy(target) > 1 else config._replace(block_n=_BLOCK_N // 2)
