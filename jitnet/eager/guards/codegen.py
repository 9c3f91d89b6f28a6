"""Compiles what a trace has read into one Python function.

For `lambda x: x * config.scale + bias`, where `bias` is a tensor, it is in short:

    def guard(v0):
        if v0.__code__ is not k0: return 2
        v1 = k1["config"]
        if v1 is not k2(): return 4
        if not same(v1.__dict__["scale"], k3): return 5
        v2 = k1["bias"]
        if type(v2) is not k4 or v2._data.shape != k5: return 7
        return (v2,)

A failure returns its line number. Each `k` is a constant, and `k2` is a weak reference.
"""

from __future__ import annotations

import enum
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitnet.eager.guards import kinds
from jitnet.eager.guards.kinds import MISSING, is_constant
from jitnet.eager.guards.locations import Access, Location, Tracked, fetch
from jitnet.eager.guards.state import OutsideState

_HELPERS = {
    name: getattr(kinds, name)
    for name in ("MISSING", "identity_of", "same", "same_elements", "same_items")
} | {"ATTRIBUTE": Access.ATTRIBUTE, "fetch": fetch}


@dataclass(eq=False)
class Guard:
    """The condition under which a trace may be used again."""

    check: Callable[..., tuple[Any, ...] | int]
    """Maps the function and its static arguments to the objects that a run needs, or else to the
    number of the failing line."""
    subjects: dict[int, str]
    """For each line number, the guarded expression as the user wrote it, for messages."""
    references: list[weakref.ref[Any]] = field(default_factory=list)
    """The objects that it requires by identity."""


def failing_guard(subject: str) -> Guard:
    """A guard that always fails, which forces a retrace at the next call."""
    return Guard(lambda *roots: 0, {0: subject})


def compile_guard(state: OutsideState, wanted: Sequence[Tracked], writes: bool) -> Guard:
    """The guard for `state`, which returns the current value of each of `wanted`."""
    writer = _Writer()
    for position, root in enumerate(state.roots):
        writer.bind(root, f"root{position}", root.name)
    for location in state.reads:
        writer.test_location(location, state)
    for first, second in state.comparisons:
        writer.fail_if(f"{writer.name(first)} is {writer.name(second)}", first.name)
    if writes:  # distinct containers may now alias; the 0 keeps the set literal non-empty
        mutable = [name for x, name in writer.names.items() if isinstance(x.value, dict | list)]
        ids = "".join(f"id({name}), " for name in mutable)
        writer.fail_if(f"len({{{ids}0}}) != {len(mutable) + 1}", "a container")
    results = "".join(f"{writer.name(tracked)}, " for tracked in wanted)
    source = "\n".join([
        f"def guard({', '.join(f'root{n}' for n in range(len(state.roots)))}):",
        " try:",
        *(f"  {line}" for line in writer.lines),
        f"  return ({results})",
        " except Exception as error:",
        "  return error.__traceback__.tb_lineno",
    ])  # fmt: skip
    exec(compile(source, "<guard>", "exec"), writer.scope)
    return Guard(writer.scope.pop("guard"), writer.subjects, writer.references)


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.subjects: dict[int, str] = {}
        self.scope: dict[str, Any] = {**_HELPERS, "__name__": __name__}
        self.names: dict[Tracked, str] = {}
        self.references: list[weakref.ref[Any]] = []

    def constant(self, value: Any) -> str:
        self.scope[name := f"k{len(self.scope)}"] = value
        return name

    def name(self, tracked: Tracked) -> str:
        """The variable that holds the present object in the place of `tracked`."""
        if tracked not in self.names:
            self.names[tracked] = self.constant(tracked.value)
        return self.names[tracked]

    @property
    def _line_number(self) -> int:
        return len(self.lines) + 3  # from one, after `def` and `try`

    def add(self, line: str, subject: str) -> None:
        self.subjects[self._line_number] = subject
        self.lines.append(line)

    def fail_if(self, condition: str, subject: str) -> None:
        self.add(f"if {condition}: return {self._line_number}", subject)

    def bind(self, tracked: Tracked, expression: str, subject: str) -> None:
        """Emits a check that `expression` can replace `tracked`."""
        if tracked in self.names or tracked.source is None:  # a second path to the same object
            known = self.name(tracked)
            if isinstance(tracked.value, np.ndarray):
                return self.fail_if(f"identity_of({expression}) != identity_of({known})", subject)
            return self.fail_if(f"{expression} is not {known}", subject)
        self.names[tracked] = variable = f"v{len(self.names)}"
        self.add(f"{variable} = {expression}", subject)
        if conditions := self._differences(tracked, variable):
            self.fail_if(" or ".join(conditions), subject)
        return None

    def _differences(self, tracked: Tracked, variable: str) -> list[str]:
        value = tracked.value
        if tracked.pinned:
            conditions = self._identity_mismatch(value, variable)
            if (
                kinds.author_of(type(value).__module__) is kinds.Author.USER
            ):  # `__class__` may change
                conditions.append(f"type({variable}) is not {self.constant(type(value))}")
        elif isinstance(tracked.source, Location) and _has_fixed_type(tracked.source):
            conditions = []
        else:
            conditions = [f"type({variable}) is not {self.constant(type(value))}"]
        if isinstance(value, types.FunctionType) and not tracked.pinned:
            conditions.append(f"{variable}.__code__ is not {self.constant(value.__code__)}")
            conditions.append(f"{variable}.__globals__ is not {self.constant(value.__globals__)}")
        return conditions + [
            f"{variable}.{name} != {self.constant(x)}" for name, x in tracked.form.items()
        ]

    def _identity_mismatch(self, value: Any, variable: str) -> list[str]:
        hold_strongly = isinstance(value, types.ModuleType | types.FunctionType | type)
        if hold_strongly or not type(value).__weakrefoffset__:
            return [f"{variable} is not {self.constant(value)}"]
        self.references.append(reference := weakref.ref(value))
        return [f"{variable} is not {self.constant(reference)}()", f"{variable} is None"]

    def test_location(self, location: Location, state: OutsideState) -> None:
        """Emits a check that `location` has its first value, or an object that can replace it."""
        owner, before, subject = self.name(location.owner), location.before, location.name
        match location.access:
            case Access.LENGTH:
                self.fail_if(f"len({owner}) != {before}", subject)
            case Access.KEYS if all(type(key) is str for key in before):
                self.fail_if(f"tuple({owner}) != {self.constant(before)}", subject)
            case Access.TYPES:
                self.fail_if(
                    f"tuple(map(type, {owner}.values())) != {self.constant(before)}", subject
                )
            case Access.KEYS | Access.VALUES:
                is_values = location.access is Access.VALUES and isinstance(
                    location.owner.value, dict
                )
                items = f"{owner}.values()" if is_values else owner
                self.fail_if(f"not same_items({items}, {self.constant(before)})", subject)
            case Access.ELEMENTS:
                self.fail_if(f"not same_elements({owner}, {self.constant(before)})", subject)
            case Access.ITEM if before is MISSING:
                self.fail_if(f"{self.constant(location.key)} in {owner}", subject)
            case _ if is_constant(before):
                expression, wanted = self._expression(location, owner), self.constant(before)
                condition = f"(x := {expression}) is not {wanted}"
                is_singleton = before is None or isinstance(before, bool | enum.Enum)
                self.fail_if(
                    condition if is_singleton else f"{condition} and not same(x, {wanted})", subject
                )
            case _:
                self.bind(
                    state.objects[kinds.identity_of(before)],
                    self._expression(location, owner),
                    subject,
                )

    def _expression(self, location: Location, owner: str) -> str:
        value, key = location.owner.value, location.key
        if location.access is Access.CALL:
            return f"{owner}.{key[0]}(*{self.constant(key[1:])})"
        if location.access is Access.ITEM:
            is_subclass = isinstance(value, dict) and type(value) is not dict
            name = self.constant(key)
            return f"dict.get({owner}, {name}, MISSING)" if is_subclass else f"{owner}[{name}]"
        if isinstance(value, type):
            return f"{self.constant(vars(value).get)}({key!r}, MISSING)"
        return (
            f"fetch({owner}, ATTRIBUTE, {key!r})"
            if location.before is MISSING
            else f"{owner}.{key}"
        )


def _has_fixed_type(location: Location) -> bool:
    """Whether `location` is a `__dict__`, a `__closure__` or one of its cells."""
    if location.access is Access.ATTRIBUTE:
        return location.key in ("__dict__", "__closure__")
    source = location.owner.source
    return (
        isinstance(source, Location)
        and source.access is Access.ATTRIBUTE
        and source.key == "__closure__"
    )
