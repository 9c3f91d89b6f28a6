"""`Module`, the base class of layers and models: a tree of submodules that hold Variables."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

from jitnet.compiler.ir.dtypes import is_float
from jitnet.eager.guards.observer import unobserved
from jitnet.eager.jit.watching import attributes_of_type
from jitnet.eager.tensors import Tensor
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError
from jitnet.lang.tracing import ACTIVE
from jitnet.nn.state import fitted, listed
from jitnet.nn.tied import untied_state
from jitnet.utils.identity import IdentityKey

T = TypeVar("T")
Named: TypeAlias = Iterable[tuple[str, Variable]]


class UnmatchedKeys(NamedTuple):
    """The result of `load_state_dict`: the names that the state lacked, and its extra ones."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A function with weights. Define `forward`, and keep Variables and modules in attributes.

    A subclass that keeps its Variables elsewhere overrides `own_parameters` and `own_buffers`.
    """

    _training: bool
    _buffer_names: frozenset[str] = frozenset()

    forward: Callable[..., Any]

    def __new__(cls, /, *args: Any, **keywords: Any) -> Self:
        module = super().__new__(cls)
        vars(module)["_training"] = True
        return module

    def __init__(self) -> None:
        """`__new__` does the setup, so a subclass need not call this."""

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self.forward(*args, **keywords)

    def __setattr__(self, name: str, value: Any) -> None:
        self._check_replacement(name, value)
        super().__setattr__(name, value)

    @unobserved
    def _check_replacement(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Variable) and not isinstance(value, Variable | None):
            raise ArgumentError(
                f"{name!r} is a Variable, and a {type(value).__name__} in its place would be "
                f"neither trained nor saved: use {name}.assign(value)"
            )

    def _members(self, kind: type[T]) -> list[tuple[str, T]]:
        return attributes_of_type(self, kind)

    def register_buffer(self, name: str, value: Any) -> None:
        """Store `value` as a Variable that is saved and moved with the module, but not trained.

        None stays None, and is not saved.
        """
        self._buffer_names |= {name}
        setattr(self, name, None if value is None else Variable(value, requires_grad=False))

    def own_parameters(self) -> Named:
        """The parameters of this module alone, by name."""
        return [(n, v) for n, v in self._members(Variable) if not self._is_buffer(n, v)]

    def own_buffers(self) -> Named:
        """The buffers of this module alone, by name."""
        return [(n, v) for n, v in self._members(Variable) if self._is_buffer(n, v)]

    def _own_aliases(self) -> Named:
        """Further names under which `freeze` finds this module's parameters."""
        return ()

    def _own_origins(self) -> dict[str, str]:
        """Map each parameter that was untied from another to the name of that other."""
        return {}

    def _is_buffer(self, name: str, variable: Variable) -> bool:
        return name in self._buffer_names or not is_float(variable.dtype)

    def _walk(self, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Module]]:
        """Yield (name prefix, module) for every path in the tree, skipping links to ancestors."""
        if id(self) not in above:
            yield prefix, self
            for name, child in self._members(Module):
                yield from child._walk(f"{prefix}{name}.", (*above, id(self)))

    def _gather(self, own: Callable[[Module], Named]) -> list[tuple[str, Variable]]:
        return [(prefix + name, v) for prefix, module in self._walk() for name, v in own(module)]

    def named_children(self) -> list[tuple[str, Module]]:
        """The modules directly below this one, by name."""
        return first_names(self._members(Module))

    def children(self) -> list[Module]:
        """The modules directly below this one."""
        return [child for _, child in self.named_children()]

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module and all below it, by dotted name."""
        return first_names((prefix[:-1], module) for prefix, module in self._walk())

    def modules(self) -> list[Module]:
        """This module and all below it."""
        return [module for _, module in self.named_modules()]

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module below this one, children first, and then on this one."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def named_parameters(self) -> list[tuple[str, Variable]]:
        """All parameters by dotted name, frozen or not. A tied one appears under its first name."""
        return first_names(self._gather(lambda module: module.own_parameters()))

    def parameters(self) -> list[Variable]:
        """All parameters, frozen or not."""
        return [parameter for _, parameter in self.named_parameters()]

    def named_buffers(self) -> list[tuple[str, Variable]]:
        """All state that is not trained, by dotted name."""
        return first_names(self._gather(lambda module: module.own_buffers()))

    def buffers(self) -> list[Variable]:
        """All state that is not trained."""
        return [buffer for _, buffer in self.named_buffers()]

    @property
    def training(self) -> bool:
        """Whether dropout and batch norm are in training mode. False during an export."""
        modes = export_modes()
        return self._training if modes is None else modes.get(IdentityKey(self), False)

    @training.setter
    def training(self, mode: bool) -> None:
        if (modes := export_modes()) is None:
            vars(self)["_training"] = bool(mode)
        else:
            modes[IdentityKey(self)] = bool(mode)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode of this module and all below it."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Put this module and all below it in evaluation mode."""
        return self.train(False)

    def freeze(self, pattern: str = "*") -> Self:
        """Stop training the parameters whose name, or whose module's name, matches a glob."""
        for parameter in self._matching(pattern):
            parameter.requires_grad, parameter.grad = False, None
        return self

    def unfreeze(self, pattern: str = "*") -> Self:
        """Undo `freeze`."""
        for parameter in self._matching(pattern):
            parameter.requires_grad = True
        return self

    def _matching(self, pattern: str) -> list[Variable]:
        named = self._gather(lambda module: [*module.own_parameters(), *module._own_aliases()])
        found = [
            parameter
            for name, parameter in named
            if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        ]
        if not found and pattern != "*":
            names = listed([name for name, _ in named])
            raise ArgumentError(f"no parameter matches {pattern!r}; the names are {names}")
        return found

    def zero_grad(self) -> None:
        """Set the gradient of every parameter to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def to(self, device: str) -> Self:
        """Move this module to `device`.

        Its Variables keep their identity, so tied weights stay so.
        """
        for _, variable in (*self.own_parameters(), *self.own_buffers()):
            variable._move(device)
        for child in self.children():
            child.to(device)
        return self

    def _state(self) -> dict[str, Variable]:
        return dict(self._gather(lambda module: [*module.own_parameters(), *module.own_buffers()]))

    def state_dict(self) -> dict[str, Tensor]:
        """The current value of each parameter and buffer, under each of its names."""
        return {name: variable.detach() for name, variable in self._state().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> UnmatchedKeys:
        """Assign tensors or arrays by name. If any does not fit, nothing is changed.

        If `strict`, the names must be exactly this module's. A tied weight needs one of its names.
        """
        own, state_dict = self._state(), untied_state(self, state_dict)
        given = {id(own[name]) for name in state_dict if name in own}
        missing = [name for name, variable in own.items() if id(variable) not in given]
        unexpected = [name for name in state_dict if name not in own]
        if strict and (missing or unexpected):
            raise ArgumentError(
                f"the state does not fit this {type(self).__name__}: "
                f"missing {listed(missing)}; unexpected {listed(unexpected)}"
            )
        values = {n: fitted(n, value, own[n]) for n, value in state_dict.items() if n in own}
        for name, value in values.items():
            own[name].assign(value)
        return UnmatchedKeys(missing, unexpected)

    def __repr__(self) -> str:
        settings = ", ".join(
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if isinstance(value, int | float | str | tuple) and not name.startswith("_")
        )
        lines = "".join(f"({name}): {child!r}\n" for name, child in self._members(Module))
        below = lines and "\n" + textwrap.indent(lines, "  ")
        return f"{type(self).__name__}({settings}{below})"


@unobserved
def export_modes() -> dict[IdentityKey, bool] | None:
    trace = ACTIVE.get()
    return None if trace is None else trace.modes


def first_names(pairs: Iterable[tuple[str, T]]) -> list[tuple[str, T]]:
    """Deduplicate (name, object) pairs by identity, keeping each object's first name."""
    first: dict[int, tuple[str, T]] = {}
    for name, item in pairs:
        first.setdefault(id(item), (name, item))
    return list(first.values())
