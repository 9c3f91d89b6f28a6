"""Attention whose weights serve several products, as they do under training, with none stored.

One product runs as attention, and keeps a few statistics of each row. The others are chains, which
work the scores out again. It is all of them or none, since one stored score undoes the gain.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jitnet.compiler.analysis.attention import (
    ROW_MAX,
    ROW_SUM,
    Attention,
    Consumers,
    Statistic,
    as_attention,
    as_back_to_back,
    is_gemm,
    path_from_gemm,
    variables_of,
)
from jitnet.compiler.autodiff.builder import GraphBuilder, freshen, read
from jitnet.compiler.autodiff.scalar import Formula
from jitnet.compiler.ir.dtypes import FLOAT32, DType, is_half
from jitnet.compiler.ir.expr import TRUE, Apply, Const, Expr, Load, Reduce, loads
from jitnet.compiler.ir.graph import Compute, Node
from jitnet.compiler.ir.kernel import Store
from jitnet.compiler.passes.attention.softmax import SLOPES, Softmax, Unlike
from jitnet.compiler.passes.fusion.group import precision_of
from jitnet.compiler.passes.mixed_precision import storage_type
from jitnet.compiler.symbolic import build
from jitnet.compiler.symbolic.rewriting import inline, rewrite, substitute
from jitnet.compiler.target import CostModel

_MOST_INSIDE = 64  # nodes between the products


class Link(NamedTuple):
    """What a product computes where it would read `weights`: `formula`, over their axes."""

    weights: Compute
    formula: Expr
    added: Sequence[Node] = ()
    """New nodes that must come before the product."""
    kept: Sequence[Statistic] = ()
    """What its kernel stores besides, for each `row`."""
    row: Sequence[Expr] = ()
    result: Node | None = None
    """The node that ends that kernel, which must not wait for a reader."""

    def placed(self, load: Load) -> list[Expr]:
        """The formula and then the row, where `load` reads the weights."""
        place = dict(zip(self.weights.axes, load.index, strict=True))
        return substitute([self.formula, *self.row], place)

    def at(self, load: Load) -> tuple[Expr, list[Store]]:
        """The formula and the further stores, for a kernel that reads the weights by `load`."""
        formula, *row = self.placed(load)
        return formula, [Store(node, tuple(row), inline(node, row)) for node in self.kept]


def flash_backward(consumers: Consumers, cost_model: CostModel) -> dict[Node, Link]:
    """The link of each product that is to run in blocks along with others."""
    found: dict[Node, Link] = {}
    for peak in filter(_is_peak, consumers if cost_model.has_flash_backward else ()):
        assert isinstance(peak, Compute)
        with contextlib.suppress(Unlike):
            new = _Linking(*_around(peak, consumers), consumers, cost_model).links
            if found.keys().isdisjoint(new):  # each factor of a product may be a softmax
                found |= new
    return found


def with_added(nodes: Sequence[Node], found: Mapping[Node, Link]) -> Sequence[Node]:
    """`nodes`, with the new ones of the links `found` in their places."""
    groups = ((*found[node].added, node) if node in found else (node,) for node in nodes)
    return list(dict.fromkeys(node for group in groups for node in group)) if found else nodes


def _is_peak(node: Node) -> bool:
    match node:
        case Compute(body=Reduce("maximum", (_,))):
            return node.dtype == FLOAT32
    return False


def _around(peak: Compute, consumers: Consumers) -> tuple[Softmax, list[Compute]]:
    """The softmax that `peak` is of, and the products in which all that follows it ends."""
    starts = path_from_gemm(peak)[:1]
    inside, ends = _following(starts, consumers)
    sources = (_before_maps(source) for node in inside for source in node.sources)
    slopes = {x for x in sources if isinstance(x, Compute) and x.serial > peak.serial}
    starts += [node for node in slopes if is_gemm(node) and node not in ends]
    if len(starts) + len(ends) < 3:  # fusion finds a lone attention by itself
        raise Unlike
    inside, ends = _following(starts, consumers)
    sums = [x for x in inside if isinstance(x.body, Reduce) and x not in (*starts, peak)]
    if peak not in inside or any(node.scope is not peak.scope for node in (*inside, *ends)):
        raise Unlike
    return Softmax(peak, inside, sums), ends


def _following(
    starts: Sequence[Compute], consumers: Consumers
) -> tuple[list[Compute], list[Compute]]:
    """`starts` with all that follows them up to the next products, and those, both in order."""
    inside, ends = list(starts), set[Compute]()
    for reader in (reader for node in inside for reader in consumers[node]):
        if not isinstance(reader, Compute) or len(inside) > _MOST_INSIDE:
            raise Unlike
        if is_gemm(reader):
            ends.add(reader)
        elif reader not in inside:
            inside.append(reader)
    return sorted(inside, key=lambda x: x.serial), sorted(ends, key=lambda x: x.serial)


def _before_maps(node: Node) -> Node:
    """The node that `node` is a formula of, through any number of steps."""
    while isinstance(node, Compute) and len(node.sources) == 1:
        if isinstance(node.body, Reduce):
            break
        [node] = node.sources
    return node


def _written_into(product: Compute, link: Link) -> tuple[Expr, list[Expr]]:
    """The sum of `product` with the formula of its weights, and the row of the softmax there."""
    [load] = (load for load in loads(product.body) if load.source is link.weights)
    formula, *row = link.placed(load)
    return rewrite([product.body], done={load: formula})[0], row


class _Forward(NamedTuple):
    product: Compute
    link: Link
    whole: Attention
    place: dict[Expr, Expr]
    """The axis of the softmax's peak for each axis of `product` but its columns."""


class _Linking:
    """Makes the `links` of one softmax."""

    def __init__(
        self,
        softmax: Softmax,
        products: Sequence[Compute],
        consumers: Consumers,
        cost_model: CostModel,
    ) -> None:
        self._softmax, self._cost_model = softmax, cost_model
        self._statistics: dict[Expr, Statistic] = {}
        self._kept: list[Statistic] = []
        self._added: list[Node] = []
        self._forward = next(self._forwards(products), None) or self._own_forward(products[0])
        first = self._forward.product
        self._result = _rounding(first, consumers)
        chains = [product for product in products if product is not first]
        if not chains or (not self._added and self._result.serial > chains[0].serial):
            raise Unlike
        self.links: dict[Node, Link] = {product: self._chain(product) for product in chains}
        self.links[first] = self._forward.link._replace(kept=self._kept, result=self._result)

    def _weights(self, product: Compute) -> Compute:
        match [load for load in loads(product.body) if load.source in self._softmax.inside]:
            case [Load(Compute(body=Apply()) as weights, _, mask)] if mask is TRUE:
                return weights
        raise Unlike

    def _forwards(self, products: Sequence[Compute]) -> Iterator[_Forward]:
        for product in products:
            weights = self._weights(product)
            formula = self._softmax.spelled_out(weights.body)
            link = Link(weights, formula, row=self._softmax.row_of(weights.body))
            if forward := self._as_forward(product, link):
                yield forward

    def _as_forward(self, product: Compute, link: Link) -> _Forward | None:
        """`product`, if it is attention over each row once, and mixes the values of the slopes."""
        peak, (total, row) = self._softmax.peak, _written_into(product, link)
        whole = as_attention(total, variables_of(product))
        if not (whole and self._cost_model.supports_flash_attention(whole, precision_of(product))):
            return None
        outer = [axis for axis in variables_of(product) if axis not in whole.pv.n]
        if Counter(row) != Counter(outer) or tuple(map(build.extent, row)) != peak.shape:
            return None
        forward = _Forward(product, link, whole, dict(zip(row, peak.axes, strict=True)))
        return forward if self._gives_slopes(forward) else None

    def _gives_slopes(self, forward: _Forward) -> bool:
        """Whether the sum of the slopes follows from the result of `forward`."""
        slopes, mixing = self._softmax.slopes, forward.whole.pv
        if slopes is None:
            return True
        own, theirs = (*mixing.k, *mixing.n), (self._softmax.key, *slopes.k)
        if [var.extent for var in own] != [var.extent for var in theirs]:
            return False
        place = forward.place | dict(zip(own, theirs, strict=True))
        is_same = substitute([mixing.b], place) == [slopes.b]
        return is_same and _is_reciprocal(forward.whole.normalizer)

    def _own_forward(self, first: Compute) -> _Forward:
        """An attention that only gives the statistics, where nothing needs the true result."""
        softmax = self._softmax
        peak, key, slopes, power = softmax.peak, softmax.key, softmax.slopes, softmax.power
        if not (slopes and power):
            raise Unlike
        make, share = (
            GraphBuilder(peak.origin, peak.scope),
            Formula(power) / Formula(ROW_SUM).maximum(1),
        )
        (step, column), (weight, value) = freshen([key, *slopes.k], share.expr, slopes.b)
        weights = make.over((*peak.axes, step), softmax.spelled_out(weight))
        term = build.apply("mul", build.load(weights, weights.axes), value)
        product = make.over((*peak.axes, column), build.reduce("add", [step], term))
        self._added += [weights, product]
        forward = self._as_forward(product, Link(weights, weights.body, row=peak.axes))
        if not forward or any(load.source.serial > first.serial for load in loads(value)):
            raise Unlike
        return forward

    def _chain(self, product: Compute) -> Link:
        weights, half = self._weights(product), storage_type(precision_of(self._forward.product))
        stored = functools.partial(self._statistic, half=storage_type(precision_of(product)))
        formula = self._softmax.recomputed(weights.body, half, stored)
        link = Link(weights, formula, tuple(self._added))
        chain = as_back_to_back(_written_into(product, link)[0], variables_of(product))
        if not (chain and self._cost_model.supports_flash_attention(chain, precision_of(product))):
            raise Unlike
        return link

    def _statistic(self, formula: Expr, half: DType | None = None) -> Statistic:
        """The node for a formula of a row. The attention keeps those that need no slopes."""
        if formula not in self._statistics:
            peak, is_kept = self._softmax.peak, SLOPES not in formula.free
            spelled = self._softmax.spelled_out
            body = spelled(formula) if is_kept else self._after_slopes(formula, half)
            node = self._statistics[formula] = Statistic(
                peak.shape, FLOAT32, peak.axes, body, origin=peak.origin, scope=peak.scope
            )
            (self._kept if is_kept else self._added).append(node)
        return self._statistics[formula]

    def _after_slopes(self, formula: Expr, half: DType | None) -> Expr:
        """`formula`, with the sum of the slopes taken from the result of the attention.

        It must cancel what the slopes have in common, so it rounds their seed to `half` as they do.
        """
        peak, slopes = self._softmax.peak, self._softmax.slopes
        product, _, whole, place = self._forward
        assert slopes is not None
        place = place | dict(zip(whole.pv.n, slopes.k, strict=True))
        mixed, seed = read(self._result, substitute(product.axes, place)), slopes.a
        if half is not None and build.unwidened(seed) is seed:
            seed = build.cast(build.cast(seed, half), FLOAT32)
        total = build.reduce("add", slopes.k, build.apply("mul", seed, mixed))
        self._added.append(sums := GraphBuilder(peak.origin, peak.scope).over(peak.axes, total))
        unweighted = build.apply("div", build.load(sums, peak.axes), whole.normalizer)
        [formula] = substitute([formula], {SLOPES: unweighted})
        states = (state for state in (ROW_MAX, ROW_SUM) if state in formula.free)
        known: dict[Expr, Expr] = {x: build.load(self._statistic(x), peak.axes) for x in states}
        return substitute([formula], known)[0]


def _rounding(product: Compute, consumers: Consumers) -> Node:
    """The one reader of `product` if that merely rounds it, and else `product`."""
    match list(consumers.get(product, ())):
        case [Compute(axes=axes, body=Apply("cast", (Load(_, position, mask),))) as node]:
            if (position, mask, node.shape, node.scope) == (
                axes,
                TRUE,
                product.shape,
                product.scope,
            ):
                return node if is_half(node.dtype) else product
    return product


def _is_reciprocal(factor: Expr) -> bool:
    """Whether `factor` is zero only for a row of NaN, and so can be divided out."""
    match factor:
        case Apply("where", (Apply("ne", (x, y)), _, z)) if x is y is z:
            return _is_reciprocal(z)
        case Apply("div", (Const(value=1), _)):
            return True
    return False
