"""The second pass: which values are stored, and which are computed where they are read.

From the outputs backwards, a value is computed inside the kernel that reads it, unless several
kernels read it or that would repeat real work. So a reduction fuses when each of its elements
is needed once, or once a row; a contraction when all that follows it is elementwise; and nothing
but a view fuses into a contraction's operands.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from jitnet.compiler import drafts
from jitnet.compiler.contraction import as_contraction
from jitnet.compiler.ir import TRUE, ZERO, Expr, Fold, Load, Reduce, Var, walk
from jitnet.compiler.nodes import (
    Compute,
    Loop,
    Node,
    Origin,
    Part,
    Scan,
    Scatter,
    Scope,
    Sort,
    Stack,
    ancestors,
    source_of,
)
from jitnet.compiler.program import Kernel, Launch, Repeat, Step
from jitnet.compiler.rewriting import inline, rebuild
from jitnet.compiler.simplification import copy, is_costly
from jitnet.compiler.sizes import estimate

_LARGEST_KERNEL = 160  # expressions that read data; compile time grows with them
_MOST_REPEATS = 6  # times that one kernel may work out a cheap element
_LONGEST_ROW = 1 << 18  # steps that are left to one thread when rows are few


@dataclass(eq=False)
class _Draft:
    """A kernel that is still taking in its producers."""

    kernel: Kernel
    scope: Scope | None
    reason: str
    origins: list[Origin | None]
    inlined: dict[Expr, Expr] = field(default_factory=dict)
    seen: set[Expr] = field(default_factory=set)
    around: dict[Expr, frozenset[Expr]] = field(default_factory=dict)
    """For the variable of each inner loop, the variables whose loops lie around it."""
    rows: frozenset[Expr] | None = None
    """The axes that a row reduction depends on."""
    depth: frozenset[Expr] = frozenset()
    """The summed axes, if the kernel is a contraction."""

    def count(self, free: Iterable[Expr]) -> int:
        """How many values the kernel's own variables among `free` take together."""
        own = (v for v in free if v in self.around or v in self.kernel.axes)
        return estimate(*(var.extent for var in own if isinstance(var, Var)))

    def enclosing(self, load: Load) -> frozenset[Expr]:
        """The variables whose loops lie around `load`."""
        return load.free.union(*(self.around.get(var, ()) for var in load.free))

    def launch(self) -> Launch:
        """The finished kernel."""
        done: dict[Expr, Expr] = {}

        def parts(expr: Expr) -> Sequence[Expr]:
            return (
                (self.inlined[expr],) if expr in self.inlined else expr.args if expr.reads else ()
            )

        for expr in walk(self.kernel.roots, parts):
            new = [done[part] for part in parts(expr)]
            done[expr] = new[0] if expr in self.inlined else rebuild(expr, new) if new else expr
        kernel = self.kernel.with_roots([done[root] for root in self.kernel.roots])
        origins = dict.fromkeys(origin for origin in reversed(self.origins) if origin)
        return Launch(kernel, tuple(origins), self.reason)


def fuse(outputs: Sequence[Node]) -> tuple[Step, ...]:
    """The steps that compute `outputs`."""
    fusion = _Fusion(dict.fromkeys(outputs, "it is a result"))
    for node in reversed(ancestors(outputs)):
        fusion.place(node)
    return fusion.steps(None)


class _Fusion:
    def __init__(self, required: dict[Node, str]) -> None:
        self._required = required
        self._readers: defaultdict[Node, list[tuple[_Draft, Load]]] = defaultdict(list)
        self._parts: defaultdict[Node, dict[int, Node]] = defaultdict(dict)
        self._backwards: defaultdict[Scope | None, list[_Draft | Loop]] = defaultdict(list)

    def steps(self, scope: Scope | None) -> tuple[Step, ...]:
        return tuple(
            Repeat(step, self.steps(step.body)) if isinstance(step, Loop) else step.launch()
            for step in reversed(self._backwards[scope])
        )

    def place(self, node: Node) -> None:
        readers = self._readers.pop(node, [])
        match node:
            case Compute() if readers or node in self._required:
                if reason := self._required.get(node) or _reason_to_store(node, readers):
                    self._start(drafts.writing(node, node), node, node.scope, reason)
                else:
                    self._inline(node, readers)
            case Scatter():
                self._start(drafts.scattering(node), node, node.scope, "it is a scatter")
            case Sort():
                self._start([drafts.sorting(node)], node, node.scope, "it is a sort")
            case Stack(whole=Loop(body=body), of=element):
                kernels = drafts.writing(node, copy(element), (body.counter,))
                self._start(kernels, node, body, "a loop stacks it")
            case Part(whole=whole, position=position):
                self._parts[whole][position] = node
            case Scan(states=states):
                used = self._parts[node]
                parts = [
                    used.get(i) or Part(node.shape, state.dtype, node, i, scope=node.scope)
                    for i, state in enumerate(states)
                ]
                self._start([drafts.scanning(node, parts)], node, node.scope, "it is a scan")
            case Loop():
                self._loop(node)

    def _loop(self, loop: Loop) -> None:
        reason = "a loop carries it"
        self._backwards[loop.scope].append(loop)
        for state, first in zip(loop.carried, loop.initial, strict=True):
            self._start(drafts.writing(state, copy(first)), loop, loop.scope, reason)
        for needed in (*loop.following, loop.count, loop.proceed):
            if isinstance(needed, Node):
                self._required[needed] = reason

    def _start(self, kernels: list[Kernel], node: Node, scope: Scope | None, reason: str) -> None:
        for kernel in reversed(kernels):
            target = kernel.stores[0].target
            assert isinstance(target, Node)
            if ZERO not in target.shape and all(axis.extent is not ZERO for axis in kernel.axes):
                draft = _Draft(kernel, scope, reason, [node.origin])
                self._backwards[scope].append(draft)
                self._take_in(draft, kernel.roots, frozenset())

    def _inline(self, node: Compute, readers: list[tuple[_Draft, Load]]) -> None:
        for draft, load in readers:
            draft.inlined[load] = inline(node, load.index, load.mask)
            draft.origins.append(node.origin)
            self._take_in(draft, [draft.inlined[load]], draft.enclosing(load))

    def _take_in(self, draft: _Draft, roots: list[Expr], enclosing: frozenset[Expr]) -> None:
        """Notes the loads and loops that `roots` bring into `draft`."""
        axes = frozenset(draft.kernel.axes)
        for expr in walk(roots, lambda e: e.args if e.reads and e not in draft.seen else ()):
            if not expr.reads or expr in draft.seen:
                continue
            draft.seen.add(expr)
            if isinstance(expr, Load):
                self._readers[source_of(expr)].append((draft, expr))
            elif isinstance(expr, Reduce | Fold):
                bound = expr.over if isinstance(expr, Reduce) else (expr.counter,)
                draft.around.update(dict.fromkeys(bound, expr.free.union(enclosing, bound)))
                if expr.free >= axes and as_contraction(expr, draft.kernel.axes):
                    draft.depth = frozenset(bound)
                elif not (expr.free | enclosing) >= axes:
                    draft.rows = (expr.free | enclosing) & axes


def _reason_to_store(node: Compute, readers: list[tuple[_Draft, Load]]) -> str | None:
    draft, loads = readers[0][0], [load for _, load in readers]
    if any(other is not draft for other, _ in readers):
        return "several kernels read it"
    if node.scope is not draft.scope:
        return "a loop reads it"
    if any(load.free & draft.depth for load in loads):
        return "a contraction reads it"
    parts = list(walk([node.body], lambda expr: expr.args if expr.reads else ()))
    if len(draft.seen) + len(parts) * len(loads) > _LARGEST_KERNEL and len(draft.seen) > 1:
        return "the kernel that reads it is full"
    if any(isinstance(part, Reduce | Fold) for part in parts):
        return _reason_to_store_reduction(node, draft, loads)
    if len(drafts.pieces(node)) > drafts.MOST_PIECES:
        return "it is written piece by piece"
    size, counts = estimate(*node.shape), [draft.count(load.free) for load in loads]
    inner = [not load.free.isdisjoint(draft.around) for load in loads]
    if any(nested and count > 1.2 * size for nested, count in zip(inner, counts, strict=True)):
        return "overlapping windows read it"
    if sum(counts) > _MOST_REPEATS * size:
        return "its elements are read many times"
    work = inner.count(False) * draft.count(draft.kernel.axes)
    work = max(work, *(draft.count(draft.enclosing(load)) for load in loads))
    if work > max(2 * size, 1 << 15) and any(map(is_costly, parts)):
        return "it is costly, and its elements are read again"
    return None


def _reason_to_store_reduction(node: Compute, draft: _Draft, loads: list[Load]) -> str | None:
    load, axes = loads[0], frozenset(draft.kernel.axes)
    enclosing = draft.enclosing(load)
    if len(loads) > 1 or load.mask is not TRUE or any(i.reads for i in load.index):
        return "its elements are read in several places"
    if draft.count(enclosing) > estimate(*node.shape):
        return "its elements are read again"
    if draft.depth:
        return "its reader is already a contraction"
    if as_contraction(node.body, node.axes):
        if draft.around or draft.kernel.ordered or not load.free >= axes:
            return "a contraction fuses only with elementwise work"
        if not as_contraction(inline(node, load.index), draft.kernel.axes):
            return "its reader mixes its rows and columns"
    elif not enclosing >= axes:
        rows = enclosing & axes
        if draft.kernel.ordered or draft.rows not in (None, rows):
            return "its reader runs along other rows"
        if draft.count(rows) < 4 and draft.count(axes - rows) > _LONGEST_ROW:
            return "its rows are too few to share among threads"
    return None
