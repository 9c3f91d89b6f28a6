"""The shape of the blocks in which attention runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.gemm.config import (
    PADDING,
    REGISTERS,
    SHARED,
    SMEM_LINE,
    SPARSEST,
    TileConfig,
    common_16bit_type,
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

# A multiprocessor holds several small blocks, so that one's products hide another's exponentials.
_BLOCK_M = _BLOCK_N = 64
_V_DIMS = 32, 64, 128, 192, 256
_MAX_Q_IN_REGISTERS = 192  # features of a query
_SPARE_REGISTERS = 24
_LOAD_REGISTERS = 16  # more of them, so that the loads of a step can be under way together
_MIN_BLOCKS, _MAX_STEPS = 16, 64

STAGES = 2
"""A third would take the shared memory of another block, which hides more."""


class FlashConfig(NamedTuple):
    """What a block of attention, or of any other chain, computes at once on warpgroups."""

    dtype: str
    """Of the weights and the values."""
    block_m: int
    block_n: int
    """In one step."""
    qk: tuple[tuple[str, int], ...]
    """For each, the type and the features of its queries and keys, rounded up to 16."""
    v_dim: int
    """Of a value, rounded up to a tile's."""
    v_index: int
    """The dot whose keys are the values too; else one more than the last."""
    spare: int
    """The registers that a thread needs beside its tiles and their addresses."""

    @property
    def tiling(self) -> TileConfig:
        """The tile of the result."""
        return TileConfig("wgmma", self.dtype, self.block_m, self.v_dim, 2 * self.block_m, STAGES)

    @property
    def q_in_registers(self) -> bool:
        """Whether they stay in registers, which spares shared memory their room and their reads.

        The widest would crowd out the scores, and two dots gain nothing. And where both products
        have one shape, ptxas 13.0 overwrites held queries with the weights.
        """
        [(_, head_dim), *others] = self.qk
        return (
            not others and _BLOCK_N < head_dim <= _MAX_Q_IN_REGISTERS and self.v_dim != self.block_n
        )

    @property
    def q_registers(self) -> int:
        """Those in which a thread holds them, if it does."""
        return self.qk[0][1] // 4 * self.q_in_registers

    def _line_bytes(self, count: int) -> int:
        """The shared memory for a line of each of the first `count` dots, and then for a value."""
        lengths = [*(head_dim for _, head_dim in self.qk), self.v_dim]
        return sum(-(-length // 64) * SMEM_LINE for length in lengths[:count])

    def k_offset(self, qk: int) -> int:
        """Where the keys of `qk` lie in a stage."""
        return self.block_n * self._line_bytes(qk)

    @property
    def stage_bytes(self) -> int:
        """The shared memory for a step's keys and values. The stages lie first."""
        return self.k_offset(max(len(self.qk), self.v_index + 1))

    def q_offset(self, qk: int) -> int:
        """Where the queries of `qk` lie. On their way to registers they borrow the last stage."""
        return (STAGES - self.q_in_registers) * self.stage_bytes + self.block_m * self._line_bytes(
            qk
        )

    @property
    def shared_bytes(self) -> int:
        """All the shared memory, which then holds the finished tile, either way round."""
        result = (self.block_m + PADDING) * (self.v_dim + PADDING) * 4
        return max(STAGES * self.stage_bytes, self.q_offset(len(self.qk)), result)

    @property
    def occupancy(self) -> int:
        """The blocks that should fit on a multiprocessor."""
        held = (self.v_dim + self.block_n * len(self.qk)) // 2 + self.q_registers
        threads = self.tiling.threads
        addresses = self.stage_bytes // (threads * VECTOR)
        registers = threads * (held + addresses + self.spare)
        return max(1, min(SHARED // self.shared_bytes, REGISTERS // registers))


def operand_types(match: BackToBackGemm, precision: Precision, target: Target) -> list[DType]:
    """The half for each dot of `match`, then for its values; none if it is not to run in blocks."""
    pv = match.pv
    heads = map(coalescing.vectors, (*(qk.k for qk in match.inner), pv.n))
    fits = all(isinstance(head, Const) and head.value <= _V_DIMS[-1] for head in heads)
    fills = trip_count(match.queries) * trip_count(pv.k) * SPARSEST >= _BLOCK_M * _BLOCK_N
    if isinstance(match, Attention):
        operands = match.qk.a, match.qk.b, pv.b
        types = [common_16bit_type(precision, *operands)] * 2
    else:  # scores that are worked out again keep the half that they first had
        pairs = [(qk.a, qk.b) for qk in match.inner]
        types = [
            common_16bit_type(None, *pair) or common_16bit_type(precision, *pair) for pair in pairs
        ]
        types.append(common_16bit_type(precision, pv.b))
    found = [low for low in types if low is not None]
    return found if target.has_wgmma and fits and fills and len(found) == len(types) else []


def is_profitable(match: BackToBackGemm) -> bool:
    """Whether a chain has blocks enough or steps few enough, as its keys cannot be shared out."""
    pv = match.pv
    rows = trip_count(var for var in variables(pv.reduction) if var not in pv.n)
    return rows >= _MIN_BLOCKS * _BLOCK_M or trip_count(pv.k) <= _MAX_STEPS * _BLOCK_N


def _is_value(qk: Contraction, pv: Contraction, types: Sequence[DType]) -> bool:
    """Whether the keys of `qk` are the very values of `pv`, once both have their `types`."""
    if len(qk.k) != 1 or [var.extent for var in pv.n] != [qk.k[0].extent]:
        return False
    [keys] = substitute([qk.b], {qk.k[0]: pv.n[0]})
    return build.cast(keys, types[0]) is build.cast(pv.b, types[1])


def _reads_keys(match: BackToBackGemm) -> bool:
    """Whether the weights of a gradient read more for each key than their dots do."""
    own = set(loads(match.pv.a)).difference(loads(*(qk.reduction for qk in match.inner)))
    return not isinstance(match, Attention) and any(match.pv.k[0] in x.free for x in own)


def choose(match: BackToBackGemm, types: Sequence[DType]) -> FlashConfig:
    """The blocks for `match`. One that would have a multiprocessor to itself takes fewer keys."""
    pairs, dtype = list(zip(match.inner, types, strict=False)), types[-1]
    dots = tuple((short_name(low), -(-trip_count(qk.k) // 16) * 16) for qk, low in pairs)
    columns = next(n for n in _V_DIMS if n >= trip_count(match.pv.n))
    shared = [_is_value(qk, match.pv, (low, dtype)) for qk, low in pairs]
    values, spare = (
        [*shared, True].index(True),
        _SPARE_REGISTERS + _LOAD_REGISTERS * _reads_keys(match),
    )
    config = FlashConfig(short_name(dtype), _BLOCK_M, _BLOCK_N, dots, columns, values, spare)
    return config if config.occupancy > 1 else config._replace(block_n=_BLOCK_N // 2)
