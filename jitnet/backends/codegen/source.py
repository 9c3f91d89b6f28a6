"""Builds a kernel's source text: its parameters, and the stack of loops that are open."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitnet.backends.protocol import PackedConstant
from jitnet.compiler.ir.dtypes import DType, short_name
from jitnet.compiler.ir.expr import Expr, Var
from jitnet.compiler.symbolic import polynomials

_WIDTH = 96


class Infix(str):
    """Source text whose outermost operator is binary, and that needs parentheses as an operand."""


def parenthesized(text: str) -> str:
    """`text` as the operand of an operator."""
    return f"({text})" if isinstance(text, Infix) else text


class Lanes(NamedTuple):
    """A vectorized loop, which runs `width` iterations at once, one in each lane."""

    var: Var
    width: int
    remaining: str | None
    """The variable that counts the iterations left, if the last vector may be partial."""


@dataclass(eq=False)
class CodeBlock:
    """The body of one loop, or of the kernel."""

    lines: list[str] = field(default_factory=list)
    values: dict[object, str] = field(default_factory=dict)
    """The text of each expression already emitted here, for common-subexpression elimination."""
    bound: set[Expr] = field(default_factory=set)
    lanes: dict[Expr, Lanes] = field(default_factory=dict)
    """For each variable or carry that varies across lanes, its vectorized loop."""
    rows: dict[Expr, int] = field(default_factory=dict)
    """For each variable that varies across a tile's rows, the number of rows."""


class FunctionBuilder:
    """Collects the lines and the parameters of one kernel function."""

    def __init__(self) -> None:
        self.blocks = [CodeBlock()]
        self.operands: dict[int | PackedConstant, tuple[str, DType]] = {}
        self.scratch: dict[str, tuple[DType, Expr]] = {}
        self.scalar_args: dict[Expr, str] = {}
        self.counters: list[str] = []
        self.errors: dict[str, int] = {}
        self._names: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        """A new variable name."""
        self._names[stem] += 1
        return f"{stem}{self._names[stem] - 1}"

    def pointer(self, operand: int | PackedConstant, dtype: DType, stem: str = "x") -> str:
        """The parameter for one of the kernel's buffers, or for a packed constant."""
        if operand not in self.operands:
            self.operands[operand] = self.fresh(stem), dtype
        return self.operands[operand][0]

    def temporary(self, stem: str, dtype: DType, length: Expr) -> str:
        """A parameter for `length` elements of scratch memory."""
        name = self.fresh(stem)
        self.scratch[name] = dtype, polynomials.mul(length, dtype.itemsize)
        return name

    def scalar_arg(self, size: Expr) -> str:
        """The parameter for a size. The host evaluates it, so one binary serves any formula."""
        return self.scalar_args.setdefault(size, f"n{len(self.scalar_args)}")

    def find(self, key: object) -> str | None:
        """The text for `key`, if it was emitted in an open block."""
        return next((b.values[key] for b in reversed(self.blocks) if key in b.values), None)

    def depth(self, free: Iterable[Expr]) -> int:
        """The index of the outermost block in which all of `free` are bound."""
        free = frozenset(free)
        return max((n for n, block in enumerate(self.blocks) if free & block.bound), default=0)

    def is_bound(self, free: frozenset[Expr]) -> bool:
        """Whether each of `free` has a value in an open block."""
        return all(any(x in b.bound or x in b.values for b in self.blocks) for x in free)

    def lanes(self, free: frozenset[Expr]) -> Lanes | None:
        """The vectorized loop, if any, that an expression with these free variables varies over."""
        found = (lanes for b in reversed(self.blocks) for v, lanes in b.lanes.items() if v in free)
        return next(found, None)

    def rows(self, free: frozenset[Expr]) -> int:
        """The number of tile rows of an expression with these free variables."""
        return max([1, *(n for b in self.blocks for var, n in b.rows.items() if var in free)])

    def line(self, text: str) -> None:
        """Adds a statement to the innermost block."""
        self.blocks[-1].lines.append(text)

    def lines(self, text: str) -> None:
        """Adds the statements of a multi-line template."""
        self.blocks[-1].lines += text.splitlines()

    def assign(self, stem: str, text: str) -> str:
        """Assigns `text` to a new variable in the innermost block, and returns its name."""
        self.line(f"{(name := self.fresh(stem))} = {text}")
        return name

    @contextmanager
    def within(self, depth: int) -> Iterator[None]:
        """Emits into an outer block, ahead of the loops open inside it. This hoists invariants."""
        hidden = self.blocks[depth + 1 :]
        del self.blocks[depth + 1 :]
        yield
        self.blocks += hidden

    @contextmanager
    def block(self, header: str) -> Iterator[CodeBlock]:
        """Opens a `for` or an `if`."""
        self.blocks.append(inner := CodeBlock())
        yield inner
        self.blocks.pop()
        self.blocks[-1].lines += [f"{header}:", *(f"    {line}" for line in inner.lines)]

    def if_else(self, condition: str, emit: Callable[[bool], None]) -> None:
        """Emits `emit(True)` and `emit(False)` as two branches. What they hoist precedes both."""
        lines = []
        for holds in (True, False):
            self.blocks.append(CodeBlock())
            emit(holds)
            lines += [f"if {condition}:" if holds else "else:"]
            lines += [f"    {line}" for line in self.blocks.pop().lines]
        self.blocks[-1].lines += lines

    def needs(self) -> dict[str, Any]:
        """What the host must supply, as keyword arguments of `ScheduledKernel`."""
        return {
            "operands": tuple(self.operands),
            "errors": tuple(self.errors),
            "scratch": tuple(size for _, size in self.scratch.values()),
            "scalar_args": tuple(self.scalar_args),
        }

    def text(self, own: Iterable[str]) -> str:
        """The function's source, with the common parameters first and then the device's `own`."""
        parameters = [f'{name}: "{short_name(dtype)}*"' for name, dtype in self.operands.values()]
        parameters += [f'{x}: "{short_name(dtype)}[]"' for x, (dtype, _) in self.scratch.items()]
        parameters += self.scalar_args.values()
        parameters += [f'{name}: "counter"' for name in self.counters]
        parameters += [*['error: "i64*"'] * bool(self.errors), *own]
        lines = ["def kernel("]
        for parameter in parameters:
            if len(lines[-1]) + len(parameter) > _WIDTH:
                lines[-1] = lines[-1].rstrip()
                lines.append(" " * len("def kernel("))
            lines[-1] += f"{parameter}, "
        lines[-1] = lines[-1].removesuffix(", ") + "):"
        return "\n".join([*lines, *(f"    {line}" for line in self.blocks[0].lines)]) + "\n"
