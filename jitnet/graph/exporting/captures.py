"""The modules and tensors that a net captures, which give an export its weights' names.

The weights themselves come from the trace, so one that this search misses is still exported.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from jitnet.eager.base import TensorBase
from jitnet.eager.jit.dispatch import Op
from jitnet.graph.model import Model
from jitnet.nn.module import Module, first_names

Captures: TypeAlias = list[tuple[str, Any]]

_MAX_DEPTH = 4  # references followed from the net


def find(net: Any) -> Captures:
    """Lists `net` itself, or what it reaches through closures, globals and attributes."""
    return first_names(_reach("", net, _MAX_DEPTH))


def _reach(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Module | TensorBase | np.ndarray):
        yield name, value
    elif depth:
        for inner, x in _members(name, value):
            yield from _reach(inner, x, depth - 1)


def _members(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    match value:
        case Op():
            return [(name, inspect.unwrap(value))]
        case types.MethodType():
            return [(name, value.__self__), (name, value.__func__)]
        case functools.partial():
            return [(name, value.func), (name, value.args), *value.keywords.items()]
        case types.FunctionType() if not (value.__module__ or "").startswith(("jitnet.", "numpy")):
            return _free_variables(value)
        case list() | tuple():
            return [(_dotted(name, n), x) for n, x in enumerate(value)]
        case Mapping():
            return [(_dotted(name, key), x) for key, x in value.items()]
        case type() | types.ModuleType() | types.FunctionType():
            return ()
    return [(_dotted(name, key), x) for key, x in getattr(value, "__dict__", {}).items()]


def _free_variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yields the closure variables of `function`, and the globals that its code loads."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            yield name, cell.cell_contents
    for name in dict.fromkeys(_global_names(function.__code__)):
        yield name, function.__globals__.get(name)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for nested in code.co_consts:
        if isinstance(nested, types.CodeType):
            yield from _global_names(nested)


def _dotted(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


def weight_names(captures: Captures) -> dict[int, str]:
    """Maps each weight's id to its first name, prefixed by its module's if there are several."""
    several = sum(isinstance(x, Module) for _, x in captures) > 1
    names: dict[int, str] = {}
    for name, x in captures:
        if isinstance(x, Module):
            for own, weight in _weights(x):
                names.setdefault(id(weight), _dotted(name if several else "", own))
    return {id(x): name for name, x in captures if hasattr(x, "dtype")} | names


def _weights(x: Module) -> Iterator[tuple[str, Any]]:
    yield from (*x.named_parameters(), *x.named_buffers())
    for prefix, part in x.named_modules():
        if isinstance(part, Model):
            yield from ((_dotted(prefix, n), array) for n, array in part.graph.constants.items())


@contextlib.contextmanager
def eval_mode(captures: Captures) -> Iterator[None]:
    """Calls `eval()` for a block, since a module may override `train`, then restores each mode.

    Modules that are not among `captures` still read `training` as False in an export's trace.
    """
    roots = [x for _, x in captures if isinstance(x, Module)]
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for module, mode in modes:  # parents come first
            module.train(mode)
