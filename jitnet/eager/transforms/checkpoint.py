"""`checkpoint`: a function whose gradient computes it again, in place of storing its values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitnet.compiler.autodiff.checkpoint import checkpointed
from jitnet.compiler.ir.dtypes import is_float
from jitnet.compiler.ir.expr import serials
from jitnet.compiler.normalize.builder import GraphBuilder
from jitnet.eager.autograd.marks import traced_node
from jitnet.eager.autograd.tape import RECORDING
from jitnet.eager.jit.dispatch import for_caller
from jitnet.eager.transforms import trees
from jitnet.eager.transforms.caching import transformed
from jitnet.lang.tracing import current
from jitnet.lang.values import Value
from jitnet.utils import pytree


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, of which a gradient keeps only the arguments and what it captures.

    The backward pass computes the rest again, with the same random numbers. Writes to Variables
    happen only once.
    """
    trees.require_callable(f)
    return transformed(_checkpointed, f)


def _checkpointed(f: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    trace, start = current(), next(serials)
    result = f(*args, **kwargs)
    if trace.scope is not None or not (trace.leaves and RECORDING.get()):
        return result  # a loop's gradient computes its body again anyway
    leaves, structure = pytree.flatten(result)
    nodes = enumerate(map(traced_node, leaves))
    outputs = {n: y for n, y in nodes if y and y.serial > start and is_float(y.dtype)}
    results = checkpointed([*outputs.values()], start, trace.leaves, GraphBuilder(**trace.place()))
    for n, node in zip(outputs, results, strict=True):
        leaves[n] = for_caller(Value(node))
    return pytree.unflatten(structure, leaves)
