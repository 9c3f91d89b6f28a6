"""The `oracle` device, which evaluates a traced program in numpy without running any pass on it.

The `reference` device interprets the kernels that the passes make, so it would share their faults.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jitnet.backends.protocol import CommandList, LaunchCommand, Runner, ScheduledKernel, Sizes
from jitnet.backends.reference import ReferenceBackend
from jitnet.compiler.evaluator import evaluate
from jitnet.compiler.ir.dtypes import Array
from jitnet.compiler.ir.graph import Node, Temporary, ancestors
from jitnet.compiler.ir.kernel import Graph, Kernel, Launch
from jitnet.compiler.symbolic.shape_env import ShapeEnv


@dataclass(frozen=True, kw_only=True)
class _Program(Kernel):
    """A whole traced program, in the place of a kernel."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


def as_one_launch(inputs: Sequence[Node], outputs: Sequence[Node]) -> tuple[Graph, Launch]:
    """A graph with a buffer for each output, and the launch that fills them all."""
    buffers, read = [Temporary(x.shape, x.dtype) for x in outputs], set(ancestors(outputs))
    program = _Program((), (), inputs=tuple(inputs), outputs=tuple(outputs))
    operands = (*(node for node in inputs if node in read), *buffers)
    graph = Graph(tuple(inputs), tuple((node, node.shape) for node in buffers))
    return graph, Launch(program, (), "it is an output", operands)


class OracleBackend(ReferenceBackend):
    """A `Backend` for the plans of `as_one_launch`."""

    target = "oracle"

    def schedule(self, kernel: Kernel) -> ScheduledKernel:
        return ScheduledKernel(kernel, "interpreted", "", "", (), ("an index is out of range",))

    def prepare(self, commands: CommandList) -> Callable[[Sizes], Runner]:
        [launch] = commands.steps
        assert isinstance(launch, LaunchCommand)
        program: _Program = launch.kernel.geometry.kernel

        def run(sizes: ShapeEnv, operands: Sequence[Array]) -> int:
            inputs = dict(zip(program.inputs, operands, strict=False))
            results = evaluate(program.outputs, inputs, sizes)
            for output, result in zip(operands[len(program.inputs) :], results, strict=True):
                output[...] = result
            return 1

        return lambda sizes: lambda operands, _: run(ShapeEnv(sizes.numbers), operands)
