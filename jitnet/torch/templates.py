"""Separates the tensors of nested arguments from the rest, in code that Dynamo can trace.

A template is nested tuples, so that it is a constant to Dynamo and can be part of an op's key.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Template: TypeAlias = tuple[Any, ...]


def split(tree: Any, kind: Any, tensors: list[Any], static: Callable[[Any], Any]) -> Template:
    """The template of `tree`. Leaves of `kind` go to `tensors`, and others through `static`."""
    if isinstance(tree, kind):
        tensors.append(tree)
        return ("tensor",)
    if isinstance(tree, dict):
        return "dict", tuple(tree), *[split(x, kind, tensors, static) for x in tree.values()]
    if not isinstance(tree, list | tuple):
        return "static", static(tree)
    items = [split(x, kind, tensors, static) for x in tree]
    if hasattr(tree, "_fields"):
        return "namedtuple", type(tree), *items
    return "list" if isinstance(tree, list) else "tuple", None, *items


def fill(template: Template, tensors: Iterator[Any]) -> Any:
    """The tree that `template` describes, around the next of `tensors`."""
    if template[0] == "tensor":
        return next(tensors)
    if template[0] == "static":
        return template[1]
    items = [fill(item, tensors) for item in template[2:]]
    if template[0] == "dict":
        return dict(zip(template[1], items, strict=True))
    if template[0] == "namedtuple":
        return template[1](*items)
    return items if template[0] == "list" else tuple(items)
