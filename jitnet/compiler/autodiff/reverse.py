"""The backward pass over a traced graph."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from jitnet.compiler.autodiff import outline, scatter_scan
from jitnet.compiler.autodiff.builder import GraphBuilder
from jitnet.compiler.autodiff.compute import element_gradients
from jitnet.compiler.autodiff.loop import cond_gradients, loop_gradients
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
    ancestors,
)
from jitnet.errors import GradientError


def gradients(
    seeds: Iterable[tuple[Node, Node]], leaves: Collection[Node], scope: Scope | None = None
) -> dict[Node, Node]:
    """The gradient of each leaf that the seeded nodes depend on. Nothing flows through a leaf."""
    make, grouped = GraphBuilder(None, scope), defaultdict(list)
    for node, seed in seeds:
        grouped[node].append(seed)
    totals = {node: make.total(parts) for node, parts in grouped.items()}
    return _differentiate(totals, leaves, make)


def dependents(roots: Collection[Node], leaves: Collection[Node]) -> Collection[Node]:
    """Those of `roots` from which a gradient can flow back to one of `leaves`."""
    if any(ZERO in node.shape for node in (*roots, *leaves)):  # empty tensors show no reads
        return [root for root in roots if is_float(root.dtype)]
    active = _active(ancestors(roots), set(leaves), after=0)
    return [root for root in roots if root in active]


def _active(nodes: Iterable[Node], leaves: Collection[Node], after: int) -> Collection[Node]:
    """Those of `nodes` that vary with `leaves`, in the order given."""
    active: dict[Node, None] = {}
    for node in nodes:
        carries = is_float(node.dtype) or isinstance(node, Scan | Loop | Cond | CustomVJP)
        follows = node.serial > after and any(source in active for source in node.sources)
        if carries and (node in leaves or (follows and not _stops(node))):
            active[node] = None
    return active


def _stops(node: Node) -> bool:
    match node:
        case Compute(body=Apply("stop_gradient") | Apply("cast", (Apply("stop_gradient"),))):
            return True
    return False


def _differentiate(
    seeds: Mapping[Node, Node], leaves: Collection[Node], outer: GraphBuilder, after: int = 0
) -> dict[Node, Node]:
    """Like `gradients`, looking only through nodes that are newer than the serial `after`."""
    leaves = set(leaves)
    nodes = ancestors(seeds, lambda node: node not in leaves and node.serial > after)
    active = _active(nodes, leaves, after)
    shares: defaultdict[Node, list[Node]] = defaultdict(list, {n: [g] for n, g in seeds.items()})
    results: defaultdict[Node, dict[Node, Node]] = defaultdict(dict)
    found = {}
    for node in reversed(nodes):
        if node not in results and (node not in shares or node not in active):
            continue
        origin = node.origin and node.origin.backward()
        make = GraphBuilder(outer.origin or origin, outer.scope)
        if node in leaves:
            found[node] = make.total(shares[node])
        elif isinstance(node, GetResult | ScanOutput):
            results[node.producer][node] = make.total(shares[node])
        else:
            try:
                for source, share in _shares(node, shares[node], results[node], active, make):
                    shares[source].append(share)
            except GradientError as error:
                if outer.origin or not node.origin:
                    raise
                raise GradientError(f"in {node.origin}: {error}") from None
    return found


def _shares(
    node: Node,
    own: list[Node],
    results: dict[Node, Node],
    active: Collection[Node],
    make: GraphBuilder,
) -> Iterable[tuple[Node, Node]]:
    """What `node` passes on to its sources, from its own gradient or those of its results."""
    inner = functools.partial(_differentiate, after=node.serial)
    match node:
        case _ if ZERO in node.shape:
            return ()
        case Compute() if outline.is_elementary(node):
            return element_gradients(node, make.total(own), active, make)
        case Compute():
            twins: dict[Node, Node] = {outline.expanded(node, make): make.total(own)}
        case Scatter():
            twins = scatter_scan.scatter_seeds(node, make.total(own), make)
        case Scan():
            twins = scatter_scan.scan_seeds(node, _by_position(results, make), make, inner)
        case Loop():
            return loop_gradients(node, results, active, make, inner)
        case Cond():
            return cond_gradients(node, _by_position(results, make), active, make, inner)
        case CustomVJP(inputs=inputs, outputs=outputs, rule=rule):
            given = _by_position(results, make)
            seeds = [given.get(n) or make.zeros_like(output) for n, output in enumerate(outputs)]
            pairs = zip(inputs, rule(seeds, outputs, inputs, make.scope), strict=True)
            return [(source, share) for source, share in pairs if share is not None]
        case _:
            raise AssertionError(node)
    return inner(twins, [source for source in node.sources if source in active], make).items()


def _by_position(results: Mapping[Node, Node], make: GraphBuilder) -> dict[int, Node]:
    """The gradient of each result of a node. Several parts may stand for one result."""
    shares: defaultdict[int, list[Node]] = defaultdict(list)
    for part, gradient in results.items():
        assert isinstance(part, GetResult)
        shares[part.position].append(gradient)
    return {position: make.total(parts) for position, parts in shares.items()}
