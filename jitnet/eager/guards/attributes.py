"""What reading or assigning an attribute does to outside state.

Each method mirrors one Python operation just before it runs, without side effects. An operation
that is not mirrored makes its operands escape: all that it could read of them counts as read.
"""

from __future__ import annotations

import array
import functools
import gc
import io
import operator
import queue
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jitnet.eager.base import TensorBase
from jitnet.eager.guards.kinds import (
    CONTAINERS,
    LRU_CACHE,
    MISSING,
    Author,
    author_of,
    is_constant,
    is_library_module,
)
from jitnet.eager.guards.locations import Access, Location, Tracked, fetch
from jitnet.eager.guards.state import OutsideState
from jitnet.lang.traced import Traced

UNKNOWN: Any = object()
"""A value that the observer has not worked out."""

CONSUMABLE = (Iterator, queue.Queue, queue.SimpleQueue, np.random.Generator, np.random.RandomState)
"""Objects that give something else each time that they are used."""

_BUFFERS = (bytearray, memoryview, array.array)
_DICT_VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_ARRAY_FORM = ("shape", "ndim", "size", "dtype", "itemsize", "nbytes")
NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_BOUND_NATIVE = (types.BuiltinMethodType, types.MethodWrapperType)
_IMMUTABLE_TYPE = 1 << 8
_LONGEST_LOCAL = 256
"""A longer container of the trace's own was filled item by item, and those escaped then."""


class Shadow(NamedTuple):
    """One entry of the observer's copy of the interpreter's stack."""

    value: Any = UNKNOWN
    pending: tuple[Location, ...] = ()
    """The locations that it was computed from, which count as read once it is used."""


_SLOTS = (types.MemberDescriptorType, type(vars(Shadow)["value"]))
"""The descriptors of `__slots__` and of a named tuple's fields."""


class Attributes:
    """Mirrors the operations of one frame."""

    def __init__(self, state: OutsideState) -> None:
        self.state = state
        self.callee: types.CodeType | None = None
        """The observed function whose result will be that of the present operation."""
        self._arrays: list[tuple[Tracked, int]] = []

    def settle(self) -> None:
        """Ends an operation. An array that it did not pass to jitnet was read by numpy."""
        self.callee = None
        while self._arrays:
            tracked, captures = self._arrays.pop()
            if tracked.captures == captures:
                self.state.read_elements(tracked)

    def use(self, shadow: Shadow) -> Any:
        """The value of `shadow`, on which the trace now depends."""
        self.state.use(shadow.pending)
        return shadow.value

    def load(self, owner: Tracked, access: Access, key: Any, name: str | None = None) -> Shadow:
        """The value at a location."""
        return Shadow(*self.state.load(self.state.location(owner, access, key, name)))

    def escape(self, shadows: Iterable[Shadow]) -> Shadow:
        """Hands values to an operation that is not mirrored."""
        pending, seen, getters = [self.use(shadow) for shadow in shadows], set(), []
        while pending:
            value = pending.pop()
            if value is UNKNOWN or id(value) in seen or isinstance(value, TensorBase | Traced):
                continue
            seen.add(id(value))
            pending += self._escaped(value)
            if isinstance(value, operator.attrgetter | operator.methodcaller):
                getters.append(value)
        for getter in getters:  # last, since it may be applied to any of the others
            self.read_anywhere(getter.__reduce__()[1])
        return Shadow()

    def _escaped(self, value: Any) -> Iterable[Any]:
        """Reads one escaping value, and gives those that escape with it."""
        state, tracked = self.state, self.state.find(value)
        if value is getattr or value is hasattr or value is vars:
            return [
                found for x in list(state.objects.values()) for found in self._reflected(x.value)
            ]
        if isinstance(value, _BOUND_NATIVE) and not isinstance(value.__self__, types.ModuleType):
            return [value.__self__, *self._reflected(value.__self__)]
        if tracked and isinstance(value, _DICT_VIEWS):
            return [state.root(x, tracked.name).value for x in gc.get_referents(value)]
        if tracked is None:
            if isinstance(value, CONTAINERS) and len(value) <= _LONGEST_LOCAL:
                return list(fetch(value, Access.VALUES, None))
        elif isinstance(value, CONTAINERS):
            if not isinstance(value, tuple | frozenset):
                state.read_appended(tracked)
                tracked.save()
                tracked.escaped = True
            return [item.value for item in state.read_items(tracked)]
        elif isinstance(value, np.ndarray):
            tracked.save()
            self._arrays.append((tracked, tracked.captures))
        elif isinstance(value, CONSUMABLE) and not isinstance(value, io.IOBase):
            state.consumed = tracked.name
        elif isinstance(value, _BUFFERS) or hasattr(type(value), "__array__"):
            self._read_foreign_array(tracked)
        return self._reflected(value) if isinstance(value, types.SimpleNamespace) else ()

    def _read_foreign_array(self, tracked: Tracked) -> None:
        try:
            self.state.read_elements(tracked)
        except (TypeError, RuntimeError):  # on a GPU, or it needs a gradient
            self.state.consumed = tracked.name

    def _reflected(self, value: Any) -> list[Any]:
        """Reads all attributes of an instance, for code that picks one by a computed name."""
        tracked = self.state.find(value)
        if not tracked or isinstance(value, (*CONTAINERS, TensorBase)) or is_library_module(value):
            return []
        found = []
        if namespace := self.state.namespace(tracked):
            found += [item.value for item in self.state.read_items(namespace)]
        classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
        for kind in (kind for kind in classes if author_of(kind.__module__) is Author.USER):
            names = [name for name in vars(kind) if not name.startswith(("__", "_abc"))]
            found += [self.use(self.attribute(Shadow(value), name)) for name in names]
        return [] if isinstance(value, types.ModuleType) else found

    def reflect(self, value: Any) -> None:
        """Reads all attributes of an instance, and lets them escape."""
        self.escape(map(Shadow, self._reflected(value)))

    def reflect_deeply(self, values: Iterable[Any]) -> None:
        """The same for all the instances below `values`, as a serializer reads them."""
        pending, seen = list(values), set()
        while pending:
            value = pending.pop()
            if id(value) in seen or isinstance(value, type | types.ModuleType):
                continue
            seen.add(id(value))
            if isinstance(value, CONTAINERS):
                is_relevant = len(value) <= _LONGEST_LOCAL or self.state.is_tracked(value)
                pending += fetch(value, Access.VALUES, None) if is_relevant else ()
            elif author_of(type(value).__module__) is Author.USER:
                pending += (found := self._reflected(value))
                self.escape(map(Shadow, found))

    def read_anywhere(self, paths: Iterable[Any]) -> Shadow:
        """Reads attributes of an unknown object, which may be any of the tracked ones."""
        names = [name for path in paths if isinstance(path, str) for name in path.split(".")]
        for name in names:
            for value in self.state.unsearched(name):
                classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
                owners = [kind for kind in classes if _is_mutable(kind) and name in vars(kind)]
                for kind in owners:  # all of them, since the object may be a `super()`
                    self.escape([self.class_attribute(kind, name)])
                if owners or name in _instance_names(value):
                    self.escape([self.attribute(Shadow(value), name)])
        self.callee = None
        return Shadow()

    def class_attribute(self, kind: type, name: str) -> Shadow:
        """Looks `name` up along the method resolution order."""
        pending: tuple[Location, ...] = ()
        for base in kind.__mro__:
            value = vars(base).get(name, MISSING)
            if _is_mutable(base):
                value, sources = self.load(
                    self.state.root(base, base.__name__), Access.ATTRIBUTE, name
                )
                pending += sources
            if value is not MISSING:
                break
        return Shadow(value, pending)

    def attribute(self, owner: Shadow, name: str, default: Shadow | None = None) -> Shadow:
        """`owner.name`, or `default` where that does not exist."""
        value = self.use(owner)
        if value is UNKNOWN:
            return self.read_anywhere([name])
        if isinstance(value, TensorBase | Traced):
            is_form = name == "shape" and hasattr(type(value), "__len__")
            return Shadow(value.shape if is_form else UNKNOWN)  # type: ignore[union-attr]
        if name == "__class__":
            return Shadow(type(value))
        tracked = self.state.find(value)
        if isinstance(value, np.ndarray) and name in _ARRAY_FORM:
            return Shadow(getattr(value, name))
        if isinstance(value, np.ndarray) and name == "T" and tracked:
            return self.load(tracked, Access.ATTRIBUTE, name)
        inherited = self.class_attribute(type(value), name)
        if hasattr(type(inherited.value), "__set__") or isinstance(inherited.value, _SLOTS):
            return self._descriptor(value, name, self.use(inherited))
        own = self._own_attribute(value, tracked, name)
        if own.value is not MISSING:
            return own
        pending = own.pending + inherited.pending
        if inherited.value is not MISSING:
            if isinstance(inherited.value, functools.cached_property):
                self.may_store(value, name)
            found = Shadow(self._bound(inherited.value, value, type(value)), pending)
            return self.escape([found, Shadow(value)]) if found.value is UNKNOWN else found
        if default is None or hasattr(type(value), "__getattr__"):
            return self.escape([Shadow(value, pending), default or Shadow()])
        return Shadow(default.value, pending + default.pending)

    def _own_attribute(self, value: Any, tracked: Tracked | None, name: str) -> Shadow:
        if isinstance(value, type):
            found = self.class_attribute(value, name)
            return found._replace(value=self._bound(found.value, None, value))
        if is_library_module(value):
            getattr(value, name, None)  # a package may import its submodules at first use
        if tracked is None:
            return Shadow(vars(value)[name] if name in _instance_names(value) else MISSING)
        namespace = self.state.namespace(tracked)
        return self.load(namespace, Access.ITEM, name) if namespace else Shadow(MISSING)

    def _bound(self, found: Any, instance: Any, kind: type) -> Any:
        """What an attribute of a class is when it is read through `instance`."""
        if not hasattr(type(found), "__get__"):
            return found
        if isinstance(found, (types.FunctionType, staticmethod, LRU_CACHE, *NATIVE_METHODS)):
            return found.__get__(instance, kind)  # type: ignore[union-attr]
        if isinstance(found, classmethod):
            return types.MethodType(found.__func__, kind)
        return UNKNOWN

    def _descriptor(self, value: Any, name: str, descriptor: Any) -> Shadow:
        """Reads a property, a slot, or an attribute that native code computes."""
        tracked = self.state.find(value)
        if isinstance(descriptor, property):
            self.callee = observed_code(descriptor.fget)
            if self.callee:
                return Shadow()
        elif name == "__dict__" and not isinstance(value, type):
            if tracked:
                self.state.namespace(tracked)
            return Shadow(vars(value))
        elif isinstance(descriptor, (*_SLOTS, types.GetSetDescriptorType)):
            found = getattr(value, name, MISSING)
            if isinstance(value, type):
                self.reflect(value if name == "__dict__" else None)
            elif is_constant(found) or found is getattr(value, name):  # not made anew at each read
                return self.load(tracked, Access.ATTRIBUTE, name) if tracked else Shadow(found)
        return self.escape([Shadow(value)])

    def _assigned(self, value: Any, name: str) -> Location | None:
        """The location that `value.name = ...` writes, if it is an outside one and no property."""
        if (tracked := self.state.find(value)) is None or isinstance(value, TensorBase):
            return None
        descriptor = self.use(self.class_attribute(type(value), name))
        if isinstance(value, type) or isinstance(descriptor, _SLOTS):
            return self.state.location(tracked, Access.ATTRIBUTE, name)
        if hasattr(type(descriptor), "__set__"):
            return None
        namespace = self.state.namespace(tracked)
        return self.state.location(namespace, Access.ITEM, name) if namespace else None

    def store_attribute(self, owner: Shadow, name: str, stored: Shadow) -> None:
        """`owner.name = stored`."""
        value = self.use(owner)
        self.escape([Shadow(stored.value)])
        setter = getattr(type(value).__setattr__, "__module__", "builtins")
        if value is UNKNOWN or author_of(setter) is Author.USER:
            self.may_store(value, name)
        elif location := self._assigned(value, name):
            return self.state.store(location, stored.pending)
        self.escape([stored, Shadow(value)])
        return None

    def may_store(self, value: Any, name: str) -> None:
        """Notes that code which is not mirrored may assign to an attribute of `value`."""
        if value is UNKNOWN:
            candidates = [x.value for x in self.state.objects.values()]
            owners = [x for x in candidates if name in _instance_names(x)]
        else:
            owners = [value]
        for location in filter(None, [self._assigned(owner, name) for owner in owners]):
            self.state.may_store(location)


def observed_code(function: Any) -> types.CodeType | None:
    """The code that calling `function` runs, if its frame will be observed."""
    if isinstance(function, types.MethodType):
        function = function.__func__
    if not isinstance(function, types.FunctionType):
        return None
    is_core = author_of(function.__globals__.get("__name__")) is Author.CORE
    return None if is_core else function.__code__


def _is_mutable(kind: type) -> bool:
    """Whether users change the attributes of the class `kind`."""
    is_theirs = author_of(kind.__module__) in (Author.USER, Author.LAYERS)
    return is_theirs and not kind.__flags__ & _IMMUTABLE_TYPE


def _instance_names(value: Any) -> Any:
    return vars(value) if type(value).__dictoffset__ else ()
