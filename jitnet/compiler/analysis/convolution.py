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
WINOGRAD_TILES = (2, 4)


@dataclass(frozen=True)
class Conv3x3:
    """`product` as a sum of `load * factor`, where `load` reads at `place + tap` along two axes."""

    gemm: Contraction
    load: Load
    other: Expr
    pixels: tuple[Var, ...]
    offsets: tuple[Var, ...]

    @property
    def is_wgrad(self) -> bool:
        """Whether it sums over the places, as the gradient of a filter's weights does."""
        return self.offsets[0] in self.gemm.m

    @property
    def is_backward(self) -> bool:
        """Whether it has the form of a gradient: that one, or a window that runs backwards."""
        return self.is_wgrad or self.load is not self.gemm.a

    @property
    def channels(self) -> list[Var]:
        """The axes beside the taps."""
        return _others(self.gemm.m if self.is_wgrad else self.gemm.k, self.offsets)

    @property
    def samples(self) -> list[Var]:
        """The axes beside the places."""
        return _others(self.gemm.k if self.is_wgrad else self.gemm.m, self.pixels)


def _others(axes: Iterable[Var], known: Sequence[Var]) -> list[Var]:
    return [axis for axis in axes if axis not in known]


def as_conv3x3(product: Contraction) -> Conv3x3 | None:
    """`product` as a filter, if a window slides over a plain or padded read of float32."""
    load = product.a
    if not (isinstance(load, Load) and load.dtype == FLOAT32) or any(i.reads for i in load.index):
        return None
    if load.mask not in (TRUE, build.inside(load.index, source_of(load).shape)):
        return None
    rows, depth = product.m, product.k
    for places, taps, sign in (rows, depth, 1), (rows, depth, -1), (depth, rows, 1):
        pairs = [pair for pair in itertools.product(places, taps) if _slides(load, *pair, sign)]
        if len(pairs) == 2 and len({*pairs[0], *pairs[1]}) == 4:
            turns: dict[Expr, Expr] = {tap: sub(WINDOW - 1, tap) for _, tap in pairs if sign < 0}
            left, right = substitute([load, product.b], turns)
            assert isinstance(left, Load)
            return Conv3x3(product, left, right, *zip(*pairs, strict=True))
    return None


def _slides(load: Load, place: Var, tap: Var, sign: int) -> bool:
    """Whether `load` depends on the two only through `place + sign * tap`."""
    if tap.extent is not const(WINDOW):
        return False
    steps = ((polynomials.stride(i, place), polynomials.stride(i, tap)) for i in load.index)
    return all(a is not None and a.is_size and mul(a, sign) is b for a, b in steps)
