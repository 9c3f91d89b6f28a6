"""The CPU's target hooks for fusion and layout, tuned for its caches and a few threads."""

from __future__ import annotations

import math
from dataclasses import dataclass

from jitnet.backends.cpu.codegen.gemm import dot_products, dots
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis.attention import BackToBackGemm
from jitnet.compiler.analysis.contraction import Contraction, scrambles_b
from jitnet.compiler.analysis.convolution import WINDOW, Conv3x3
from jitnet.compiler.analysis.loops import stride_hint, trip_count
from jitnet.compiler.analysis.quantized import QuantizedGemm, as_quantized
from jitnet.compiler.ir.dtypes import DType
from jitnet.compiler.ir.expr import TRUE, Const, Expr, Load, Reduce, loads
from jitnet.compiler.ir.graph import Precision, source_of
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.options import OPTIONS
from jitnet.compiler.symbolic.build import unwidened
from jitnet.compiler.symbolic.shape_env import LONG_SYMBOL, SIZE_HINT, estimate
from jitnet.compiler.symbolic.value_ranges import Range
from jitnet.compiler.target import Operand, Repacking

_MAX_ROW = 1 << 18  # elements that one thread may reduce when rows are few
_SHORT_RUN = 16  # iterations of the K loop that cannot pay for a padding test
_REUSED = 64  # the M, N and K from which packing A pays
_FAR, _LONG_K = 128, 512  # the stride and the K from which the lines of A conflict in L2
_MAX_REDUCTION = 1 << 14
_FEW_OUTPUTS, _FEW_ROWS = 256, 32
_STREAMING = 13  # FMAs in the time of loading one weight from memory
_TRANSFORM = 24  # FMAs in the time of transforming, storing and reloading one Winograd value
_TRANSFORM_WEIGHT = 64  # the same for a weight that is not constant, and is also packed
_MIN_WORK = 1 << 25  # FMAs that are worth three more kernels
_MAX_WEIGHTS = 1 << 22  # transformed weights per layer; they cost memory and start-up time


@dataclass
class CpuCostModel:
    """Implements `compiler.target.CostModel`."""

    machine: Target
    is_baseline: bool = False
    """Whether it goes without Winograd, flash attention and tiling, as `reference` does."""
    is_simt = has_flash_backward = False
    packs_b = has_block_dots = True
    threads = 1

    def __post_init__(self) -> None:
        self.has_runtime_sizes = not self.is_baseline

    def needs_split_reduction(self, reduction: Expr, outputs: int) -> bool:
        """Always False: on the CPU, a long reduction is no slower fused."""
        return False

    def underutilizes(self, rows: int, length: int) -> bool:
        """Whether there are too few long rows for even a handful of threads."""
        return rows < 4 and length > _MAX_ROW

    def exceeds_llc(self, sample: int, batch: int) -> bool:
        """Whether the batch exceeds the last-level cache, and a sample can occupy a few threads."""
        cache = OPTIONS.llc_bytes
        return not self.is_baseline and batch > cache and sample >= cache // 64

    def supports_flash_attention(self, gemms: BackToBackGemm, precision: Precision) -> bool:
        """Only in float32."""
        is_float32 = all(unwidened(x) is x for x in (gemms.qk.a, gemms.qk.b, gemms.pv.b))
        return not self.is_baseline and precision is None and is_float32

    def is_skinny_gemm(self, kernel: Kernel, gemm: Contraction) -> bool:
        """Always False: on the CPU the GEMM schedule beats plain loops even at N = 4."""
        return False

    def is_gemv(self, kernel: Kernel, gemm: Contraction) -> bool:
        """Always False: the GEMM schedule serves any number of rows."""
        return False

    def as_integer_gemm(self, kernel: Kernel, gemm: Contraction) -> QuantizedGemm | None:
        """Any quantized GEMM: every target can at least multiply pairs of int16."""
        return as_quantized(gemm)

    def has_byte_dot(self, a: Range, b: Range) -> bool:
        """Whether the target has an exact instruction for them."""
        return dots.byte_dot(a, b, self.machine) is not None

    def winograd_tile(self, conv: Conv3x3, transposes: int, is_inference: bool) -> int | None:
        """The cheapest tile. Constant weights are costed at batch 1, so all batches share them."""
        if self.is_baseline or OPTIONS.force_winograd:
            return None if self.is_baseline else OPTIONS.winograd_tiles[0]
        if conv.gemm.is_encoded:  # the transformed weights would be floats
            return None
        channels, filters = trip_count(conv.channels), trip_count(conv.gemm.n)
        lengths, is_packed = [trip_count([axis]) for axis in conv.pixels], _is_packed(conv)
        weights = channels * filters
        static = (axis for axis in conv.samples if isinstance(axis.extent, Const))
        samples = 1 if is_packed else trip_count(static)

        def cost(tile: int | None) -> int:
            if tile is None:
                return WINDOW**2 * max(samples * math.prod(lengths), _STREAMING) * weights
            count = samples * math.prod(-(-length // tile) for length in lengths)
            uses = max(count, _STREAMING) if is_packed else count + _TRANSFORM_WEIGHT
            passes = (
                count
                * (channels + filters)
                * _TRANSFORM
                * (1 + OPTIONS.winograd_transposing * transposes)
            )
            return (tile + WINDOW - 1) ** 2 * (uses * weights + passes)

        is_eligible = is_packed or _may_transform(conv, cost(None), is_inference)
        if min(channels, filters) < _SHORT_RUN or not is_eligible:
            return None
        fits = (t for t in OPTIONS.winograd_tiles if (t + 2) ** 2 * weights <= _MAX_WEIGHTS)
        return min((None, *fits), key=cost)

    def repacking(self, kernel: Kernel, gemm: Contraction, operand: Operand) -> Repacking | None:
        """Packs A if the K loop would otherwise test a mask, stride, or widen each element.

        The GEMM schedule packs B itself. So B is copied only where it will take the place of A.
        """
        load, offset, inner, is_a, other = operand
        distance = stride_hint(offset, inner)
        if dots.applies(gemm, self.machine) and trip_count(gemm.n) >= _SHORT_RUN:
            return dots.repacking(gemm, operand, self.machine) if is_a else None
        if not is_a:
            is_far = distance >= _FAR and trip_count(gemm.k) >= _LONG_K and load is gemm.b
            is_reused = is_far and trip_count(gemm.m) >= 4 * _REUSED and len(gemm.n) == 1
            swaps = is_reused and other is not None and _is_better_swapped(gemm, other)
            return Repacking(gemm.b.dtype) if swaps else None
        if scrambles_b(gemm, inner) or (load is not gemm.a and trip_count(gemm.n) >= _REUSED):
            wanted = True
        elif load.mask is TRUE:
            groups = gemm.m, gemm.n, gemm.k
            wanted = min(*map(trip_count, groups), distance) >= _REUSED
            wanted &= not (load is gemm.a and _is_better_swapped(gemm, offset))
        else:
            wanted = inner in load.mask.free or distance != 1 or trip_count([inner]) < _SHORT_RUN
        return Repacking(gemm.a.dtype, has_halo=_needs_halo(gemm, load)) if wanted else None

    def operand_vector(
        self, kernel: Kernel, gemm: Contraction, operand: Operand
    ) -> tuple[DType, int] | None:
        """Always None: a tile broadcasts A's elements one at a time."""
        return None

    def split_length(
        self, kernel: Kernel, reduction: Reduce, gemm: Contraction | None, stride: int
    ) -> int | None:
        """Splits a GEMM's K for the cache, and other reductions for prefetching or threading."""
        steps = trip_count(reduction.over)
        if not gemm and _is_column_reduction(kernel, reduction, stride):
            return OPTIONS.column_split
        if gemm.is_prepacked if gemm else trip_count(kernel.axes) > _FEW_OUTPUTS:
            return None
        is_contiguous = 0 < stride <= reduction.dtype.itemsize
        if gemm and is_contiguous and dot_products.suits(gemm, self.machine):
            return None
        longest = _max_k(gemm) if gemm else _MAX_REDUCTION
        return longest if steps > 2 * longest else None


def _needs_halo(gemm: Contraction, load: Load) -> bool:
    """False if a long run of channels pays for the padding test: a bare transpose is quicker."""
    channels = [var for var in gemm.k if var in load.index[1:] and var not in load.mask.free]
    is_whole = estimate(*source_of(load).shape) <= trip_count([*gemm.m, *gemm.k])
    return load.mask is TRUE or not is_whole or trip_count(channels[-1:]) < _SHORT_RUN


def _is_better_swapped(gemm: Contraction, offset: Expr) -> bool:
    """Whether A is contiguous along M, and transposing the result is far cheaper than A."""
    is_thin = 2 * trip_count(gemm.n) <= min(trip_count(gemm.m), trip_count(gemm.k))
    return is_thin and not gemm.is_prepacked and stride_hint(offset, gemm.m[-1]) == 1


def _is_packed(conv: Conv3x3) -> bool:
    return conv.gemm.is_prepacked and not conv.is_wgrad


def _may_transform(conv: Conv3x3, work: int, is_inference: bool) -> bool:
    """Whether `conv` is large, with static sizes, and in a backward pass or in inference.

    A forward pass with trainable weights stays direct. Winograd's rounding would move more values
    across the kink of a relu or a maximum, which changes gradients by far more than the rounding.
    """
    axes = *conv.pixels, *conv.channels, *conv.gemm.n
    is_static = all(isinstance(axis.extent, Const) for axis in axes)
    return (conv.is_backward or is_inference) and is_static and work >= _MIN_WORK


def _max_k(gemm: Contraction) -> int:
    """With a small M, packing is half the work, and the packed panels must stay in L2."""
    is_wide = trip_count(gemm.n) * gemm.b.dtype.itemsize >= OPTIONS.prefetch_stride
    return OPTIONS.max_gemm_k // (6 if is_wide and trip_count(gemm.m) <= _FEW_ROWS else 1)


def _is_column_reduction(kernel: Kernel, reduction: Reduce, stride: int) -> bool:
    """Whether it reduces the columns of a large matrix that spans every symbolic axis."""
    symbol = LONG_SYMBOL if len(kernel.axes) == 1 else SIZE_HINT  # a GEMV loses little if short
    rows = estimate(*(var.extent for var in reduction.over), symbol=symbol)
    row_bytes = reduction.dtype.itemsize * estimate(*(x.extent for x in kernel.axes), symbol=symbol)
    if stride == reduction.dtype.itemsize * trip_count(kernel.axes):
        stride = row_bytes
    symbolic = {a for a in kernel.axes if not isinstance(a.extent, Const)}
    is_large = rows >= OPTIONS.column_split and rows * stride > OPTIONS.min_column_bytes
    is_wide = OPTIONS.prefetch_stride <= stride <= row_bytes
    spans = len(kernel.axes) == 1 or all(load.free >= symbolic for load in loads(reduction))
    return len(reduction.over) == 1 and is_large and is_wide and spans
