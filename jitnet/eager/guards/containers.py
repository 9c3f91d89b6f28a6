"""What subscripts, iteration and other operations on containers do to outside state."""

from __future__ import annotations

import collections
import operator
from typing import Any

import numpy as np

from jitnet.eager.guards.attributes import (
    NATIVE_METHODS,
    UNKNOWN,
    Attributes,
    Shadow,
    observed_code,
)
from jitnet.eager.guards.kinds import CONTAINERS, MISSING, SEQUENCES, is_constant
from jitnet.eager.guards.locations import Access, Location
from jitnet.lang.scalars import Size


class Containers(Attributes):
    """Mirrors the operations of one frame, those on containers included."""

    def _item_location(self, container: Any, key: Any) -> Location | None:
        """The location `container[key]`, if that is one place in an outside object."""
        if (tracked := self.state.find(container)) is None or key is UNKNOWN:
            return None
        self.state.read_appended(tracked)
        if isinstance(container, dict):
            if not (is_constant(key) or (self.state.is_tracked(key) and key.__hash__ is not None)):
                return None
            self.state.pin(key)
        elif tracked.escaped:
            return None
        elif isinstance(container, SEQUENCES):
            if type(key) not in (int, np.int64) or not -len(container) <= key < len(container):
                return None
            if key < 0:
                self.state.read(self.state.location(tracked, Access.LENGTH))
            key = int(key) % len(container)
        elif not (isinstance(container, np.ndarray) and _is_view(container, key)):
            return None
        return self.state.location(tracked, Access.ITEM, key)

    def item(self, owner: Shadow, index: Shadow, default: Shadow | None = None) -> Shadow:
        """`owner[index]`, or `default` where a dict lacks that key."""
        container, key = self.use(owner), self.use(index)
        getter = getattr(type(container), "__getitem__", None)
        if default is None and (code := observed_code(getter)):
            self.callee = code
            return Shadow()
        if isinstance(container, (*CONTAINERS, np.ndarray)):
            key = _pinned(key)
        if location := self._item_location(container, key):
            found = Shadow(*self.state.load(location))
            if found.value is not MISSING:
                return found
            if default is None and isinstance(container, collections.defaultdict):
                self.escape([self.load(location.owner, Access.ATTRIBUTE, "default_factory")])
                self.state.may_store(location)
            return Shadow(
                default.value if default else UNKNOWN, found.pending + (default or index).pending
            )
        if type(container) in (list, tuple, dict) and is_constant(key):
            tracked = self.state.find(container)
            if tracked is None or tracked.escaped:
                try:
                    return Shadow(container[key])
                except (LookupError, TypeError):
                    return default or Shadow()
        return self.escape([owner, index, default or Shadow()])

    def store_item(self, owner: Shadow, index: Shadow, stored: Shadow) -> None:
        """`owner[index] = stored`."""
        container, key = self.use(owner), self.use(index)
        is_native = isinstance(getattr(type(container), "__setitem__", None), NATIVE_METHODS)
        is_plain = is_native and isinstance(container, list | dict)
        if is_plain and (location := self._item_location(container, key)):
            self.escape([Shadow(stored.value)])
            self.state.store(location, stored.pending)
        else:
            is_local = is_plain and self.state.find(container) is None
            self.escape([index, stored] if is_local else [owner, index, stored])

    def delegate(self, instance: Shadow) -> Shadow:
        """`super()` of `instance`. That of a container leads to native methods."""
        return self.escape([instance] if isinstance(self.use(instance), CONTAINERS) else [])

    def measure(self, shadow: Shadow) -> Shadow:
        """`len(shadow)`, or its truth."""
        value = self.use(shadow)
        if isinstance(value, np.ndarray) and value.size > 1:
            return Shadow()  # its shape is guarded already
        if not isinstance(value, CONTAINERS):
            return self.escape([shadow])
        if tracked := self.state.find(value):
            self.state.read_appended(tracked)
            may_grow = tracked.snapshot is not None and not isinstance(value, SEQUENCES)
            self.state.read(
                self.state.location(tracked, Access.KEYS if may_grow else Access.LENGTH)
            )
        return Shadow()

    def iterate(self, shadow: Shadow, keys_only: bool = True) -> Shadow:
        """Hands the items of `shadow` to observed code, which guards what it reads of them."""
        if not isinstance(value := self.use(shadow), CONTAINERS):
            return self.escape([shadow])
        if (tracked := self.state.find(value)) and keys_only and isinstance(value, dict):
            self.state.read_keys(tracked)
        elif tracked:
            items = self.state.read_items(tracked)
            self.state.iterated += [
                x for x in items if isinstance(x.value, (*CONTAINERS, np.ndarray))
            ]
        return Shadow()

    def unpack(self, shadow: Shadow, count: int | None) -> list[Any]:
        """The items of `shadow` as an assignment to `count` names takes them, if they are known."""
        self.iterate(shadow)
        if shadow.value is UNKNOWN:  # it may be an item of a container that a loop goes over
            iterated, self.state.iterated = self.state.iterated, []
            for tracked in dict.fromkeys(iterated):
                if count in (None, operator.length_hint(tracked.value)):
                    self.iterate(Shadow(tracked.value))
                else:
                    self.state.iterated.append(tracked)
        is_known = isinstance(shadow.value, SEQUENCES) and len(shadow.value) == count
        return list(shadow.value) if is_known else []

    def contains(self, index: Shadow, owner: Shadow) -> Shadow:
        """`index in owner`."""
        container, key = self.use(owner), self.use(index)
        if isinstance(container, dict) and (location := self._item_location(container, key)):
            self.use(Shadow(*self.state.load(location)))
            return Shadow()
        is_local = isinstance(container, CONTAINERS) and self.state.find(container) is None
        return self.escape([index] if is_local else [index, owner])

    def compare_identity(self, first: Shadow, second: Shadow) -> Shadow:
        """`first is second`."""
        values = self.use(first), self.use(second)
        found = [tracked for tracked in map(self.state.find, values) if tracked]
        if any(value is UNKNOWN for value in values):
            for tracked in found:
                tracked.pinned = True
        elif len(set(found)) == 2:
            self.state.comparisons[found[0], found[1]] = None
        return Shadow()


def _pinned(key: Any) -> Any:
    """A subscript with its symbolic sizes as integers, which is how a container will take them."""
    if type(key) is tuple:
        return tuple(map(_pinned, key))
    if type(key) is slice:
        return slice(*_pinned((key.start, key.stop, key.step)))
    return int(key) if type(key) is Size else key


def _is_view(source: np.ndarray, key: Any) -> bool:
    """Whether `source[key]` is one element, or shares the memory of `source`."""
    parts = key if type(key) is tuple else (key,)
    kinds = (int, np.int64, slice, type(None), type(Ellipsis), str)
    if not is_constant(key) or any(type(part) not in kinds for part in parts):
        return False
    try:
        source[key]
    except (LookupError, TypeError, ValueError):
        return False
    return True
