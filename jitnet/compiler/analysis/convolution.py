"""Matches a GEMM that is a 3 x 3 convolution of stride one, or one of its gradients."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.ir.dtypes import FLOAT32
from jitnet.compiler.ir.expr import TRUE, Expr, Load, Var, const
from jitnet.compiler.ir.graph import source_of
from jitnet.compiler.symbolic import build, polynomials
from jitnet.compiler.symbolic.polynomials import mul, sub
from jitnet.compiler.symbolic.rewriting import substitute

WINDOW = 3


@dataclass(frozen=True)
class Conv3x3:
    """`gemm` as `sum(load * other)`, where `load` reads at `pixel + offset` along two axes."""

    gemm: Contraction
    load: Load
    other: Expr
    pixels: tuple[Var, ...]
    offsets: tuple[Var, ...]

    @property
    def is_wgrad(self) -> bool:
        """Whether K holds the pixels, as in the gradient of the weights."""
        return self.offsets[0] in self.gemm.m

    @property
    def is_backward(self) -> bool:
        """Whether it is a weight gradient, or has a flipped window as the input's gradient does."""
        return self.is_wgrad or self.load is not self.gemm.a

    @property
    def channels(self) -> list[Var]:
        """The axes that are grouped with the kernel offsets."""
        return _others(self.gemm.m if self.is_wgrad else self.gemm.k, self.offsets)

    @property
    def samples(self) -> list[Var]:
        """The axes that are grouped with the output pixels."""
        return _others(self.gemm.k if self.is_wgrad else self.gemm.m, self.pixels)


def _others(axes: Iterable[Var], known: Sequence[Var]) -> list[Var]:
    return [axis for axis in axes if axis not in known]


def as_conv3x3(gemm: Contraction) -> Conv3x3 | None:
    """Matches `gemm`, if a window slides over a plain or zero-padded load of float32."""
    load = gemm.a
    if not (isinstance(load, Load) and load.dtype == FLOAT32) or any(i.reads for i in load.index):
        return None
    if load.mask not in (TRUE, build.inside(load.index, source_of(load).shape)):
        return None
    m, k = gemm.m, gemm.k
    for pixels, offsets, sign in (m, k, 1), (m, k, -1), (k, m, 1):
        pairs = [pair for pair in itertools.product(pixels, offsets) if _slides(load, *pair, sign)]
        if len(pairs) == 2 and len({*pairs[0], *pairs[1]}) == 4:
            flips: dict[Expr, Expr] = {
                offset: sub(WINDOW - 1, offset) for _, offset in pairs if sign < 0
            }
            a, b = substitute([load, gemm.b], flips)
            assert isinstance(a, Load)
            return Conv3x3(gemm, a, b, *zip(*pairs, strict=True))
    return None


def _slides(load: Load, pixel: Var, offset: Var, sign: int) -> bool:
    """Whether `load` depends on the two only through `pixel + sign * offset`."""
    if offset.extent is not const(WINDOW):
        return False
    steps = ((polynomials.stride(i, pixel), polynomials.stride(i, offset)) for i in load.index)
    return all(a is not None and a.is_size and mul(a, sign) is b for a, b in steps)
