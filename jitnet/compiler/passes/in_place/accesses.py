"""What each flat step reads and writes, and how far a write can be delayed."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from jitnet.compiler.ir.expr import Load, loads
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.ir.kernel import HostLoop, Launch, Step
from jitnet.compiler.symbolic.shape_env import LONG_SYMBOL, estimate


@dataclass(eq=False)
class Access:
    """A step, which a pass may replace, with the buffers that it uses."""

    step: Step

    @functools.cached_property
    def reads(self) -> set[Node]:
        if isinstance(step := self.step, Launch):
            return {step.operands[load.source.serial] for load in loads(*step.kernel.roots)}
        inner = (Access(x).reads for x in step.steps)
        return {*controls(step), *step.loop.carried}.union(*inner)

    @functools.cached_property
    def writes(self) -> set[Node]:
        if isinstance(step := self.step, Launch):
            return {step.operands[store.target.serial] for store in step.kernel.stores}
        return swapped(step).union(*(Access(x).writes for x in step.steps))

    def rename(self, old: Node, new: Node) -> None:
        """Makes the step use the buffer `new` wherever it used `old`."""
        for nodes in (self.reads, self.writes):
            if old in nodes:
                nodes.remove(old)
                nodes.add(new)
                self.step = renamed(self.step, {old: new})


def controls(step: HostLoop) -> list[Node]:
    """The scalars that a host loop itself reads."""
    loop = step.loop
    return [x for x in (loop.count, loop.condition, *step.sizes.values()) if isinstance(x, Node)]


def swapped(step: HostLoop) -> set[Node]:
    """The buffers that a host loop exchanges after each iteration."""
    pairs = zip(step.loop.carried, step.loop.yields, strict=True)
    return {node for pair in pairs if pair[0] is not pair[1] for node in pair}


def renamed(step: Step, names: Mapping[Node, Node]) -> Step:
    """`step` with other buffers in place of the keys of `names`."""

    def each(nodes: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(names.get(node, node) for node in nodes)

    if isinstance(step, Launch):
        return replace(step, operands=each(step.operands))
    loop = replace(step.loop, carried=each(step.loop.carried), yields=each(step.loop.yields))
    return replace(step, loop=loop, steps=tuple(renamed(x, names) for x in step.steps))


def split_dependents(items: Sequence[Access]) -> tuple[list[Access], list[Access]]:
    """Splits `items` into those that may run before the first, and the first with the rest."""
    free, held = list[Access](), list(items[:1])
    reads, writes = set(items[0].reads), set(items[0].writes)
    for item in items[1:]:
        if item.reads & writes or item.writes & writes or item.writes & reads:
            held.append(item)
            reads |= item.reads
            writes |= item.writes
        else:
            free.append(item)
    return free, held


def loads_of(launch: Launch, node: Node) -> list[Load]:
    """The loads of `launch` that read `node`."""
    return [x for x in loads(*launch.kernel.roots) if launch.operands[x.source.serial] is node]


def capacity(node: Node) -> int:
    """The elements of a buffer, for comparison with a part of it. Symbolic axes count as long."""
    return estimate(*node.shape, symbol=LONG_SYMBOL)
