"""Prints the IR after a pass to standard error, if `JITNET_DEBUG` is "passes"."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from textwrap import indent

from jitnet.compiler.ir.graph import Compute, Node, ancestors
from jitnet.compiler.ir.kernel import Graph, HostLoop, Kernel, Step, Steps, Store
from jitnet.compiler.ir.printer import describe, show


def dump(after: str, ir: Graph | Steps | list[Kernel]) -> None:
    """Prints `ir` under the name of the pass or rewrite that made it."""
    if os.environ.get("JITNET_DEBUG") == "passes":
        parts = ancestors(node for node, _ in ir.outputs) if isinstance(ir, Graph) else ir
        lines = (line for part in parts for line in _lines(part))
        print(f"# after {after}", *lines, "", sep="\n", file=sys.stderr)


def _lines(part: Node | Step | Kernel) -> Iterator[str]:
    if isinstance(part, Node):
        shape, sources = ", ".join(map(show, part.shape)), (f"x{x.serial}" for x in part.sources)
        yield f"x{part.serial}: {part.dtype}[{shape}] = {type(part).__name__}({', '.join(sources)})"
        if isinstance(part, Compute):
            yield from describe(Kernel((), (Store(part, part.axes, part.body),))).split("\n")[1:]
    elif isinstance(part, HostLoop):
        count = part.loop.count
        yield f"loop {f'x{count.serial}' if isinstance(count, Node) else show(count)} times:"
        yield from (indent(line, "    ") for step in part.steps for line in _lines(step))
    elif isinstance(part, Kernel):
        records = part.pattern and type(part.pattern).__name__, part.precision
        yield "".join(f"@{record}\n" for record in records if record) + describe(part)
    else:
        operands = ", ".join(f"x{node.serial}" for node in part.operands)
        yield f"{'concurrent ' * part.is_concurrent}launch({operands})  # {part.reason}"
        yield from _lines(part.kernel)
