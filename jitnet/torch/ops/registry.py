"""The table of converters.

A converter is a function of traced values. It takes the positional arguments of its op's schema,
with the defaults filled in, and those keyword-only ones that it names. It may also name:

    dtype   the type of the (first) result; every result is cast to its type afterwards
    key     a key for `jl.random`, which follows torch's seed and differs in each call
    fake    torch's fake tensor for the first operand, which has its strides
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from jitnet.lang import Value
from jitnet.torch.dtypes import from_torch

F = TypeVar("F", bound=Callable[..., Any])


def _arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        x.name: args[n] if n < len(args) else kwargs.get(x.name, x.default_value)
        for n, x in enumerate(op._schema.arguments)
    }


class Converter:
    """How one op is traced. `when`, given its fake arguments by name, says whether it can be."""

    def __init__(self, function: Callable[..., Any], when: Callable[..., Any] | None) -> None:
        self._function, self._when = function, when
        parameters = inspect.signature(function).parameters.values()
        self.keywords = {x.name for x in parameters if x.kind == x.KEYWORD_ONLY}

    def accepts(self, node: Any) -> bool:
        """Whether it supports the arguments of `node`."""
        if self._when is None and "key" not in self.keywords:
            return True
        fakes = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val", x))
        named = _arguments(node.target, *fakes)
        return named.get("generator") is None and (self._when is None or bool(self._when(named)))

    def __call__(self, node: Any, args: Any, kwargs: Any, key: Value | None) -> Any:
        named, fake = _arguments(node.target, args, kwargs), node.meta["val"]
        positional = [named.pop(x.name) for x in node.target._schema.arguments if not x.kwarg_only]
        if "dtype" in self.keywords:
            named["dtype"] = from_torch((fake if isinstance(fake, torch.Tensor) else fake[0]).dtype)
        if "fake" in self.keywords:
            named["fake"] = node.args[0].meta["val"]
        named["key"] = key
        return self._function(*positional, **{k: x for k, x in named.items() if k in self.keywords})


CONVERTERS: dict[Any, Converter] = {}


def op_named(name: str) -> Any:
    namespace, _, rest = name.rpartition("::")
    packet, _, overload = rest.partition(".")
    return functools.reduce(
        getattr, (namespace or "aten", packet, overload or "default"), torch.ops
    )


def converts(names: str, when: Callable[..., Any] | None = None) -> Callable[[F], F]:
    """Registers a converter for the ops `names`, as in "neg add.Tensor prims::iota"."""

    def register(function: F) -> F:
        CONVERTERS.update(dict.fromkeys(map(op_named, names.split()), Converter(function, when)))
        return function

    return register


def convert_all(table: Mapping[str, Callable[..., Any]]) -> None:
    """Registers several converters."""
    for names, function in table.items():
        converts(names)(function)
