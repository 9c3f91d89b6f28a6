"""Container modules: `ModuleList`, `Sequential` and `ModuleDict`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

from jitnet.errors import ArgumentError, BoundsError
from jitnet.nn.module import Module


def _checked(module: Any) -> Module:
    if not isinstance(module, Module):
        raise ArgumentError(f"expected a Module, but got {module!r}")
    return module


class ModuleList(Module):
    """A list of modules, which are named by their positions."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        super().__init__()
        self.extend(modules)

    def _names(self) -> list[str]:
        return [name for name, _ in self._members(Module)]

    def _name(self, position: int) -> str:
        if not -len(self) <= position < len(self):
            raise BoundsError(f"position {position} is out of range for {len(self)} modules")
        return self._names()[position]

    def __len__(self) -> int:
        return len(self._members(Module))

    def __iter__(self) -> Iterator[Module]:
        return (module for _, module in self._members(Module))

    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            empty = Sequential() if isinstance(self, Sequential) else ModuleList()
            return empty._adding(self._members(Module)[position])
        return getattr(self, self._name(position))

    def __setitem__(self, position: int, module: Module) -> None:
        setattr(self, self._name(position), _checked(module))

    def __delitem__(self, position: int) -> None:
        gone = self._name(position)
        self._refill([member for member in self._members(Module) if member[0] != gone])

    def _adding(self, members: Iterable[tuple[str, Module]]) -> Self:
        """Append modules. A given name is kept, and the others are named by their positions."""
        for position, (name, module) in enumerate(members, len(self)):
            setattr(self, name if name and not name.isdigit() else str(position), module)
        return self

    def _refill(self, members: list[tuple[str, Module]]) -> None:
        for name in self._names():
            delattr(self, name)
        self._adding(members)

    def append(self, module: Module) -> Self:
        """Append a module."""
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        """Append several modules."""
        return self._adding([("", _checked(module)) for module in modules])

    def insert(self, position: int, module: Module) -> None:
        """Insert a module before the one at `position`."""
        members = self._members(Module)
        members.insert(position, ("", _checked(module)))
        self._refill(members)


class Sequential(ModuleList):
    """Runs modules in order, each on the previous result. Pass one dict to give them names."""

    def __init__(self, *modules: Any) -> None:
        named = modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else None
        super().__init__(modules if named is None else ())
        for name, module in (named or {}).items():
            setattr(self, name, _checked(module))

    def forward(self, /, *args: Any, **keywords: Any) -> Any:
        """The first module takes all the arguments."""
        if not len(self):
            return args[0]
        first, *others = self
        result = first(*args, **keywords)
        for module in others:
            result = module(result)
        return result


class ModuleDict(Module, MutableMapping[str, Module]):
    """A dict of modules."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # like any module, equal only to itself

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] = ()) -> None:
        super().__init__()
        self.update(modules)

    def __len__(self) -> int:
        return len(self._members(Module))

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._members(Module))

    def __getitem__(self, name: str) -> Module:
        return dict(self._members(Module))[name]

    def __setitem__(self, name: str, module: Module) -> None:
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise ArgumentError(
                f"a module's name must be a string with no dot, and no method's name, not {name!r}"
            )
        setattr(self, name, _checked(module))

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        delattr(self, name)
