"""Hand-written gradients: marking an op's traced results so that a rule replaces derivation."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from jitnet import trees
from jitnet.compiler.dtypes import BOOL
from jitnet.compiler.nodes import Custom, Node, Origin, Part, Scope, ancestors
from jitnet.errors import GradientError
from jitnet.lang.functions import cast
from jitnet.lang.tracing import attributed, current
from jitnet.lang.values import Value, as_value


def with_gradient(
    gradient: Callable[..., Any], call: inspect.BoundArguments, result: Any, name: str
) -> Any:
    """The `result` of `call`, whose gradient is `gradient(grad, out, *inputs, **statics)`."""
    accepted = inspect.signature(gradient).parameters
    given = set(call.arguments)
    call.apply_defaults()
    keywords = {
        key: v
        for key, v in call.kwargs.items()
        if key in given or key in accepted or _is_open(gradient)
    }
    arguments, results = _Template((call.args, keywords)), _Template(result)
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
        try:
            with attributed(Origin(f"{name}_grad")):
                args, statics = arguments.filled(inputs)
                shares = gradient(results.filled(seeds), results.filled(outputs), *args, **statics)
                return _checked(shares, args, inputs, name)
        finally:
            trace.scope = outer

    place = current().place()
    whole = Custom((), BOOL, arguments.nodes, results.nodes, rule, **place)
    return results.filled(
        [Part(n.shape, n.dtype, whole, i, **place) for i, n in enumerate(results.nodes)]
    )


def _is_open(function: Callable[..., Any]) -> bool:
    return any(p.kind == p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


class _Template:
    """A tree whose values can be swapped for others."""

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = trees.flatten(tree)
        self.nodes = tuple(leaf.node for leaf in leaves if isinstance(leaf, Value))
        self._leaves = [Value if isinstance(leaf, Value) else leaf for leaf in leaves]

    def filled(self, nodes: Sequence[Node]) -> Any:
        values = map(Value, nodes)
        return trees.unflatten(
            self._structure, (next(values) if x is Value else x for x in self._leaves)
        )


def _checked(shares: Any, args: Any, inputs: Sequence[Node], name: str) -> list[Node | None]:
    """One gradient for each operand, from one for each operand or for each positional argument."""
    found, given = trees.flatten(shares)[0], trees.flatten(args)[0]
    if len(found) == len(given) != len(inputs):
        found = [share for share, arg in zip(found, given, strict=True) if isinstance(arg, Value)]
    if len(found) != len(inputs):
        raise GradientError(
            f"the gradient of {name} must return {len(inputs)} values, one for each operand "
            f"(None for none), but it returned {len(found)}"
        )
    nodes: list[Node | None] = []
    for number, (share, operand) in enumerate(zip(found, map(Value, inputs), strict=True)):
        if share is not None and (share := as_value(share)).shape != operand.shape:
            raise GradientError(
                f"the gradient of {name} gives operand {number} the shape {share.shape}, "
                f"not {operand.shape}"
            )
        nodes.append(None if share is None else cast(share, operand.dtype).node)
    return nodes
