"""The record of which outside Python state one trace has read and written.

An outside object is one that existed before the trace. Each is reached from a root (the function,
a static argument, a module or a class) along a path of locations, so a guard can find it again
even after its name has been rebound. Objects that the trace makes itself are not tracked.
"""

from __future__ import annotations

import operator
import os
import types
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np

from jitnet.eager.base import TensorBase
from jitnet.eager.guards.kinds import (
    CONTAINERS,
    MISSING,
    SEQUENCES,
    Author,
    author_of,
    constant_key,
    fields_of,
    identity_of,
    is_constant,
    is_library_module,
    is_structural,
    same_elements,
)
from jitnet.eager.guards.locations import Access, CapturedArray, Location, Tracked, fetch, is_traced

T = TypeVar("T")

_TENSOR_FORM = ("_data.shape", "_data.dtype", "device", "_tracked", "_shared")


class OutsideState:
    """The outside objects and locations of one trace."""

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.objects: dict[Hashable, Tracked] = {}
        self.reads: dict[Location, None] = {}
        """The locations whose first value the trace depends on. An owner's source comes first."""
        self.comparisons: dict[tuple[Tracked, Tracked], None] = {}
        """Pairs of objects that the function found not to be one object."""
        self.closures: dict[types.CodeType, list[dict[str, Tracked]]] = {}
        """For each tracked function of some code, its cells by the names of their variables."""
        self.iterated: list[Tracked] = []
        """The containers and arrays that iteration has handed out, and that may be unpacked."""
        self.arrays: dict[Hashable, CapturedArray] = {}
        self.consumed: str | None = None
        """The name of an iterator or a random generator that the function has advanced."""
        self.renewed: str | None = None
        """The name of something that each call must make anew, and so be traced for."""
        self.is_muted = False
        """Whether new frames are ignored, as those of `print` or an import are."""
        self.needs_integers = False
        """Whether a jitted function has asked for the `type` of a symbolic size."""
        self.used: set[Location] = set()
        """The locations of constants that the code itself has named and computed with."""
        self._searched: dict[str, int] = {}
        self._arrays_escaped = False
        self._deferred: list[Location] | None = None
        self.roots = [self.track(value, name, n) for n, (name, value) in enumerate(roots)]

    def release(self) -> None:
        """Lets go of all outside objects now, since the records refer to each other in cycles."""
        for tracked in self.objects.values():
            tracked.locations.clear()
        vars(self).clear()

    def find(self, value: Any) -> Tracked | None:
        """The record of `value`, if it is an outside object. Modules and classes always are."""
        found = self.objects.get(identity_of(value))
        if found is None and (isinstance(value, type | types.ModuleType) or value is os.environ):
            return self.root(value, getattr(value, "__name__", "os.environ"))
        return found

    def root(self, value: Any, name: str) -> Tracked:
        """Tracks an object that no path leads to."""
        tracked = self.track(value, name, None)
        tracked.pinned = True
        return tracked

    def track(self, value: Any, name: str, source: Location | int | None) -> Tracked:
        """Starts the record of an outside object, unless there is one."""
        if (key := identity_of(value)) in self.objects:
            return self.objects[key]
        is_tensor = type(value) is TensorBase._concrete and not is_traced(value)
        tracked = Tracked(value, name, source, pinned=not (is_tensor or is_structural(value)))
        self.objects[key] = tracked
        if isinstance(value, np.ndarray) or (is_tensor and value._bytes is not None):
            names = _TENSOR_FORM if is_tensor else ("shape", "dtype")
            tracked.form = {name: operator.attrgetter(name)(value) for name in names}
        if isinstance(value, types.FunctionType):
            self._track_function(tracked)
        for attribute in fields_of(value):
            self._read_fully(self.location(tracked, Access.ATTRIBUTE, attribute))
        return tracked

    def _track_function(self, tracked: Tracked) -> None:
        function = tracked.value
        cells: dict[str, Tracked] = {}
        self.closures.setdefault(function.__code__, []).append(cells)
        if tracked.pinned:
            return
        for attribute in ("__defaults__", "__kwdefaults__"):
            if defaults := self.read(self.location(tracked, Access.ATTRIBUTE, attribute)):
                self.read_items(defaults)
        if function.__closure__ is None:
            return
        closure = self.read(self.location(tracked, Access.ATTRIBUTE, "__closure__"))
        assert closure is not None
        is_observed = author_of(function.__globals__.get("__name__")) is not Author.CORE
        for position, name in enumerate(function.__code__.co_freevars):
            cell = self.read(self.location(closure, Access.ITEM, position, name))
            assert cell is not None
            cells[name] = cell
            if not is_observed:
                self._read_fully(self.location(cell, Access.ATTRIBUTE, "cell_contents", name))

    def _read_fully(self, location: Location) -> None:
        """Reads a location, and all the containers below it."""
        pending = [self.read(location)]
        seen = set(pending)
        while pending:
            if (tracked := pending.pop()) and isinstance(tracked.value, CONTAINERS):
                items = set(self.read_items(tracked)) - seen
                seen |= items
                pending += items

    def location(
        self, owner: Tracked, access: Access, key: Any = None, name: str | None = None
    ) -> Location:
        """The record of a place in `owner`, which is made at first use."""
        index = access, constant_key(key) if isinstance(owner.value, np.ndarray) else key
        if (found := owner.locations.get(index)) is None:
            is_view = access is Access.ITEM and isinstance(owner.value, np.ndarray)
            is_live = is_view or access in (Access.ATTRIBUTE, Access.CALL)
            before = fetch(owner.value if is_live else owner.initial, access, key)
            found = Location(owner, access, key, before, name or _spelled(owner, access, key))
            owner.locations[index] = found
        return found

    def read(self, location: Location) -> Tracked | None:
        """Makes the trace depend on the first value of `location`; gives it if it is an object."""
        value, is_single = location.before, location.access.value <= Access.CALL.value
        if not is_single or is_constant(value):
            if self._deferred is not None and is_single and value is not MISSING:
                self._deferred.append(location)
            else:
                self.reads[location] = None
            return None
        self.reads[location] = None
        return self.track(value, location.name, location)

    def use(self, locations: Iterable[Location]) -> None:
        """Reads locations whose values the code computes with."""
        for location in locations:
            self.read(location)
            self.used.add(location)

    def load(self, location: Location) -> tuple[Any, tuple[Location, ...]]:
        """The present value of `location`, and the read that using it would make.

        The read of a constant is left pending, since a counter's only use is its own update.
        """
        owner = location.owner
        self.read_appended(owner)
        if not (location.stored or owner.escaped):
            if is_constant(location.before):
                return location.before, (location,)
            self.read(location)
            return location.before, ()
        if self._deferred is not None:
            self._deferred.append(location)
        value = fetch(owner.value, location.access, location.key)
        return value, () if location.overwritten else (location,)

    def store(self, location: Location, sources: Collection[Location]) -> None:
        """Notes an assignment to `location` of a value that was computed from `sources`."""
        if location.access is Access.ITEM:
            self.read_appended(location.owner)
            location.owner.save()
        self.use(source for source in sources if source is not location)
        location.stored, location.accumulated = True, location in sources
        location.overwritten |= not location.accumulated

    def may_store(self, location: Location) -> None:
        """Notes that `location` is read and assigned, if its value turns out to change."""
        if location.access is Access.ITEM:
            location.owner.save()
        location.stored = True

    def unsearched(self, name: str) -> list[Any]:
        """The tracked objects that have not been searched for the attribute `name` yet."""
        found = list(self.objects.values())[self._searched.get(name, 0) :]
        self._searched[name] = len(self.objects)
        skipped = (TensorBase, np.ndarray, types.CellType)
        return [
            x.value
            for x in found
            if not isinstance(x.value, skipped) and not is_library_module(x.value)
        ]

    def read_appended(self, container: Tracked) -> None:
        """Makes a container that was appended to a part of the state, now that it is read."""
        if (sources := container.appended) is not None:
            container.appended, container.escaped = None, True
            for source in sources:
                self.read(source)
            self.read_items(container)

    def read_keys(self, container: Tracked) -> list[Tracked]:
        """Reads the keys of a dict or the members of a set, and gives those that are objects."""
        self.read_appended(container)
        self.read(location := self.location(container, Access.KEYS))
        return [self.root(key, container.name) for key in location.before if not is_constant(key)]

    def read_items(self, container: Tracked) -> list[Tracked]:
        """Reads all items of a container, and gives those that are objects."""
        self.read_appended(container)
        initial = container.initial
        if isinstance(container.value, SEQUENCES):
            self.read(self.location(container, Access.LENGTH))
            keys, found = range(len(initial)), []
        else:
            found = self.read_keys(container)
            if not isinstance(initial, dict):
                return found
            keys = initial  # type: ignore[assignment]
        values = fetch(initial, Access.VALUES, None)
        is_stored = any(location.stored for location in container.locations.values())
        if not is_stored and self._deferred is None and all(map(is_constant, values)):
            self.read(self.location(container, Access.VALUES))
            return found
        locations = [self.location(container, Access.ITEM, key) for key in keys]
        items = [self.read(location) for location in locations if not location.overwritten]
        return found + [item for item in items if item is not None]

    def read_elements(self, array: Tracked) -> None:
        """Makes the trace depend on the contents of an array."""
        array.save()
        array.escaped = self._arrays_escaped = True
        self.read(self.location(array, Access.ELEMENTS))

    def namespace(self, tracked: Tracked) -> Tracked | None:
        """The `__dict__` of an instance or a module, if it has one."""
        if not isinstance(fetch(tracked.value, Access.ATTRIBUTE, "__dict__"), dict):
            return None
        return self.read(self.location(tracked, Access.ATTRIBUTE, "__dict__", tracked.name + "."))

    def pin(self, value: Any) -> None:
        """Guards what `value` holds by identity, for code that keeps it beyond the trace."""
        pending, seen = [self.find(value)], set()
        while pending:
            if (tracked := pending.pop()) is None or tracked in seen:
                continue
            seen.add(tracked)
            if isinstance(tracked.value, types.CellType):
                self.read(self.location(tracked, Access.ATTRIBUTE, "cell_contents"))
            if isinstance(tracked.value, tuple) and not tracked.pinned:
                pending += self.read_items(tracked)
            elif isinstance(tracked.value, types.FunctionType | types.MethodType | types.CellType):
                reads = (x for x in list(tracked.locations.values()) if x in self.reads)
                pending += map(self.read, reads)
            else:
                tracked.pinned = True

    def defer(self, read: Callable[[], T]) -> tuple[T, list[Location] | None]:
        """Calls `read`, which each run of the plan will call again, and so needs no guard.

        Also gives the locations whose values it read; or None if the function has changed one of
        them, in which case only the present result is right. What it found absent is guarded.
        """
        outer, self._deferred = self._deferred, []
        try:
            value, locations = read(), self._deferred
        finally:
            self._deferred = outer
        if any(location.stored or location.owner.escaped for location in locations):
            for location in locations:
                if not location.overwritten:
                    self.read(location)
            return value, None
        for location in locations:
            location.deferred = location.owner.pinned = True
        return value, locations

    def is_tracked(self, value: Any) -> bool:
        """Whether a guard can find `value` again."""
        return identity_of(value) in self.objects

    def capture(self, array: np.ndarray) -> CapturedArray:
        """What stands for `array` among the inputs of the trace."""
        tracked, key = self.find(array), identity_of(array)
        if tracked:
            tracked.captures += 1
        known = self.arrays.get(key)
        may_differ = tracked is None or self._arrays_escaped
        if known is None or (may_differ and not same_elements(array, known.copy)):
            known = self.arrays[key] = CapturedArray(tracked, np.array(array))
        return known

    def depend_on(self, value: Any) -> None:
        """Makes the trace depend on the elements of an array or a tensor, if it is tracked."""
        if tracked := self.objects.get(identity_of(value)):
            if isinstance(value, np.ndarray):
                self.read_elements(tracked)
            elif isinstance(value, TensorBase):
                tracked.pinned = True


def _spelled(owner: Tracked, access: Access, key: Any) -> str:
    if access is Access.ITEM:
        is_namespace = isinstance(key, str) and owner.name[-1:] in ("", ".")
        return owner.name + key if is_namespace else f"{owner.name}[{key!r:.40}]"
    is_named = access is Access.ATTRIBUTE and not key.startswith("_") and key != "cell_contents"
    return f"{owner.name}.{key}" if is_named else owner.name.rstrip(".")
