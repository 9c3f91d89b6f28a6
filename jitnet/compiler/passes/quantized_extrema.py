"""Takes a window's maximum or minimum before dequantization.

    maximum((q[i + k] - zero) * scale for k)    ->    (maximum(q[i + k] for k) - zero) * scale

It is exact, since each step is a nondecreasing function that never gives NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from jitnet.compiler.ir.dtypes import FLOAT32, is_float, is_half, is_integer
from jitnet.compiler.ir.expr import TRUE, Apply, Const, Expr, Load, Reduce, const, loads
from jitnet.compiler.ir.graph import Compute
from jitnet.compiler.ir.primitives import identity
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import inline, rewrite, substitute, substitute_where
from jitnet.compiler.symbolic.value_ranges import may_wrap

_MAX_STEPS = 3  # nodes before the scale: a widening, the zero point, and a conversion


def on_codes(value: Expr, outline: Callable[[Expr], Expr]) -> Expr | None:
    """`value` with its reduction on integers. `outline` gives the new reduction a node."""
    if not (isinstance(value, Reduce) and value.op in ("maximum", "minimum")):
        return None
    neutral = const(identity(value.op, value.dtype), value.dtype)
    match value.body:
        case Load(Compute() as node, position, mask) if mask is TRUE:
            pass
        case Apply("where", (inside, Load(Compute() as node, position, mask), other)) if (
            inside is mask and other is neutral
        ):
            pass
        case _:
            return None
    body = _expanded(node.body)
    if not (is_float(value.dtype) and (code := _code_of(body)) and _has_tap(value, mask)):
        return None
    tap = substitute_where(code, dict(zip(node.axes, position, strict=True)), mask)
    tap = build.apply("where", mask, tap, const(identity(value.op, code.dtype), code.dtype))
    return rewrite([body], done={code: outline(build.reduce(value.op, value.over, tap))})[0]


def _expanded(value: Expr) -> Expr:
    """`value` with the nodes between it and a narrow integer inlined, if they form a chain."""
    for _ in range(_MAX_STEPS):
        match loads(value):
            case [Load(Compute() as node, position, mask) as load] if not _is_code(load):
                [value] = rewrite([value], done={load: inline(node, position, mask)})
    return value


def _is_code(load: Load) -> bool:
    return is_integer(load.dtype) and load.dtype.itemsize <= 2


def _has_tap(window: Reduce, mask: Expr) -> bool:
    """Whether no window lies wholly in the padding, where no code would stand for the result."""
    sizes = [x.extent.value for x in window.over if isinstance(x.extent, Const)]
    if len(sizes) < len(window.over):
        return False
    taps = ([const(0) for _ in sizes], [const(size // 2) for size in sizes])
    return any(substitute([mask], dict(zip(window.over, x, strict=True)))[0] is TRUE for x in taps)


def _code_of(value: Expr) -> Load | None:
    """The narrow integer of which `value` is a nondecreasing function that is never NaN."""
    if is_integer(value.dtype) and isinstance(value, Apply) and may_wrap(value):
        return None
    match value:
        case Load() if _is_code(value):
            return value
        case Apply("cast", (inner,), dtype) if dtype == FLOAT32 or is_half(dtype):
            return _code_of(inner)
        case Apply("cast", (inner,), dtype) if is_integer(dtype) and is_integer(inner.dtype):
            return _code_of(inner)
        case Apply("add" | "sub", (inner, Const(value=shift))) if math.isfinite(shift):
            return _code_of(inner)
        case Apply("mul", (inner, Const(value=scale))) if 0 < scale < math.inf:
            return _code_of(inner)
    return None
