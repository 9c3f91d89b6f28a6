"""What a call does to outside state.

A Python function's own frame is observed, so its arguments need no guard. Builtins that read only
a part of their arguments are mirrored here. The arguments of all other native code escape.
"""

from __future__ import annotations

import contextvars
import operator
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.eager.guards.attributes import CONSUMABLE, UNKNOWN, Shadow, observed_code
from jitnet.eager.guards.caches import CacheCall, eagerly
from jitnet.eager.guards.containers import Containers
from jitnet.eager.guards.kinds import CONTAINERS, LRU_CACHE, MISSING, Author, author_of, is_constant
from jitnet.eager.guards.locations import Access, is_traced
from jitnet.lang.scalars import Symbolic
from jitnet.lang.tracing import current

_OUTPUT = ("logging", "warnings", "pprint", "traceback")
"""Modules whose functions only write text."""
_APPENDS = ("append", "appendleft", "extend", "add")
_VIEWS = ("reshape", "ravel", "squeeze", "swapaxes", "transpose", "view")
_ITERATORS = (zip, enumerate, reversed)
_BY_SLOT: dict[Any, Any] = {object.__getattribute__: getattr, object.__setattr__: setattr}
_PROTOCOLS_ONLY = (
    "builtins",
    "math",
    "itertools",
    "_operator",
    "_functools",
    "functools",
    "collections",
)
"""Native modules that use an instance only through its special methods, which are observed."""
_NATIVE_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)


def is_output(callee: Any) -> bool:
    """Whether `callee` only prints or logs, so that nothing computes with its arguments."""
    if isinstance(callee, types.MethodType):
        callee = callee.__func__
    module = callee.__module__ if isinstance(callee, types.FunctionType) else None
    return callee is print or str(module).partition(".")[0] in _OUTPUT


class Calls(Containers):
    """Mirrors the operations of one frame, calls included."""

    cache_call: CacheCall | None = None
    """The call of a cached function that is in progress, if it is not mirrored."""

    def settle(self) -> None:
        if call := self.cache_call:
            self.cache_call = None
            self.escape(map(Shadow, call.finish()))
        super().settle()

    def call(self, function: Shadow, args: Sequence[Shadow], consumer: str) -> Shadow:
        """`function(*args)`, whose result goes to the instruction named `consumer`."""
        callee = self.use(function)
        receiver = getattr(callee, "__self__", None) if _is_method(callee) else None
        if isinstance(receiver, CONSUMABLE):
            return self.escape([Shadow(receiver), *args])
        if code := _entry_point(callee):
            for argument in args:
                self.use(argument)
            self.callee = code
            return Shadow()
        found = None
        if receiver is not None and not isinstance(receiver, types.ModuleType):
            found = self._method(receiver, getattr(callee, "__name__", ""), args, consumer)
        elif isinstance(callee, LRU_CACHE | weakref.ref):
            found = self._lookup(callee, "__call__", args)
        elif isinstance(callee, type | types.BuiltinFunctionType | types.WrapperDescriptorType):
            found = self._builtin(_BY_SLOT.get(callee, callee), args, consumer)
        if found:
            return found
        self._watch_cache(callee)
        self.escape([function, *args])
        if _is_extension(callee):
            self.reflect_deeply(argument.value for argument in args)
        return Shadow()

    def call_unpacked(self, function: Shadow, packs: Sequence[Shadow]) -> Shadow:
        """`function(*args, **keywords)`."""
        if code := _entry_point(self.use(function)):
            self.iterate(packs[0])
            self.callee = code
            return Shadow()
        self._watch_cache(function.value)
        return self.escape([function, *packs])

    def _watch_cache(self, callee: Any) -> None:
        cache = callee.__func__ if isinstance(callee, types.MethodType) else callee
        if isinstance(cache, LRU_CACHE) and self.state.is_tracked(cache):
            self.cache_call = CacheCall(cache, self.state)

    def _builtin(self, callee: Any, args: Sequence[Shadow], consumer: str) -> Shadow | None:
        if not args:
            return None
        first, others = args[0], args[1:]
        if callee is getattr or callee is hasattr:
            return self._getattr(callee, first, *others[:2]) if others else None
        if callee in (setattr, delattr) and others:
            return self._setattr(first, others[0], others[1:])
        if callee is len or callee is bool:
            return self.measure(first)
        if callee is str and type(first.value) is int and not others:
            return first._replace(value=str(first.value))
        if callee is vars:
            return self.attribute(first, "__dict__")
        if callee is type and not others:
            return self._type(self.use(first))
        if callee is super and others:
            self.use(first)
            return self.delegate(others[0])
        if callee in (isinstance, issubclass, callable):
            for argument in args:
                self.use(argument)
            return Shadow()
        if callee is next and consumer == "POP_TOP":  # it only counts
            return Shadow()
        if callee in _ITERATORS and consumer == "GET_ITER":
            for argument in args:
                self.iterate(argument)
            return Shadow()
        if callee is id and (tracked := self.state.find(first.value)):
            tracked.pinned = True
            return Shadow()
        if callee is operator.attrgetter or callee is operator.methodcaller:
            names = tuple(map(self.use, args))
            if all(isinstance(name, str) for name in names):
                return Shadow(callee(*names))
            self.read_anywhere(names)
        return None

    def _type(self, value: Any) -> Shadow:
        self.state.needs_integers |= isinstance(value, Symbolic) and current().origin is None
        return Shadow(UNKNOWN if value is UNKNOWN else type(value))

    def _getattr(
        self, callee: Any, owner: Shadow, name: Shadow, default: Shadow | None = None
    ) -> Shadow:
        if not isinstance(self.use(name), str):
            self.reflect(self.use(owner))
            return self.escape(
                [Shadow(getattr) if owner.value is UNKNOWN else owner, default or name]
            )
        if callee is getattr:
            return self.attribute(owner, name.value, default)
        self.use(self.attribute(owner, name.value, Shadow(None)))
        self.callee = None
        return Shadow()

    def _setattr(self, owner: Shadow, name: Shadow, stored: Sequence[Shadow]) -> Shadow:
        if isinstance(self.use(name), str):
            self.store_attribute(owner, name.value, stored[0] if stored else Shadow(MISSING))
            return Shadow(None)
        return self.escape([self.attribute(owner, "__dict__"), *stored])

    def _method(
        self, receiver: Any, name: str, args: Sequence[Shadow], consumer: str
    ) -> Shadow | None:
        tracked, owner = self.state.find(receiver), Shadow(receiver)
        if isinstance(receiver, dict) and name == "get" and args:
            return self.item(owner, args[0], args[1] if args[1:] else Shadow(None))
        if isinstance(receiver, dict) and name in ("items", "keys", "values"):
            return self.iterate(owner, keys_only=name == "keys") if consumer == "GET_ITER" else None
        if isinstance(receiver, CONTAINERS) and tracked is None:
            return self.escape(args)
        if (
            isinstance(receiver, CONTAINERS)
            and name in _APPENDS
            and tracked
            and not tracked.escaped
        ):
            tracked.save()
            sources = [location for argument in args for location in argument.pending]
            tracked.appended = [*(tracked.appended or ()), *sources]
            if any(location in self.state.reads for location in tracked.locations.values()):
                self.state.read_appended(tracked)
            return self.escape(Shadow(argument.value) for argument in args)
        if isinstance(receiver, np.ndarray) and name in _VIEWS and receiver.flags.c_contiguous:
            return self._lookup(receiver, name, args)
        if isinstance(receiver, contextvars.ContextVar) and name == "get":
            return self._lookup(receiver, name, args)
        if isinstance(receiver, str):  # a format string names attributes
            for argument in args:
                self.reflect(argument.value)
        return None

    def _lookup(self, owner: Any, method: str, args: Sequence[Shadow]) -> Shadow | None:
        """Calls a method that gives what it holds, and that a guard may therefore call again."""
        tracked, values = self.state.find(owner), tuple(map(self.use, args))
        if tracked is None or tracked.escaped or not is_constant(values):
            return None
        try:
            with eagerly():  # `call_tracing` lets an op that a cached function calls be observed
                arguments = tracked, Access.CALL, (method, *values)
                location = sys.call_tracing(self.state.location, arguments)
        except Exception:  # the real call, which comes next, raises it again
            return None
        return None if is_traced(location.before) else Shadow(*self.state.load(location))


def _is_extension(callee: Any) -> bool:
    """Whether `callee` is native code that may read any attribute of its arguments."""
    if not isinstance(callee, types.BuiltinFunctionType):
        return False
    module = callee.__module__ or type(callee.__self__).__module__
    return module not in _PROTOCOLS_ONLY and author_of(module) is not Author.CORE


def _is_method(callee: Any) -> bool:
    return isinstance(callee, (types.MethodType, *_NATIVE_METHODS))


def _entry_point(callee: Any) -> types.CodeType | None:
    """The observed code that receives the arguments of a function, a class or a layer."""
    if isinstance(callee, type):
        is_plain = callee.__new__ is object.__new__ or observed_code(callee.__new__)  # type: ignore[comparison-overlap]
        return observed_code(callee.__init__) if is_plain else None  # type: ignore[misc]
    return observed_code(callee) or observed_code(getattr(type(callee), "__call__", None))  # noqa: B004
