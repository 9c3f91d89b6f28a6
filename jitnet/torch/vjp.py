"""The VJP of a function of traced values, within the trace in progress."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jitnet.lang as jl
from jitnet.compiler.autodiff.reverse import gradients
from jitnet.lang import Value
from jitnet.lang.tracing import current
from jitnet.lang.values import node_of


def vjp(
    function: Callable[..., Value | Sequence[Value]],
    primals: Sequence[Value],
    cotangents: Sequence[Value],
) -> list[Value]:
    """The cotangents of `primals`, given one for each result of `function(*primals)`."""
    leaves = [jl.elementwise(lambda element: element, x) for x in primals]
    results = function(*leaves)
    pairs = zip([results] if isinstance(results, Value) else results, cotangents, strict=True)
    seeds = [(node_of(y), node_of(jl.cast(seed, y.dtype))) for y, seed in pairs]
    found = gradients(seeds, [node_of(x) for x in leaves], current().scope)
    return [
        Value(found[node_of(x)]) if node_of(x) in found else jl.zeros(x.shape, x.dtype)
        for x in leaves
    ]
