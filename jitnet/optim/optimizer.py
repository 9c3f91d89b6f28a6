"""`Optimizer`, the base class: parameter groups, hyperparameters and per-parameter state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, ClassVar, Self, TypeAlias, cast

import numpy as np

from jitnet.eager.guards.observer import unobserved
from jitnet.eager.jit.watching import watch
from jitnet.eager.ops.arrays import zeros_like
from jitnet.eager.ops.dynamic_numbers import DynamicNumber
from jitnet.eager.tensors import Tensor, tensor
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError, UnsupportedError
from jitnet.lang.tracing import ACTIVE, trace_error
from jitnet.nn.state import listed
from jitnet.optim.views import IN_STEP, Changes, Entries, States, StateVariable, plain
from jitnet.utils import pytree
from jitnet.utils.identity import IdentityKey

Group: TypeAlias = MutableMapping[str, Any]


class Optimizer:
    """The base class of optimizers. A subclass passes on its `defaults`, and defines `step`.

    `params` holds Variables, or dicts with "params" and the hyperparameters that differ for them.
    `param_groups` has those dicts with the defaults filled in, and `state[parameter]` is a dict.
    """

    _has_users_step: ClassVar[bool] = False
    _later_settings: ClassVar[Mapping[str, Any]] = {}
    """The settings that an older state may lack, each with the value that it then has."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        module = getattr(cls.step, "__module__", None) or ""
        if not module.startswith("jitnet.optim.") and not hasattr(cls.step, "_is_users_step"):
            cls.step, cls._has_users_step = _as_users_step(cls.step), True  # type: ignore[method-assign]

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        if not isinstance(defaults, Mapping):
            raise ArgumentError(f"defaults must be a dict, not a {type(defaults).__name__}")
        self.defaults = dict(defaults)
        self.param_groups: list[Group] = []
        self.state: MutableMapping[Any, Any] = {}
        watch(lambda: not self.state)  # an optimizer made under jit starts anew at each call
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise ArgumentError(
                f"params must be like model.parameters(), not a {type(params).__name__}"
            )
        if not (items := list(params)):
            raise ArgumentError(
                "an optimizer needs at least one parameter, but got none; "
                'a loaded model has parameters only with mode="train"'
            )
        for group in items if isinstance(items[0], Mapping) else [{"params": items}]:
            self.add_param_group(group)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state" and self._has_users_step and isinstance(value, dict):
            value = States(value, self._changes)  # also for a subclass that sets its own
        super().__setattr__(name, value)

    @functools.cached_property
    def _changes(self) -> Changes:
        return Changes()

    def _check(self, group: Group) -> None:
        """Raise if a hyperparameter of `group` has a value that the update rule does not take."""

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add a group: a dict with "params" and the hyperparameters that differ for them."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise ArgumentError('a parameter group must be a dict with the key "params"')
        given = param_group["params"]
        parameters = [given] if isinstance(given, Tensor) else list(given)
        if strays := [type(p).__name__ for p in parameters if not isinstance(p, Variable)]:
            raise ArgumentError(f"only Variables can be optimized, not a {strays[0]}")
        everything = [*self.parameters(), *parameters]
        if len(set(everything)) < len(everything):
            raise ArgumentError("a parameter is given twice, and would take two steps for one")
        group = {**self.defaults, **param_group, "params": parameters}
        self._check(group)
        self.param_groups.append(Entries(group, self._changes) if self._has_users_step else group)

    def parameters(self) -> list[Variable]:
        """The parameters of all groups, in order."""
        return [parameter for group in self.param_groups for parameter in group["params"]]

    @property
    def lr(self) -> float:
        """The learning rate of the first group. Setting it sets that of every group."""
        rate = self.param_groups[0]["lr"]
        return cast(float, rate) if isinstance(rate, DynamicNumber) else float(rate)

    @lr.setter
    def lr(self, rate: float) -> None:
        if hasattr(self, "param_groups"):  # a subclass may set it before it calls `__init__`
            self._set_rates([rate] * len(self.param_groups))

    def _set_rates(self, rates: Iterable[float]) -> None:
        if ACTIVE.get() is not None:  # only the call that traces would set it
            raise trace_error("a rate cannot be set under @jn.jit: set it between calls")
        changed = list(zip(self.param_groups, rates, strict=True))
        for group, rate in changed:
            self._check({**group, "lr": rate})
        for group, rate in changed:
            group["lr"] = rate

    def _note_scheduled(self) -> None:
        """Under `@jn.jit` the new rate is set after the call, so a later `step` must refuse."""
        if trace := ACTIVE.get():
            trace.state[IdentityKey(self), "scheduled"] = None

    @unobserved
    def _check_not_scheduled(self) -> None:
        if (trace := ACTIVE.get()) and (IdentityKey(self), "scheduled") in trace.state:
            raise trace_error("under @jn.jit, a schedule's step() must come after its optimizer's")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set all gradients to None or, if not `set_to_none`, existing ones to zero."""
        for parameter in self.parameters():
            gone = set_to_none or parameter.grad is None
            parameter.grad = None if gone else zeros_like(parameter.detach())

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. `closure` is called first, and its result, a loss, is returned."""
        raise UnsupportedError(
            f"{type(self).__name__} has no update rule: define step() in a subclass, and write "
            "the parameters with Variable.assign or in place"
        )

    def to(self, device: str) -> Self:
        """Move the parameters and their state."""
        for parameter in self.parameters():
            parameter._move(device)
        for entries in _dicts(plain(self.state)):
            for name, value in entries.items():
                leaves = pytree.flatten(value)[0]
                if not isinstance(value, dict) and any(isinstance(x, Tensor) for x in leaves):
                    entries[name] = pytree.map_leaves(lambda x: _moved(x, device), value)
        return self

    def state_dict(self) -> dict[str, Any]:
        """The hyperparameters, and the state of each parameter keyed by its index."""
        indices = {parameter: index for index, parameter in enumerate(self.parameters())}
        states = plain(self.state)
        state = {index: states[p] for p, index in indices.items() if p in states}
        state |= {key: x for key, x in states.items() if not isinstance(key, Variable)}
        groups = [
            {**plain(group), "params": [indices[p] for p in group["params"]]}
            for group in self.param_groups
        ]
        parts = {"kind": type(self).__name__, "state": state, "param_groups": groups}
        snapshot: dict[str, Any] = pytree.map_leaves(_detached, parts)
        return snapshot

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a result of `state_dict`. If anything does not fit, nothing is changed."""
        parts, kind = ["kind", "state", "param_groups"], type(self).__name__
        if not set(parts) <= set(state_dict):
            raise ArgumentError(f"a state needs {listed(parts)}, not {listed([*state_dict])}")
        if state_dict["kind"] != kind:
            raise ArgumentError(f"the state is that of {state_dict['kind']}, not {kind}")
        groups = self._fitted_groups(state_dict["param_groups"])
        given = self._fitted_states(state_dict["state"])
        # A jitted step holds references to these dicts and Variables, so change them in place.
        states, device = plain(self.state), next((p.device for p in self.parameters()), "cpu")
        for group, settings in zip(self.param_groups, groups, strict=True):
            _refill(plain(group), settings | {"params": None}, device)
            group["params"] = settings["params"]
        _refill(states, given, device)

    def _fitted_groups(self, saved: list[Group]) -> list[dict[str, Any]]:
        sizes, wanted = ([len(g["params"]) for g in side] for side in (saved, self.param_groups))
        if sizes != wanted:
            raise ArgumentError(f"the state has groups of {sizes} parameters, not of {wanted}")
        groups = []
        for given, group in zip(saved, self.param_groups, strict=True):
            settings = {**self._later_settings, **given}
            if missing := [name for name in self.defaults if name not in settings]:
                raise ArgumentError(f"a group of the state lacks {listed(missing)}")
            self._check(settings)
            for name, x in settings.items():  # a checkpoint does not tell tuples from lists
                if isinstance(x, list) and not isinstance(group.get(name), list):
                    settings[name] = tuple(x)
            groups.append(settings | {"params": group["params"]})
        return groups

    def _fitted_states(self, saved: Mapping[Any, Any]) -> dict[Any, Any]:
        parameters, states = self.parameters(), dict[Any, Any]()
        for key, state in saved.items():
            if self._has_users_step and isinstance(key, str):
                states[key] = state
            elif key in range(len(parameters)):
                states[parameters[key]] = self._fitted_state(key, state, parameters[key])
            else:
                raise ArgumentError(f"the state names parameter {key!r} of {len(parameters)}")
        return states

    def _fitted_state(self, index: int, state: Any, parameter: Variable) -> Any:
        """The saved state of one parameter, checked. Only a subclass could know what fits."""
        return state


def _as_users_step(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step, updated=())
    def users_step(self: Optimizer, /, *args: Any, **keywords: Any) -> Any:
        self._check_not_scheduled()
        token = IN_STEP.set(True)
        try:
            return step(self, *args, **keywords)
        finally:
            IN_STEP.reset(token)

    vars(users_step)["_is_users_step"] = True
    return users_step


def _dicts(entries: dict[Any, Any]) -> list[dict[Any, Any]]:
    """`entries`, and the dicts that are nested in it."""
    return [
        entries,
        *(x for item in entries.values() if isinstance(item, dict) for x in _dicts(item)),
    ]


def _moved(x: Any, device: str) -> Any:
    if isinstance(x, Variable):
        return x._move(device)
    return x.to(device) if isinstance(x, Tensor) else x


def _detached(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) else x.copy() if isinstance(x, np.ndarray) else x


def _refill(entries: dict[Any, Any], saved: Mapping[Any, Any], device: str) -> None:
    """Give `entries` copies of the items of `saved`, in the dicts and Variables that it has."""
    for key in entries.keys() - saved.keys():
        del entries[key]
    for key, value in saved.items():
        present, place = entries.get(key), key.device if isinstance(key, Variable) else device
        if isinstance(value, Mapping):
            is_reusable = isinstance(present, dict) and present.keys() == value.keys()
            entries[key] = entries[key] if is_reusable else {}
            _refill(entries[key], value, place)
        elif not isinstance(value, Tensor | np.ndarray):
            entries[key] = pytree.map_leaves(functools.partial(_copied, device=place), value)
        elif isinstance(present, Variable) and _is_like(present, value):
            present._move(place).assign(value)
        else:
            entries[key] = StateVariable(value, requires_grad=False, device=place)


def _is_like(variable: Variable, value: Any) -> bool:
    return bool(variable.shape == value.shape and variable.dtype == value.dtype)


def _copied(x: Any, device: str) -> Any:
    return tensor(x, device=device) if isinstance(x, Tensor | np.ndarray) else x
