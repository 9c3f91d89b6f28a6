"""Stops the gradient of a shift that only keeps an exponential finite.

    m + log(sum(exp(s[j] - m) for j))    is the same for any m, and so m needs no gradient

If `m` grows by `d`, a subexpression is either multiplied by `exp(-degree * d)` or grows by
`slope * d`. The shift cancels if both are zero at the root.
"""

from __future__ import annotations

from typing import NamedTuple

from jitnet.compiler.analysis.loops import loops_in
from jitnet.compiler.ir.expr import Apply, Assert, Const, Expr, Reduce, walk
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rewrite


class _Response(NamedTuple):
    degree: float = 0
    slope: float = 0


_NONE = _Response()


def without_shift_gradients(root: Expr) -> Expr:
    """`root`, with `stop_gradient` around each shift that cancels."""
    exponents = (x.args[0] for x in walk([root]) if isinstance(x, Apply) and x.op == "exp")
    shifts = {x.args[1] for x in exponents if isinstance(x, Apply) and x.op == "sub"}
    done = {x: build.apply("stop_gradient", x) for x in shifts if loops_in(x) and _cancels(x, root)}
    return rewrite([root], enter=lambda expr: expr.reads, done=done)[0] if done else root


def _cancels(shift: Expr, root: Expr) -> bool:
    responses: dict[Expr, _Response] = {}
    for part in walk([root], lambda x: () if x is shift or not x.reads else x.args):
        args = [responses.get(arg, _NONE) for arg in part.args]
        if part is shift:
            responses[part] = _Response(slope=1)
        elif any(arg != _NONE for arg in args):
            is_bound = isinstance(part, Reduce) and not shift.free.isdisjoint(part.over)
            if is_bound or (found := _response(part, args)) is None:
                return False
            responses[part] = found
    return responses.get(root, _NONE) == _NONE


def _response(expr: Expr, args: list[_Response]) -> _Response | None:
    scales, moves = any(x.degree for x in args), any(x.slope for x in args)
    match expr, args:
        case Apply("add" | "sub" as op), (a, b) if a.degree == b.degree:
            return _Response(a.degree, a.slope + (b.slope if op == "add" else -b.slope))
        case Apply("mul" | "div" as op), (a, b) if not moves:
            return _Response(a.degree + (b.degree if op == "mul" else -b.degree))
        case Apply("neg"), (a,):
            return _Response(a.degree, -a.slope)
        case Apply("exp"), (a,) if not scales:
            return _Response(degree=-a.slope)
        case Apply("log"), (a,) if not moves:
            return _Response(slope=-a.degree)
        case Apply("where", (_, _, other)), (condition, a, b) if condition == _NONE:
            is_zero = isinstance(other, Const) and other.value == 0 and not moves
            return a if a == b or is_zero else None
        case Reduce("add"), (*ranges, a) if not moves and all(x == _NONE for x in ranges):
            return a
        case Assert(), (holds, a) if holds == _NONE:
            return a
    return None
