"""Partial evaluation of small tensors that depend only on sizes and constants, such as shapes."""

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
"""A larger tensor is treated as data, unless it is a constant."""


class ShapeEvaluator:
    """Evaluates elements on demand, and memoizes them for one trace."""

    def __init__(self) -> None:
        self.constants: dict[Node, Callable[[], Node]] = {}
        """Inputs that the trace may specialize on, each with the function that does so."""
        self._memo: dict[Node, dict[tuple[int, ...], Expr] | None] = {}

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
            if waiting := [source for source in sources if source not in self._memo]:
                pending += waiting
            elif pending.pop() not in self._memo:
                self._memo[top] = self._evaluate(top)
        found = self._memo[node]
        if found is None or not all(element.is_size for element in found.values()):
            return None
        return list(found.values())

    def _evaluate(self, node: Node) -> dict[tuple[int, ...], Expr] | None:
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
                element = (self._memo.get(source_of(expr)) or {}).get(numbers)
                return element if element is not None and element.is_size else expr
            case Reduce(op, over, body) if not expr.free:
                lengths = static_shape(tuple(var.extent for var in over))
                if lengths is not None and math.prod(lengths) <= MOST_ELEMENTS:
                    indices = itertools.product(*(map(const, range(n)) for n in lengths))
                    terms = [
                        substitute([body], dict(zip(over, p, strict=True)))[0] for p in indices
                    ]
                    return build.combine(op, self._resolve(terms))
        return expr


def _positions(node: Node) -> list[tuple[int, ...]] | None:
    shape = static_shape(node.shape)
    if shape is None or math.prod(shape) > MOST_ELEMENTS or not isinstance(node, Compute):
        return None
    return list(np.ndindex(shape))
