"""Pytrees, as in JAX: nested lists, tuples and dicts, flattened to leaves and rebuilt."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

TreeDef: TypeAlias = tuple[Callable[..., Any], tuple[Hashable, ...] | None, tuple[Any, ...]] | None
"""A container's type, its keys if it has any, and its children's treedefs; None for a leaf."""


class CustomNode:
    """The base of an object that flattens to several leaves, such as a complex tensor."""

    __slots__ = ()

    def _leaves(self) -> tuple[Callable[[list[Any]], Any], Sequence[Any]]:
        """A function that rebuilds the object from its leaves, and the leaves."""
        raise NotImplementedError

    def _parts(self) -> tuple[Any, ...] | None:
        """Its constructor's arguments, if they hold tensors that `_leaves` treats as structure."""
        return None


def flatten(tree: Any) -> tuple[list[Any], TreeDef]:
    """The leaves of `tree`, and its hashable treedef."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, False)


def flatten_all(tree: Any) -> tuple[list[Any], TreeDef]:
    """Like `flatten`, but the treedef holds no tensor, so a sparse pattern is among the leaves.

    What enters or leaves a trace needs this. A transform maps only the leaves of `flatten`.
    """
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, True)


def flatten_present(tree: Any) -> tuple[list[Any], TreeDef]:
    """Like `flatten`, but None is an empty container, as it is in what JAX differentiates."""
    leaves, treedef = flatten(tree)
    return flatten(unflatten(treedef, (_Absent() if x is None else x for x in leaves)))


class _Absent(CustomNode):
    def _leaves(self) -> tuple[Callable[[list[Any]], Any], Sequence[Any]]:
        return _none, ()


def _none(_: list[Any]) -> None:
    return None


@dataclass(frozen=True)
class _Constructor:
    """Rebuilds a node from its `_parts`."""

    kind: type

    def __call__(self, parts: list[Any]) -> Any:
        return self.kind(*parts)


def _flatten(tree: Any, leaves: list[Any], whole: bool) -> TreeDef:
    if isinstance(tree, list | tuple):
        return type(tree), None, tuple([_flatten(item, leaves, whole) for item in tree])
    if isinstance(tree, dict):
        return type(tree), tuple(tree), tuple([_flatten(x, leaves, whole) for x in tree.values()])
    if isinstance(tree, CustomNode):
        if whole and (arguments := tree._parts()):
            children = tuple([_flatten(x, leaves, whole) for x in arguments])
            return _Constructor(type(tree)), None, children
        join, parts = tree._leaves()
        leaves += parts
        return join, None, (None,) * len(parts)
    leaves.append(tree)
    return None


def unflatten(treedef: TreeDef, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    return _unflatten(treedef, iter(leaves))


def _unflatten(treedef: TreeDef, leaves: Iterator[Any]) -> Any:
    if treedef is None:
        return next(leaves)
    kind, keys, parts = treedef
    items = [_unflatten(part, leaves) for part in parts]
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def custom_nodes(treedef: TreeDef) -> list[Callable[..., Any]]:
    """The functions in `treedef` that rebuild a `CustomNode`, which hold its structure."""
    if treedef is None:
        return []
    kind, _, parts = treedef
    return [x for part in parts for x in custom_nodes(part)] if isinstance(kind, type) else [kind]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each leaf."""
    leaves, treedef = flatten(tree)
    return unflatten(treedef, map(function, leaves))
