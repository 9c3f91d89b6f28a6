"""A kernel's source as it is being written: its parameters, and its nest of open loops."""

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


class Lanes(NamedTuple):
    """A loop that takes several steps at once, one in each lane."""

    var: Var
    width: int
    remaining: str | None
    """The name of how many steps are left, if the last round may be short."""


@dataclass(eq=False)
class CodeBlock:
    """The body of one loop, or of the kernel."""

    lines: list[str] = field(default_factory=list)
    values: dict[object, str] = field(default_factory=dict)
    """The text for each expression, or other thing, that has been worked out here."""
    bound: set[Expr] = field(default_factory=set)
    lanes: dict[Expr, Lanes] = field(default_factory=dict)
    """For the variables and states that differ from lane to lane, the loop that they follow."""
    rows: dict[Expr, int] = field(default_factory=dict)
    """For the variables that differ from row to row of a tile, the number of rows."""


class FunctionBuilder:
    """Collects lines, each in the outermost block that it can stand in."""

    def __init__(self) -> None:
        self.blocks = [CodeBlock()]
        self.operands: dict[int | PackedConstant, tuple[str, DType]] = {}
        self.scratch: dict[str, tuple[DType, Expr]] = {}
        self.scalar_args: dict[Expr, str] = {}
        self.counters: list[str] = []
        self.errors: dict[str, int] = {}
        self._names: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        """A name that has not been used."""
        self._names[stem] += 1
        return f"{stem}{self._names[stem] - 1}"

    def pointer(self, operand: int | PackedConstant, dtype: DType, stem: str = "x") -> str:
        """The parameter for one of the kernel's buffers, or for a table."""
        if operand not in self.operands:
            self.operands[operand] = self.fresh(stem), dtype
        return self.operands[operand][0]

    def temporary(self, stem: str, dtype: DType, length: Expr) -> str:
        """A parameter for `length` elements of scratch memory."""
        name = self.fresh(stem)
        self.scratch[name] = dtype, polynomials.mul(length, dtype.itemsize)
        return name

    def scalar_arg(self, size: Expr) -> str:
        """The parameter for a size. The host works it out, so equal code serves any formula."""
        return self.scalar_args.setdefault(size, f"n{len(self.scalar_args)}")

    def find(self, key: object) -> str | None:
        """The text for `key`, if an open block has it."""
        return next((b.values[key] for b in reversed(self.blocks) if key in b.values), None)

    def depth(self, free: Iterable[Expr]) -> int:
        """The outermost block in which all of `free` are bound."""
        free = frozenset(free)
        return next(
            (n for n in range(len(self.blocks) - 1, 0, -1) if free & self.blocks[n].bound), 0
        )

    def lanes(self, free: frozenset[Expr]) -> Lanes | None:
        """The loop whose lanes an expression over `free` spans."""
        spanned = (
            lanes for b in reversed(self.blocks) for v, lanes in b.lanes.items() if v in free
        )
        return next(spanned, None)

    def rows(self, free: frozenset[Expr]) -> int:
        """The rows of an expression over `free`."""
        return max([1, *(n for b in self.blocks for var, n in b.rows.items() if var in free)])

    def line(self, text: str) -> None:
        """Adds a statement to the innermost block."""
        self.blocks[-1].lines.append(text)

    def lines(self, text: str) -> None:
        """Adds several, from a template."""
        self.blocks[-1].lines += text.splitlines()

    def assign(self, stem: str, text: str) -> str:
        """Gives `text` a new name, in the innermost block."""
        self.line(f"{(name := self.fresh(stem))} = {text}")
        return name

    @contextmanager
    def within(self, depth: int) -> Iterator[None]:
        """Writes into an outer block, ahead of the loops that are open inside it."""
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

    def if_else(self, condition: str, write: Callable[[bool], None]) -> None:
        """An `if` and its `else`. What either of them hoists comes before both."""
        lines = []
        for holds in (True, False):
            self.blocks.append(CodeBlock())
            write(holds)
            lines += [f"if {condition}:" if holds else "else:"]
            lines += [f"    {line}" for line in self.blocks.pop().lines]
        self.blocks[-1].lines += lines

    def needs(self) -> dict[str, Any]:
        """What the host must supply, as the fields of a `Routine`."""
        return {
            "operands": tuple(self.operands),
            "errors": tuple(self.errors),
            "scratch": tuple(size for _, size in self.scratch.values()),
            "scalar_args": tuple(self.scalar_args),
        }

    def text(self, own: Iterable[str]) -> str:
        """The whole function: the parameters that a script gives, and then the device's `own`."""
        parameters = [f'{name}: "{short_name(dtype)}*"' for name, dtype in self.operands.values()]
        parameters += [
            f'{name}: "{short_name(dtype)}[]"' for name, (dtype, _) in self.scratch.items()
        ]
        parameters += [
            *self.scalar_args.values(),
            *(f'{name}: "counter"' for name in self.counters),
        ]
        parameters += [*['error: "i64*"'] * bool(self.errors), *own]
        lines = ["def kernel("]
        for parameter in parameters:
            if len(lines[-1]) + len(parameter) > _WIDTH:
                lines[-1] = lines[-1].rstrip()
                lines.append(" " * len("def kernel("))
            lines[-1] += f"{parameter}, "
        lines[-1] = lines[-1].removesuffix(", ") + "):"
        return "\n".join([*lines, *(f"    {line}" for line in self.blocks[0].lines)]) + "\n"
