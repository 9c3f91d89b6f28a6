"""Evaluates a traced graph in numpy, node by node, as it is before any pass has run.

It is the definition of the graph IR's meaning, against which the passes are tested.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitnet.compiler import constants
from jitnet.compiler.interpreter import Interpreter
from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.ir.expr import Expr, Var
from jitnet.compiler.ir.graph import (
    Compute,
    Cond,
    Constant,
    CustomVJP,
    GetResult,
    Loop,
    Node,
    Scan,
    ScanOutput,
    Scatter,
    Scope,
    Sort,
    ancestors,
)
from jitnet.compiler.ir.primitives import PRIMITIVES
from jitnet.compiler.symbolic.shape_env import ShapeEnv


def evaluate(outputs: Sequence[Node], inputs: Mapping[Node, Array], sizes: ShapeEnv) -> list[Array]:
    """The elements of `outputs`. Every node is computed whole, and in its own type."""
    nodes, readers = ancestors(outputs), defaultdict[Node, list[Node]](list)
    for node in nodes:
        for source in node.sources:
            readers[source].append(node)
    region = _Region(None, dict(inputs), {}, sizes, readers)
    for node in (node for node in nodes if node.scope is None):
        region.compute([node])
        for source in {*node.sources} - {*outputs}:
            if readers[source][-1] is node and not any(x.scope for x in readers[source]):
                region.values[source] = None  # frees it
    return region.compute(outputs)


@dataclass(frozen=True)
class _Region:
    """The top level, or one run of a loop's body or of a branch."""

    scope: Scope | None
    values: dict[Node, Any]
    counters: Mapping[Expr, Array]
    sizes: ShapeEnv
    readers: Mapping[Node, list[Node]]

    def compute(self, roots: Sequence[Node]) -> list[Any]:
        """Computes what `roots` need of this region's nodes. Those of inner regions give None."""
        for node in ancestors(roots, lambda node: node not in self.values):
            if node not in self.values and node.scope in (self.scope, None):
                self.values[node] = self._value(node)
        return [self.values.get(root) for root in roots]

    def _value(self, node: Node) -> Any:
        match node:
            case Constant():
                return constants.array_of(node)
            case Compute(axes=axes, body=body):
                return _whole(self._interpreter().over(axes), [body])[0]
            case Scatter():
                return self._scatter(node)
            case Sort(keys=keys):
                return np.argsort(self.values[keys], -1, kind="stable")
            case Scan():
                return self._scan(node)
            case Loop():
                return self._loop(node)
            case Cond(predicate=predicate, branches=branches, yields=yields):
                taken = 0 if self.values[predicate].item() else 1
                return self._inner(branches[taken], 0, {}).compute(yields[taken])
            case CustomVJP(outputs=outputs):
                return [self.values[output] for output in outputs]
            case GetResult(producer=producer, position=position):
                return self.values[producer][position]
            case ScanOutput(producer=loop):
                return self.values[loop][node]
        raise AssertionError(node)

    def _interpreter(self) -> Interpreter:
        return Interpreter(self.values.__getitem__, self.sizes, self.counters)  # type: ignore[arg-type]

    def _scatter(self, node: Scatter) -> Array:
        result = self.values[node.base].copy()
        for box in _boxes(node.domain, self._interpreter()):
            value, mask, *index = _whole(box, [node.value, node.mask, *node.index])
            places = (np.zeros(mask.sum(), int), *(i[mask] for i in index))
            if node.combine is None:
                result[None][places] = value[mask]
            else:
                with np.errstate(all="ignore"):
                    PRIMITIVES[node.combine].impl.at(result[None], places, value[mask])  # type: ignore[attr-defined]
        return result  # type: ignore[no-any-return]

    def _scan(self, node: Scan) -> list[Array]:
        shape, along = self.sizes.shape(node.shape), node.axes[node.axis]
        results = [np.empty(shape, state.dtype) for state in node.states]
        lines = self._interpreter().over(node.axes[: node.axis] + node.axes[node.axis + 1 :])
        states = _whole(lines, node.initial) if shape[node.axis] else []
        for step in range(shape[node.axis]):
            bound = dict(zip(node.states, states, strict=True)) | {along: np.asarray(step)}
            states = _whole(lines.given(bound), node.yields)
            for result, state in zip(results, states, strict=True):
                np.moveaxis(result, node.axis, 0)[step] = state
        return results

    def _loop(self, loop: Loop) -> dict[int | Node, Array]:
        """The final states by position, and each stacked value by its `ScanOutput`."""
        stacks = [x for x in self.readers[loop] if isinstance(x, ScanOutput)]
        results: dict[Any, Array] = {
            x: np.zeros(self.sizes.shape(x.shape), x.dtype) for x in stacks
        }
        self.compute(elements := [x.element for x in stacks])
        states = [self.values[node] for node in loop.initial]
        count = loop.count
        for step in range(
            self.values[count].item() if isinstance(count, Node) else self.sizes[count]
        ):
            body = self._inner(loop.body, step, dict(zip(loop.carried, states, strict=True)))
            states = body.compute(loop.yields)
            for stack, element in zip(stacks, body.compute(elements), strict=True):
                results[stack][step] = element
            if loop.condition and not body.compute([loop.condition])[0].item():
                break
        return results | dict(enumerate(states))

    def _inner(self, scope: Scope, step: int, carried: dict[Node, Array]) -> _Region:
        counters = {**self.counters, scope.counter: np.asarray(step)}
        return replace(self, scope=scope, values=self.values | carried, counters=counters)


def _whole(grid: Interpreter, exprs: Sequence[Expr]) -> list[Array]:
    """Each of `exprs` at every point of `grid`."""
    if 0 in grid.grid:
        return [np.empty(grid.grid, expr.dtype) for expr in exprs]
    return [np.broadcast_to(x, grid.grid).copy() for x in grid.values(exprs)]


def _boxes(domain: Sequence[Expr], outer: Interpreter) -> Iterator[Interpreter]:
    """Rectangular grids that cover a domain, which may be ragged, in row-major order."""
    if not _is_ragged(domain):
        yield outer.over(domain)
        return
    first = domain[0]
    for step in range(int(outer.value(first.extent)) if isinstance(first, Var) else 1):
        yield from _boxes(domain[1:], outer.given({first: np.asarray(step)}))


def _is_ragged(domain: Sequence[Expr]) -> bool:
    return any(not x.extent.free.isdisjoint(domain) for x in domain if isinstance(x, Var))
