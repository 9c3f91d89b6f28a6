"""Prints expressions and kernels, for `explain`, messages and debugging."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from jitnet.compiler.ir.dtypes import short_name
from jitnet.compiler.ir.expr import (
    TRUE,
    Apply,
    Assert,
    Carry,
    Const,
    Expr,
    Fold,
    FoldResult,
    Load,
    Monomial,
    Poly,
    Reduce,
    RuntimeSize,
    Symbol,
    Var,
    While,
    walk,
)
from jitnet.compiler.ir.kernel import Kernel

_LONGEST = 40  # characters; a longer expression that is used twice, or is deep, gets a name


def polynomial(terms: Iterable[tuple[Monomial, int]], name: Callable[[Expr], str]) -> str:
    """Format a polynomial, as in `i * 3 - j + 1`."""
    text = ""
    for monomial, k in sorted(terms, key=lambda term: term[1] < 0):
        factors = [*map(name, monomial), *([str(abs(k))] * (abs(k) != 1 or not monomial))]
        text += (" - " if k < 0 else " + ") + " * ".join(factors)
    return text[3:] if text.startswith(" + ") else f"-{text[3:]}"


def _format(expr: Expr, names: dict[Expr, str]) -> str:
    args = [names[arg] for arg in expr.args]
    match expr:
        case Const():
            return repr(expr.value)
        case RuntimeSize(number):
            return f"r{number}"
        case Symbol(number):
            return f"s{number}"
        case Var(serial) | Carry(serial):
            return f"{'i' if args else 'state'}{serial}"
        case Poly(terms):
            return polynomial(terms, names.__getitem__)
        case Apply(op, _, dtype):
            return f"{short_name(dtype) if op == 'cast' else op}({', '.join(args)})"
        case Load(source, _, mask):
            guard = "" if mask is TRUE else f" if {args[-1]}"
            return f"x{source.serial}[{', '.join(args[:-1])}{guard}]"
        case Reduce(op, over):
            ranges = " ".join(f"for {names[var]} < {names[var.extent]}" for var in over)
            return f"{op}({args[-1]} {ranges})"
        case While():
            return f"while({', '.join(args[1:])})"
        case Fold(counter):
            return f"fold({', '.join(args[1:])} for {args[0]} < {names[counter.extent]})"
        case FoldResult(_, position):
            return f"{args[0]}[{position}]"
        case Assert():
            return f"assert({', '.join(args)})"
    raise AssertionError(expr)


def show(expr: Expr) -> str:
    """Format a short expression on one line."""
    names: dict[Expr, str] = {}
    for part in walk([expr]):
        names[part] = _format(part, names)
    return names[expr]


def describe(kernel: Kernel) -> str:
    """Format `kernel` as pseudocode, before any backend has scheduled it."""
    parts = list(walk([*kernel.axes, *kernel.roots]))
    uses = Counter(arg for part in parts for arg in part.args)
    names: dict[Expr, str] = {}
    lines: list[str] = []
    for part in parts:
        text = names[part] = _format(part, names)
        if len(text) > _LONGEST * (1 if uses[part] > 1 else 2):
            names[part] = f"v{len(lines)}"
            lines.append(f"{names[part]} = {text}")
    for store in kernel.stores:
        target = f"x{store.target.serial}[{', '.join(names[i] for i in store.index)}]"
        value = f"argsort({names[store.value]})" if kernel.sorts else names[store.value]
        guard = "" if store.mask is TRUE else f" if {names[store.mask]}"
        lines.append(f"{target} {store.combine or ''}= {value}{guard}")
    header = ", ".join(f"{names[axis]} < {names[axis.extent]}" for axis in kernel.axes)
    return "\n    ".join([f"for {header or 'once'}:", *lines])
