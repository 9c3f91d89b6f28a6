"""The reverse-mode driver: walks the graph backwards, and applies each node's VJP rule.

A node is *active* if it varies with the leaves. Each use of it gives a *partial cotangent*, and
their sum is its cotangent. Scatters, scans and nested loops are rewritten as simpler nodes.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from jitnet.compiler.autodiff.accumulate import accumulate
from jitnet.compiler.autodiff.checkpoint import checkpoint_vjp
from jitnet.compiler.autodiff.compute import compute_vjp, ragged_scatter_vjp
from jitnet.compiler.autodiff.loop import cond_vjp, loop_vjp, sum_vjp
from jitnet.compiler.autodiff.scatter_scan import scan_cotangents, scatter_cotangents
from jitnet.compiler.autodiff.types import Cotangents
from jitnet.compiler.cloning import Checkpoint
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import ZERO, Apply
from jitnet.compiler.ir.graph import (
    Compute,
    Cond,
    CustomVJP,
    GetResult,
    Loop,
    Node,
    Scan,
    ScanOutput,
    Scatter,
    Scope,
    SumLoop,
    ancestors,
)
from jitnet.compiler.normalize.builder import GraphBuilder
from jitnet.compiler.normalize.stages import for_gradient
from jitnet.compiler.symbolic import build
from jitnet.errors import GradientError


def gradients(
    cotangents: Iterable[tuple[Node, Node]],
    leaves: Collection[Node],
    scope: Scope | None = None,
    after: int = 0,
) -> dict[Node, Node]:
    """Map (output, cotangent) pairs to each reached leaf's cotangent.

    The walk stops at leaves, and at nodes that are no newer than the serial `after`.
    """
    graph, grouped = GraphBuilder(None, scope), defaultdict(list)
    for node, cotangent in cotangents:
        grouped[node].append(cotangent)
    totals = {node: graph.total(parts) for node, parts in grouped.items()}
    return _differentiate(totals, leaves, graph, after)


def dependents(roots: Collection[Node], leaves: Collection[Node]) -> Collection[Node]:
    """Those of `roots` from which a gradient can flow back to one of `leaves`."""
    if any(ZERO in node.shape for node in (*roots, *leaves)):  # empty tensors show no reads
        return [root for root in roots if is_float(root.dtype)]
    active = _active(ancestors(roots), set(leaves), after=0)
    return [root for root in roots if root in active]


def _active(nodes: Iterable[Node], leaves: Collection[Node], after: int) -> Collection[Node]:
    """The nodes among `nodes` that vary with `leaves`, in the order given."""
    active: dict[Node, None] = {}
    for node in nodes:
        follows = node.serial > after and any(source in active for source in node.sources)
        if is_float(node.dtype) if node in leaves else follows and may_be_active(node):
            active[node] = None
    return active


def may_be_active(node: Node) -> bool:
    """Whether a derivative can pass through `node`."""
    match node:
        case Compute(body=Apply("stop_gradient") | Apply("cast", (Apply("stop_gradient"),))):
            return False
    return is_float(node.dtype) or isinstance(node, Scan | Loop | Cond | CustomVJP)


def results_as_nodes(node: CustomVJP) -> list[Node]:
    """The outputs of `node` as its rule reads them, so that higher derivatives follow the rule."""
    outputs = enumerate(node.outputs)
    return [GetResult(y.shape, y.dtype, node, n, scope=node.scope) for n, y in outputs]


def _differentiate(
    cotangents: Cotangents, leaves: Collection[Node], outer: GraphBuilder, after: int = 0
) -> dict[Node, Node]:
    """Like `gradients`, looking only through nodes that are newer than the serial `after`."""
    leaves = set(leaves)
    nodes = ancestors(cotangents, lambda node: node not in leaves and node.serial > after)
    active = _active(nodes, leaves, after)
    partials = defaultdict(list, {node: [cotangent] for node, cotangent in cotangents.items()})
    results: defaultdict[Node, dict[Node, Node]] = defaultdict(dict)
    found = {}

    def is_interior(node: Node) -> bool:
        """Whether a VJP may bypass `node`, since nothing asks for its own cotangent."""
        return isinstance(node, Compute) and node not in leaves and node.serial > after

    for node in reversed(nodes):
        if node not in results and (node not in partials or node not in active):
            continue
        origin = node.origin and node.origin.backward()
        graph = GraphBuilder(outer.origin or origin, outer.scope)
        if node in leaves:
            found[node] = accumulate(partials[node], graph)
        elif isinstance(node, GetResult | ScanOutput):
            results[node.producer][node] = accumulate(partials[node], graph)
        else:
            try:
                own = partials[node], results[node]
                for source, part in _vjp(node, *own, active, is_interior, graph):
                    partials[source].append(part)
            except GradientError as error:
                if outer.origin or not node.origin:
                    raise
                raise GradientError(f"in {node.origin}: {error}") from None
    return found


def _vjp(
    node: Node,
    own: list[Node],
    results: Cotangents,
    active: Collection[Node],
    is_interior: Callable[[Node], bool],
    graph: GraphBuilder,
) -> Iterable[tuple[Node, Node]]:
    """(source, partial cotangent) pairs for `node`, from its own partials or its results'."""
    inner = functools.partial(_differentiate, after=node.serial)
    match node:
        case _ if ZERO in node.shape:
            return ()
        case Compute():
            if (staged := for_gradient(node, graph, is_interior)) is node:
                return compute_vjp(node, accumulate(own, graph), active, graph)
            rewritten: dict[Node, Node] = {staged: accumulate(own, graph)}
        case Scatter() if not all(build.extent(var).is_size for var in node.domain):
            return ragged_scatter_vjp(node, accumulate(own, graph), active, graph)
        case Scatter():
            rewritten = scatter_cotangents(node, accumulate(own, graph), graph)
        case Scan():
            rewritten = scan_cotangents(node, _by_position(results, graph), graph, inner)
        case SumLoop():
            return sum_vjp(node, _by_position(results, graph), active, graph, inner)
        case Loop():
            return loop_vjp(node, results, active, graph, inner)
        case Cond():
            return cond_vjp(node, _by_position(results, graph), active, graph, inner)
        case Checkpoint():
            return checkpoint_vjp(node, _by_position(results, graph), active, graph, inner)
        case CustomVJP(inputs=inputs, rule=rule):
            given, outputs = _by_position(results, graph), results_as_nodes(node)
            cotangents = [given.get(n) or graph.zeros_like(y) for n, y in enumerate(outputs)]
            pairs = zip(inputs, rule(cotangents, outputs, inputs, graph.scope), strict=True)
            return [(source, part) for source, part in pairs if part is not None]
        case _:
            raise AssertionError(node)
    read = ancestors(rewritten, lambda x: x.serial > node.serial)
    return inner(rewritten, [x for x in read if x in active and x is not node], graph).items()


def _by_position(results: Cotangents, graph: GraphBuilder) -> dict[int, Node]:
    """The cotangent of each result of a node. Several `GetResult`s may read the same one."""
    partials: defaultdict[int, list[Node]] = defaultdict(list)
    for result, cotangent in results.items():
        assert isinstance(result, GetResult)
        partials[result.position].append(cotangent)
    return {position: graph.total(parts) for position, parts in partials.items()}
