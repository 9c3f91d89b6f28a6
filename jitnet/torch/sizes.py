"""Translates between torch's symbolic integers and jitnet's symbols."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from jitnet.compiler.ir.expr import Apply, Expr, HintedSymbol, const
from jitnet.compiler.symbolic.intervals import LARGEST_SIZE
from jitnet.compiler.symbolic.shape_env import ShapeEnv
from jitnet.lang.scalars import from_expr

_FORMULAS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}
_TESTS: dict[str, Callable[..., Any]] = {
    "not": torch.sym_not,
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le")},
}


def symbolic(size: Any) -> Any:
    """The sympy expression of a size, or None if it is a plain number."""
    is_symbolic = isinstance(size, torch.SymInt) and not size.node.expr.is_number
    return size.node.expr if is_symbolic else None


def specialized(numbers: Sequence[int]) -> tuple[int | None, ...]:
    """Those of `numbers` that no symbol can stand for, and None for the others."""
    return tuple(None if 0 < number < LARGEST_SIZE else number for number in numbers)


def symbols(numbers: Sequence[int]) -> list[int]:
    """A symbol for each of `numbers`, for which kernels are tuned as if it had that value."""
    return [
        from_expr(HintedSymbol(position, 1, numbers[position]) if fixed is None else const(fixed))
        for position, fixed in enumerate(specialized(numbers))
    ]


def evaluate(expr: Any, known: Mapping[Any, int]) -> int | None:
    """A sympy expression in terms of the `known` ones, or None if it is no formula of them."""
    if expr in known or expr.is_Integer:
        return known[expr] if expr in known else int(expr)
    parts = [evaluate(part, known) for part in expr.args]
    if any(part is None for part in parts):
        return None
    if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
        return math.prod([part for part in parts[:1] if part is not None] * int(expr.exp))
    formula = _FORMULAS.get(type(expr).__name__)
    return formula(*parts) if formula else None


class SymIntEnv(ShapeEnv):
    """Evaluates jitnet's sizes and guards on torch's symbolic integers."""

    def __missing__(self, size: Expr) -> Any:
        if isinstance(size, Apply) and size.op in _TESTS:
            return _TESTS[size.op](*self.shape(size.args))
        return super().__missing__(size)
