"""The passes, in order."""

from __future__ import annotations

from collections.abc import Sequence

from jitnet.compiler.fusion import fuse
from jitnet.compiler.layout import lay_out
from jitnet.compiler.nodes import Node
from jitnet.compiler.ordering import results_first
from jitnet.compiler.program import Program
from jitnet.compiler.simplification import simplify
from jitnet.compiler.sizes import Guards


def lower(inputs: Sequence[Node], outputs: Sequence[Node], guards: Guards) -> Program:
    """The program that computes traced `outputs` from `inputs`, wherever `guards` hold."""
    operands, results = simplify(inputs, outputs, guards.solution())
    stored = [node for node, _ in results]
    steps = results_first(fuse(stored), set(stored))
    return Program(tuple(operands), tuple(results), lay_out(steps, stored))
