"""Gradient checkpointing: a region whose VJP computes it again, and so keeps only its inputs.

The clone and its VJP are the body of a loop of one iteration. No pass merges work across a loop's
boundary or moves work ahead of one, so the clone neither becomes the original again nor runs early.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NoReturn

from jitnet.compiler.autodiff.types import Differentiate
from jitnet.compiler.cloning import Checkpoint, cloned
from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import ONE, ZERO
from jitnet.compiler.ir.graph import Constant, GetResult, Loop, Node, ScanOutput, Scope, ancestors
from jitnet.compiler.normalize.builder import GraphBuilder
from jitnet.compiler.symbolic import build


def checkpointed(
    outputs: Sequence[Node], after: int, leaves: Collection[Node], graph: GraphBuilder
) -> list[Node]:
    """`outputs` as a region of the nodes that are newer than the serial `after`, bar `leaves`."""

    def is_inside(node: Node) -> bool:
        return node.serial > after and node not in leaves

    reached = (x for x in ancestors(outputs, is_inside) if not isinstance(x, Constant))
    inputs = [x for x in reached if x.scope is None and not (is_inside(x) and x.sources)]
    return results_of(inputs, outputs, graph)


def results_of(inputs: Sequence[Node], outputs: Sequence[Node], graph: GraphBuilder) -> list[Node]:
    """The results of a new `Checkpoint`."""
    parts = tuple(inputs), tuple(outputs), _no_rule
    node = Checkpoint((), BOOL, *parts, origin=graph.origin, scope=graph.scope)
    return [GetResult(y.shape, y.dtype, node, n, scope=node.scope) for n, y in enumerate(outputs)]


def _no_rule(*_: object) -> NoReturn:
    raise AssertionError("the VJP of a checkpoint is `checkpoint_vjp`")


def checkpoint_vjp(
    node: Checkpoint,
    cotangents: Mapping[int, Node],
    active: Collection[Node],
    outer: GraphBuilder,
    differentiate: Differentiate,
) -> Iterator[tuple[Node, Node]]:
    """Yield (input, partial cotangent) for each active input of `node`."""
    body = Scope(ZERO, True, outer.scope)
    graph = GraphBuilder(outer.origin, body)
    clones = cloned([node.outputs[n] for n in cotangents], {x: x for x in node.inputs}, body)
    partials: defaultdict[Node, list[Node]] = defaultdict(list)
    for clone, cotangent in zip(clones, cotangents.values(), strict=True):
        partials[clone].append(cotangent)
    given = {clone: graph.total(parts) for clone, parts in partials.items()}
    found = differentiate(given, [x for x in node.inputs if x in active], graph)
    loop = Loop((), BOOL, body, ONE, (), (), (), None, origin=outer.origin, scope=outer.scope)
    for source, part in found.items():
        yield source, _after(loop, part, outer)


def _after(loop: Loop, node: Node, outer: GraphBuilder) -> Node:
    """The value that `node` had in the one iteration of `loop`."""
    stack = ScanOutput(
        (ONE, *node.shape), node.dtype, loop, node, origin=node.origin, scope=loop.scope
    )
    return outer.like(node, lambda i: build.load(stack, (ZERO, *i)))
