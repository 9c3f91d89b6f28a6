"""The shape of the blocks in which attention runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.gemm.config import (
    LINE,
    PADDING,
    REGISTERS,
    SHARED,
    SPARSEST,
    Tiling,
    common_half,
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
_QUERIES = _KEYS = 64
_COLUMNS = 32, 64, 128, 192, 256
_MOST_HELD = 192  # features of a query
_SPARE_REGISTERS = 24
_READING = 16  # more of them, so that the loads of a step can be under way together
_FEWEST_BLOCKS, _MOST_STEPS = 16, 64

STAGES = 2
"""A third would take the shared memory of another block, which hides more."""


class Blocking(NamedTuple):
    """What a block of attention, or of any other chain, computes at once on warpgroups."""

    dtype: str
    """Of the weights and the values."""
    rows: int
    keys: int
    """In one step."""
    dots: tuple[tuple[str, int], ...]
    """For each, the type and the features of its queries and keys, rounded up to 16."""
    columns: int
    """Of a value, rounded up to a tile's."""
    values: int
    """The dot whose keys are the values too; else one more than the last."""
    spare: int
    """The registers that a thread needs beside its tiles and their addresses."""

    @property
    def tiling(self) -> Tiling:
        """The tile of the result."""
        return Tiling("warpgroups", self.dtype, self.rows, self.columns, 2 * self.rows, STAGES)

    @property
    def holds_queries(self) -> bool:
        """Whether they stay in registers, which spares shared memory their room and their reads.

        The widest would crowd out the scores, and two dots gain nothing. And where both products
        have one shape, ptxas 13.0 overwrites held queries with the weights.
        """
        [(_, features), *others] = self.dots
        return not others and _KEYS < features <= _MOST_HELD and self.columns != self.keys

    @property
    def query_registers(self) -> int:
        """Those in which a thread holds them, if it does."""
        return self.dots[0][1] // 4 * self.holds_queries

    def _line_bytes(self, count: int) -> int:
        """The shared memory for a line of each of the first `count` dots, and then for a value."""
        lengths = [*(features for _, features in self.dots), self.columns]
        return sum(-(-length // 64) * LINE for length in lengths[:count])

    def key_start(self, dot: int) -> int:
        """Where the keys of `dot` lie in a stage."""
        return self.keys * self._line_bytes(dot)

    @property
    def stage_bytes(self) -> int:
        """The shared memory for a step's keys and values. The stages lie first."""
        return self.key_start(max(len(self.dots), self.values + 1))

    def query_start(self, dot: int) -> int:
        """Where the queries of `dot` lie. On their way to registers they borrow the last stage."""
        return (STAGES - self.holds_queries) * self.stage_bytes + self.rows * self._line_bytes(dot)

    @property
    def shared_bytes(self) -> int:
        """All the shared memory, which then holds the finished tile, either way round."""
        result = (self.rows + PADDING) * (self.columns + PADDING) * 4
        return max(STAGES * self.stage_bytes, self.query_start(len(self.dots)), result)

    @property
    def resident(self) -> int:
        """The blocks that should fit on a multiprocessor."""
        held = (self.columns + self.keys * len(self.dots)) // 2 + self.query_registers
        threads = self.tiling.threads
        addresses = self.stage_bytes // (threads * VECTOR)
        registers = threads * (held + addresses + self.spare)
        return max(1, min(SHARED // self.shared_bytes, REGISTERS // registers))


def factor_types(whole: BackToBackGemm, precision: Precision, target: Target) -> list[DType]:
    """The half for each dot of `whole`, then for its values; none if it is not to run in blocks."""
    mixing = whole.pv
    heads = map(coalescing.vectors, (*(dot.k for dot in whole.inner), mixing.n))
    fits = all(isinstance(head, Const) and head.value <= _COLUMNS[-1] for head in heads)
    fills = trip_count(whole.queries) * trip_count(mixing.k) * SPARSEST >= _QUERIES * _KEYS
    if isinstance(whole, Attention):
        factors = whole.qk.a, whole.qk.b, mixing.b
        halves = [common_half(precision, *factors)] * 2
    else:  # scores that are worked out again keep the half that they first had
        pairs = [(dot.a, dot.b) for dot in whole.inner]
        halves = [common_half(None, *pair) or common_half(precision, *pair) for pair in pairs]
        halves.append(common_half(precision, mixing.b))
    found = [half for half in halves if half is not None]
    return found if target.has_warpgroups and fits and fills and len(found) == len(halves) else []


def is_worth_it(whole: BackToBackGemm) -> bool:
    """Whether a chain has blocks enough or steps few enough, as its keys cannot be shared out."""
    mixing = whole.pv
    rows = trip_count(var for var in variables(mixing.reduction) if var not in mixing.n)
    return rows >= _FEWEST_BLOCKS * _QUERIES or trip_count(mixing.k) <= _MOST_STEPS * _KEYS


def _is_value(dot: Contraction, mixing: Contraction, types: Sequence[DType]) -> bool:
    """Whether the keys of `dot` are the very values of `mixing`, once both have their `types`."""
    if len(dot.k) != 1 or [var.extent for var in mixing.n] != [dot.k[0].extent]:
        return False
    [keys] = substitute([dot.b], {dot.k[0]: mixing.n[0]})
    return build.cast(keys, types[0]) is build.cast(mixing.b, types[1])


def _reads_keys(whole: BackToBackGemm) -> bool:
    """Whether the weights of a gradient read more for each key than their dots do."""
    own = set(loads(whole.pv.a)).difference(loads(*(dot.reduction for dot in whole.inner)))
    return not isinstance(whole, Attention) and any(whole.pv.k[0] in x.free for x in own)


def choose(whole: BackToBackGemm, types: Sequence[DType]) -> Blocking:
    """The blocks for `whole`. One that would have a multiprocessor to itself takes fewer keys."""
    pairs, dtype = list(zip(whole.inner, types, strict=False)), types[-1]
    dots = tuple((short_name(half), -(-trip_count(dot.k) // 16) * 16) for dot, half in pairs)
    columns = next(n for n in _COLUMNS if n >= trip_count(whole.pv.n))
    shared = [_is_value(dot, whole.pv, (half, dtype)) for dot, half in pairs]
    values, spare = [*shared, True].index(True), _SPARE_REGISTERS + _READING * _reads_keys(whole)
    blocking = Blocking(short_name(dtype), _QUERIES, _KEYS, dots, columns, values, spare)
    return blocking if blocking.resident > 1 else blocking._replace(keys=_KEYS // 2)
