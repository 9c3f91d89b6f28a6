"""The structure of a loop's state: scalars or arrays, in tuples, lists and dicts."""

from __future__ import annotations

from typing import Any

from jitnet.lang.complexes import Complex
from jitnet.lang.tracing import trace_error
from jitnet.utils import pytree


def flatten_state(state: Any) -> tuple[list[Any], pytree.TreeDef]:
    """The leaves of `state` and its treedef. A complex number gives two leaves."""
    leaves, structure = pytree.flatten(state)
    if not any(isinstance(x, complex) for x in leaves):
        return leaves, structure
    paired = (Complex.of(x) if isinstance(x, complex) else x for x in leaves)
    return pytree.flatten(pytree.unflatten(structure, paired))


def in_order(state: Any, structure: pytree.TreeDef) -> Any:
    """`state`, with the items of each dict in the order that they have in `structure`."""
    if structure is None:
        return state
    _, keys, parts = structure
    if keys is not None and isinstance(state, dict):
        if state.keys() != set(keys):
            raise trace_error(
                f"a loop's state must keep its keys, but went from {[*keys]} to {[*state]}"
            )
        state = [state[key] for key in keys]
    if isinstance(state, list | tuple) and len(state) == len(parts):
        return list(map(in_order, state, parts))
    return state


def next_leaves(state: Any, structure: pytree.TreeDef, count: int) -> list[Any]:
    """The leaves of what a step has returned, for a state of `structure` with `count` leaves."""
    leaves, returned = flatten_state(in_order(state, structure))
    if len(leaves) == count:
        return leaves
    if pytree.custom_nodes(returned) != pytree.custom_nodes(structure):
        raise trace_error("a loop's state must be complex at every step or at none: start from 0j")
    raise trace_error(f"the step must return {count} values, as many as it was given")
