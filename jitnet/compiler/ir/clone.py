"""Cloning a graph node with its operands remapped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, TypeVar

from jitnet.compiler.ir.expr import Expr
from jitnet.compiler.ir.graph import Node, Scope

N = TypeVar("N", bound=Node)


def clone_node(
    node: N,
    expr: Callable[[Expr], Expr],
    source: Callable[[Node], Node],
    scope: Callable[[Scope], Scope],
) -> N:
    """Copy `node`, mapping each of its expressions, sources and scopes."""

    def mapped(part: Any) -> Any:
        match part:
            case Expr():
                return expr(part)
            case Node():
                return source(part)
            case Scope():
                return scope(part)
            case tuple():
                return tuple(map(mapped, part))
        return part

    return replace(node, **{f.name: mapped(getattr(node, f.name)) for f in fields(node) if f.init})
