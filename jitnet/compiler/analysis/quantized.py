"""Matches a GEMM of affinely quantized operands, whose scales can move out of the sum.

    add((qa[m, k] - za) * sa * (qb[n, k] - zb[n]) * sb[n] for k)

A must be bytes in memory, and B a constant of up to eight bits. Scales and zero points may change
from one *block* of K to the next.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jitnet.compiler.analysis.contraction import Contraction
from jitnet.compiler.analysis.encoding import bits_for, period
from jitnet.compiler.ir.dtypes import FLOAT32, INT8, INT32, UINT8, is_integer
from jitnet.compiler.ir.expr import TRUE, Apply, Const, Expr, Load, Var, const, loads
from jitnet.compiler.ir.graph import Compute, Node, source_of
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import inline, rewrite
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.compiler.symbolic.value_ranges import contains, may_wrap, value_range

NO_ZERO_POINT: Expr = const(0, INT32)

_MIN_BLOCK = 16
_ZERO_POINTS = -256, 256


@dataclass(frozen=True)
class Affine:
    """`(code - zero) * product(scales)` where `mask` holds, and zero elsewhere."""

    code: Expr
    zero: Expr = NO_ZERO_POINT
    scales: tuple[Expr, ...] = ()
    mask: Expr = TRUE
    through: tuple[Node, ...] = ()
    """The nodes that compute it from `code`, and that fusion has not inlined yet."""


@dataclass(frozen=True)
class QuantizedGemm:
    """The operands of a GEMM, and the length of a block along each of its K axes."""

    a: Affine
    b: Affine
    block: dict[Var, int]

    @property
    def has_blocks(self) -> bool:
        """Whether a scale or a zero point changes along K."""
        return any(length < estimate(var.extent) for var, length in self.block.items())


def as_quantized(gemm: Contraction) -> QuantizedGemm | None:
    """Matches `gemm`, if the sum over a block is exact in int32."""
    if gemm.blocks or gemm.reduction.dtype not in (FLOAT32, INT32) or not gemm.is_prepacked:
        return None
    if not (b := as_affine(gemm.b, gemm.k)) or not (a := as_affine(gemm.a, gemm.k)):
        return None
    load = a.code
    if not (isinstance(load, Load) and load.dtype in (INT8, UINT8)) or b.mask is not TRUE:
        return None
    is_padding = load.mask in (TRUE, build.inside(load.index, source_of(load).shape))
    if any(i.reads for i in load.index) or not is_padding or a.mask not in (TRUE, load.mask):
        return None
    if a.mask is not TRUE and a.zero.free:  # the padding would not be one number
        return None
    block = _block([a.zero, *a.scales, b.zero, *b.scales], gemm.k)
    largest = math.prod([*block.values(), _largest(a), _largest(b)])
    is_exact = largest < 2**31 or gemm.reduction.dtype == INT32  # which wraps anyway
    is_whole = all(estimate(var.extent) % length == 0 for var, length in block.items())
    is_long = math.prod(block.values()) >= _MIN_BLOCK
    return QuantizedGemm(a, b, block) if is_exact and is_whole and is_long else None


def _largest(operand: Affine) -> int:
    (low, high), (least, most) = value_range(operand.code), value_range(operand.zero)
    return max(high - least, most - low)


def _block(parameters: Sequence[Expr], k: Sequence[Var]) -> dict[Var, int]:
    runs = {var: math.gcd(*(period(x, var) for x in parameters)) for var in k}
    return {var: run or estimate(var.extent) for var, run in runs.items()}


def _is_blockwise(parameter: Expr, k: Sequence[Var]) -> bool:
    return math.prod(_block([parameter], k).values()) >= _MIN_BLOCK


def as_affine(value: Expr, k: Sequence[Var]) -> Affine | None:
    """Looks through the nodes that dequantize, up to one that holds bytes."""
    is_exact = value.dtype == FLOAT32 or (is_integer(value.dtype) and not may_wrap(value))
    match value:
        case Load(Compute() as node) if value.dtype.itemsize > 1:
            found = as_affine(inline(node, value.index, value.mask), k)
            return found and replace(found, through=(node, *found.through))
        case Apply("where", (mask, kept, Const(value=0))) if not mask.reads:
            if found := as_affine(kept, k):
                return _masked(found, mask)
        case Apply("cast", (small,)) if is_exact and is_integer(small.dtype):
            return as_affine(small, k)
        case Apply("mul", (left, right)) if value.dtype == FLOAT32:
            for scaled, scale in (left, right), (right, left):
                if _is_blockwise(scale, k) and (found := as_affine(scaled, k)):
                    return replace(found, scales=(*found.scales, scale))
        case Apply("sub", (left, right)) if _is_blockwise(right, k):
            zero, found = _zero_point(right), as_affine(left, k)
            is_plain = found and found.mask is TRUE and not found.scales
            if found and is_plain and zero and (is_exact or value.dtype == INT32):
                return replace(found, zero=build.apply("add", found.zero, zero))
    is_code = is_integer(value.dtype) and bits_for(value) <= 8
    return Affine(value) if is_code and contains(_ZERO_POINTS, value_range(value)) else None


def _zero_point(value: Expr) -> Expr | None:
    """`value` as an int32, if it is a small whole number."""
    match value:
        case Const(value=number) if abs(number) <= _ZERO_POINTS[1] and number == int(number):
            return const(number, INT32)
        case Apply("cast", (whole,)) if value.dtype == FLOAT32:
            value = whole
    is_small = is_integer(value.dtype) and contains(_ZERO_POINTS, value_range(value))
    return build.cast(value, INT32) if is_small else None


def _masked(operand: Affine, mask: Expr) -> Affine | None:
    """`operand` under `mask`. Its parameters lose their masks, if they are in bounds without."""
    masked = [x for x in loads(operand.zero, *operand.scales) if x.mask is not TRUE]
    is_safe = (build.inside(x.index, source_of(x).shape) is TRUE for x in masked)
    if not all(is_safe) or any(x.mask is not mask for x in masked):
        return None
    done: dict[Expr, Expr] = {x: Load(x.source, x.index, TRUE) for x in masked}
    zero, *scales = rewrite([operand.zero, *operand.scales], done=done)
    mask = build.all_of([operand.mask, mask])
    return replace(operand, zero=zero, scales=tuple(scales), mask=mask)
