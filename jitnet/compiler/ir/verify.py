"""The IR verifier: checks the invariants that every pass must keep, and names the one that did not.

Variables are bound; ranks and types agree; a buffer is written before it is read; constants are
never written, nor are inputs unless donated; every output is written, or else its donor; and
concurrent launches share no buffer that one writes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.expr import ZERO, Expr, Source, loads
from jitnet.compiler.ir.graph import Compute, Input, Node, ancestors
from jitnet.compiler.ir.kernel import Graph, HostLoop, Launch, Steps, storage


class InvalidIR(AssertionError):
    """A pass has broken an invariant of the IR."""


def _report(after: str, errors: Iterator[str]) -> None:
    if error := next(errors, None):
        raise InvalidIR(f"after {after}: {error}")


def verify_graph(after: str, graph: Graph) -> None:
    """Raises `InvalidIR` unless `graph`, which the pass `after` made, is well formed."""
    _report(after, _graph_errors(graph))


def _graph_errors(graph: Graph) -> Iterator[str]:
    for node in ancestors(node for node, _ in graph.outputs):
        if isinstance(node, Input) and node not in graph.inputs:
            yield f"{node} is no input of the graph"
        if isinstance(node, Compute):
            free, scope = node.body.free.difference(node.axes), node.scope
            while scope:
                free, scope = free - {scope.counter}, scope.parent
            if free:
                yield f"{node} has an unbound variable"
            if node.body.dtype != node.dtype or len(node.axes) != len(node.shape):
                yield f"{node} has a body of another type or rank"


class _Accesses(NamedTuple):
    reads: set[Source]
    writes: set[Source]
    free: set[Expr]


class StepVerifier:
    """Checks the steps of one graph after each pass. It walks each kernel only once."""

    def __init__(self, graph: Graph) -> None:
        outputs = enumerate(node for node, _ in graph.outputs)
        self._inputs = set(graph.inputs)
        self._outputs = [node for n, node in outputs if n not in graph.donations]
        self._kept = self._inputs - {graph.inputs[n] for n in graph.donations.values()}
        self._kernels: dict[object, _Accesses] = {}
        self._launches: dict[Launch, _Accesses] = {}
        self._verified: list[object] = []

    def verify(self, after: str, steps: Steps) -> None:
        """Raises `InvalidIR` unless `steps`, which the pass `after` made, are well formed."""
        if self._verified != list(steps):
            written: set[Source] = {*self._inputs}
            _report(after, self._errors(steps, written, set()))
            missing = (x for x in self._outputs if x not in written and ZERO not in x.shape)
            _report(after, (f"the output {node} is never written" for node in missing))
            self._verified = list(steps)

    def _errors(self, steps: Steps, written: set[Source], counters: set[Expr]) -> Iterator[str]:
        level_reads, level_writes = set[Source](), set[Source]()
        for step in steps:
            if isinstance(step, HostLoop):
                yield from self._errors(step.steps, written, {*counters, step.loop.body.counter})
                continue
            if step not in self._launches:
                yield from self._learn(step)
            reads, writes, free = self._launches[step]
            if not free <= counters:
                yield f"the kernel that writes {writes} has an unbound variable"
            if unwritten := reads - written - (writes if step.kernel.sequential else set()):
                yield f"{unwritten} is read before it is written"
            if not step.is_concurrent:
                level_reads, level_writes = set(), set()
            elif raced := (reads | writes) & level_writes or writes & level_reads:
                yield f"concurrent launches race on {raced}"
            level_reads |= reads
            level_writes |= writes
            written |= writes

    def _learn(self, launch: Launch) -> Iterator[str]:
        """Checks what does not depend on the launch's position, and notes what it accesses."""
        kernel = launch.kernel
        if (known := self._kernels.get(kernel.stores)) is None:
            read = loads(*kernel.roots)
            for source, index in {(x.source, len(x.index)) for x in read} | {
                (store.target, len(store.index)) for store in kernel.stores
            }:
                if index != (len(source.shape) if isinstance(source, Node) else 1):
                    yield f"{source} is accessed with {index} indices"
            for store in kernel.stores:
                if store.value.dtype != store.target.dtype or store.mask.dtype != BOOL:
                    yield f"a store to {store.target} has a value or mask of the wrong type"
                if isinstance(x := store.target, Node) and not all(n.is_size for n in x.shape):
                    yield f"the shape of {x} depends on data or on an index"
            known = self._kernels[kernel.stores] = _Accesses(
                {load.source for load in read},
                {store.target for store in kernel.stores},
                {var for root in kernel.roots for var in root.free},
            )
        nodes: dict[Source, Node] = {}
        for source in known.reads | known.writes:
            if isinstance(source, Node):
                nodes[source] = storage(source)
            elif source.serial >= len(launch.operands):
                yield f"{source} has no operand"
            else:
                node = nodes[source] = launch.operands[source.serial]
                if node.dtype.itemsize != source.dtype.itemsize:
                    yield f"{source} stands for {node}, which is {node.dtype}"
        writes: set[Source] = {nodes[source] for source in known.writes}
        if any(node.constant or node in self._kept for node in writes):
            yield f"an input or constant is among the written {writes}"
        reads = (nodes[source] for source in known.reads)
        self._launches[launch] = _Accesses(
            {node for node in reads if not node.constant and ZERO not in node.shape},
            writes,
            known.free.difference(kernel.axes, kernel.counters).union(launch.counters),
        )
