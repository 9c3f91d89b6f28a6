"""Finding the gates of activations, which have short forms where the result is rounded to half.

Those are `1 / (1 + exp(x))`, `1 + tanh(x)` and `1 + erf(x)`. In a product's epilogue their exact
forms take a third of the kernel's time.
"""

from __future__ import annotations

from jitnet.compiler.ir.dtypes import FLOAT32, is_half
from jitnet.compiler.ir.expr import Apply, Const, Expr
from jitnet.compiler.ir.kernel import Kernel


def allows_fast_math(kernel: Kernel) -> bool:
    """Whether all that `kernel` stores is far coarser than the error of a short form."""
    return all(is_half(store.value.dtype) for store in kernel.stores)


def match_activation(expr: Expr) -> Apply | None:
    """The call of `exp`, `tanh` or `erf` in `expr`, if that is a gate."""
    match expr:
        case Apply("div", (Const(value=1), denominator)):
            call, names = _one_plus(denominator), ["exp"]
        case _:
            call, names = _one_plus(expr), ["tanh", "erf"]
    return call if isinstance(call, Apply) and call.op in names else None


def _one_plus(expr: Expr) -> Expr | None:
    """What `expr` adds to one, in float32."""
    match expr:
        case Apply("add", (Const(value=1), x) | (x, Const(value=1))) if expr.dtype == FLOAT32:
            return x
    return None
