"""The elements of small values that follow from sizes and constants: shape arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from jitnet.compiler.ir.expr import TRUE, Const, Expr, Load, Reduce, const
from jitnet.compiler.ir.graph import Compute, Constant, Node, source_of, static_shape
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import inline, rebuild, rewrite, substitute

MOST_ELEMENTS = 256
"""A value with more elements than this is data, unless it is a constant."""


class ShapeEvaluator:
    """Works out elements on demand, and remembers them for the length of a trace."""

    def __init__(self) -> None:
        self.constants: dict[Node, Callable[[], Node]] = {}
        """For inputs that the trace may take as constants instead: how to do that."""
        self._tables: dict[Node, dict[tuple[int, ...], Expr] | None] = {}

    def elements(self, node: Node) -> list[Expr] | None:
        """The elements of `node` in row-major order, if each is a constant or a size."""
        if node in self.constants:
            node = self.constants[node]()
        if isinstance(node, Constant):
            return [const(number, node.dtype) for number in node.array.reshape(-1).tolist()]
        pending = [node]
        while pending:
            top = pending[-1]
            sources = top.sources if _positions(top) is not None else ()
            if waiting := [source for source in sources if source not in self._tables]:
                pending += waiting
            elif pending.pop() not in self._tables:
                self._tables[top] = self._table(top)
        table = self._tables[node]
        if table is None or not all(element.is_size for element in table.values()):
            return None
        return list(table.values())

    def _table(self, node: Node) -> dict[tuple[int, ...], Expr] | None:
        positions = _positions(node)
        if positions is None or not isinstance(node, Compute):
            return None
        bodies = [inline(node, [const(i) for i in position]) for position in positions]
        return dict(zip(positions, self._resolve(bodies), strict=True))

    def _resolve(self, exprs: list[Expr]) -> list[Expr]:
        return rewrite(exprs, self._step, enter=lambda expr: expr.reads)

    def _step(self, old: Expr, args: list[Expr]) -> Expr:
        match expr := rebuild(old, args):
            case Load(_, position, mask) if source_of(expr) in self.constants and not expr.free:
                return build.load(self.constants[source_of(expr)](), position, mask)
            case Load(_, position, mask) if mask is TRUE and not expr.free:
                numbers = tuple(i.value for i in position if isinstance(i, Const))
                element = (self._tables.get(source_of(expr)) or {}).get(numbers)
                return element if element is not None and element.is_size else expr
            case Reduce(op, over, body) if not expr.free:
                lengths = static_shape(tuple(var.extent for var in over))
                if lengths is not None and math.prod(lengths) <= MOST_ELEMENTS:
                    points = itertools.product(*(map(const, range(n)) for n in lengths))
                    terms = [substitute([body], dict(zip(over, p, strict=True)))[0] for p in points]
                    total, *others = self._resolve(terms)
                    for term in others:
                        total = build.apply(op, total, term)
                    return total
        return expr


def _positions(node: Node) -> list[tuple[int, ...]] | None:
    shape = static_shape(node.shape)
    if shape is None or math.prod(shape) > MOST_ELEMENTS or not isinstance(node, Compute):
        return None
    return list(np.ndindex(shape))
