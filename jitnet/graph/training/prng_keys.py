"""PRNG key threading: each random node gets a key input, new in every run and loop iteration.

    y = RandomNormal()  ->  key = Key(source, *loop counters); y = RandomNormal(key)

A node with no seed follows `jn.seed`. The key of one with a seed comes from that seed and a run
counter, so a model gives the same series of draws each time that it is loaded.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from jitnet.compiler.ir.dtypes import INT64, Array
from jitnet.eager.ops.rng import advanced, next_key
from jitnet.eager.variables import Variable
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode, with_subgraphs
from jitnet.graph.ir.interface import TensorInfo
from jitnet.graph.ops.random import RANDOM_OPS
from jitnet.graph.ops.resolver import Converters
from jitnet.graph.ops.scan import as_loops
from jitnet.graph.ops.scan_steps import DOMAIN

_Constants: TypeAlias = Mapping[str, Array]
_FRESH, _RUN = "jitnet#key", "jitnet#run"
"""The graph inputs that keys derive from: a fresh key, and the run counter."""


class KeySource:
    """Supplies the inputs that `with_keys` adds to a graph; none if it has no random node."""

    def __init__(self, graph: OnnxGraph) -> None:
        self._sources = frozenset(_sources(graph, {}))
        seeded = _RUN in self._sources
        self._run = Variable(np.array(0, INT64), requires_grad=False) if seeded else None

    def next_inputs(self, dropping: bool) -> dict[str, Any]:
        """The key inputs for the next run. `dropping` says that Dropout is in training mode."""
        fed = {_FRESH: next_key()} if dropping or _FRESH in self._sources else {}
        if self._run is not None:
            fed[_RUN] = advanced(self._run)
        return fed


def with_keys(graph: OnnxGraph, converters: Converters) -> OnnxGraph:
    """Rewrites `graph` so that each random node takes a key as its first input."""
    keyed = _KeyThreading(converters).graph(graph, {}, ())
    return replace(keyed, inputs=(*graph.inputs, *(TensorInfo(n, INT64) for n in (_FRESH, _RUN))))


def _source(node: OnnxNode, constants: _Constants) -> str | None:
    """The input that the node's key derives from; None if the node is not random."""
    if node.kind == "Dropout":
        mode = "".join(node.inputs[2:3])
        if not mode or (mode in constants and not constants[mode].any()):
            return None
    if node.kind not in RANDOM_OPS:
        return None
    return _RUN if "seed" in node.attributes else _FRESH


def _sources(graph: OnnxGraph, outer: _Constants) -> Iterator[str]:
    constants = {**outer, **graph.constants}
    for node in graph.nodes:
        if source := _source(node, constants):
            yield source
        for inner in node.subgraphs:
            yield from _sources(inner, constants)


@dataclass(frozen=True)
class _KeyThreading:
    converters: Converters
    sites: dict[OnnxNode, int] = field(default_factory=dict)
    """Numbers the nodes. A Gradient's body shares its nodes, and so repeats their draws."""

    def graph(self, graph: OnnxGraph, outer: _Constants, counters: Sequence[str]) -> OnnxGraph:
        """`counters` name the iteration numbers of the enclosing loops."""
        constants = {**outer, **graph.constants}
        parts = (part for original in graph.nodes for part in as_loops(original))
        nodes = (keyed for node in parts for keyed in self._nodes(node, constants, counters))
        return replace(graph, nodes=tuple(nodes))

    def _nodes(
        self, node: OnnxNode, constants: _Constants, counters: Sequence[str]
    ) -> list[OnnxNode]:
        def inner(graph: OnnxGraph) -> OnnxGraph:
            counter = [graph.inputs[0].name] if node.kind == "Loop" else []
            return self.graph(graph, constants, (*counters, *counter))

        source = _source(node, constants)
        if source is None or self.converters.is_custom(node):
            return [with_subgraphs(node, inner)]
        salt = site = self.sites.setdefault(node, len(self.sites))
        if source == _RUN:
            [salt] = struct.unpack("<q", struct.pack("<d", node.attributes["seed"]))
        key = f"{_FRESH}{site}"
        derive = OnnxNode("Key", (source, *counters), (key,), {"salt": salt}, node.name, DOMAIN)
        return [derive, replace(node, domain=DOMAIN, inputs=(key, *node.inputs))]
