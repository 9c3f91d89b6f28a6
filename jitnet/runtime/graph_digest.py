"""A digest of a graph's whole structure, which is the same in every process that traces it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jitnet.compiler.ir.expr import Expr
from jitnet.compiler.ir.graph import Node, Origin, Scope
from jitnet.compiler.ir.kernel import Graph

_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


class _Opaque(Exception):
    """The graph holds something, such as a function, whose meaning no digest can cover."""


def digest_of(graph: Graph) -> bytes | None:
    """Covers every field of every node and expression. None if it cannot."""
    try:
        return _Describer().digest(graph)
    except _Opaque:
        return None


@functools.cache
def _fields(kind: type[Any]) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


class _Describer:
    """Numbers the objects breadth first, so that a deep graph needs no recursion."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._objects: list[Any] = []
        self._serials: list[int] = []

    def digest(self, graph: Graph) -> bytes:
        rows = [self._row(graph)]
        for item in self._objects:  # which grows meanwhile
            rows.append(self._row(item))
        # Serial numbers depend on what was traced before, and only their order matters.
        ranks = {serial: rank for rank, serial in enumerate(sorted({*self._serials}))}
        text = repr((rows, [ranks[serial] for serial in self._serials]))
        return hashlib.sha256(text.encode(errors="backslashreplace")).digest()

    def _row(self, item: Any) -> list[Any]:
        row = [type(item).__name__]
        for name in _fields(type(item)):  # type: ignore[arg-type]
            if name == "serial":
                self._serials.append(item.serial)
            else:
                row.append(self._value(getattr(item, name)))
        return row

    def _value(self, value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if isinstance(value, Expr | Node | Scope):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self._objects)
                self._objects.append(value)
            return [self._numbers[id(value)]]
        if isinstance(value, tuple):
            return tuple(map(self._value, value))
        if isinstance(value, np.dtype):
            return [value.type.__name__, value.str]
        if isinstance(value, Origin):
            return self._row(value)
        if isinstance(value, Mapping):
            return ["mapping", self._value(tuple(value.items()))]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            content = hashlib.sha256(value.tobytes()).digest()
            return ["array", self._value(value.dtype), value.shape, content]
        raise _Opaque
