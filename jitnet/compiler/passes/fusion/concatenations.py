"""Concatenation in place: a part that others read too is computed where the whole will hold it.

    a = f(x); b = g(a); c[:n] = a; c[n:] = h(b)    ->    c[:n] = f(x); b = g(c[:n]); c[n:] = h(b)

Concatenations that share a prefix, as in a DenseNet, first become a chain in which each extends
the one before. They then all live in the buffer of the last.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from jitnet.compiler.analysis.attention import Consumers
from jitnet.compiler.analysis.segments import segments
from jitnet.compiler.ir.expr import TRUE, Apply, Expr, Load, Source, loads
from jitnet.compiler.ir.graph import Compute, Node
from jitnet.compiler.ir.kernel import HostLoop, Kernel, Launch, Steps, Store, launches, map_kernels
from jitnet.compiler.symbolic import build, index
from jitnet.compiler.symbolic.polynomials import add, sub
from jitnet.compiler.symbolic.rewriting import rebuild, rewrite, substitute


class Prefixes:
    """Remembers the concatenations of a graph by their segments."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Compute] = {}
        self._variable = functools.cache(lambda _position, extent: index.variable(extent))

    def extended(self, node: Compute) -> Compute | None:
        """`node` as a continuation of the longest known concatenation that it starts with."""
        if len(parts := segments(node)) == 1:
            return None
        keys: list[Hashable] = [(node.scope, node.dtype)]
        for part in parts:
            axes, _, value = part.nest(node)
            shared = [self._variable(n, build.extent(axis)) for n, axis in enumerate(axes)]
            [value] = substitute([value], dict(zip(axes, shared, strict=True)))
            keys.append((node.axes.index(part.axis), value, *shared))
        counts = (n for n in range(len(parts) - 1, 1, -1) if (*keys[: n + 1],) in self._known)
        if count := next(counts, 0):
            node = _with_prefix(node, count, self._known[*keys[: count + 1]])
        return self._known.setdefault(tuple(keys), node)


def _with_prefix(node: Compute, count: int, prefix: Compute) -> Compute:
    """`node`, loading its first `count` segments from `prefix`."""
    is_rounded = isinstance(node.body, Apply) and node.body.op == "cast"
    last = node.body.args[0] if is_rounded else node.body
    for _ in range(count - 1):
        last = last.args[2]
    is_inside, _, rest = last.args
    first = build.cast(build.load(prefix, node.axes, is_inside), last.dtype)
    return replace(node, body=build.cast(build.apply("where", is_inside, first, rest), node.dtype))


def chained(consumers: Consumers) -> Iterator[Node]:
    """The concatenations that another one extends, and that have more consumers than that."""
    for node in consumers:
        if isinstance(node, Compute) and len(parts := segments(node)) > 1:
            axes, _, value = parts[0].nest(node)
            match value:
                case Load(Compute() as inner, at) if [*at] == axes and len(segments(inner)) > 1:
                    yield from (inner, node) if len(consumers[inner]) > 1 else ()


class _Place(NamedTuple):
    """Where a part starts in a whole."""

    whole: Source
    start: tuple[Expr, ...]

    def of(self, position: Collection[Expr]) -> tuple[Expr, ...]:
        return tuple(add(*pair) for pair in zip(self.start, position, strict=True))


def concatenate_in_place(steps: Steps, outputs: Collection[Node]) -> Steps:
    """Drops the copies into concatenations. An output's fixed layout might not suit its parts."""
    copies = {x: found for x in steps if isinstance(x, Launch) and (found := _copied(x.kernel))}
    if not copies:
        return steps
    loops = (step.loop for step in steps if isinstance(step, HostLoop))
    fixed = {*outputs, *(node for loop in loops for node in loop.sources)}
    reads, writers = defaultdict[Source, set[Launch]](set), defaultdict[Source, set[Launch]](set)
    for launch in launches(steps):
        for load in loads(*launch.kernel.roots):
            reads[load.source].add(launch)
        for store in launch.kernel.stores:
            writers[store.target].add(launch)
    places: dict[Source, _Place] = {}
    dropped = set[Launch]()
    for launch, (part, place) in reversed(copies.items()):
        if outer := places.get(place.whole):
            place = _Place(outer.whole, outer.of(place.start))
        whole, gone = place.whole, {*dropped, launch}
        readers, own = (reads[part] | reads[whole]) - gone, (writers[part] | writers[whole]) - gone
        is_apart = readers.isdisjoint(own) and writers[part].isdisjoint(writers[whole])
        if is_apart and part not in places and fixed.isdisjoint((part, whole)):
            places[part], reads[whole], writers[whole], dropped = place, readers, own, gone
    kept = [step for step in steps if step not in dropped]
    return map_kernels(functools.partial(_moved, places=places), kept) if places else steps


def _copied(kernel: Kernel) -> tuple[Source, _Place] | None:
    """The part and its place, if `kernel` only copies all of a value into a concatenation."""
    match kernel.stores:
        case [Store(Compute() as whole, at, Load(Compute() as part, read, mask), written, None)]:
            is_whole = tuple(map(build.extent, read)) == part.shape != whole.shape
            is_plain = mask is written is TRUE and [x for x in read if x.free] == [*kernel.axes]
            if is_whole and is_plain and len(at) == len(read) and not kernel.sequential:
                start = tuple(sub(*pair) for pair in zip(at, read, strict=True))
                return (part, _Place(whole, start)) if all(x.is_size for x in start) else None
    return None


def _moved(kernel: Kernel, places: Mapping[Source, _Place]) -> Kernel:
    def moved(old: Expr, args: list[Expr]) -> Expr:
        if isinstance(old, Load) and (place := places.get(old.source)):
            return Load(place.whole, place.of(args[:-1]), args[-1])
        return rebuild(old, args)

    if any(load.source in places for load in loads(*kernel.roots)):
        kernel = kernel.with_roots(rewrite(kernel.roots, moved, enter=lambda expr: expr.reads))
    stores = (
        replace(x, target=to.whole, index=to.of(x.index)) if (to := places.get(x.target)) else x
        for x in kernel.stores
    )
    return replace(kernel, stores=tuple(stores))
