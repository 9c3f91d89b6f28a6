"""`jvp`: a function's value, and its derivative in one direction, by forward mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitnet.eager.transforms import trees
from jitnet.eager.transforms.caching import transformed
from jitnet.eager.transforms.derivatives import Derivative
from jitnet.errors import ArgumentError


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)` and its Jacobian-vector product with `tangents`; with `has_aux`, also the aux.

    `tangents` has the structure and the shapes of `primals`. A None in it stands for zeros.
    """
    trees.require_callable(f)
    for name, given in ("primals", primals), ("tangents", tangents):
        if not isinstance(given, tuple | list):
            raise ArgumentError(
                f"{name} is a tuple with an item for each argument, not a {type(given).__name__}"
            )
    arguments = trees.with_arrays(tuple(primals)), trees.with_arrays(tuple(tangents), exact=True)
    result: tuple[Any, ...] = transformed(_jvp, f, bool(has_aux))(*arguments)
    return result


def _jvp(f: Callable[..., Any], has_aux: bool, args: Any, _: Any) -> tuple[Any, ...]:
    primals, tangents = args
    derivative = Derivative(f, primals, has_aux)
    pairs = zip(derivative.inputs, trees.aligned(tangents, primals, "tangent"), strict=True)
    found = derivative.push({x: trees.in_form_of(dx, x) for x, dx in pairs if dx is not None})
    return *map(derivative.as_output, found), *[derivative.aux] * has_aux
