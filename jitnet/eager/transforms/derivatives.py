"""A traced function's derivative at one point, as a linear map in either direction."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jitnet.compiler.autodiff import forward
from jitnet.compiler.autodiff.reverse import gradients
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.graph import Node
from jitnet.compiler.normalize.builder import GraphBuilder
from jitnet.eager.autograd import marks
from jitnet.eager.autograd.tape import recording
from jitnet.eager.guards.observer import observing
from jitnet.eager.transforms import trees
from jitnet.lang.tracing import current
from jitnet.utils import pytree


class Derivative:
    """Traces `f(*primals)`. `inputs` and `outputs` are the nodes of their tensors, in order."""

    def __init__(self, f: Callable[..., Any], primals: Sequence[Any], has_aux: bool) -> None:
        leaves, self.structure = pytree.flatten_present(tuple(primals))
        marks.require_floats(leaves)

        def call(nodes: list[Node]) -> tuple[Any, Any]:
            result = f(*trees.from_nodes(self.structure, nodes))
            output, aux = marks.without_aux(result, has_aux)
            return trees.differentiable(output), aux

        self.inputs, self.output, aux = marks.trace_marked(call, leaves)
        self.aux = marks.as_results(aux)
        with recording(True):
            self.outputs = trees.nodes_of(self.output)

    def as_output(self, nodes: Sequence[Node]) -> Any:
        """The pytree of `nodes`, one for each of `outputs`."""
        return trees.refilled(self.output, [*map(marks.as_result, nodes)])

    def push(self, tangents: Mapping[Node, Node]) -> tuple[list[Node], list[Node]]:
        """The outputs and their tangents, from the tangents of some inputs."""
        with recording(True), observing(False):
            return forward.tangents(self.outputs, tangents, current().scope)


def pulled(cotangents: Sequence[tuple[Node, Node]], inputs: Sequence[Node]) -> list[Node]:
    """The cotangent of each of `inputs`, from (output, cotangent) pairs."""
    graph = GraphBuilder(**current().place())
    with recording(True), observing(False):
        found = gradients([x for x in cotangents if is_float(x[0].dtype)], inputs, graph.scope)
    return [found.get(x) or graph.zeros_like(x) for x in inputs]
