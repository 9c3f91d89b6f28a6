"""Target hooks for the fusion and layout passes.

They may depend only on shapes, so that results do not vary with the thread count.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

from jitnet.compiler.analysis.attention import BackToBackGemm
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.convolution import Conv3x3
from jitnet.compiler.analysis.quantized import QuantizedGemm
from jitnet.compiler.ir.dtypes import DType
from jitnet.compiler.ir.expr import Expr, Load, Reduce, Var
from jitnet.compiler.ir.graph import Precision
from jitnet.compiler.ir.kernel import Kernel
from jitnet.compiler.symbolic.value_ranges import Range

MAX_DIGIT_BITS = 9
"""The longest keys that a GPU's block sorts by counting, in shared memory."""


class Operand(NamedTuple):
    """A GEMM operand that is a plain load, perhaps widened."""

    load: Load
    offset: Expr
    """The flat offset that it loads."""
    inner: Var
    """The innermost K axis."""
    is_a: bool
    other_offset: Expr | None
    """That of the other operand, if it is such a load too."""


class Repacking(NamedTuple):
    """The type and layout of a packed copy of a GEMM operand."""

    dtype: DType
    along: Var | None = None
    """The axis that is to be contiguous. By default it is K."""
    multiple: int = 1
    """What the length of that axis is rounded up to."""
    has_halo: bool = True
    """Whether the copy includes the padding. Otherwise its reader keeps the mask."""


class CostModel(Protocol):
    """The decisions that each backend makes for the passes."""

    is_simt: bool
    """Whether nearly every element has its own thread, as on a GPU. Then no value is hoisted out
    of an axis, and a nested reduction runs serially in one thread."""
    has_flash_backward: bool
    """Whether the backward pass of attention recomputes the scores instead of storing them."""
    has_runtime_sizes: bool
    """Whether a kernel's extents may be `RuntimeSize`s, which the tiling passes need."""
    threads: int
    """The independent elements that it takes to fill a SIMT device."""
    packs_b: bool
    """Whether a GEMM copies its B operand into panels, and so can compute it on the way."""
    has_block_dots: bool
    """Whether a GEMM can sum each block of K in integers, and scale those sums as floats.
    Only then does it pay to round activations by blocks."""

    def needs_split_reduction(self, reduction: Expr, outputs: int) -> bool:
        """Whether `reduction`, with so many outputs, will be split, and so must not be fused."""

    def underutilizes(self, rows: int, length: int) -> bool:
        """Whether one task per row would leave much of the device idle."""

    def exceeds_llc(self, sample: int, batch: int) -> bool:
        """Whether a value of so many bytes, per sample and in all, gains by batch tiling."""

    def supports_flash_attention(self, match: BackToBackGemm, precision: Precision) -> bool:
        """Whether `match` can run as one kernel that never stores its scores."""

    def is_skinny_gemm(self, kernel: Kernel, gemm: Contraction) -> bool:
        """Whether `gemm` is a batch of GEMMs so thin that plain loops beat tiles."""

    def is_gemv(self, kernel: Kernel, gemm: Contraction) -> bool:
        """Whether `gemm` has so few rows that a schedule of its own streams its constant B."""

    def as_integer_gemm(self, kernel: Kernel, gemm: Contraction) -> QuantizedGemm | None:
        """The operands of `gemm`, if they are quantized and it is faster on integers."""

    def has_byte_dot(self, a: Range, b: Range) -> bool:
        """Whether a GEMM of integers in these ranges can keep both operands as bytes."""

    def winograd_tile(self, conv: Conv3x3, transposes: int, is_inference: bool) -> int | None:
        """The side of Winograd's output tile for `conv`, or None for direct convolution.

        `transposes` counts which of its input and its result are not channels-last.
        """

    def repacking(self, kernel: Kernel, gemm: Contraction, operand: Operand) -> Repacking | None:
        """The packed copy of `operand` that is worth making first, if any."""

    def operand_vector(
        self, kernel: Kernel, gemm: Contraction, operand: Operand
    ) -> tuple[DType, int] | None:
        """For a convolution's input: the type and the lanes of the vectors along K into which it
        is worth packing first, if any."""

    def split_length(
        self, kernel: Kernel, reduction: Reduce, gemm: Contraction | None, stride: int
    ) -> int | None:
        """The length of each split of `reduction`, if any. Its loads step by `stride` bytes."""
