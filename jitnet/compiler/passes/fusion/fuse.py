"""Fusion: decides which values are materialized, and which are inlined into their consumers.

    t[i, j] = exp(x[i, j]); y[i] = add(t[i, j] for j)    ->    y[i] = add(exp(x[i, j]) for j)

Nodes are pure, so inlining is always safe. From the outputs backwards, a value is inlined unless
that would repeat real work. So a reduction fuses if each element is needed once, or once per row; a
GEMM takes a pointwise epilogue; and only views fuse into a GEMM's operands, unless it packs them
just once, or runs on the integers that they dequantize. A materialized value is stored by its first
consumer if that visits each element once, and otherwise by its own kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from jitnet.compiler.analysis import loops
from jitnet.compiler.analysis.attention import (
    Consumers,
    as_attention,
    has_softmax,
    inline_nodes,
    path_from_gemm,
)
from jitnet.compiler.ir.dtypes import BOOL, INT64
from jitnet.compiler.ir.expr import ONE, TRUE, ZERO, Apply, Expr, Load, Var, loads, variables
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
    source_of,
)
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Step, Steps, Store
from jitnet.compiler.passes.attention.backward import FlashGemm, with_new_nodes
from jitnet.compiler.passes.attention.statistics import statistic_store
from jitnet.compiler.passes.canonicalize import copy
from jitnet.compiler.passes.fusion import cost
from jitnet.compiler.passes.fusion.concatenations import chained
from jitnet.compiler.passes.fusion.group import Group, precision_of
from jitnet.compiler.passes.fusion.lower import lower_compute, lower_scan, lower_scatter, lower_sort
from jitnet.compiler.symbolic import build, index, polynomials
from jitnet.compiler.symbolic.polynomials import add, mul
from jitnet.compiler.symbolic.rewriting import rewrite
from jitnet.compiler.target import CostModel

_Rules = Sequence[Callable[["Fuser", Compute, cost.Readers, str | None], bool]]

_SHARED = "something else reads its scores or weights"
_FALLBACK = "it runs only if an operand is not finite, or a range overruns its axis"


def fuse(
    consumers: Consumers,
    flash_gemms: Mapping[Node, FlashGemm],
    cost_model: CostModel,
    rules: _Rules,
) -> Steps:
    """The launches that compute a graph. The nodes in `flash_gemms` recompute their weights."""
    fuser = Fuser(consumers, flash_gemms, cost_model, rules)
    for node in reversed(fuser.nodes):
        fuser.place(node)
    return fuser.steps(None)


def _groupings(nodes: Iterable[Node]) -> dict[Node, dict[int, Expr]]:
    """For each node, the axes that index a producer by `axis // size`, each with its size.

    Splitting such an axis in two gives one row per group, so a group norm fuses with its reshape.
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


class Fuser:
    """The state of fusion. A rule gets a node, its readers, and why it cannot be inlined, if so."""

    def __init__(
        self,
        consumers: Consumers,
        flash_gemms: Mapping[Node, FlashGemm],
        cost_model: CostModel,
        rules: _Rules,
    ) -> None:
        self._consumers, self._flash_gemms, self._rules = consumers, flash_gemms, rules
        self._required = {x: "it is an output" for x in consumers if None in consumers[x]}
        self._own_kernel = {flash.result for flash in self._flash_gemms.values() if flash.result}
        self._required |= dict.fromkeys(self._own_kernel - {*self._required}, "a gradient reads it")
        for node in cost.sharing_folds(consumers):
            self._required.setdefault(node, "it shares a loop with another result")
            self._own_kernel.add(node)
        for node in chained(consumers):
            self._required.setdefault(node, "it is in a chain of concatenations, in one buffer")
        self.nodes = with_new_nodes(list(consumers), self._flash_gemms)
        self._groupings, self._cost_model = _groupings(self.nodes), cost_model
        self._readers: defaultdict[Node, dict[Group, list[Load]]] = defaultdict(dict)
        self._fallbacks = {
            x.branches[0] for x in self.nodes if isinstance(x, Cond) and x.is_fallback
        }
        self._near_misses: dict[Node, str] = {}
        self._statistics: set[Node] = set()
        """The nodes that attention's kernels store on the side."""
        self._parts: defaultdict[Node, dict[int, Node]] = defaultdict(dict)
        self._backwards: defaultdict[Scope | None, list[Group | Loop]] = defaultdict(list)

    def steps(self, scope: Scope | None) -> tuple[Step, ...]:
        return tuple(
            HostLoop(step, self.steps(step.body)) if isinstance(step, Loop) else step.finish()
            for step in reversed(self._backwards[scope])
        )

    def place(self, node: Node) -> None:
        readers = self._readers.pop(node, {})
        for group in [x for x in readers if cost.runs_on_integers(node, x, readers[x])]:
            assert isinstance(node, Compute)
            self._note(group, group.inline(node, *readers.pop(group)))
        match node:
            case Compute() if node in self._statistics:
                pass
            case Compute() if (flash := self._flash_gemms.get(node)) and flash.weights is node:
                self.inline(replace(node, body=flash.formula), readers, None)
            case Compute() if readers or node in self._required:
                reason = self._required.get(node) or cost.reason_to_materialize(node, readers)
                any(rule(self, node, readers, reason) for rule in self._rules)
                if flash := self._flash_gemms.get(node):
                    group, [load] = self._readers[flash.weights].popitem()  # the newest reader
                    self._note(group, group.inline_weights(node, load, *flash.at(load)))
            case Scatter():
                self._start(lower_scatter(node), node, node.scope, "it is a scatter")
            case Sort():
                self._start([lower_sort(node)], node, node.scope, "it is a sort")
            case ScanOutput(producer=Loop(body=body), element=element):
                kernels = lower_compute(node, copy(element), (body.counter,))
                self._start(kernels, node, body, "a loop stacks it")
            case GetResult(producer=Cond(branches=branches, yields=yields), position=position):
                for branch, results in zip(branches, yields, strict=True):
                    kernels = lower_compute(node, copy(results[position]))
                    self._start(kernels, node, branch, "it is the result of a branch")
            case Cond():
                self._lower_cond(node)
            case GetResult(producer=producer, position=position):
                self._parts[producer][position] = node
            case Scan(states=states):
                used = self._parts[node]
                parts = [
                    used.get(i) or GetResult(node.shape, state.dtype, node, i, scope=node.scope)
                    for i, state in enumerate(states)
                ]
                self._start([lower_scan(node, parts)], node, node.scope, "it is a scan")
            case Loop():
                self._loop(node)

    def inline(self, node: Compute, readers: cost.Readers, reason: str | None) -> bool:
        """Computes `node` inside each of its readers."""
        if reason is None:
            for group, reads in readers.items():
                for load in reads:
                    self._note(group, group.inline(node, load))
        return reason is None

    def flash_attention(self, node: Compute, readers: cost.Readers, _: str | None) -> bool:
        """Computes `node` inside the GEMM that reads it, if together they are attention."""
        gemms = [(x, reads) for x, reads in readers.items() if x.gemm and x.scope is node.scope]
        if not (gemms and has_softmax(node)):
            return False
        group, [load, *again] = gemms[0]
        path = path_from_gemm(node)
        shared = [x for x in path[:-1] if any(y not in path for y in self._consumers[x])]
        is_private = not (again or len(readers) > 1 or node in self._required)
        if not (is_private and all(self._is_read_after(x, path, group) for x in shared)):
            return self._missed(node, _SHARED)
        assert group.gemm is not None
        weight = inline_nodes(load, path)
        found = as_attention(rewrite([group.gemm], done={load: weight})[0], group.kernel.axes)
        if not found:
            return self._missed(node, "its weights are not just a softmax over the summed axis")
        if not self._cost_model.supports_flash_attention(found, precision_of(node)):
            return self._missed(node, "the device has no such kernel for its types and sizes")
        axes = group.kernel.axes
        stores = [store for x in shared if (store := statistic_store(x, load, path, found, axes))]
        if len(stores) < len(shared):
            return self._missed(node, _SHARED)
        self._statistics.update(shared)
        self._note(group, group.inline_weights(node, load, weight, stores))
        return True

    def _is_read_after(self, node: Compute, path: Sequence[Compute], group: Group) -> bool:
        """Whether `node` may be a statistic, which `group` stores in time for those off `path`."""
        if not self._cost_model.has_flash_backward or node.shape == path[-1].shape:
            return False
        others = (x for x in self._consumers[node] if x and x not in path)
        are_placed = all(x.serial > path[-1].serial for x in others)
        is_first = all(reader.serial < group.serial for reader in self._readers[node])
        return are_placed and is_first

    def _missed(self, node: Compute, why: str) -> bool:
        self._near_misses[node] = f"it is not fused as attention, since {why}"
        return False

    def store_from_consumer(self, node: Compute, readers: cost.Readers, _: str | None) -> bool:
        """Multi-output fusion: the first reader computes `node`, and stores it for the others."""
        if node in self._own_kernel or not (group := cost.storing_consumer(node, readers)):
            return False
        [load] = readers[group]
        self._note(group, group.inline(node, load))
        group.also_store(load)
        return True

    def store_with_sibling(self, node: Compute, readers: cost.Readers, _: str | None) -> bool:
        """Multi-output fusion: stores the results of one `process` from one kernel."""
        group = next(reversed(self._backwards[node.scope]), None)
        if not isinstance(group, Group) or group in readers or not cost.is_sibling(node, group):
            return False
        load = Load(node, node.axes, TRUE)
        self._note(group, group.inline(node, load))
        group.also_store(load)
        return True

    def materialize(self, node: Compute, _: cost.Readers, reason: str | None) -> bool:
        """Gives `node` a kernel of its own, or one for each segment of a concatenation."""
        kernels = [self._grouped(kernel, node) for kernel in lower_compute(node, node)]
        reasons = reason or "inlining is off", self._near_misses.get(node)
        self._start(kernels, node, node.scope, "; ".join(filter(None, reasons)))
        return True

    def _grouped(self, kernel: Kernel, node: Compute) -> Kernel:
        splits: dict[Expr, Expr] = {}
        for position, size in self._groupings[node].items():
            for axis in variables(at := kernel.stores[0].index[position]):  # or a segment's
                count, uneven = polynomials.divide(axis.extent, size)
                is_aligned = polynomials.divide(polynomials.sub(at, axis), size)[1] is ZERO
                if is_aligned and uneven is ZERO and count is not ONE:
                    splits[axis] = add(mul(index.variable(count), size), index.variable(size))
        return loops.reindexed(kernel, splits) if splits else kernel

    def _loop(self, loop: Loop) -> None:
        reason = "a loop carries it"
        self._backwards[loop.scope].append(loop)
        for state, first in zip(loop.carried, loop.initial, strict=True):
            self._start(lower_compute(state, copy(first)), loop, loop.scope, reason)
        for needed in (*loop.yields, loop.count, loop.condition):
            if isinstance(needed, Node):
                self._required[needed] = reason
        if isinstance(loop.count, Node):
            self._own_kernel.add(loop.count)  # the loop needs it before any kernel that reads it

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
                if scope in self._fallbacks:
                    kernel, reason = replace(kernel, is_fallback=True), _FALLBACK
                group = Group(kernel, scope, reason, self._cost_model)
                self._backwards[scope].append(group)
                self._note(group, group.add(node, kernel.roots, frozenset()))

    def _note(self, group: Group, reads: Iterable[Load]) -> None:
        for load in reads:
            self._readers[source_of(load)].setdefault(group, []).append(load)
