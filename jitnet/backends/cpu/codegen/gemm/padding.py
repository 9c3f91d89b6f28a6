"""Finds the taps of a convolution at which whole tiles lie in the padding, so they can be skipped.

That is common where the kernel is large beside the image: dilated, transposed, or in a volume.
"""

from __future__ import annotations

import numpy as np

from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.loops import trip_count
from jitnet.compiler.constants import fold_constant
from jitnet.compiler.ir.expr import Const, Expr, Load, Var
from jitnet.compiler.symbolic import build

_MIN_SHARE = 1 / 12  # of the tiles; fewer would not repay the test that B is finite


def skippable_taps(gemm: Contraction, rows: int) -> dict[Var, Expr]:
    """For each outer K loop that often puts a tile of `rows` in the padding: where A is inside."""
    load, found = build.unwidened(gemm.a), dict[Var, Expr]()
    if not isinstance(load, Load) or load.mask.reads or gemm.blocks:
        return found
    for tap in gemm.k[:-1]:
        inside = build.all_of(x for x in build.conjuncts(load.mask) if tap in x.free)
        match [n for n, axis in enumerate(gemm.m) if inside.free == {tap, axis}]:
            case [n] if _skipped_share(inside, tap, gemm.m[n:], rows) >= _MIN_SHARE:
                found[tap] = inside
    return found


def _skipped_share(inside: Expr, tap: Var, axes: tuple[Var, ...], rows: int) -> float:
    """The share of tiles that are not `inside` at all, if the tiles run through `axes` in order."""
    if not all(isinstance(var.extent, Const) for var in (tap, *axes)):
        return 0
    padded = np.count_nonzero(~fold_constant([tap, axes[0]], inside), 1) * trip_count(axes[1:])
    return float(np.maximum(padded - (rows - 1), 0).mean() / trip_count(axes))
