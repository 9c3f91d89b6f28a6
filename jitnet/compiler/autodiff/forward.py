"""The forward-mode driver: gives each node that varies a second node, which holds its tangent.

A loop or a scan carries its tangents beside its states, so nothing is stacked. Each primal is
cloned right before its tangent, so that neither is kept for long. Where only a VJP says what the
derivative is, as for a custom gradient, the JVP is that VJP's transpose.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from jitnet.compiler.analysis.loops import loops_in
from jitnet.compiler.autodiff.checkpoint import results_of
from jitnet.compiler.autodiff.reverse import gradients, may_be_active, results_as_nodes
from jitnet.compiler.autodiff.tangents import Tangents
from jitnet.compiler.cloning import Checkpoint, Cloner, bodies
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import ZERO, serials
from jitnet.compiler.ir.graph import (
    Compute,
    Cond,
    CustomVJP,
    GetResult,
    Loop,
    LoopCarried,
    Node,
    Scan,
    ScanOutput,
    Scatter,
    Scope,
    SumLoop,
)
from jitnet.compiler.normalize.builder import GraphBuilder
from jitnet.compiler.normalize.shifts import without_shift_gradients
from jitnet.compiler.symbolic import build

_Pull = Callable[[list[Node]], Iterable[tuple[Node, Node | None]]]


def tangents(
    roots: Sequence[Node], given: Mapping[Node, Node], scope: Scope | None
) -> tuple[list[Node], list[Node]]:
    """`roots` and their tangents, from the tangents of the leaves that are `given`."""
    forward = _Forward(roots, given, scope)
    forward.run()
    primals, graph = list(map(forward.new, roots)), GraphBuilder(None, scope)
    return primals, [forward.or_zeros(primal, graph) for primal in primals]


class _Forward(Cloner):
    def __init__(self, roots: Sequence[Node], given: Mapping[Node, Node], scope: Scope | None):
        super().__init__(roots, {leaf: leaf for leaf in given}, scope)
        self._active = self.varying(given, may_be_active)
        self._tangents = dict(given)
        """By clone. A tangent that is sure to be zero is left out."""
        self._results: dict[Node, dict[int, Node]] = {}
        """For the clone of a multi-result node: the tangents of its results, by position."""

    def or_zeros(self, node: Node, graph: GraphBuilder) -> Node:
        """The tangent of the clone `node`, even if it is zero."""
        return self._tangents.get(node) or graph.zeros_like(node)

    def visit(self, node: Node) -> Node:
        new, graph = super().visit(node), self.graph(node)
        match new:
            case Loop():
                return self._loop(new, graph)
            case Cond():
                return self._cond(new, graph)
            case _ if node not in self._active or ZERO in node.shape:
                pass
            case Checkpoint():
                return self._checkpoint(new, graph)
            case CustomVJP():
                self._results[new] = self._custom(new, graph)
            case Scan():
                joint = Tangents(self._tangents).recurrence(new.states, new.initial, new.yields)
                scan = graph.scan(new.axes, new.axis, joint.states, joint.initial, joint.yields)
                self._results[new] = {n: graph.state(scan, k) for n, k in joint.slots.items()}
            case _ if tangent := self._tangent(new, graph):
                self._tangents[new] = tangent
        return new

    def _tangent(self, node: Node, graph: GraphBuilder) -> Node | None:
        match node:
            case Compute(axes=axes, body=body):
                body = without_shift_gradients(body) if loops_in(body) else body
                value = Tangents(self._tangents, {body: build.load(node, axes)}).of(body)
                return graph.over(axes, value, node.dtype) if value else None
            case Scatter(combine="add" | None):
                value = build.cast(Tangents(self._tangents).or_zero(node.value), node.dtype)
                return replace(node, base=self.or_zeros(node.base, graph), value=value)
            case Scatter():
                return self._scatter(node, graph)
            case LoopCarried():
                return replace(node)
            case GetResult(producer=producer, position=position):
                return self._results.get(producer, {}).get(position)
            case ScanOutput(element=element) if element in self._tangents:
                return replace(node, element=self._tangents[element])
        return None

    def _transposed(
        self, outputs: Sequence[Node], pull: _Pull, graph: GraphBuilder
    ) -> dict[int, Node]:
        """The tangents of `outputs`, given the linear map from their cotangents to the inputs'."""
        after = next(serials)
        seeds: list[Node] = [graph.zeros_like(y) for y in outputs]
        pairs = [(x, self._tangents[at]) for at, x in pull(seeds) if x and at in self._tangents]
        found = gradients(pairs, seeds, graph.scope, after)
        return {n: found[seed] for n, seed in enumerate(seeds) if seed in found}

    def _scatter(self, node: Scatter, graph: GraphBuilder) -> Node | None:
        """The tangent of a scatter that multiplies, or takes a maximum or a minimum."""

        def pull(seeds: list[Node]) -> Iterable[tuple[Node, Node]]:
            leaves = [x for x in node.sources if x in self._tangents]
            return gradients([(node, seeds[0])], leaves, graph.scope, node.serial - 1).items()

        return self._transposed([node], pull, graph).get(0)

    def _custom(self, node: CustomVJP, graph: GraphBuilder) -> dict[int, Node]:
        def pull(seeds: list[Node]) -> Iterable[tuple[Node, Node | None]]:
            parts = node.rule(seeds, outputs, node.inputs, graph.scope)
            return zip(node.inputs, parts, strict=True)

        outputs = results_as_nodes(node)
        return self._transposed(outputs, pull, graph)

    def _checkpoint(self, node: Checkpoint, graph: GraphBuilder) -> Node:
        """One region for the primals and the tangents, which a VJP then computes again together."""
        varying = [n for n, y in enumerate(node.outputs) if y in self._tangents]
        inputs = [*node.inputs, *(self._tangents[x] for x in node.inputs if x in self._tangents)]
        outputs = [*node.outputs, *(self._tangents[node.outputs[n]] for n in varying)]
        results = results_of(inputs, outputs, graph)
        [joint] = results[0].sources
        self._results[joint] = dict(zip(varying, results[len(node.outputs) :], strict=True))
        return joint

    def _loop(self, loop: Loop, graph: GraphBuilder) -> Node:
        inner = GraphBuilder(loop.origin, loop.body)
        varying = [n for n, state in enumerate(loop.carried) if state in self._tangents]

        def extended(nodes: Sequence[Node], graph: GraphBuilder) -> tuple[Node, ...]:
            return *nodes, *(self.or_zeros(nodes[n], graph) for n in varying)

        if isinstance(loop, SumLoop):
            varying = [n for n in varying if loop.terms[n] in self._tangents]
            loop = replace(loop, terms=extended(loop.terms, inner))
        joint = replace(
            loop,
            carried=extended(loop.carried, inner),
            initial=extended(loop.initial, graph),
            yields=extended(loop.yields, inner),
        )
        return self._with_results(joint, loop.carried, varying)

    def _cond(self, cond: Cond, graph: GraphBuilder) -> Node:
        pairs = enumerate(zip(*cond.yields, strict=True))
        varying = [
            n for n, pair in pairs if is_float(pair[0].dtype) and self._tangents.keys() & pair
        ]
        yields = tuple(
            (*own, *(self.or_zeros(own[n], GraphBuilder(graph.origin, branch)) for n in varying))
            for branch, own in zip(bodies(cond), cond.yields, strict=True)
        )
        return self._with_results(replace(cond, yields=yields), cond.yields[0], varying)

    def _with_results(self, joint: Node, primals: Sequence[Node], varying: list[int]) -> Node:
        """Notes that the results of `joint` are `primals`, then the tangents of the `varying`."""
        self._results[joint] = {
            n: GetResult(primals[n].shape, primals[n].dtype, joint, slot, scope=joint.scope)
            for slot, n in enumerate(varying, len(primals))
        }
        return joint
