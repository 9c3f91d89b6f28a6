"""A fusion group: a kernel into which fusion is still inlining producers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from jitnet.compiler.analysis.contraction import as_contraction
from jitnet.compiler.analysis.grouped import as_grouped
from jitnet.compiler.ir.expr import Apply, Expr, Fold, Load, Reduce, Var, loads, serials, walk
from jitnet.compiler.ir.graph import Compute, Node, Origin, Precision, Scope
from jitnet.compiler.ir.kernel import Kernel, Launch, Store
from jitnet.compiler.symbolic.rewriting import inline, rebuild, rewrite
from jitnet.compiler.symbolic.shape_env import estimate
from jitnet.compiler.target import CostModel


def precision_of(node: Node) -> Precision:
    """The precision under which the op that made `node` was traced."""
    return node.origin.precision if node.origin else None


def _why_no_gemm(loop: Expr) -> str | None:
    """Why a sum of products over several axes is not a GEMM, if it comes near to being one."""
    match loop:
        case Reduce("add", over, Apply("mul") as term) if len(loop.free) > 1:
            if not all(var.extent.is_size for var in over):
                return "it is no GEMM, since the length of its sum varies"
            if any(x.free == term.free and any(i.reads for i in x.index) for x in loads(term)):
                return "it is no GEMM, since data chooses an operand"
    return None


@dataclass(eq=False)
class Group:
    """Groups are made from the last kernel to the first, so a higher serial runs earlier."""

    kernel: Kernel
    scope: Scope | None
    reason: str
    cost_model: CostModel
    origins: list[Origin | None] = field(default_factory=list)
    serial: int = field(default_factory=serials.__next__)
    inlined: dict[Expr, Expr] = field(default_factory=dict)
    """The expression that replaces each load of an inlined producer."""
    seen: set[Expr] = field(default_factory=set)
    """The expressions so far that read data."""
    around: dict[Expr, frozenset[Expr]] = field(default_factory=dict)
    """For the variable of each inner loop, the variables of the loops that enclose it."""
    rebound: set[Expr] = field(default_factory=set)
    """The variables that several of its loops bind. A load that reads one may run in each."""
    rows: frozenset[Expr] | None = None
    """The axes that a row reduction depends on."""
    gemm: Expr | None = None
    """The reduction, if the kernel is a GEMM."""
    k: frozenset[Expr] = frozenset()
    """The K axes of its GEMMs."""
    precision: Precision = None
    """That of the op whose reduction it computes."""
    needs_split: bool = False
    """Whether it has a reduction that layout will split."""

    _reductions: list[Expr] = field(default_factory=list)

    def count(self, free: Iterable[Expr]) -> int:
        """The trip count of the kernel's own loops among `free`."""
        own = (v for v in set(free) if v in self.around or v in self.kernel.axes)
        return estimate(*(var.extent for var in own if isinstance(var, Var)))

    def enclosing(self, load: Load) -> frozenset[Expr]:
        """The variables of the loops that enclose `load`."""
        return load.free.union(*(self.around.get(var, ()) for var in load.free))

    def inline(self, node: Compute, load: Load) -> Iterator[Load]:
        """Computes `node` in place of `load`, and yields the loads that this brings in."""
        self.inlined[load] = inline(node, load.index, load.mask)
        if self.gemm and load.free & self.k:
            self.gemm = self.gemm_with(node, load)
        return self.add(node, [self.inlined[load]], self.enclosing(load))

    def gemm_with(self, node: Compute, load: Load) -> Expr:
        """The GEMM, computing `node` in place of `load`."""
        assert self.gemm is not None
        return rewrite([self.gemm], done={load: inline(node, load.index, load.mask)})[0]

    def inline_weights(
        self, node: Node, load: Load, weight: Expr, statistics: Sequence[Store] = ()
    ) -> list[Load]:
        """`inline` for attention's weights. All that they read counts as a GEMM operand."""
        self.inlined[load], self.gemm, self.precision = weight, None, precision_of(node)
        self.kernel = replace(self.kernel, stores=(*self.kernel.stores, *statistics), is_flash=True)
        self.origins.append(node.origin)
        self.k = self.k.union(*(x.over for x in walk([weight]) if isinstance(x, Reduce)))
        return loads(weight)

    def also_store(self, load: Load) -> None:
        """Adds a store of what the kernel computes in place of `load`."""
        stores = (*self.kernel.stores, Store(load.source, load.index, load))
        self.kernel = replace(self.kernel, stores=stores)

    def add(self, node: Node, roots: list[Expr], enclosing: frozenset[Expr]) -> Iterator[Load]:
        """Notes the inner loops of `roots`, which compute `node`, and yields their loads."""
        axes = frozenset(self.kernel.axes)
        self.origins.append(node.origin)
        for expr in walk(roots, lambda e: e.args if e.reads and e not in self.seen else ()):
            if not expr.reads or expr in self.seen:
                continue
            self.seen.add(expr)
            if isinstance(expr, Load):
                yield expr
            elif isinstance(expr, Reduce | Fold):
                bound = expr.over if isinstance(expr, Reduce) else (expr.counter,)
                self.rebound.update(var for var in bound if var in self.around or var in axes)
                self.around.update(dict.fromkeys(bound, expr.free.union(enclosing, bound)))
                self.needs_split |= self.cost_model.needs_split_reduction(
                    expr, self.count(expr.free)
                )
                self.precision = precision_of(node)
                self._reductions.append(expr)
                if expr.free >= axes and as_contraction(expr, self.kernel.axes):
                    self.gemm, self.k = expr, frozenset(bound)
                elif as_grouped(expr, self.kernel.axes):
                    self.k = frozenset(bound)
                elif not (expr.free | enclosing) >= axes:
                    self.rows = (expr.free | enclosing) & axes

    def finish(self) -> Launch:
        """Substitutes the inlined producers."""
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
        misses = () if self.k or kernel.is_fallback else map(_why_no_gemm, self._reductions)
        reason = "; ".join([self.reason, *dict.fromkeys(filter(None, misses))])
        return Launch(replace(kernel, precision=self.precision), tuple(origins), reason)
