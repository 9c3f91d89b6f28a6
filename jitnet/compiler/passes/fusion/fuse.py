"""The second pass: which values are stored, and which are computed where they are read.

From the outputs backwards, a value is computed inside the kernels that read it, unless that
would repeat real work. So a reduction fuses when each of its elements is needed once, or once a
row; a contraction when all that follows it is elementwise; and nothing but a view fuses into a
contraction's operands. A value that must be stored is stored by its first reader if that one
passes over it exactly once, and otherwise by a kernel of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.attention import as_attention, inline_weights
from jitnet.compiler.ir.dtypes import BOOL, INT64
from jitnet.compiler.ir.expr import ONE, ZERO, Apply, Expr, Load, Var, loads
from jitnet.compiler.ir.graph import (
    Compute,
    Cond,
    GetResult,
    Loop,
    Node,
    Scan,
    ScanOutput,
    Scatter,
    Scope,
    Sort,
    Temporary,
    ancestors,
    source_of,
)
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Step, Store
from jitnet.compiler.passes.attention.backward import links, with_added
from jitnet.compiler.passes.canonicalize import copy
from jitnet.compiler.passes.fusion import cost, lower
from jitnet.compiler.passes.fusion.group import Draft
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import rewrite
from jitnet.compiler.target import CostModel


def fuse(outputs: Sequence[Node], cost_model: CostModel) -> tuple[Step, ...]:
    """The steps that compute `outputs`."""
    fusion = _Fusion(ancestors(outputs), outputs, cost_model)
    for node in reversed(fusion.nodes):
        fusion.place(node)
    return fusion.steps(None)


def _groupings(nodes: Iterable[Node]) -> dict[Node, dict[int, Expr]]:
    """For each node, the axes that run through its producers' elements in groups, and how large.

    A kernel that starts with such an axis split in two sees one row in each group, as when a
    norm's result is reshaped.
    """
    found: dict[Node, dict[int, Expr]] = {}
    for node in (node for node in nodes if isinstance(node, Compute)):
        groups = found[node] = {}
        for load in (load for load in loads(node.body) if load.source in found):
            for position, i in enumerate(load.index):
                match i:
                    case Apply("index_div", (Var() as axis, size)) if axis in node.axes:
                        groups[node.axes.index(axis)] = size
                    case Var() if i in node.axes and position in found[source_of(load)]:
                        groups[node.axes.index(i)] = found[source_of(load)][position]
    return found


class _Fusion:
    def __init__(
        self, nodes: Sequence[Node], outputs: Sequence[Node], cost_model: CostModel
    ) -> None:
        self._required = dict.fromkeys(outputs, "it is a result")
        self._consumers: dict[Node, list[Node | None]] = {node: [] for node in nodes}
        for node in nodes:
            self._consumers[node] += [None] * (node in self._required)
            for source in node.sources:
                self._consumers[source].append(node)
        self._links = (
            links(nodes, self._consumers, cost_model) if cost_model.has_flash_backward else {}
        )
        self._alone = {link.result for link in self._links.values() if link.result}
        self._required |= dict.fromkeys(self._alone - {*outputs}, "a gradient needs its statistics")
        self.nodes = with_added(nodes, self._links)
        self._groupings, self._cost_model = _groupings(self.nodes), cost_model
        self._readers: defaultdict[Node, dict[Draft, list[Load]]] = defaultdict(dict)
        self._parts: defaultdict[Node, dict[int, Node]] = defaultdict(dict)
        self._backwards: defaultdict[Scope | None, list[Draft | Loop]] = defaultdict(list)

    def steps(self, scope: Scope | None) -> tuple[Step, ...]:
        return tuple(
            HostLoop(step, self.steps(step.body)) if isinstance(step, Loop) else step.launch()
            for step in reversed(self._backwards[scope])
        )

    def place(self, node: Node) -> None:
        readers = self._readers.pop(node, {})
        match node:
            case Compute() if readers or node in self._required:
                self._compute(node, readers)
                if link := self._links.get(node):
                    draft, [load] = self._readers[link.weights].popitem()  # the newest reader
                    self._note(draft, draft.attend(node, load, *link.at(load)))
            case Scatter():
                self._start(lower.scattering(node), node, node.scope, "it is a scatter")
            case Sort():
                self._start([lower.sorting(node)], node, node.scope, "it is a sort")
            case ScanOutput(producer=Loop(body=body), element=element):
                kernels = lower.writing(node, copy(element), (body.counter,))
                self._start(kernels, node, body, "a loop stacks it")
            case GetResult(producer=Cond(branches=branches, yields=yields), position=position):
                for branch, results in zip(branches, yields, strict=True):
                    kernels = lower.writing(node, copy(results[position]))
                    self._start(kernels, node, branch, "it is the result of a branch")
            case Cond():
                self._lower_cond(node)
            case GetResult(producer=whole, position=position):
                self._parts[whole][position] = node
            case Scan(states=states):
                used = self._parts[node]
                parts = [
                    used.get(i) or GetResult(node.shape, state.dtype, node, i, scope=node.scope)
                    for i, state in enumerate(states)
                ]
                self._start([lower.scanning(node, parts)], node, node.scope, "it is a scan")
            case Loop():
                self._loop(node)

    def _compute(self, node: Compute, readers: cost.Readers) -> None:
        reason = self._required.get(node) or cost.reason_to_store(node, readers)
        if reason is None:
            for draft, reads in readers.items():
                for load in reads:
                    self._note(draft, draft.absorb(node, load))
        elif node not in self._required and self._attends(node, readers):
            pass
        elif node not in self._alone and (host := cost.host_for(node, readers)):
            [load] = readers[host]
            self._note(host, host.absorb(node, load))
            host.also_store(load)
        else:
            kernels = [self._grouped(kernel, node) for kernel in lower.writing(node, node)]
            self._start(kernels, node, node.scope, reason)

    def _attends(self, node: Compute, readers: cost.Readers) -> bool:
        """Computes `node` inside the contraction that reads it, if together they are attention."""
        [(draft, [load, *again]), *others] = readers.items()
        if again or others or not draft.product or draft.scope is not node.scope:
            return False
        if (weight := inline_weights(load, self._consumers)) is None:
            return False
        [total] = rewrite([draft.product], done={load: weight})
        whole, precision = (
            as_attention(total, draft.kernel.axes),
            node.origin.precision if node.origin else None,
        )
        if whole is None or not self._cost_model.supports_flash_attention(whole, precision):
            return False
        self._note(draft, draft.attend(node, load, weight))
        return True

    def _grouped(self, kernel: Kernel, node: Compute) -> Kernel:
        splits: dict[Expr, Expr] = {}
        for position, size in self._groupings[node].items():
            count, uneven = polynomials.divide(node.shape[position], size)
            if uneven is ZERO and count is not ONE and node.axes[position] in kernel.axes:
                coarse, fine = index.variable(count), index.variable(size)
                splits[node.axes[position]] = add(mul(coarse, size), fine)
        return loops.reindexed(kernel, splits) if splits else kernel

    def _loop(self, loop: Loop) -> None:
        reason = "a loop carries it"
        self._backwards[loop.scope].append(loop)
        for state, first in zip(loop.carried, loop.initial, strict=True):
            self._start(lower.writing(state, copy(first)), loop, loop.scope, reason)
        for needed in (*loop.yields, loop.count, loop.condition):
            if isinstance(needed, Node):
                self._required[needed] = reason
        if isinstance(loop.count, Node):
            self._alone.add(loop.count)  # the loop needs it before any kernel that reads it

    def _lower_cond(self, cond: Cond) -> None:
        """Makes each branch a loop of zero iterations or one. Both write the same results."""
        taken, stores = build.load(cond.predicate, ()), []
        for branch, runs in zip(cond.branches, (taken, build.apply("not", taken)), strict=True):
            count = Temporary((), INT64)
            stores.append(Store(count, (), build.cast(runs, INT64)))
            loop = Loop((), BOOL, branch, count, (), (), (), None, scope=cond.scope)
            self._backwards[cond.scope].append(loop)
        self._start([Kernel((), tuple(stores))], cond, cond.scope, "it chooses a branch")

    def _start(self, kernels: list[Kernel], node: Node, scope: Scope | None, reason: str) -> None:
        for kernel in reversed(kernels):
            target = kernel.stores[0].target
            assert isinstance(target, Node)
            if ZERO not in target.shape and all(axis.extent is not ZERO for axis in kernel.axes):
                draft = Draft(kernel, scope, reason, [node.origin], self._cost_model)
                self._backwards[scope].append(draft)
                self._note(draft, draft.survey(kernel.roots, frozenset()))

    def _note(self, draft: Draft, reads: Iterable[Load]) -> None:
        for load in reads:
            self._readers[source_of(load)].setdefault(draft, []).append(load)
