"""`functional_call`: runs a module with plain tensors standing in for its Variables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from jitnet.eager.transforms.caching import transformed
from jitnet.eager.transforms.trees import is_tensor
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError, ShapeError
from jitnet.lang.functions import cast
from jitnet.lang.tracing import current
from jitnet.lang.values import Value, as_value
from jitnet.utils.identity import IdentityKey


@contextmanager
def standing_in(pairs: Sequence[tuple[Variable, Value]]) -> Iterator[None]:
    """Has each Variable read as its value for a block of a trace. Writes last until that ends."""
    trace = current()
    values = {(IdentityKey(variable), "value"): value for variable, value in pairs}
    before, outer = {key: trace.state.get(key) for key in values}, trace.stand_ins
    trace.state.update(values)
    trace.stand_ins = outer | values.keys()
    try:
        yield
    finally:
        trace.stand_ins = outer
        for key, value in before.items():
            if value is None:
                del trace.state[key]
            else:
                trace.state[key] = value


def functional_call(
    module: Any,
    parameters: Mapping[str, Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """`module(*args, **kwargs)`, with the tensors `parameters` in place of those of their names.

    The names are those of `state_dict()`; a tied weight takes the first of its names that is given.
    Gradients go to the given tensors, and what the module writes to a replaced buffer is dropped.
    `args` may be one argument that is no tuple.
    """
    if not hasattr(module, "named_parameters"):
        raise ArgumentError(f"expected a module, but got a {type(module).__name__}")
    if not isinstance(parameters, Mapping):
        raise ArgumentError(
            "the parameters are a dict by name, as dict(module.named_parameters()) is, not a "
            f"{type(parameters).__name__}"
        )
    args = args if isinstance(args, tuple) else (args,)
    return transformed(_with_parameters, module)(dict(parameters), *args, **(kwargs or {}))


def _with_parameters(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    own, (given, *others) = module._state(), args
    values: dict[IdentityKey, Value] = {}
    for name, x in given.items():
        if name not in own:
            raise ArgumentError(f"the module has no {name!r}; its names are {list(own)!s:.300}")
        if not is_tensor(x) or x.shape != own[name].shape:
            came = f"the shape {x.shape}" if is_tensor(x) else f"a {type(x).__name__}"
            raise ShapeError(f"{name!r} takes a tensor of shape {own[name].shape}, not {came}")
        value = as_value(x) if x.dtype == own[name].dtype else cast(as_value(x), own[name].dtype)
        values.setdefault(IdentityKey(own[name]), value)
    with standing_in([(key.target, value) for key, value in values.items()]):
        return module(*others, **kwargs)
