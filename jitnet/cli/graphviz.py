"""The fused graph as Graphviz DOT: a box for each kernel, an arrow for each materialized value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from jitnet.cli.reports import printable
from jitnet.eager.jit.explain import BufferInfo, KernelInfo

_COLOURS = {"contraction": "lightsalmon", "row": "lightblue", "ordered": "khaki"}
_MOST_NODES = 8


def to_dot(kernels: Sequence[KernelInfo]) -> str:
    """The text of a .dot file. Constants are left out."""
    return "\n    ".join(["digraph kernels {", *_boxes(kernels), *_arrows(kernels)]) + "\n}\n"


def _boxes(kernels: Sequence[KernelInfo]) -> Iterator[str]:
    for number, kernel in enumerate(kernels):
        more = len(kernel.nodes) - _MOST_NODES
        title = f"{number}: {kernel.key.partition('|')[0]} ({kernel.schedule})"
        label = _label(title, *kernel.nodes[:_MOST_NODES], *[f"and {more} more"] * (more > 0))
        colour = _COLOURS.get(kernel.schedule, "whitesmoke")
        yield f"kernel{number} [{label} shape=box style=filled fillcolor={colour}]"


def _arrows(kernels: Sequence[KernelInfo]) -> Iterator[str]:
    sources: defaultdict[BufferInfo, list[str]] = defaultdict(list)
    for number, kernel in enumerate(kernels):
        for buffer in kernel.writes:
            sources[buffer].append(f"kernel{number}")
    buffers = dict.fromkeys(b for kernel in kernels for b in (*kernel.reads, *kernel.writes))
    for number, buffer in enumerate(b for b in buffers if b.role in ("input", "output")):
        yield f"{(end := f'{buffer.role}{number}')} [{_label(buffer.role, buffer.form)}]"
        yield from (f"{source} -> {end}" for source in sources[buffer])
        sources[buffer] = sources[buffer] or [end]
    for number, kernel in enumerate(kernels):
        for buffer in kernel.reads:
            for source in sources[buffer]:
                yield f"{source} -> kernel{number} [{_label(buffer.form)}]"


def _label(*lines: str) -> str:
    escaped = (printable(line).replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return 'label="' + "\\n".join(escaped) + '"'
