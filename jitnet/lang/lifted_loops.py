"""Runs a `jl.fold` or `jl.while_loop` with a large state as a `jl.loop` over lifted tensors.

All elements then take each step together, and those that have stopped keep their state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jitnet.compiler.ir.dtypes import is_half
from jitnet.compiler.ir.expr import Expr, Var, While, variables, walk
from jitnet.compiler.ir.graph import Compute, Loop, ancestors
from jitnet.compiler.normalize.builder import freshen, masked
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.intervals import LARGEST_SIZE
from jitnet.lang import local_arrays, reductions
from jitnet.lang.control import loop
from jitnet.lang.functions import cast, where
from jitnet.lang.promotion import Type, promote
from jitnet.lang.scalars import INDEX, Scalar
from jitnet.lang.tracing import current
from jitnet.lang.values import Value, as_value, elementwise, node_of

Leaves: TypeAlias = list[Any]
"""The scalars and local arrays of a state."""
Step: TypeAlias = Callable[[Scalar, Leaves], Leaves]
Limit: TypeAlias = Expr | Callable[[Leaves], Scalar]
"""A count of steps, or the condition for another step."""


class _Retrace(Exception):
    """A step has shown that the state needs more axes, or wider types."""


class _Declined(Exception):
    """The loop would have no gradient if it were lifted."""


def lifted_loop(first: Leaves, step: Step, limit: Limit, is_optional: bool) -> Leaves | None:
    """The final state; None if the loop cannot be lifted, or `is_optional` and had better not."""
    lifter = _Lifter(first, step, limit, is_optional)
    while (axes := local_arrays.outer_axes(lifter.outer)) is not None:
        try:
            return lifter.run(axes)
        except _Retrace:
            continue
        except _Declined:
            break
    return None


def greatest(count: Expr) -> Expr:
    """The maximum of `count` over the indices of the `process` around it."""
    trace = current()
    count = masked(trace.predicate, count)
    over, [count] = freshen([x for x in variables(count) if x not in trace.counters()], count)
    return build.reduce("maximum", over, count)


def _type_of(leaf: Any) -> Type:
    return leaf._type if isinstance(leaf, Scalar) else Type(leaf.dtype)


class _Lifter:
    def __init__(self, first: Leaves, step: Step, limit: Limit, is_optional: bool) -> None:
        self._first, self._step, self._limit, self._is_optional = first, step, limit, is_optional
        self._types = list(map(_type_of, first))
        self.outer = limit.free if isinstance(limit, Expr) else frozenset()
        """The indices around the loop that its state is known to depend on."""

    def run(self, axes: Sequence[Var]) -> Leaves:
        self._axes = axes
        first = self._stored(self._first)
        if isinstance(self._limit, Expr):
            count = Scalar(self._limit if self._limit.is_size else greatest(self._limit), INDEX)
            return self._viewed(loop(count, first, self._body))
        most = where(reductions.any(first[-1]), LARGEST_SIZE, 0)
        return self._viewed(loop(most, first, self._body, proceed=lambda x: reductions.any(x[-1])))

    def _lifted(self, arrays: Sequence[Value]) -> list[Value]:
        if not (needed := self.outer.union(*(x._outer for x in arrays))) <= self.outer.union(
            self._axes
        ):
            self.outer = needed
            raise _Retrace
        return [local_arrays.lifted(x, self._axes) for x in arrays]

    def _stored(self, leaves: Leaves, runs: Scalar | bool = True) -> list[Value]:
        """The tensors of a state. With a condition, the last says which elements go on."""
        if (
            wider := [*map(promote, zip(self._types, map(_type_of, leaves), strict=True))]
        ) != self._types:
            self._types = wider
            raise _Retrace
        pairs = zip(leaves, self._types, strict=True)
        tensors = self._lifted([as_value(cast(x, type.arithmetic)) for x, type in pairs])
        if isinstance(self._limit, Expr):
            return tensors
        goes_on = where(runs, self._limit(self._viewed(tensors)), False)
        return [*tensors, *self._lifted([as_value(goes_on)])]

    def _viewed(self, tensors: Sequence[Value]) -> Leaves:
        def leaf(tensor: Value, like: Any, type: Type) -> Any:
            x = local_arrays.viewed(tensor, self._axes)
            if not isinstance(like, Value):
                return Scalar(x[()]._expr, type)
            return elementwise(lambda a: Scalar(a._expr, type), x) if is_half(type.dtype) else x

        return list(map(leaf, tensors, self._first, self._types))

    def _body(self, k: Scalar, tensors: list[Value]) -> list[Value]:
        trace, old = current(), self._viewed(tensors)
        if isinstance(self._limit, Expr):
            runs = k < Scalar(self._limit, INDEX)
        else:
            runs = local_arrays.viewed(tensors[-1], self._axes)[()]
        outer, trace.predicate = trace.predicate, build.all_of([trace.predicate, runs._expr])
        try:
            new = self._step(k, old)
        finally:
            trace.predicate = outer
        results = self._stored([where(runs, *x) for x in zip(new, old, strict=True)], runs)
        if self._is_optional and trace.leaves and _has_while_loop(results):
            raise _Declined  # the steps of one are counted only outside `jl.loop`
        return results


def _has_while_loop(results: Sequence[Value]) -> bool:
    scope = current().scope
    return any(
        isinstance(node, Loop) or any(isinstance(x, While) for x in walk([node.body]))
        for node in ancestors(map(node_of, results), lambda node: node.scope is scope)
        if node.scope is scope
        if isinstance(node, Compute)
        or (isinstance(node, Loop) and not isinstance(node.count, Expr))
    )
