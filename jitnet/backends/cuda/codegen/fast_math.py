"""Matches the sigmoid, tanh and erf of activations, for fast math in kernels with 16-bit outputs.

The patterns are `1 / (1 + exp(x))`, `1 + tanh(x)` and `1 + erf(x)`. In a GEMM's epilogue their
exact forms take a third of the kernel's time. `expm1`, `log1p` and any other `tanh` have faster
forms too.
"""

from __future__ import annotations

from jitnet.compiler.ir.dtypes import FLOAT32, is_half
from jitnet.compiler.ir.expr import Apply, Const, Expr
from jitnet.compiler.ir.kernel import Kernel

_FAST_FORMS = "expm1", "log1p", "tanh"


def allows_fast_math(kernel: Kernel) -> bool:
    """Whether every store is rounded far more coarsely than the approximations' error."""
    return all(is_half(store.value.dtype) for store in kernel.stores)


def has_fast_form(expr: Apply) -> bool:
    """Whether `expr` is a call whose exact form is too slow to keep up with 16-bit memory."""
    return expr.op in _FAST_FORMS and expr.dtype == FLOAT32


def match_activation(expr: Expr) -> Apply | None:
    """Returns the call of `exp`, `tanh` or `erf` if `expr` is one of the patterns."""
    match expr:
        case Apply("div", (Const(value=1), denominator)):
            call, names = _one_plus(denominator), ["exp"]
        case _:
            call, names = _one_plus(expr), ["tanh", "erf"]
    return call if isinstance(call, Apply) and call.op in names else None


def _one_plus(expr: Expr) -> Expr | None:
    """Returns `x` if `expr` is `1 + x` in float32."""
    match expr:
        case Apply("add", (Const(value=1), x) | (x, Const(value=1))) if expr.dtype == FLOAT32:
            return x
    return None
