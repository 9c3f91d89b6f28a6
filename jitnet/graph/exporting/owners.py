"""The modules, models and tensors that a net holds, and their names."""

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

Owners: TypeAlias = list[tuple[str, Any]]

_DEEPEST = 4


def owners_of(net: Any) -> Owners:
    """`net` itself, or else what a function reaches through its closure and its globals."""
    return first_names(_reach("", net, _DEEPEST))


def _reach(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Module | TensorBase | np.ndarray):
        yield name, value
    elif depth:
        for inner, item in _members(name, value):
            yield from _reach(inner, item, depth - 1)


def _members(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    match value:
        case Op():
            return [(name, inspect.unwrap(value))]
        case types.MethodType():
            return [(name, value.__self__), (name, value.__func__)]
        case functools.partial():
            return [(name, value.func), (name, value.args), *value.keywords.items()]
        case types.FunctionType() if not (value.__module__ or "").startswith(("jitnet.", "numpy")):
            return _from_outside(value)
        case list() | tuple():
            return [(_dotted(name, place), item) for place, item in enumerate(value)]
        case Mapping():
            return [(_dotted(name, key), item) for key, item in value.items()]
        case type() | types.ModuleType() | types.FunctionType():
            return ()
    return [(_dotted(name, key), item) for key, item in getattr(value, "__dict__", {}).items()]


def _from_outside(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """What `function` reads from its closure and its module, also in the functions within it."""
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


def weight_names(owners: Owners) -> dict[int, str]:
    """The first name of each weight, by identity. Among several modules, each gives a prefix."""
    several = sum(isinstance(owner, Module) for _, owner in owners) > 1
    names: dict[int, str] = {}
    for name, owner in owners:
        if isinstance(owner, Module):
            for own, weight in _weights(owner):
                names.setdefault(id(weight), _dotted(name if several else "", own))
    return {id(owner): name for name, owner in owners if hasattr(owner, "dtype")} | names


def _weights(owner: Module) -> Iterator[tuple[str, Any]]:
    yield from (*owner.named_parameters(), *owner.named_buffers())
    for prefix, part in owner.named_modules():
        if isinstance(part, Model):
            yield from ((_dotted(prefix, n), array) for n, array in part.graph.constants.items())


@contextlib.contextmanager
def evaluating(owners: Owners) -> Iterator[None]:
    """Calls `eval()` for a block, since a module may override `train`, and then restores each mode.

    Modules that are not among `owners` still read `training` as False in an export's trace.
    """
    roots = [owner for _, owner in owners if isinstance(owner, Module)]
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for module, mode in modes:  # parents come first
            module.train(mode)
