"""The types that the reverse-mode driver and the VJP rules share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

from jitnet.compiler.ir.graph import Node
from jitnet.compiler.normalize.builder import GraphBuilder

Cotangents: TypeAlias = Mapping[Node, Node]
"""From primal nodes to their cotangents."""
Differentiate: TypeAlias = Callable[[Cotangents, Collection[Node], GraphBuilder], Cotangents]
"""The reverse-mode driver: from the outputs' cotangents and the wanted leaves, to the leaves'."""
