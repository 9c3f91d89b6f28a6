"""What a traced function assigns to outside state: rolled back, and then redone by each call.

Counters and logs are the exception. An integer that is only added to, or a container that is only
given Python values, changes while the function is traced and not when its plan is replayed.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jitnet.eager.base import TensorBase
from jitnet.eager.guards.kinds import (
    CONTAINERS,
    MISSING,
    identity_of,
    same,
    same_elements,
    same_items,
)
from jitnet.eager.guards.locations import Access, Location, Tracked, contents_of, fetch, is_traced
from jitnet.eager.guards.state import OutsideState
from jitnet.errors import TraceError
from jitnet.lang.scalars import Size, Symbolic
from jitnet.lang.tracing import current
from jitnet.utils import pytree

Template: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], Any]
"""Builds a value from the objects that a guard found and the extra results of a run."""

_SKIPPED: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
"""For each live guard, the counters and logs that replays of its trace do not update."""


class Assignment(NamedTuple):
    """A write to one location, or with `Access.ELEMENTS` to a whole container or array."""

    owner: int
    """Its position among the objects that the guard finds."""
    access: Access
    key: Any
    value: Template

    def apply(self, found: Sequence[Any], results: Sequence[Any]) -> None:
        """Makes the write for one call."""
        write(found[self.owner], self.access, self.key, self.value(found, results))


def write(owner: Any, access: Access, key: Any, value: Any) -> None:
    """Stores `value` in a location of `owner`, or deletes what is there if it is `MISSING`."""
    if access is Access.ELEMENTS:
        _refill(owner, value)
    elif access is Access.TAIL:
        owner.extend(value)
    elif access is Access.ITEM and value is not MISSING:
        owner[key] = value
    elif value is not MISSING:
        (type if isinstance(owner, type) else object).__setattr__(owner, key, value)
    elif fetch(owner, access, key) is not MISSING:
        owner.__delitem__(key) if access is Access.ITEM else delattr(owner, key)


def _refill(owner: Any, contents: Any) -> None:
    if isinstance(owner, dict):
        if list(owner) != list(contents):
            owner.clear()
        for key, value in contents.items():
            owner[key] = value
    elif isinstance(owner, CONTAINERS):
        owner.clear()  # type: ignore[union-attr]
        (owner.update if isinstance(owner, set) else owner.extend)(contents)  # type: ignore[union-attr]
    else:
        np.asarray(owner)[...] = contents


def _has_changed(tracked: Tracked) -> bool:
    value, before = tracked.value, tracked.snapshot
    if not isinstance(value, CONTAINERS):
        return not same_elements(value, before)
    if isinstance(value, dict) and not same_items(list(value.values()), list(before.values())):
        return True
    return not same_items(list(value), list(before))


def _holds_results(container: Any) -> bool:
    """Whether a tensor of this trace has been put in `container`."""
    leaves = pytree.flatten(list(container))[0]
    return any(isinstance(leaf, TensorBase) and _is_computable(leaf) for leaf in leaves)


def _starts_with(items: list[Any], first: Sequence[Any]) -> bool:
    return same_items(items[: len(first)], list(first))


@dataclass
class Effects:
    """The writes of one trace."""

    state: OutsideState
    assignments: list[Assignment] = field(default_factory=list)
    objects: dict[Tracked, int] = field(default_factory=dict)
    """The outside objects that a run needs, each with its position in the guard's result."""
    results: list[Any] = field(default_factory=list)
    """The traced values that are assigned, which the plan must compute beside its own results."""
    changes_arrays: bool = False
    skipped: dict[Hashable, Any] = field(default_factory=dict)

    def position(self, tracked: Tracked) -> int:
        """Has the guard hand over the present object in the place of `tracked`."""
        return self.objects.setdefault(tracked, len(self.objects))

    def roll_back(self) -> None:
        """Turns what the function has changed into assignments, and restores the first values."""
        undo: list[tuple[Any, Access, Any, Any]] = []
        for tracked in list(self.state.objects.values()):
            owner = tracked.value
            if tracked.appended is not None and _holds_results(owner):
                if type(owner) is list and _starts_with(owner, tracked.snapshot):
                    for source in tracked.appended:
                        self.state.read(source)
                    self._assign(tracked, Access.TAIL, None, owner[len(tracked.snapshot) :])
                    undo.append((owner, Access.ELEMENTS, None, tracked.snapshot))
                    continue
                self.state.read_appended(tracked)
            if tracked.appended is not None:
                self.skipped[id(owner), None] = owner
            elif tracked.escaped and _has_changed(tracked):
                self.changes_arrays |= not isinstance(owner, CONTAINERS)
                if isinstance(owner, CONTAINERS):
                    self._read_all(tracked)
                self._assign(tracked, Access.ELEMENTS, None, contents_of(owner))
                undo.append((owner, Access.ELEMENTS, None, tracked.snapshot))
                continue
            for location in list(tracked.locations.values()):
                if location.stored and self._keep(location):
                    undo.append((owner, location.access, location.key, location.before))
        for arguments in reversed(undo):  # an array's view was copied after the array itself
            write(*arguments)

    def _read_all(self, container: Tracked) -> None:
        for location in container.locations.values():
            location.overwritten = False
        self.state.read_items(container)

    def _keep(self, location: Location) -> bool:
        """Makes an assignment of a stored location, unless it is a counter or has not changed."""
        owner, state = location.owner, self.state
        value = fetch(owner.value, location.access, location.key)
        if not location.overwritten:
            is_integer = type(value) in (int, Size) and (
                type(location.before) is int or location.before is MISSING
            )
            if (
                location.accumulated
                and is_integer
                and not (location in state.reads or location.deferred)
            ):
                self.skipped[id(owner.value), location.key] = owner.value
                if type(value) is Size:
                    write(owner.value, location.access, location.key, value._now)
                return False
            state.read(location)
            if same(value, location.before):
                return False
        self._assign(owner, location.access, location.key, value)
        return True

    def _assign(self, owner: Tracked, access: Access, key: Any, value: Any) -> None:
        self.assignments.append(
            Assignment(self.position(owner), access, key, self._template(value))
        )

    def _template(self, value: Any) -> Template:
        if tracked := self.state.objects.get(identity_of(value)):
            position = self.position(tracked)
            return lambda found, results: found[position]
        if _is_computable(value):
            position = len(self.results)
            self.results.append(value)
            return lambda found, results: results[position]
        if type(value) in (list, dict) or isinstance(value, tuple):
            is_dict = isinstance(value, dict)
            parts = [self._template(item) for item in (value.values() if is_dict else value)]
            structure = type(value), tuple(value) if is_dict else None, (None,) * len(parts)
            return lambda *sources: pytree.unflatten(structure, [part(*sources) for part in parts])
        if isinstance(value, (*CONTAINERS, np.ndarray)):
            original = copy.copy(value)
            return lambda found, results: copy.copy(original)
        return lambda found, results: value

    def register_skipped(self, guard: Any) -> None:
        """Refuses a trace that computes with another's counter or log, and notes its own."""
        state = self.state
        used: dict[Hashable, str] = {
            (id(x.owner.value), x.key): x.name
            for x in state.used
            if x.access is not Access.CALL and isinstance(x.key, Hashable)
        }
        used |= {
            (id(x.owner.value), None): x.name
            for x in state.reads
            if x.access in (Access.LENGTH, Access.KEYS)
        }
        for skipped in list(_SKIPPED.values()):
            for key in skipped.keys() & used.keys():
                raise TraceError(
                    f"`{used[key]}` is a counter or a log that a jitted function updates only "
                    "while it is traced, so nothing can compute with it: use a jn.Variable"
                )
        if self.skipped:
            _SKIPPED[guard] = self.skipped


def _is_computable(value: Any) -> bool:
    """Whether `value` is a tensor or a size of this trace that its plan can give as a result."""
    if isinstance(value, pytree.CustomNode):
        return any(map(_is_computable, pytree.flatten_all(value)[0]))
    if isinstance(value, TensorBase) and is_traced(value):
        return value._data._trace is current() and value._data._node.scope is None
    return isinstance(value, Symbolic)
