"""Custom VJPs: wraps an op's traced results in a node whose gradient is the user's rule."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from jitnet.compiler.ir.dtypes import BOOL
from jitnet.compiler.ir.graph import CustomVJP, GetResult, Node, Origin, Scope, ancestors
from jitnet.eager.base import Composite
from jitnet.eager.guards.observer import observing
from jitnet.eager.jit.watching import guard_as_roots, pin
from jitnet.errors import GradientError
from jitnet.lang.functions import cast
from jitnet.lang.scalars import Scalar, Symbolic
from jitnet.lang.shapes import GraphBreak
from jitnet.lang.tracing import current, name_scope
from jitnet.lang.values import Value, as_value, node_of
from jitnet.utils import pytree


def with_gradient(
    gradient: Callable[..., Any], call: inspect.BoundArguments, result: Any, name: str
) -> Any:
    """The `result` of `call`, whose gradient is `gradient(grad, out, *inputs, **statics)`."""
    arguments = _Template(_arguments_for(gradient, call, name), pytree.flatten_all)
    pin([gradient, *arguments.statics])
    results = _Template(pytree.map_leaves(_as_result, result))
    inside = ancestors(results.nodes, lambda node: node not in arguments.nodes)
    if any(node in current().leaves and node not in arguments.nodes for node in inside):
        raise GradientError(
            f"{name} has its own gradient, so pass it the variables that it captures"
        )

    def rule(
        seeds: Sequence[Node], outputs: Sequence[Node], inputs: Sequence[Node], scope: Scope | None
    ) -> list[Node | None]:
        trace = current()
        outer, trace.scope = trace.scope, scope
        args, statics = arguments.filled(inputs)
        guard_as_roots([gradient, *arguments.statics])
        try:
            with name_scope(Origin(f"{name}_grad")), observing(True):
                cotangents = gradient(
                    results.filled(seeds), results.filled(outputs), *args, **statics
                )
                return _checked(_for_operands(cotangents, args, len(inputs)), inputs, name)
        except GraphBreak:
            raise GradientError(f"the gradient of {name} cannot read a size from data") from None
        finally:
            trace.scope = outer

    place = current().place()
    custom = CustomVJP((), BOOL, arguments.nodes, results.nodes, rule, **place)
    parts = [GetResult(n.shape, n.dtype, custom, i, **place) for i, n in enumerate(results.nodes)]
    return results.filled(parts)


def _as_result(result: Any) -> Any:
    """Convert a scalar result to the 0-d value that the caller gets."""
    is_element = isinstance(result, Scalar) and not isinstance(result, Symbolic)
    return as_value(result) if is_element else result


def _arguments_for(
    gradient: Callable[..., Any], call: inspect.BoundArguments, name: str
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The op's arguments as its gradient takes them. It may leave out defaults that went unused."""
    signature, given = inspect.signature(gradient), set(call.arguments) | set(call.kwargs)
    parameters = signature.parameters.values()
    call.apply_defaults()
    args, keywords = list(call.args), dict(call.kwargs)
    if not any(p.kind == p.VAR_POSITIONAL for p in call.signature.parameters.values()):
        # Statics that the gradient has no positional parameter for go by keyword.
        positional = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) - 2
        names = list(call.signature.parameters)
        while len(args) > max(positional, 0) and not _Template(args[-1]).nodes:
            keywords[names[len(args) - 1]] = args[-1]
            del args[-1]
    if not any(p.kind == p.VAR_KEYWORD for p in parameters):
        wanted = given | set(signature.parameters)
        keywords = {key: value for key, value in keywords.items() if key in wanted}
    try:
        signature.bind("grad", "out", *args, **keywords)
    except TypeError as error:
        raise GradientError(
            f"the gradient of {name} must take (grad, out) and then the arguments of "
            f"{name}{call.signature}, but it takes {signature}: {error}"
        ) from None
    return tuple(args), keywords


class _Template:
    """A pytree whose traced values can be replaced."""

    def __init__(self, tree: Any, flatten: Callable[[Any], Any] = pytree.flatten) -> None:
        leaves, self._structure = flatten(tree)
        self.nodes = tuple(node_of(leaf) for leaf in leaves if isinstance(leaf, Value))
        self.statics = [leaf for leaf in leaves if not isinstance(leaf, Value)]
        self._leaves = [Value if isinstance(leaf, Value) else leaf for leaf in leaves]

    def filled(self, nodes: Sequence[Node]) -> Any:
        values = map(Value, nodes)
        leaves = [next(values) if leaf is Value else leaf for leaf in self._leaves]
        return pytree.unflatten(self._structure, leaves)


def _for_operands(cotangents: Any, args: tuple[Any, ...], count: int) -> list[Any]:
    """One gradient for each operand, from one for each operand or for each argument."""
    several = list(cotangents) if isinstance(cotangents, tuple | list) else [cotangents]
    while len(several) > len(args) and several[-1] is None:  # for statics that went by name
        several.pop()
    found = _aligned(several, args)
    return found if len(found) == count else pytree.flatten(cotangents)[0]


def _aligned(cotangents: Any, like: Any) -> list[Any]:
    """The gradients of the operands within `like`. One None stands for a whole container."""
    if cotangents is None or isinstance(like, Composite):  # whose values are its last operand
        count = len(_Template(like, pytree.flatten_all).nodes)
        return [*[None] * count, *pytree.flatten(cotangents)[0]][1:]
    if isinstance(cotangents, dict) and isinstance(like, dict) and cotangents.keys() == like.keys():
        cotangents, like = [cotangents[key] for key in like], list(like.values())
    are_sequences = isinstance(like, tuple | list) and isinstance(cotangents, tuple | list)
    if are_sequences and len(cotangents) == len(like):
        return [leaf for pair in zip(cotangents, like, strict=True) for leaf in _aligned(*pair)]
    return pytree.flatten(cotangents)[0]


def _checked(cotangents: Sequence[Any], inputs: Sequence[Node], name: str) -> list[Node | None]:
    """Check the count and the shapes of `cotangents`, and cast each to its operand's type."""
    if len(cotangents) != len(inputs):
        raise GradientError(
            f"the gradient of {name} must return {len(inputs)} values, one for each operand "
            f"(None for none), but it returned {len(cotangents)}"
        )
    nodes: list[Node | None] = []
    for number, (cotangent, operand) in enumerate(zip(cotangents, map(Value, inputs), strict=True)):
        value = None if cotangent is None else as_value(cotangent)
        if value is not None and value.shape != operand.shape:
            raise GradientError(
                f"the gradient of {name} gives operand {number} the shape {value.shape}, "
                f"not {operand.shape}"
            )
        nodes.append(None if value is None else node_of(cast(value, operand.dtype)))
    return nodes
