"""The shape of the blocks in which attention runs."""

from __future__ import annotations

from typing import NamedTuple

from jitnet.backends.cuda import widths
from jitnet.backends.cuda.targets import VECTOR, Target
from jitnet.backends.cuda.tilings import (
    LINE,
    PADDING,
    REGISTERS,
    SHARED,
    SPARSEST,
    Tiling,
    common_half,
)
from jitnet.compiler.attention import Attention
from jitnet.compiler.dtypes import DType, short_name
from jitnet.compiler.ir import Const
from jitnet.compiler.loops import points
from jitnet.compiler.nodes import Precision

# A multiprocessor holds several small blocks, so that one's products hide another's exponentials.
_QUERIES = _KEYS = 64
_COLUMNS = 32, 64, 128, 192, 256
_MOST_HELD = 192  # features of a query
_SPARE_REGISTERS = 24

STAGES = 2
"""A third would take the shared memory of another block, which hides more."""


class Blocking(NamedTuple):
    """What a block of attention computes at once, on warpgroups."""

    dtype: str
    rows: int
    keys: int
    """In one step."""
    features: int
    """Of a query, rounded up to 16."""
    columns: int
    """Of a value, rounded up to a tile's."""

    @property
    def tiling(self) -> Tiling:
        """The tile of the result."""
        return Tiling("warpgroups", self.dtype, self.rows, self.columns, 2 * self.rows, STAGES)

    @property
    def holds_queries(self) -> bool:
        """Whether they stay in registers, which spares shared memory their room and their reads.

        The widest would crowd out the scores. And where both products have one shape, ptxas 13.0
        overwrites held queries with the weights.
        """
        return _KEYS < self.features <= _MOST_HELD and self.columns != self.keys

    @property
    def query_bytes(self) -> int:
        """The shared memory for the queries."""
        return -(-self.features // 64) * self.rows * LINE

    @property
    def key_bytes(self) -> int:
        """That for a step's keys."""
        return -(-self.features // 64) * self.keys * LINE

    @property
    def stage_bytes(self) -> int:
        """That for a step's keys and values. The stages lie first."""
        return self.key_bytes + -(-self.columns // 64) * self.keys * LINE

    @property
    def query_start(self) -> int:
        """Where the queries lie. On their way to registers they borrow the last stage."""
        return (STAGES - self.holds_queries) * self.stage_bytes

    @property
    def shared_bytes(self) -> int:
        """All the shared memory, which then holds the finished tile."""
        result = self.rows * (self.columns + PADDING) * 4
        return max(STAGES * self.stage_bytes, self.query_start + self.query_bytes, result)

    @property
    def resident(self) -> int:
        """The blocks that should fit on a multiprocessor."""
        held = (self.columns + self.keys) // 2 + self.features // 4 * self.holds_queries
        threads = self.tiling.threads
        addresses = self.stage_bytes // (threads * VECTOR)
        registers = threads * (held + addresses + _SPARE_REGISTERS)
        return max(1, min(SHARED // self.shared_bytes, REGISTERS // registers))


def factor_type(whole: Attention, precision: Precision, target: Target) -> DType | None:
    """The half in which blocks take the factors of `whole`; None if it is not to run in blocks."""
    scoring, mixing = whole.scoring, whole.mixing
    heads = (widths.vectors(loops) for loops in (scoring.depth, mixing.columns))
    fits = all(isinstance(head, Const) and head.value <= _COLUMNS[-1] for head in heads)
    fills = points(mixing.rows) * points(mixing.depth) * SPARSEST >= _QUERIES * _KEYS
    if not (target.has_warpgroups and fits and fills and scoring.rows == mixing.rows):
        return None
    return common_half(precision, scoring.left, scoring.right, mixing.right)


def choose(whole: Attention, dtype: DType) -> Blocking:
    """The blocks for `whole`. One that would have a multiprocessor to itself takes fewer keys."""
    features = -(-points(whole.scoring.depth) // 16) * 16
    columns = next(n for n in _COLUMNS if n >= points(whole.mixing.columns))
    blocking = Blocking(short_name(dtype), _QUERIES, _KEYS, features, columns)
    return blocking if blocking.resident > 1 else blocking._replace(keys=_KEYS // 2)
