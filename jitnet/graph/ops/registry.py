"""The op registry: maps ONNX node types and opsets to the converters that trace them.

A converter takes the node's inputs by position and its attributes by keyword, so models are
validated against its signature. An omitted input is None, a sequence is a list, and attributes
arrive as Python numbers, strings and lists, with tensors as numpy arrays. It returns one value, or
a tuple with one for each output. A keyword named `outputs` receives their number.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
Body = Callable[[Sequence[Any]], list[Any]]
"""An attribute that is a graph arrives as a function from its inputs to its outputs."""


@dataclass(frozen=True)
class Converter:
    """The function that traces one node type, from opset `since` until a later converter."""

    function: Callable[..., Any]
    since: int = 1
    choices: Mapping[str, Collection[Any]] = field(default_factory=dict)
    """The supported values of each enumerated attribute."""
    lenient: bool = False
    """Whether attributes may also fill parameters that are not keyword-only, as in a user's op."""

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters


CONVERTERS: dict[tuple[str, str], list[Converter]] = {}


def converts(
    op_type: str, since: int = 1, domain: str = "", **choices: Collection[Any]
) -> Callable[[F], F]:
    """Register a converter for `op_type`. Other keywords list an attribute's supported values."""

    def register(function: F) -> F:
        CONVERTERS.setdefault((domain, op_type), []).append(Converter(function, since, choices))
        return function

    return register


def forwards_to(target: Callable[..., Any], without: Collection[str] = ()) -> Callable[[F], F]:
    """Declare that a converter's `**attributes` are the keyword-only parameters of `target`.

    They join its signature, so that nodes are validated against them. `without` excludes some.
    """

    def declare(function: Any) -> Any:
        *own, _ = inspect.signature(function).parameters.values()
        offered = inspect.signature(target).parameters.values()
        shared = [p for p in offered if p.kind == p.KEYWORD_ONLY and p.name not in without]
        function.__signature__ = inspect.Signature([*own, *shared])
        return function

    return declare


def find(domain: str, op_type: str, opset: int) -> Converter | None:
    """The converter for a node type at `opset`, if there is one."""
    fitting = [c for c in CONVERTERS.get((domain, op_type), []) if c.since <= opset]
    return max(fitting, key=lambda converter: converter.since, default=None)
