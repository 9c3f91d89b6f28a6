"""What fusion and layout ask of a device. The answers may depend on shapes, and on nothing else."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from jitnet.compiler.analysis.attention import BackToBackGemm
from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.convolution import Conv3x3
from jitnet.compiler.ir.dtypes import DType
from jitnet.compiler.ir.expr import Expr, Load, Reduce, Var
from jitnet.compiler.ir.graph import Precision
from jitnet.compiler.ir.kernel import Kernel


class Operand(NamedTuple):
    """One factor of a contraction that is a plain read, perhaps widened."""

    load: Load
    offset: Expr
    """Where it reads, in its source's layout."""
    inner: Var
    """The innermost loop of the sum."""
    is_a: bool


class Repacking(NamedTuple):
    """A copy for a contraction to read instead."""

    dtype: DType
    along: Var | None = None
    """The variable that is to run along its memory. By default the summed ones do."""


class CostModel(Protocol):
    """How a device likes its work to be cut."""

    is_simt: bool
    """Whether nearly every element has a thread of its own. Then nothing is hoisted out of an
    axis, and a loop within a loop is left to one slow thread."""
    has_flash_backward: bool
    """Whether the gradients of attention are to work its scores out again, and not read them."""

    def needs_split_reduction(self, total: Expr, outputs: int) -> bool:
        """Whether `total`, at `outputs` places, needs a kernel of its own, to be cut in parts."""

    def underutilizes(self, rows: int, length: int) -> bool:
        """Whether so many rows would leave the device idle, if none of them is divided."""

    def exceeds_llc(self, item: int, batch: int) -> bool:
        """Whether a value of so many bytes, an item and in all, is best made an item at a time."""

    def supports_flash_attention(self, whole: BackToBackGemm, precision: Precision) -> bool:
        """Whether `whole` can be one kernel, which never stores its scores."""

    def is_skinny_gemm(self, kernel: Kernel, product: Contraction) -> bool:
        """Whether `product` is to run in plain loops, with the items of its batch side by side."""

    def winograd_tile(self, whole: Conv3x3) -> int | None:
        """The side of the tiles in which `whole` is to be filtered; None for its plain sum."""

    def repacking(self, kernel: Kernel, product: Contraction, operand: Operand) -> Repacking | None:
        """The copy of `operand` that is worth making first, if any."""

    def split_length(
        self, kernel: Kernel, total: Reduce, product: Contraction | None, stride: int
    ) -> int | None:
        """The most steps for each part of `total`, if any. A step moves on by `stride` bytes."""
