"""A kernel while fusion is still adding its producers to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from jitnet.compiler.analysis.contraction import as_contraction
from jitnet.compiler.ir.expr import Expr, Fold, Load, Reduce, Var, loads, serials, walk
from jitnet.compiler.ir.graph import Compute, Node, Origin, Scope
from jitnet.compiler.ir.kernel import Kernel, Launch, Store
from jitnet.compiler.symbolic.rewriting import inline, rebuild
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.compiler.target import CostModel


@dataclass(eq=False)
class Draft:
    """Drafts are made from the last kernel to the first, so a higher serial runs earlier."""

    kernel: Kernel
    scope: Scope | None
    reason: str
    origins: list[Origin | None]
    cost_model: CostModel
    serial: int = field(default_factory=serials.__next__)
    inlined: dict[Expr, Expr] = field(default_factory=dict)
    seen: set[Expr] = field(default_factory=set)
    """The expressions so far that read data."""
    around: dict[Expr, frozenset[Expr]] = field(default_factory=dict)
    """For the variable of each inner loop, the variables whose loops lie around it."""
    rows: frozenset[Expr] | None = None
    """The axes that a row reduction depends on."""
    product: Expr | None = None
    """The sum, if the kernel is a contraction."""
    depth: frozenset[Expr] = frozenset()
    """The axes that it sums."""

    is_long: bool = False
    """Whether it has a reduction that will be cut into parts."""

    def count(self, free: Iterable[Expr]) -> int:
        """How many values the kernel's own variables among `free` take together."""
        own = (v for v in set(free) if v in self.around or v in self.kernel.axes)
        return estimate(*(var.extent for var in own if isinstance(var, Var)))

    def enclosing(self, load: Load) -> frozenset[Expr]:
        """The variables whose loops lie around `load`."""
        return load.free.union(*(self.around.get(var, ()) for var in load.free))

    def absorb(self, node: Compute, load: Load) -> Iterator[Load]:
        """Computes `node` in place of `load`, and gives the loads that this brings in."""
        self.inlined[load] = inline(node, load.index, load.mask)
        # The last origin gives the precision, and that of attention keeps its place.
        self.origins.insert(len(self.origins) - self.kernel.attends, node.origin)
        return self.survey([self.inlined[load]], self.enclosing(load))

    def attend(
        self, node: Node, load: Load, weight: Expr, kept: Sequence[Store] = ()
    ) -> list[Load]:
        """`absorb` for the weights of a chain. All that they read counts as a factor."""
        self.inlined[load], self.product = weight, None
        self.kernel = replace(self.kernel, stores=(*self.kernel.stores, *kept), attends=True)
        self.origins.append(node.origin)
        self.depth = self.depth.union(*(x.over for x in walk([weight]) if isinstance(x, Reduce)))
        return loads(weight)

    def also_store(self, load: Load) -> None:
        """Has the kernel write what it computes in place of `load`."""
        stores = (*self.kernel.stores, Store(load.source, load.index, load))
        self.kernel = replace(self.kernel, stores=stores)

    def survey(self, roots: list[Expr], enclosing: frozenset[Expr]) -> Iterator[Load]:
        """Notes the inner loops that `roots` bring in, and gives their loads."""
        axes = frozenset(self.kernel.axes)
        for expr in walk(roots, lambda e: e.args if e.reads and e not in self.seen else ()):
            if not expr.reads or expr in self.seen:
                continue
            self.seen.add(expr)
            if isinstance(expr, Load):
                yield expr
            elif isinstance(expr, Reduce | Fold):
                bound = expr.over if isinstance(expr, Reduce) else (expr.counter,)
                self.around.update(dict.fromkeys(bound, expr.free.union(enclosing, bound)))
                self.is_long |= self.cost_model.needs_split_reduction(expr, self.count(expr.free))
                if expr.free >= axes and as_contraction(expr, self.kernel.axes):
                    self.product, self.depth = expr, frozenset(bound)
                elif not (expr.free | enclosing) >= axes:
                    self.rows = (expr.free | enclosing) & axes

    def launch(self) -> Launch:
        """The finished kernel."""
        done: dict[Expr, Expr] = {}

        def parts(expr: Expr) -> Sequence[Expr]:
            if expr in self.inlined:
                return (self.inlined[expr],)
            return expr.args if expr.reads else ()

        for expr in walk(self.kernel.roots, parts):
            new = [done[part] for part in parts(expr)]
            done[expr] = new[0] if expr in self.inlined else rebuild(expr, new) if new else expr
        kernel = self.kernel.with_roots([done[root] for root in self.kernel.roots])
        origins = dict.fromkeys(origin for origin in reversed(self.origins) if origin)
        return Launch(kernel, tuple(origins), self.reason)
