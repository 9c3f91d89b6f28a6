"""Chooses the MMA atom and the tile of a FlashAttention kernel, and says where one pays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jitnet.backends.cuda.codegen import coalescing
from jitnet.backends.cuda.codegen.attention.config import FlashConfig
from jitnet.backends.cuda.codegen.gemm.config import SPARSEST, mma_type
from jitnet.backends.cuda.targets import Target
from jitnet.compiler.analysis.attention import Attention, BackToBackGemm
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.ir.dtypes import FLOAT32, DType, short_name
from jitnet.compiler.ir.expr import Const, loads, variables
from jitnet.compiler.ir.graph import Precision
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.rewriting import substitute
from jitnet.compiler.symbolic.shape_env import LONG_SYMBOL, estimate

SHAPES = {
    "wgmma": [
        (64, 64, 128, True), (64, 64, 128, False), (64, 32, 128, True), (64, 32, 128, False),
    ],
    "mma.sync": [
        (128, 64, 128, True), (128, 64, 128, False), (128, 32, 128, False),
        (64, 64, 128, True), (64, 32, 128, True), (64, 32, 128, False),
        (64, 16, 128, True), (64, 16, 128, False), (32, 16, 64, False),
    ],
    "fma": [
        (128, 32, 128, False), (128, 16, 128, False),
        (64, 32, 128, False), (64, 16, 128, False), (32, 16, 64, False),
    ],
}  # fmt: skip
"""The candidate (block_m, block_n, threads, q_in_registers) for each atom, the fastest first.

Without `wgmma` the bandwidth of shared memory is the limit. A warp with 32 queries halves it.
"""

_ENOUGH_THREADS = {"wgmma": 256, "mma.sync": 256, "fma": 128}
"""For an SM. With two blocks, the MMAs of one overlap the softmax of the other."""
_SPARE_REGISTERS = {"wgmma": 24, "mma.sync": 32, "fma": 64}
_LOAD_REGISTERS = 16  # extra, to keep all of a step's loads in flight
_MAX_REGISTERS = 256
_V_DIMS = 32, 64, 128, 192, 256
_TILE = 64  # the usual queries of a block, and keys of a step
_MAX_WGMMA_Q = 192  # the head dimension up to which Q may stay in registers
_MAX_PADDING = 1.1  # the queries that taller tiles compute, relative to the usual ones
_MIN_BLOCKS, _MAX_KEYS, _MAX_FMA_KEYS = 16, 4096, 256
_ROWS_PER_SM, _NARROW_HEAD = {"mma.sync": 32, "fma": 128}, 64
_MAX_SCORES = 1 << 28  # a gigabyte, of which a backward pass would store several


def operand_types(match: BackToBackGemm, precision: Precision) -> list[DType]:
    """The type of each inner GEMM and then of PV; empty if only some have 16 bits."""
    pv = match.pv
    if isinstance(match, Attention):
        types = [mma_type(precision, match.qk.a, match.qk.b, pv.b)] * 2
    else:  # recomputed scores keep the type that the forward pass gave them
        pairs = [(qk.a, qk.b) for qk in match.inner]
        types = [mma_type(None, *pair) or mma_type(precision, *pair) for pair in pairs]
        types.append(mma_type(precision, pv.b))
    found = [FLOAT32 if low is None else low for low in types]
    return found if len({dtype.itemsize for dtype in found}) == 1 else []


def choose(match: BackToBackGemm, precision: Precision, target: Target) -> FlashConfig | None:
    """The first configuration that keeps an SM busy, or else the one that comes nearest."""

    def resident(config: FlashConfig) -> int:
        return config.occupancy(target) * config.threads * (config.registers <= _MAX_REGISTERS)

    options = list(_options(match, precision, target))
    busy = (config for config in options if resident(config) >= _ENOUGH_THREADS[config.atom])
    nearest = max(options, key=lambda x: (resident(x), x.block_m, -x.block_n), default=None)
    return next(busy, nearest)


def is_supported(match: BackToBackGemm, precision: Precision, target: Target) -> bool:
    """Whether a kernel pays, and will fit even if layout gives K and V separate copies."""
    return any(
        config.shared_bytes <= target.shared_bytes
        and config.registers <= _MAX_REGISTERS
        and _is_profitable(match, config, target)
        for config in (x._replace(v_index=len(x.qk)) for x in _options(match, precision, target))
    )


def _is_profitable(match: BackToBackGemm, config: FlashConfig, target: Target) -> bool:
    """Whether there are enough blocks or few enough keys, since the keys are never split."""
    blocks, keys = _rows(match) // _TILE, trip_count(match.pv.k)
    if not isinstance(match, Attention):
        is_parallel = blocks >= _MIN_BLOCKS or keys <= _MAX_KEYS
        return is_parallel and (config.dtype != "f32" or _should_recompute(match, config, target))
    if config.dtype == "f32" and _may_be_decoding(match):
        return False
    return config.atom != "fma" or 2 * blocks >= target.sm_count or keys <= _MAX_FMA_KEYS


def _should_recompute(match: BackToBackGemm, config: FlashConfig, target: Target) -> bool:
    """Whether a 32-bit backward pass is faster without stored scores, or they would be too large.

    It takes twice the GEMMs, which only narrow heads on a full GPU repay in memory traffic.
    """
    rows, lengths = _rows(match), (var.extent for var in (*match.queries, *match.pv.k))
    scores = rows // trip_count(match.queries) * estimate(*lengths, symbol=LONG_SYMBOL)
    is_full = rows >= _ROWS_PER_SM[config.atom] * target.sm_count
    return (is_full and config.v_dim <= _NARROW_HEAD) or scores >= _MAX_SCORES


def _rows(match: BackToBackGemm) -> int:
    """The queries of the whole batch."""
    return trip_count(var for var in variables(match.pv.reduction) if var not in match.pv.n)


def _may_be_decoding(match: Attention) -> bool:
    """Whether many keys may meet too few queries to fill half a tile."""
    extents = [var.extent for var in match.queries]
    return 2 * estimate(*extents, symbol=1) < _TILE and match.pv.k[0].extent not in extents


def _options(match: BackToBackGemm, precision: Precision, target: Target) -> Iterator[FlashConfig]:
    """Yields the configurations that `target` can run; none if `match` does not suit tiles."""
    pv, types = match.pv, operand_types(match, precision)
    heads = map(coalescing.vectors, (*(qk.k for qk in match.inner), pv.n))
    fits = all(isinstance(head, Const) and head.value <= _V_DIMS[-1] for head in heads)
    fills = trip_count(match.queries) * trip_count(pv.k) * SPARSEST >= _TILE * _TILE
    if not (target.has_tensor_cores and types and fits and fills):
        return
    pairs, dtype = list(zip(match.inner, types, strict=False)), types[-1]
    atom = _atom(dtype, precision, target)
    qk_types = tuple((short_name(low), -(-trip_count(qk.k) // 16) * 16) for qk, low in pairs)
    v_dim = next(n for n in _V_DIMS if n >= trip_count(pv.n))
    v_index = [*(_is_value(qk, pv, (low, dtype)) for qk, low in pairs), True].index(True)
    spare = _SPARE_REGISTERS[atom] + _LOAD_REGISTERS * _reads_keys(match)
    for shape in SHAPES[atom]:
        config = FlashConfig(atom, short_name(dtype), *shape, qk_types, v_dim, v_index, spare)
        if config.q_in_registers and not _may_hold_q(config):
            continue
        if config.shared_bytes <= target.shared_bytes and _is_filled(config, match, target):
            yield config


def _atom(dtype: DType, precision: Precision, target: Target) -> str:
    """tf32 does not get `wgmma`, which would need V transposed."""
    if dtype == FLOAT32:
        return "mma.sync" if precision == "tf32" else "fma"
    return "wgmma" if target.has_wgmma else "mma.sync"


def _may_hold_q(config: FlashConfig) -> bool:
    """Whether the atom should ever take this Q from registers.

    Under `wgmma` the widest Q would crowd out the scores, and two inner GEMMs gain nothing. Where
    QK^T and PV have one shape, ptxas 13.0 overwrites Q's registers with P.
    """
    [(_, head_dim), *others] = config.qk
    suits = _TILE < head_dim <= _MAX_WGMMA_Q and not others and config.v_dim != config.block_n
    return config.atom != "wgmma" or suits


def _is_filled(config: FlashConfig, match: BackToBackGemm, target: Target) -> bool:
    """Whether a taller tile than usual leaves every SM a block, and adds little padding."""
    rows, queries = config.block_m, trip_count(match.queries)
    if rows <= _TILE:
        return True
    if len(match.queries) > 1 and not index.is_multiple(match.queries[-1].extent, rows):
        return False  # a block that spans two heads could skip no keys
    tall, usual = (-(-queries // size) * size for size in (rows, _TILE))
    return tall <= _MAX_PADDING * usual and _rows(match) >= rows * target.sm_count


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
