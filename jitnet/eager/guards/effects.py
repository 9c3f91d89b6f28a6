"""What a traced function assigns to outside state: rolled back, and then redone by each call.

Counters and logs are the exception. An integer that is only added to, or a container that is only
given Python values, changes while the function is traced and not when its plan is replayed.
"""

from __future__ import annotations

import collections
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

Template: TypeAlias = Callable[[Sequence[Any], list[Any]], Any]
"""Builds a value from the objects that a guard found and the extra results of a run."""

_NATIVE = (collections.OrderedDict, dict, list, collections.deque, set)

_SKIPPED: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
"""For each live guard, the counters and logs that replays of its trace do not update."""


class Assignment(NamedTuple):
    """A write to one location, or with `Access.ELEMENTS` to a whole container or array."""

    owner: int
    """Its position among the objects that the guard finds."""
    access: Access
    key: Any
    value: Template

    def apply(self, found: Sequence[Any], results: list[Any]) -> None:
        """Makes the write for one call."""
        write(found[self.owner], self.access, self.key, self.value(found, results))


def write(owner: Any, access: Access, key: Any, value: Any) -> None:
    """Stores `value` in a location of `owner`, or deletes what is there if it is `MISSING`."""
    if access is Access.ELEMENTS:
        _refill(owner, value)
    elif access is Access.TAIL:
        owner.extend(value)
    elif access is Access.ITEM and value is not MISSING:
        _native(owner).__setitem__(owner, key, value)
    elif value is not MISSING:
        (type if isinstance(owner, type) else object).__setattr__(owner, key, value)
    elif fetch(owner, access, key) is not MISSING:
        _native(owner).__delitem__(owner, key) if access is Access.ITEM else delattr(owner, key)


def _native(container: Any) -> Any:
    """The built-in type of a container. A subclass's own methods have had their effect already."""
    return next(kind for kind in _NATIVE if isinstance(container, kind))


def _refill(owner: Any, contents: Any) -> None:
    if not isinstance(owner, CONTAINERS):
        np.asarray(owner)[...] = contents
        return
    kind = _native(owner)
    if not isinstance(owner, dict) or list(owner) != list(contents):
        kind.clear(owner)
    if isinstance(owner, dict):
        for key, value in contents.items():
            kind.__setitem__(owner, key, value)
    else:
        (kind.update if kind is set else kind.extend)(owner, contents)


def _empty_like(container: Any) -> Any:
    """A new container with the type and the attributes of `container`."""
    kind = _native(container)
    new = kind.__new__(type(container))
    if kind is collections.deque:
        kind.__init__(new, (), container.maxlen)
    elif isinstance(container, collections.defaultdict):
        new.default_factory = container.default_factory
    if getattr(container, "__dict__", None) is container:  # its attributes are its items
        object.__setattr__(new, "__dict__", new)
    elif type(container).__dictoffset__:
        vars(new).update(vars(container))
    return new


def _has_changed(tracked: Tracked) -> bool:
    value, before = tracked.value, tracked.snapshot
    if not isinstance(value, CONTAINERS):
        return not same_elements(value, before)
    if isinstance(value, dict) and not same_items(list(value.values()), list(before.values())):
        return True
    return not same_items(list(value), list(before))


def _holds_results(container: Any) -> bool:
    """Whether a tensor of this trace has been put in `container`."""
    pending, seen = list(container), {id(container)}
    while pending:
        if isinstance(value := pending.pop(), CONTAINERS) and id(value) not in seen:
            seen.add(id(value))
            pending += fetch(value, Access.VALUES, None)
        elif isinstance(value, TensorBase | pytree.CustomNode) and _is_computable(value):
            return True
    return False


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
    """The traced values that are assigned, which the plan must compute beside its own results.

    A None is the place where a call keeps its copy of a container that the function made.
    """
    changes_arrays: bool = False
    skipped: dict[Hashable, Any] = field(default_factory=dict)
    _made: dict[int, tuple[Any, Template]] = field(default_factory=dict)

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
        if isinstance(value, _NATIVE):
            return self._made[id(value)][1] if id(value) in self._made else self._container(value)
        if isinstance(value, tuple):
            parts, structure = (
                [*map(self._template, value)],
                (type(value), None, (None,) * len(value)),
            )
            return lambda *sources: pytree.unflatten(structure, [part(*sources) for part in parts])
        if isinstance(value, np.ndarray):
            original = copy.copy(value)
            return lambda found, results: copy.copy(original)
        return lambda found, results: value

    def _container(self, value: Any) -> Template:
        """Makes a container anew, once for each call, however many places refer to it."""
        position, empty, contents = len(self.results), _empty_like(value), contents_of(value)
        keys = list(contents) if isinstance(contents, dict) else None

        def build(found: Sequence[Any], results: list[Any]) -> Any:
            if results[position] is None:
                results[position] = new = _empty_like(empty)
                items = [part(found, results) for part in parts]
                _refill(new, items if keys is None else dict(zip(keys, items, strict=True)))
            return results[position]

        self.results.append(None)
        self._made[id(value)] = value, build
        parts = [*map(self._template, fetch(contents, Access.VALUES, None))]
        return build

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
