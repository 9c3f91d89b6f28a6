"""The records of outside objects, and of the locations in them that a trace reads or writes."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitnet.eager.base import TensorBase
from jitnet.eager.guards.kinds import (
    CONTAINERS,
    MISSING,
)
from jitnet.lang.traced import Traced
from jitnet.lang.values import Value


class Access(enum.Enum):
    """How a location is read from its owner."""

    ITEM = enum.auto()
    """`owner[key]`. Globals and instance attributes are items of a `__dict__`."""
    ATTRIBUTE = enum.auto()
    """A slot or field; or, of a class, an entry of its own namespace."""
    CALL = enum.auto()
    """The result of a method with no side effects; the key is its name and its arguments."""
    LENGTH = enum.auto()
    KEYS = enum.auto()
    """The keys of a dict, or the members of a set, in order."""
    TYPES = enum.auto()
    """The types of a dict's values."""
    VALUES = enum.auto()
    """All values of a container that holds only constants."""
    ELEMENTS = enum.auto()
    """The contents of an array."""
    TAIL = enum.auto()
    """The items that are appended to a list. They are written, and never read."""


@dataclass(eq=False)
class Tracked:
    """An outside object."""

    value: Any
    name: str
    """How the user's code spells it, for messages."""
    source: Location | int | None
    """Where it was first found: a location, a position among the roots, or None for a constant."""
    pinned: bool
    """Whether the guard requires this very object."""
    locations: dict[Hashable, Location] = field(default_factory=dict)
    snapshot: Any = None
    """Its contents, copied before the function could first change them."""
    escaped: bool = False
    """Whether code that is not observed had it, and so may have changed it."""
    appended: list[Location] | None = None
    """If the function appended to it without reading it: what the new items were computed from."""
    form: dict[str, Any] = field(default_factory=dict)
    """The attributes that an object in its place must share with it."""
    captures: int = 0
    """How often the trace has taken this array as an input."""

    @property
    def initial(self) -> Any:
        """Its contents as they were before the trace."""
        return self.value if self.snapshot is None else self.snapshot

    def save(self) -> None:
        """Takes the snapshot, if there is none yet."""
        if self.snapshot is None:
            self.snapshot = contents_of(self.value)


@dataclass(eq=False)
class Location:
    """One place in an outside object that holds a value."""

    owner: Tracked
    access: Access
    key: Any
    before: Any
    name: str
    stored: bool = False
    overwritten: bool = False
    """Whether what was stored does not depend on `before`."""
    accumulated: bool = False
    """Whether what was stored is `before` plus something."""
    deferred: bool = False
    """Whether the plan reads it at run time."""


@dataclass(eq=False)
class CapturedArray:
    """An array that is an input of the plan, with its elements at the time of capture."""

    tracked: Tracked | None
    copy: np.ndarray


def contents_of(value: Any) -> Any:
    """A shallow copy of a container as a dict or a list, or a copy of an array."""
    if isinstance(value, dict):
        return {key: dict.__getitem__(value, key) for key in value}
    return list(value) if isinstance(value, CONTAINERS) else np.array(value)


def fetch(owner: Any, access: Access, key: Any) -> Any:
    """The value at a location of `owner`."""
    match access:
        case Access.ITEM:
            return dict.get(owner, key, MISSING) if isinstance(owner, dict) else owner[key]
        case Access.ATTRIBUTE if isinstance(owner, type):
            return vars(owner).get(key, MISSING)
        case Access.ATTRIBUTE:
            try:
                return getattr(owner, key)
            except (AttributeError, ValueError):  # the second is an empty cell's
                return MISSING
        case Access.CALL:
            return getattr(owner, key[0])(*key[1:])
        case Access.LENGTH:
            return len(owner)
        case Access.KEYS:
            return tuple(owner)
        case Access.TYPES:
            return tuple(map(type, owner.values()))
        case Access.VALUES:
            return tuple(owner.values() if isinstance(owner, dict) else owner)
    return owner


def is_traced(value: Any) -> bool:
    """Whether `value` exists only within a trace."""
    if isinstance(value, TensorBase):
        return type(getattr(value, "_data", None)) is Value
    return isinstance(value, Traced)
