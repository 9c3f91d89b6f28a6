"""Loading state that was saved while weights were tied, into a model that has untied them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from jitnet.eager.variables import Variable


def tied_names(model: Any, saved: Collection[str]) -> dict[str, str]:
    """Map each untied copy in `model` to the name of its origin, if `saved` is in tied form.

    A module's part of the names `saved` is in tied form if it holds the origin of every copy and
    all other parameters, but no copy.
    """
    found: dict[str, str] = {}
    for prefix, module in model._walk():
        origins = {prefix + copy: prefix + origin for copy, origin in module._own_origins().items()}
        names = (prefix + name for name, _ in module.own_parameters())
        is_complete = origins and all(origins.get(name, name) in saved for name in names)
        if is_complete and not any(copy in saved for copy in origins):
            found |= origins
    return found


def untied_state(model: Any, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Add each untied copy's value to `state`. A pruned model may lack the copy's origin."""
    origins = tied_names(model, state)
    absent = set(origins.values()) - model._state().keys()
    kept = {name: value for name, value in state.items() if name not in absent}
    return kept | {copy: state[origin] for copy, origin in origins.items()}


def untied_optimizer_state(model: Any, saved: Collection[str], optimizer: Any, state: Any) -> Any:
    """Convert an optimizer's `state`, saved with tied weights named `saved`, to the untied model.

    Each copy gets the moments of its origin. A state that does not fit is returned unchanged.
    """
    if not (origins := tied_names(model, saved)):
        return state
    groups = optimizer.param_groups
    tied_as = {x: origins.get(name, name) for name, x in model.named_parameters()}
    parameters: list[Variable] = [x for group in groups for x in group["params"]]
    copies = {x for name, x in model.named_parameters() if name in origins}
    leaders: dict[object, Variable] = {}  # a tied weight has its origin's position
    for x in sorted(parameters, key=copies.__contains__):
        leaders.setdefault(tied_as.get(x, id(x)), x)
    leading = set(leaders.values())
    tied_groups = [[x for x in group["params"] if x in leading] for group in groups]
    if list(map(len, tied_groups)) != [len(group["params"]) for group in state["param_groups"]]:
        return state
    positions = {x: n for n, x in enumerate(x for group in tied_groups for x in group)}
    sources = (positions[leaders[tied_as.get(x, id(x))]] for x in parameters)
    pairs = zip(state["param_groups"], groups, strict=True)
    return state | {
        "state": {n: state["state"][old] for n, old in enumerate(sources) if old in state["state"]},
        "param_groups": [settings | {"params": group["params"]} for settings, group in pairs],
    }
