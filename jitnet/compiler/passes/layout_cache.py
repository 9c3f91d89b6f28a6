"""Layers repeat, so a launch that is like an earlier one takes that one's layout as it is."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

from jitnet.compiler.ir.expr import Expr, Source
from jitnet.compiler.ir.graph import GetResult, Node, Temporary
from jitnet.compiler.ir.kernel import Launch
from jitnet.compiler.passes.winograd import rewrite
from jitnet.compiler.symbolic.renaming import Renaming


class _Precedent(NamedTuple):
    reason: str
    nodes: list[Node]
    launches: list[Launch]


class Precedents:
    """Remembers what `lay_out` makes of each kind of launch, and the strides that it chooses."""

    def __init__(
        self, lay_out: Callable[[Launch], Iterable[Launch]], strides: dict[Source, tuple[Expr, ...]]
    ) -> None:
        self._lay_out, self._strides = lay_out, strides
        self._known: dict[Hashable, _Precedent] = {}

    def launches(self, launch: Launch) -> list[Launch]:
        """What `lay_out` gives for `launch`."""
        kernel = (names := Renaming()).kernel(launch.kernel)
        nodes = [node for node in names.buffers if isinstance(node, Node)]
        if any(isinstance(node, GetResult) for node in nodes):  # it may lie in another's memory
            return list(self._lay_out(launch))
        key = kernel, *((node.shape, node.dtype, self._strides.get(node)) for node in nodes)
        if earlier := self._known.get(key):
            return self._following(earlier, launch, nodes)
        found = list(self._lay_out(launch))
        added = {node for x in found for node in x.operands}.difference(
            nodes, rewrite.TABLES.values()
        )
        # Counters, and constants made from this layer's own, cannot serve another.
        if not any(x.counters for x in found) and not any(node.constant for node in added):
            self._known[key] = _Precedent(launch.reason, nodes, found)
        return found

    def _following(self, earlier: _Precedent, launch: Launch, nodes: list[Node]) -> list[Launch]:
        stand_ins = dict(zip(earlier.nodes, nodes, strict=True))
        self._strides |= {
            new: self._strides[old] for old, new in stand_ins.items() if old in self._strides
        }
        for node in (node for x in earlier.launches for node in x.operands):
            stand_ins.setdefault(node, node if node.constant else Temporary(node.shape, node.dtype))
        return [
            replace(
                x,
                origins=launch.origins,
                reason=launch.reason if x.reason == earlier.reason else x.reason,
                operands=tuple(map(stand_ins.__getitem__, x.operands)),
                condition=x.condition and stand_ins[x.condition],
            )
            for x in earlier.launches
        ]
