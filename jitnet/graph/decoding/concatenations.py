"""Turns the concatenation of past and present into a write to a buffer, and a view of that.

    present = concat(past, new)    ->    buffer[start:] = new; present = buffer[: start + count]

Exporters also scale the keys ahead of their GEMM, which would copy them for each token. That scale
moves to the GEMM's result.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from jitnet.compiler.analysis.attention import strip_casts
from jitnet.compiler.cloning import Cloner
from jitnet.compiler.ir.expr import TRUE, Apply, Expr, Load, Reduce, Source
from jitnet.compiler.ir.graph import Compute, Node
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite


class CacheReaders(Cloner):
    """Clones what follows `pasts`, with `view(node, clone)` in place of each of `presents`."""

    def __init__(
        self,
        roots: Sequence[Node],
        pasts: Sequence[Node],
        presents: Collection[Node],
        view: Callable[[Node, Node], Node],
    ) -> None:
        self._presents, self._view = presents, view
        self._views: set[Source] = set()
        self._scaled: dict[Source, tuple[Node, Expr]] = {}
        """For each node that is a view of a buffer times a scalar: that view, and the scalar."""
        super().__init__(roots, {node: node for node in pasts}, None)

    def _changed(self, seeds: Iterable[Node]) -> set[Node]:
        return super()._changed([*seeds, *self._presents])

    def visit(self, node: Node) -> Node:
        clone = super().visit(node)
        if node in self._presents:
            self._views.add(view := self._view(node, clone))
            return view
        if not isinstance(clone, Compute):
            return clone
        if not self._scaled.keys().isdisjoint(clone.sources):
            [body] = rewrite([clone.body], self._scale_last, enter=lambda expr: expr.reads)
            clone = replace(clone, body=body)
        self._note(clone)
        return clone

    def _note(self, node: Compute) -> None:
        match strip_casts(node.body):
            case Load(source) if source in self._views:
                self._views.add(node)
            case Load(source, at, mask) if source in self._scaled and source.dtype == node.dtype:
                view, scale = self._scaled[source]
                self._scaled[node] = replace(node, body=build.load(view, at, mask)), scale
            case Apply("mul", factors):
                for load, scale in (factors, factors[::-1]):
                    is_view = isinstance(x := strip_casts(load), Load) and x.source in self._views
                    if is_view and x.dtype == node.dtype and not scale.free:
                        self._scaled[node] = replace(node, body=x), scale

    def _scale_last(self, old: Expr, args: list[Expr]) -> Expr:
        match new := rebuild(old, args):
            case Reduce("add", over, Apply("mul", factors)):
                for load in map(strip_casts, factors):
                    if isinstance(load, Load) and load.source in self._scaled and load.mask is TRUE:
                        view, scale = self._scaled[load.source]
                        terms = rewrite(factors, done={load: build.load(view, load.index)})
                        total = build.reduce("add", over, build.apply("mul", *terms))
                        if factors[0] is not factors[1]:
                            return build.apply("mul", total, build.cast(scale, total.dtype))
        return new
