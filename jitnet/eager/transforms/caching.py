"""Makes a function of a rule that works in a trace. Called eagerly, it is jitted.

The jitted function is found by the code under all wrappers, so `vmap(f)(x)` traces once even though
each call makes a new function. Its guards tell apart the functions that share that code. It is
dropped with the module that it runs.
"""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jitnet.eager.guards.kinds import is_structural
from jitnet.eager.jit.decorator import Jit
from jitnet.eager.jit.dispatch import for_caller, map_tensors
from jitnet.eager.jit.retraces import Retraces
from jitnet.lang.tracing import ACTIVE
from jitnet.utils.lru import LRUCache

_MOST_FUNCTIONS = 1024
_MOST_RETRACES = 32  # unrelated closures may share code, so the warning waits for a full cache
_SETTINGS = "_transform_settings"

_JITTED: LRUCache[Hashable, Jit] = LRUCache(_MOST_FUNCTIONS)


def transformed(
    rule: Callable[..., Any],
    f: Any,
    *settings: Any,
    convert: Callable[[Sequence[Any]], Sequence[Any]] = tuple,
) -> Callable[..., Any]:
    """The function `rule(f, *settings, args, kwargs)` of `args` and `kwargs`, which are traced.

    `convert` gets the positional arguments first.
    """

    @functools.wraps(f, updated=())
    def function(*given: Any, **kwargs: Any) -> Any:
        args = tuple(convert(given))
        bound = functools.partial(rule, f, *settings)
        if ACTIVE.get() is not None:
            return bound(*map_tensors(for_caller, (args, kwargs)))
        return _jitted(rule, f, settings)(*args, **kwargs, _transformed=bound)

    vars(function)[_SETTINGS] = rule, repr(settings)
    return function


def _call(*args: Any, _transformed: Callable[..., Any], **kwargs: Any) -> Any:
    return _transformed(args, kwargs)


def _jitted(rule: Callable[..., Any], f: Any, settings: tuple[Any, ...]) -> Jit:
    layers, owners = _layers(f)
    key = rule, repr(settings), *layers, *map(id, owners)
    if (found := _JITTED.lookup(key)) is None:
        found = _JITTED.put(key, Jit(_call))
        found._name = f"the transform of {getattr(f, '__name__', type(f).__name__)}"
        found._retraces = Retraces(found._name, _MOST_RETRACES)
        for owner in (x for x in owners if type(x).__weakrefoffset__):
            weakref.finalize(owner, _JITTED.pop, key, None).atexit = False
    return found


def _layers(f: Any) -> tuple[list[Hashable], list[Any]]:
    """What each wrapper of `f` is, and the objects, such as modules, whose traces it has."""
    layers: list[Hashable] = []
    while True:
        own = getattr(f, "__dict__", {})
        is_code = isinstance(f, types.FunctionType | types.MethodType)
        layers.append((getattr(f, "__code__", None) if is_code else None, own.get(_SETTINGS)))
        if isinstance(f, functools.partial):
            f = f.func
        elif isinstance(f, types.MethodType):
            return layers, [f.__self__]
        elif "__wrapped__" in own:
            f = f.__wrapped__
        else:
            return layers, _captured_modules(f) if is_code else [f]


def _captured_modules(f: types.FunctionType) -> list[Any]:
    """The callable objects in the closure of `f` that a guard requires by identity."""
    found = []
    for cell in f.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is not assigned yet
            if callable(x := cell.cell_contents) and not is_structural(x):
                found.append(x)
    return found
