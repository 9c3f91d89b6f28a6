"""How the CPU likes its work to be cut: for its caches, and for a few threads."""

from __future__ import annotations

import math
from dataclasses import dataclass

from jitnet.backends.cpu.codegen import column_reduce, int_dot
from jitnet.backends.cpu.targets import Target
from jitnet.compiler.analysis.attention import BackToBackGemm
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.convolution import WINDOW, WINOGRAD_TILES, Conv3x3
from jitnet.compiler.analysis.loops import stride_hint, trip_count
from jitnet.compiler.ir.expr import TRUE, Const, Expr, Reduce, loads
from jitnet.compiler.ir.graph import Precision
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic.build import unwidened
from jitnet.compiler.target import Operand, Repacking

_LONGEST_ROW = 1 << 18  # steps that are left to one thread when rows are few
_SHORT_RUN = 16  # steps of a contraction's inner loop that cannot pay for a padding test
_REUSED = 64  # elements along each of a contraction's axes, from which a copy pays
_DEEPEST_PRODUCT = 1536  # steps for which both operands of a tile still stay in cache
_LONGEST_SUM = 1 << 14
_FEW_OUTPUTS, _FEW_ROWS = 256, 32
_LARGE = 1 << 20  # bytes of a matrix whose columns are summed
_STREAMING = 13  # multiply-adds in the time that a weight takes to come from memory
_MAPPING = 24  # and in the time that one of Winograd's values is mapped, stored and read
_MAPPING_WEIGHTS = 64  # and a weight that is no constant, which is packed as well
_LEAST_GRADIENT = 1 << 25  # multiply-adds that are worth three more kernels
_MOST_MAPPED = 1 << 22  # mapped weights in a layer; they take memory, and time at each start


@dataclass
class CpuCostModel:
    """See `compiler.cost_model`."""

    machine: Target
    tiles: tuple[int, ...] = WINOGRAD_TILES
    """Those of Winograd's that may be used."""
    attends: bool = True
    """Whether attention may run in blocks."""
    cache: int = 16 << 20
    """The bytes of one value that the last cache can be counted on to hold."""
    is_simt = has_flash_backward = False

    def needs_split_reduction(self, total: Expr, outputs: int) -> bool:
        """A long reduction is as well off fused."""
        return False

    def underutilizes(self, rows: int, length: int) -> bool:
        """A handful of rows fills the threads."""
        return rows < 4 and length > _LONGEST_ROW

    def exceeds_llc(self, item: int, batch: int) -> bool:
        """If the batch outgrows the last cache, and an item is work enough for a few threads."""
        return batch > self.cache and item >= self.cache // 64

    def supports_flash_attention(self, whole: BackToBackGemm, precision: Precision) -> bool:
        """In float32."""
        factors = whole.qk.a, whole.qk.b, whole.pv.b
        return self.attends and precision is None and all(unwidened(x) is x for x in factors)

    def is_skinny_gemm(self, kernel: Kernel, product: Contraction) -> bool:
        """Even a tile of four columns is quicker."""
        return False

    def winograd_tile(self, whole: Conv3x3) -> int | None:
        """The cheapest; for constant weights at one image, so that every batch size shares them."""
        channels, filters = trip_count(whole.channels), trip_count(whole.gemm.n)
        lengths, is_packed = [trip_count([place]) for place in whole.pixels], _is_packed(whole)
        items = (
            1 if is_packed else trip_count(x for x in whole.samples if isinstance(x.extent, Const))
        )

        def cost(tile: int | None) -> int:
            if tile is None:
                return WINDOW**2 * max(items * math.prod(lengths), _STREAMING) * channels * filters
            count = items * math.prod(-(-length // tile) for length in lengths)
            uses = max(count, _STREAMING) if is_packed else count + _MAPPING_WEIGHTS
            passes = count * (channels + filters) * _MAPPING
            return (tile + WINDOW - 1) ** 2 * (uses * channels * filters + passes)

        if min(channels, filters) < _SHORT_RUN or not (
            is_packed or _is_gradient(whole, cost(None))
        ):
            return None
        tiles = (
            t for t in self.tiles if (t + WINDOW - 1) ** 2 * channels * filters <= _MOST_MAPPED
        )
        return min((None, *tiles), key=cost)

    def repacking(self, kernel: Kernel, product: Contraction, operand: Operand) -> Repacking | None:
        """The left operand, if the inner loop would test a mask, jump, or widen each element.

        The schedule packs the right one itself.
        """
        load, offset, inner, is_left = operand
        if not is_left:
            return None
        distance = stride_hint(offset, inner)
        if int_dot.suit(product) and trip_count(product.n) >= _SHORT_RUN:
            return int_dot.repacking(product, operand, self.machine)
        if load is not product.a and trip_count(product.n) >= _REUSED:
            wanted = True
        elif load.mask is TRUE:
            groups = product.m, product.n, product.k
            wanted = min(*map(trip_count, groups), distance) >= _REUSED
        else:
            wanted = inner in load.mask.free or distance != 1 or trip_count([inner]) < _SHORT_RUN
        return Repacking(product.a.dtype) if wanted else None

    def split_length(
        self, kernel: Kernel, total: Reduce, product: Contraction | None, stride: int
    ) -> int | None:
        """A product is cut for the cache, and another sum for the prefetcher or the threads."""
        steps = trip_count(total.over)
        if not product and _is_down_long_rows(kernel, total, stride):
            return column_reduce.PART
        if product.is_prepacked if product else trip_count(kernel.axes) > _FEW_OUTPUTS:
            return None
        longest = _deepest(product) if product else _LONGEST_SUM
        return longest if steps > 2 * longest else None


def _is_packed(whole: Conv3x3) -> bool:
    return whole.gemm.is_prepacked and not whole.is_wgrad


def _is_gradient(whole: Conv3x3, work: int) -> bool:
    """Whether `whole` is a large gradient, whose sizes are known.

    A forward pass over changing weights stays a plain sum. More rounding there would take more
    values across the kink of a relu or a maximum, and so change gradients by far more than itself.
    """
    axes = *whole.pixels, *whole.channels, *whole.gemm.n
    is_static = all(isinstance(axis.extent, Const) for axis in axes)
    return whole.is_backward and is_static and work >= _LEAST_GRADIENT


def _deepest(product: Contraction) -> int:
    """With few rows, packing is half the work, and the packed panels must stay in a near cache."""
    is_wide = trip_count(product.n) * product.b.dtype.itemsize >= column_reduce.FAR
    return _DEEPEST_PRODUCT // (6 if is_wide and trip_count(product.m) <= _FEW_ROWS else 1)


def _is_down_long_rows(kernel: Kernel, total: Reduce, stride: int) -> bool:
    """Whether `total` sums the columns of a large matrix, which has all axes that may grow."""
    steps, growing = (
        trip_count(total.over),
        {a for a in kernel.axes if not isinstance(a.extent, Const)},
    )
    is_large = len(total.over) == 1 and steps >= column_reduce.PART and steps * stride > _LARGE
    is_whole = all(load.free >= growing for load in loads(total))
    return (
        is_large
        and is_whole
        and column_reduce.FAR <= stride <= total.dtype.itemsize * trip_count(kernel.axes)
    )
