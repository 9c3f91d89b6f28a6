"""A dictionary key that compares by object identity."""

from __future__ import annotations

from typing import Any


class IdentityKey:
    """Equal only to a key for the same object, which it keeps alive so that no id is reused."""

    __slots__ = ("target",)

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdentityKey) and other.target is self.target
