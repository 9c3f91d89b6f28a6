"""The shape environment: the values of symbolic sizes, and the guards that a trace assumes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitnet.compiler.ir.dtypes import BOOL, INT64, is_float
from jitnet.compiler.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    HintedSymbol,
    Poly,
    RuntimeSize,
    Symbol,
    const,
    walk,
)
from jitnet.compiler.ir.integer_ops import ON_INTEGERS
from jitnet.compiler.ir.primitives import calculate
from jitnet.compiler.ir.printer import polynomial
from jitnet.compiler.symbolic import build, index, intervals, polynomials
from jitnet.compiler.symbolic.rewriting import rewrite

SIZE_HINT = 128
"""What cost models take for a symbol with no hint, so no choice depends on the first call."""

LONG_SYMBOL = 4096
"""Its value in choices that cost little if the size turns out to be short, and gain much if not."""


class ShapeEnv(dict[Expr, Any]):
    """Evaluates and memoizes sizes. Symbols take their values from `numbers`, or else `hint`."""

    def __init__(self, numbers: Sequence[int] | None, hint: int = SIZE_HINT) -> None:
        super().__init__()
        self.numbers, self._hint = numbers, hint

    def __missing__(self, size: Expr) -> Any:
        match size:
            case Const():
                value = size.value
            case RuntimeSize():
                value = self[size.hint if self.numbers is None else size.bound]
            case HintedSymbol(hint=hint) if self.numbers is None:
                value = hint
            case Symbol(number):
                value = self._hint if self.numbers is None else self.numbers[number]
            case Poly(terms):
                value = sum(k * math.prod(map(self.__getitem__, m)) for m, k in terms)
            case Apply(op, args, dtype) if op in ON_INTEGERS and not is_float(dtype):
                value = ON_INTEGERS[op](*map(self.__getitem__, args))
            case Apply(op, args, dtype):
                operands = [np.asarray(self[arg], arg.dtype) for arg in args]
                value = calculate(op, operands, dtype).item()
            case _:
                raise AssertionError(f"not a size: {size}")
        self[size] = value
        return value

    def shape(self, shape: Iterable[Expr]) -> tuple[int, ...]:
        """The values of several sizes."""
        return tuple(map(self.__getitem__, shape))


def compile_shape_function(example: ShapeEnv) -> Callable[[Sequence[int]], ShapeEnv]:
    """Compile the sizes memoized in `example` into a function of the symbols' values.

    One generated Python function is far quicker than walking the expressions.
    """
    names: dict[Expr, str] = {}
    lines = ["def values(numbers):"]
    for size, value in list(example.items()):  # each comes after its arguments
        if type(value) in (int, bool) and all(arg in names for arg in size.args):
            match size:
                case Const():
                    formula = repr(value)
                case Symbol(number) if not isinstance(size, RuntimeSize):
                    formula = f"numbers[{number}]"
                case Poly(terms):
                    formula = polynomial(terms, names.__getitem__)
                case Apply(op, args) if op in ON_INTEGERS:
                    formula = f"{op}_({', '.join(map(names.__getitem__, args))})"
                case _:
                    continue
            names[size] = f"v{len(names)}"
            lines.append(f" {names[size]} = {formula}")
    scope: dict[str, Any] = {f"{op}_": function for op, function in ON_INTEGERS.items()}
    exec("\n".join([*lines, f" return [{', '.join(names.values())}]"]), scope)

    def sizes_at(numbers: Sequence[int]) -> ShapeEnv:
        sizes = ShapeEnv(numbers)
        sizes.update(zip(names, scope["values"](numbers), strict=True))
        return sizes

    return sizes_at


def estimate(*sizes: Expr, symbol: int = SIZE_HINT) -> int:
    """The product of `sizes` for cost models, where a symbol with no hint counts as `symbol`."""

    def value(size: Expr) -> int:
        if size.is_size:
            return _hinted(size, symbol)
        # A part of a split loop is cut short only at that loop's end.
        is_part = isinstance(size, Apply) and size.op == "minimum" and not size.reads
        return next((value(x) for x in size.args if is_part and x.is_size), SIZE_HINT)

    return math.prod(map(value, sizes))


@functools.lru_cache(1 << 12)
def _hinted(size: Expr, symbol: int) -> int:
    return max(int(ShapeEnv(None, symbol)[size]), 1)


def upper_bound(size: Expr) -> Expr:
    """`size` with each run-time size at its bound, as the host evaluates it."""
    return _with_runtime_sizes(size, lambda part: part.bound)


def typical(size: Expr) -> Expr:
    """`size` with each run-time size at its hint."""
    return _with_runtime_sizes(size, lambda part: part.hint)


def _with_runtime_sizes(size: Expr, value: Callable[[RuntimeSize], Expr]) -> Expr:
    parts = () if isinstance(size, Const) else walk([size])
    done: dict[Expr, Expr] = {x: value(x) for x in parts if isinstance(x, RuntimeSize)}
    return rewrite([size], done=done)[0] if done else size


@dataclass
class ShapeGuards:
    """The conditions that a trace has assumed on its symbols, whose values are `numbers`."""

    numbers: list[int] = field(default_factory=list)
    conditions: dict[Expr, None] = field(default_factory=dict)
    equalities: list[Expr] = field(default_factory=list)
    """Size expressions that the conditions force to zero."""

    def __post_init__(self) -> None:
        self.present = ShapeEnv(self.numbers)

    def decide(self, condition: Expr) -> bool:
        """Evaluate a condition on sizes, and guard the trace on the result."""
        if condition is TRUE or condition is FALSE:
            return condition is TRUE
        holds = bool(self.present[condition])
        self.conditions[condition if holds else build.apply("not", condition)] = None
        return holds

    def equal(self, left: Expr, right: Expr) -> bool:
        """Guard on whether two sizes are equal. If so, the compiler may use one for the other."""
        if left is right:
            return True
        holds = self.decide(build.equal(left, right))
        if holds:
            self.equalities.append(polynomials.sub(left, right))
        return holds

    def specialize(self, size: Expr) -> Any:
        """Evaluate `size`, and guard the trace on that exact value."""
        value = self.present[size]
        literal = const(value, size.dtype)
        if isinstance(literal.literal, int) and size.dtype != BOOL:
            self.equal(build.cast(size, INT64), const(value))
        else:
            self.decide(build.apply("eq", size, literal))
        return value

    def solution(self) -> Mapping[Expr, Expr]:
        """A replacement for each symbol that the equalities determine, or that is a multiple."""
        known: dict[Expr, Expr] = {}
        # Multiples come last, since a symbol that has been rounded cannot be solved for.
        for equality in sorted(dict.fromkeys(self.equalities), key=_is_remainder):
            [zero] = rewrite([equality], done=dict(known))
            if solved := _solve(zero):
                known = dict(zip(known, rewrite(known.values(), done=dict(solved)), strict=True))
                known.update(solved)
        return known


def _is_remainder(size: Expr) -> bool:
    return isinstance(size, Apply) and size.op == "index_mod"


def _solve(zero: Expr) -> dict[Expr, Expr]:
    """Solve `zero == 0` for the newest symbol whose solution is a size within its range."""
    match zero:
        case Apply("index_mod", (Symbol() as symbol, Const(value=factor))):
            return {symbol: polynomials.mul(index.ceildiv(symbol, factor), factor)}
    symbols = [atom for atom in polynomials.atoms(zero) if isinstance(atom, Symbol)]
    for symbol in sorted(symbols, key=lambda symbol: -symbol.number):
        match polynomials.linear(zero, symbol):
            case Const() as slope, rest if symbol not in walk([rest]):
                value, left = polynomials.divide(polynomials.sub(0, rest), slope)
                if left is ZERO and intervals.nonnegative(polynomials.sub(value, symbol.low)):
                    return {symbol: value}
    return {}
