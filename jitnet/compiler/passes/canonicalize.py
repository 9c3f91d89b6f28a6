"""Canonicalization: rewrites a trace into the graph that fusion expects.

    t[j, i] = x[i, j]; y[j] = 2 * add(t[j, i] for i)
    ->  r[j] = add(x[i, j] for i); y[j] = 2 * r[j]

It merges equal symbols, inlines views, folds constants, merges duplicates, removes broadcast axes,
and outlines each reduction into a node of its own. The result holds wherever the trace's shape
guards do.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from jitnet.compiler import constants
from jitnet.compiler.analysis.attention import is_gemm
from jitnet.compiler.analysis.loops import is_costly, is_unwieldy, loops_in
from jitnet.compiler.ir.dtypes import BOOL, FLOAT32, is_float, is_integer
from jitnet.compiler.ir.expr import (
    TRUE,
    ZERO,
    Apply,
    Assert,
    Const,
    Expr,
    Fold,
    Load,
    Reduce,
    Var,
    const,
    loads,
    variables,
    walk,
)
from jitnet.compiler.ir.graph import (
    Compute,
    Constant,
    CustomVJP,
    GetResult,
    Loop,
    Node,
    Origin,
    Scan,
    ScanOutput,
    Scatter,
    Scope,
    Shape,
    Sort,
    ancestors,
    clone_node,
    source_of,
    static_shape,
)
from jitnet.compiler.ir.kernel import Graph
from jitnet.compiler.normalize.builder import GraphBuilder, masked
from jitnet.compiler.normalize.stages import in_stages
from jitnet.compiler.passes import encoded_weights, quantized_extrema
from jitnet.compiler.passes.fusion.concatenations import Prefixes
from jitnet.compiler.passes.fusion.group import precision_of
from jitnet.compiler.passes.reindexing import (
    Reindexed,
    costly_invariants,
    in_groups,
    without_broadcast,
)
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import product
from jitnet.compiler.symbolic.renaming import are_equivalent
from jitnet.compiler.symbolic.rewriting import inline, rebuild, rewrite, substitute
from jitnet.compiler.symbolic.shape_env import estimate

_Rules = Sequence[Callable[["Canonicalizer", Node], Node | None]]

_MAX_VIEW_SIZE = 64  # expressions; a chain of maps that does not cancel is cut here
_MAX_ALIKE = 4  # nodes with the same sources and size that a new one is compared with
_MAX_OUTLINED = 1 << 28  # elements; a nested reduction beyond this is recomputed, not stored
_MAX_FOLD_STEPS = 1 << 24  # steps of a reduction that numpy is asked to take
_MAX_SPLAT_SCAN = 1 << 18  # integers that are searched for one that is not zero


def canonicalize(
    inputs: Sequence[Node], outputs: Sequence[Node], equal: Mapping[Expr, Expr], rules: _Rules
) -> Graph:
    """The canonical graph, with the symbols in `equal` replaced. Each output has its own node."""
    nodes = ancestors([*inputs, *outputs])
    uses = Counter([*outputs, *(source for node in nodes for source in node.sources)])
    graph = Canonicalizer(equal, rules, uses)
    for node in nodes:
        graph.add(node)
    results: dict[Node, Shape] = {}
    for output in outputs:
        node = graph.nodes[output]
        holder = _reshaped_source(node) or node
        results[holder if _can_own(holder) and holder not in results else copy(node)] = node.shape
    return Graph(tuple(graph.nodes[node] for node in inputs), tuple(results.items()))


def copy(node: Node, scope: Scope | None = None) -> Compute:
    """A node with the elements of `node`."""
    axes = tuple(map(index.variable, node.shape))
    body = (
        inline(node, axes)
        if isinstance(node, Compute) and is_view(node)
        else build.load(node, axes)
    )
    return Compute(node.shape, node.dtype, axes, body, origin=node.origin, scope=scope)


def _can_own(node: Node) -> bool:
    """Whether `node` is written once, into memory that can be handed to the caller."""
    if isinstance(node, GetResult):
        return not isinstance(node.producer, Loop)
    return isinstance(node, Compute | Scatter | Sort | ScanOutput)


def _reshaped_source(node: Node) -> Node | None:
    """The node that `node` merely reshapes, if the two can share a buffer."""
    match node:
        case Compute(axes=axes, body=Load(_, position, mask) as load) if mask is TRUE:
            source = source_of(load)
            here = index.offset(axes, index.strides(node.shape))
            there = index.offset(position, index.strides(source.shape))
            same = here is there and product(source.shape) is product(node.shape)
            return source if same and source.scope is node.scope and _can_own(source) else None
    return None


def is_view(node: Compute) -> bool:
    """Whether `node` is as cheap to compute as to read: an index map, or a formula of indices."""
    body = node.body
    if isinstance(body, Apply) and body.op == "cast":
        body = body.args[0] if body.dtype.itemsize > body.args[0].dtype.itemsize else body
    parts = body.args if isinstance(body, Load) else (body,)
    if any(part.reads for part in parts):
        return False
    formula = list(walk(parts, lambda expr: () if expr.is_size else expr.args))
    is_short = len(formula) <= _MAX_VIEW_SIZE and not any(map(is_unwieldy, parts))
    return is_short and not any(map(is_costly, formula))


class Canonicalizer:
    """Builds the canonical graph, node by node. Its public methods after `add` are the rules."""

    def __init__(self, equal: Mapping[Expr, Expr], rules: _Rules, uses: Counter[Node]) -> None:
        self.nodes: dict[Node, Node] = {}
        self._equal, self._rules, self._uses = equal, rules, uses
        self._views: dict[Node, Compute] = {}
        self._results: dict[Node, Node] = {}  # what the rules have made of each new node
        self._scopes: dict[Scope, Scope] = {}
        self._parts: dict[tuple[Node, int], Node] = {}
        self._alike: defaultdict[Hashable, list[Compute]] = defaultdict(list)
        self._prefixes = Prefixes()
        self._outlined: dict[tuple[Expr, Scope | None], Expr] = {}

    def add(self, old: Node) -> None:
        match old:
            case CustomVJP():
                return
            case GetResult(producer=CustomVJP(outputs=outputs), position=position):
                self.nodes[old] = self.nodes[outputs[position]]
                return
            case Compute() if ZERO not in old.shape:
                staged = in_stages(old, GraphBuilder(old.origin, old.scope), self._may_bypass)
                for node in ancestors([staged], lambda node: node not in self.nodes):
                    if node not in self.nodes:
                        self._clone(node)
                self.nodes[old] = self.nodes[staged]
                return
        self._clone(old)

    def _may_bypass(self, node: Node) -> bool:
        """Whether a reader may compute `node` in another way, without running a GEMM twice."""
        return isinstance(node, Compute) and (self._uses[node] <= 1 or not is_gemm(node))

    def _clone(self, old: Node) -> None:
        node = clone_node(old, self._rewriter(old), self.nodes.__getitem__, self._scope)
        self.nodes[old] = self._rewritten(node)

    def _rewritten(self, node: Node) -> Node:
        self._results[node] = next(filter(None, (rule(self, node) for rule in self._rules)), node)
        return self._results[node]

    def _scope(self, scope: Scope) -> Scope:
        if scope not in self._scopes:
            [counter] = rewrite([scope.counter], done=dict(self._equal))
            parent = scope.parent and self._scope(scope.parent)
            self._scopes[scope] = Scope(counter, scope.exact, parent)
        return self._scopes[scope]

    def _rewriter(self, owner: Node) -> Callable[[Expr], Expr]:
        done, scope = dict(self._equal), owner.scope and self._scope(owner.scope)

        def change(old: Expr, args: list[Expr]) -> Expr:
            match old:
                case Apply(op) if op in build.LOWERINGS:
                    return build.LOWERINGS[op](*args)
                case Load():
                    return self._load(self.nodes[source_of(old)], tuple(args[:-1]), args[-1])
            new = rebuild(old, args)
            if isinstance(new, Reduce) and (new, scope) not in self._outlined:
                self._outlined[new, scope] = self._outline(new, owner, scope)
            return self._outlined.get((new, scope), new)

        def enter(expr: Expr) -> bool:
            return expr.reads or bool(self._equal and expr.args) or isinstance(expr, Apply)

        return lambda expr: rewrite([expr], change, enter=enter, done=done)[0]

    def _load(self, node: Node, position: tuple[Expr, ...], mask: Expr) -> Expr:
        if node in self._views and ZERO not in node.shape:
            return inline(self._views[node], position, mask)
        return build.load(node, position, mask)

    def _outline(self, reduction: Reduce, owner: Node, scope: Scope | None) -> Expr:
        counters = {loop.counter for loop in self._scopes.values()}
        axes = tuple(var for var in variables(reduction) if var not in counters)
        shape = tuple(axis.extent for axis in axes)
        if len(reduction.free - counters) != len(axes) or not all(size.is_size for size in shape):
            return reduction
        if static_shape(shape) and estimate(*shape) > max(_MAX_OUTLINED, estimate(*owner.shape)):
            return reduction
        value = Reindexed(_with_inlined_multiply(reduction), {axis: axis for axis in axes})
        return self._stored(in_groups(value), owner.origin, scope)

    def _stored(self, value: Reindexed, origin: Origin | None, scope: Scope | None) -> Expr:
        """The load of a new node that holds `value`."""
        axes = tuple(value.old_indices)
        shape = tuple(axis.extent for axis in axes)
        node = Compute(shape, value.body.dtype, axes, value.body, origin=origin, scope=scope)
        return self._load(self._rewritten(node), tuple(value.old_indices.values()), TRUE)

    def inline_view(self, node: Node) -> Node | None:
        """Marks a view, so that every later load of it is inlined."""
        if isinstance(node, Compute) and is_view(node):
            return self._views.setdefault(node, node)
        return None

    def inline_decoder(self, node: Node) -> Node | None:
        """Marks a node that decodes quantized constants as a view, so that they stay small."""
        if isinstance(node, Compute) and (body := encoded_weights.as_decoder(node)):
            decoder = replace(node, body=body)
            return self._views.setdefault(decoder, decoder)
        return None

    def fold_constant(self, node: Node) -> Node | None:
        """Evaluates a node that reads only constants."""
        if isinstance(node, Compute) and _is_worth_folding(node):
            array = constants.fold_constant(node.axes, node.body)
            return self._rewritten(Constant(node.shape, node.dtype, array))
        return None

    def fold_reused_constants(self, node: Node) -> Node | None:
        """Evaluates a small formula of constants that a reduction would compute many times."""
        if not isinstance(node, Compute):
            return None
        body = encoded_weights.with_reused_constants_folded(node)
        return None if body is node.body else self._rewritten(replace(node, body=body))

    def merge_duplicate(self, node: Node) -> Node | None:
        """Common-subexpression elimination. A gradient, for one, repeats the stages of its op."""
        if not isinstance(node, Compute) or not (node.body.free or loops_in(node.body)):
            return None  # a shared scalar would cost a kernel of its own
        alike = self._alike[node.sources, node.shape, node.scope, node.body.weight]
        twin = next((x for x in alike if _is_duplicate(node, x)), None)
        if twin is None and len(alike) < _MAX_ALIKE:
            alike.append(node)
        return twin and self._results.get(twin, twin)

    def extend_concatenation(self, node: Node) -> Node | None:
        """Makes a concatenation that starts like an earlier one load that part from it."""
        return self._prefixes.extended(node) if isinstance(node, Compute) else None

    def eliminate_broadcast(self, node: Node) -> Node | None:
        """Makes a node that repeats its elements a view of a smaller one."""
        if (
            isinstance(node, Compute)
            and ZERO not in node.shape
            and (smaller := without_broadcast(node))
        ):
            return self._rewritten(
                replace(node, body=self._stored(smaller, node.origin, node.scope))
            )
        return None

    def hoist_invariants(self, node: Node) -> Node | None:
        """Gives a costly function a smaller node of its own, if many elements share its value."""
        if not isinstance(node, Compute) or not (parts := costly_invariants(node)):
            return None
        done: dict[Expr, Expr] = {
            part: self._stored(Reindexed(part, {x: x for x in axes}), node.origin, node.scope)
            for part, axes in parts.items()
        }
        return self._rewritten(replace(node, body=rewrite([node.body], done=done)[0]))

    def store_narrow(self, node: Node) -> Node | None:
        """Makes a node that only masks or checks widened floats a view of a narrow one. A GEMM
        that reads it can then run on tensor cores."""
        if isinstance(node, Compute) and ZERO not in node.shape and (body := _narrow(node.body)):
            axes = [axis for axis in node.axes if isinstance(axis, Var)]
            narrow = self._stored(Reindexed(body, {x: x for x in axes}), node.origin, node.scope)
            return self._rewritten(replace(node, body=build.cast(narrow, node.dtype)))
        return None

    def reduce_codes(self, node: Node) -> Node | None:
        """Pools quantized values before they are dequantized."""

        def outline(value: Expr) -> Expr:
            return self._outline(value, node, node.scope) if isinstance(value, Reduce) else value

        if isinstance(node, Compute) and (body := quantized_extrema.on_codes(node.body, outline)):
            return self._rewritten(replace(node, body=body))
        return None

    def unmask_invariants(self, node: Node) -> Node | None:
        """Turns a scan's load into a select if only its mask changes from step to step. The load
        can then be hoisted, and what it reads be fused."""
        if not isinstance(node, Scan):
            return None
        along = node.axes[node.axis]
        done: dict[Expr, Expr] = {
            x: masked(x.mask, build.load(x.source, x.index))
            for x in loads(*node.yields)
            if x.mask.free == {along} and not any(along in i.free for i in x.index)
            if build.inside(x.index, source_of(x).shape) is TRUE
        }
        return replace(node, yields=tuple(rewrite(node.yields, done=done))) if done else None

    def inline_splat(self, node: Node) -> Node | None:
        """Makes an all-true mask or a uniform zero point a scalar. Exporters leave many."""
        splat: int = node.dtype == BOOL
        if not (isinstance(node, Constant) and (splat or is_integer(node.dtype))):
            return None
        if not splat and node.dtype.itemsize == node.array.ndim == 1 and node.array.size:
            splat = int(node.array[0])
        if (node.dtype == BOOL or node.array.size <= _MAX_SPLAT_SCAN) and (
            node.array == splat
        ).all():
            axes = tuple(map(index.variable, node.shape))
            self._views[node] = Compute(node.shape, node.dtype, axes, const(splat, node.dtype))
        return node

    def share_result(self, node: Node) -> Node | None:
        """Merges equal `GetResult` nodes: autodiff names a scan's results a second time."""
        if isinstance(node, GetResult):
            return self._parts.setdefault((node.producer, node.position), node)
        return None

    def allocate_loop_buffers(self, loop: Node) -> Node | None:
        """Gives a loop a materialized node of its own for each value that it swaps or tests."""
        if not isinstance(loop, Loop):
            return None
        owned: set[Node] = set()

        def own(node: Node, scope: Scope | None) -> Node:
            holder = _reshaped_source(node) or node
            if holder.shape != node.shape or holder.scope is not scope or not _can_own(holder):
                holder = copy(node, scope)
            holder = copy(node, scope) if holder in owned else holder
            owned.add(holder)
            return holder

        return replace(
            loop,
            count=own(loop.count, loop.scope) if isinstance(loop.count, Node) else loop.count,
            yields=tuple(own(node, loop.body) for node in loop.yields),
            condition=loop.condition and own(loop.condition, loop.body),
        )


def _narrow(value: Expr) -> Expr | None:
    """`value` in the 16-bit float that it was widened from, if that is exact."""
    match value:
        case Assert(holds, checked, message) if narrow := _narrow(checked):
            return build.asserted(holds, narrow, message)
        case Apply("where", (condition, kept, Const(value=0) as zero)) if narrow := _narrow(kept):
            return build.apply("where", condition, narrow, build.cast(zero, narrow.dtype))
        case Apply("cast", (Load() as narrow,)) if value.dtype == FLOAT32:
            return narrow if is_float(narrow.dtype) and narrow.dtype.itemsize == 2 else None
    return None


def _is_duplicate(node: Compute, earlier: Compute) -> bool:
    """Whether two nodes of one shape have the same elements, at the same precision."""
    origin = earlier.origin or Origin("")
    is_alike = node.origin == origin.backward() or origin.precision == precision_of(node)
    [body] = substitute([node.body], dict(zip(node.axes, earlier.axes, strict=True)))
    return is_alike and are_equivalent(body, earlier.body)


def _with_inlined_multiply(reduction: Reduce) -> Expr:
    """Inlines a broadcast multiply, so that `(a[:, None] * b).sum()` matches as a GEMM."""
    match reduction:
        case Reduce(
            "add", over, Load(Compute(body=Apply("mul", (Load(), Load()))) as node) as load
        ):
            if all(factor.free != node.body.free for factor in node.body.args):
                return build.reduce("add", over, inline(node, load.index, load.mask))
    return reduction


def _is_worth_folding(node: Compute) -> bool:
    """Whether `node` reads only constants, is not much larger, and folds quickly in numpy."""
    if not all(source.constant for source in node.sources) or static_shape(node.shape) is None:
        return False
    if not constants.is_constant(node.body, node.axes):
        return False
    parts = list(walk([node.body]))
    if any(isinstance(part, Fold) or (isinstance(part, Assert) and node.scope) for part in parts):
        return False
    size = estimate(*node.shape)
    read = sum(estimate(*source_of(load).shape) for load in loads(node.body))
    steps = estimate(*(v.extent for part in parts if isinstance(part, Reduce) for v in part.over))
    is_quick = steps == 1 or steps * size <= max(read, _MAX_FOLD_STEPS)
    return size <= max(4 * read, 1 << 16) and is_quick
