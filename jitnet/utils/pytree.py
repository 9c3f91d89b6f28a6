"""Nested lists, tuples and dicts, taken apart into leaves and put together again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

TreeDef: TypeAlias = tuple[Callable[..., Any], tuple[Hashable, ...] | None, tuple[Any, ...]] | None
"""A container's type, its keys if it has any, and its items' structures; None for a leaf."""


class CustomNode:
    """One thing to its user that is several leaves to a tree, as a complex tensor is."""

    __slots__ = ()

    def _leaves(self) -> tuple[Callable[[list[Any]], Any], Sequence[Any]]:
        """What puts such leaves together again, and the leaves."""
        raise NotImplementedError


def flatten(tree: Any) -> tuple[list[Any], TreeDef]:
    """The leaves of `tree`, and a hashable description of the rest."""
    leaves: list[Any] = []
    return leaves, _describe(tree, leaves)


def _describe(tree: Any, leaves: list[Any]) -> TreeDef:
    if isinstance(tree, list | tuple):
        return type(tree), None, tuple([_describe(item, leaves) for item in tree])
    if isinstance(tree, dict):
        return type(tree), tuple(tree), tuple([_describe(item, leaves) for item in tree.values()])
    if isinstance(tree, CustomNode):
        join, parts = tree._leaves()
        leaves += parts
        return join, None, (None,) * len(parts)
    leaves.append(tree)
    return None


def unflatten(structure: TreeDef, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    return _assemble(structure, iter(leaves))


def _assemble(structure: TreeDef, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure
    items = [_assemble(part, leaves) for part in parts]
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each leaf."""
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))
