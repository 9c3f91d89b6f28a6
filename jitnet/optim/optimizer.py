"""`Optimizer`, the base class: parameter groups, hyperparameters and per-parameter state."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from jitnet.compiler.ir.dtypes import FLOAT32, INT64, is_half
from jitnet.eager.autograd.tape import no_grad
from jitnet.eager.guards.observer import unobserved
from jitnet.eager.jit.watching import dynamic_scalar, watch
from jitnet.eager.ops.arrays import zeros_like
from jitnet.eager.tensors import Tensor
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError, UnsupportedError
from jitnet.lang.tracing import ACTIVE, trace_error, untraced
from jitnet.nn.state import fitted, listed
from jitnet.utils.identity import IdentityKey

Group: TypeAlias = dict[str, Any]
State: TypeAlias = dict[str, Variable]

_OTHER_KEYS = ("params", "name", "initial_lr")
"""The keys that a group may have besides its optimizer's hyperparameters."""


class Optimizer:
    """The base class of optimizers.

    `params` holds Variables, or dicts with "params" and the hyperparameters that differ for them.
    """

    _moments: ClassVar[tuple[str, ...]]
    """The names of the running averages that are kept for a parameter, beside its "step" count."""

    def __init__(self, params: Iterable[Any], defaults: Group) -> None:
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Variable, State] = {}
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

    def _rates(self, group: Group) -> dict[str, float]:
        """The hyperparameters of `group` that `_update` takes, which may change between steps."""
        raise UnsupportedError(
            f"{type(self).__name__} has no update rule, and those of jitnet's optimizers are not "
            "public: write your own step with Variable.assign, in a class of your own"
        )

    def _update(self, parameter: Variable, group: Group, rates: dict[str, Tensor]) -> None:
        raise NotImplementedError

    def _check(self, group: Group) -> None:
        for name, rate in self._rates(group).items():
            if not isinstance(rate, numbers.Real) or not 0 <= float(rate) < math.inf:
                raise ArgumentError(f"{name} must be a number of at least 0, not {rate!r}")

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add a group: a dict with "params" and the hyperparameters that differ for them."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise ArgumentError('a parameter group must be a dict with the key "params"')
        if unknown := [key for key in param_group if key not in (*self.defaults, *_OTHER_KEYS)]:
            raise ArgumentError(
                f"{type(self).__name__} has the settings {listed([*self.defaults])}, "
                f"not {listed(unknown)}"
            )
        given = param_group["params"]
        parameters = [given] if isinstance(given, Tensor) else list(given)
        if strays := [type(p).__name__ for p in parameters if not isinstance(p, Variable)]:
            raise ArgumentError(f"only Variables can be optimized, not a {strays[0]}")
        everything = [*self.parameters(), *parameters]
        if len(set(everything)) < len(everything):
            raise ArgumentError("a parameter is given twice, and would take two steps for one")
        group = {**self.defaults, **param_group, "params": parameters}
        self._check(group)
        self.param_groups.append(group)

    def parameters(self) -> list[Variable]:
        """The parameters of all groups, in order."""
        return [parameter for group in self.param_groups for parameter in group["params"]]

    @property
    def lr(self) -> float:
        """The learning rate of the first group. Setting it sets that of every group."""
        return float(self.param_groups[0]["lr"])

    @lr.setter
    def lr(self, rate: float) -> None:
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

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set all gradients to None or, if not `set_to_none`, existing ones to zero."""
        for parameter in self.parameters():
            gone = set_to_none or parameter.grad is None
            parameter.grad = None if gone else zeros_like(parameter.detach())

    def step(self) -> None:
        """Update each parameter that has a gradient and is not frozen."""
        if (trace := ACTIVE.get()) and (IdentityKey(self), "scheduled") in trace.state:
            raise trace_error("under @jn.jit, a schedule's step() must come after its optimizer's")
        with no_grad():
            for group in self.param_groups:
                rates: dict[str, dict[str, Tensor]] = {}
                for parameter in group["params"]:
                    if parameter.requires_grad and parameter.grad is not None:
                        if (device := parameter.device) not in rates:
                            rates[device] = self._dynamic_rates(group, device)
                        self._update(parameter, group, rates[device])

    def _dynamic_rates(self, group: Group, device: str) -> dict[str, Tensor]:
        def rate(name: str) -> Any:
            return dynamic_scalar(lambda: self._rates(group)[name], "float64", device)

        return {name: rate(name) for name in self._rate_names(group)}

    @unobserved
    def _rate_names(self, group: Group) -> list[str]:
        return list(self._rates(group))

    def _zero_state(self, parameter: Variable) -> dict[str, Any]:
        dtype = FLOAT32 if is_half(parameter.dtype) else parameter.dtype
        moments = {name: np.zeros(parameter.shape, dtype) for name in self._moments}
        return {"step": np.zeros((), INT64), **moments}

    @unobserved
    def _state_of(self, parameter: Variable) -> State:
        """The parameter's state, created at first use so that a frozen one costs no memory."""
        if parameter not in self.state:
            with untraced():
                self.state[parameter] = {
                    name: Variable(zeros, requires_grad=False, device=parameter.device)
                    for name, zeros in self._zero_state(parameter).items()
                }
        state = self.state[parameter]
        watch(lambda: self.state.get(parameter) is state)
        if state["step"].device != parameter.device:
            for variable in state.values():
                variable._move(parameter.device)
        return state

    def to(self, device: str) -> Self:
        """Move the parameters and their state. State also follows a parameter moved by itself."""
        for parameter in self.parameters():
            for variable in (parameter, *self.state.get(parameter, {}).values()):
                variable._move(device)
        return self

    def state_dict(self) -> dict[str, Any]:
        """The hyperparameters, and the state of each parameter keyed by its index."""
        indices = {parameter: index for index, parameter in enumerate(self.parameters())}
        state = {
            index: {name: x.detach() for name, x in self.state[parameter].items()}
            for parameter, index in indices.items()
            if parameter in self.state
        }
        groups = [{**g, "params": [indices[p] for p in g["params"]]} for g in self.param_groups]
        return {"kind": type(self).__name__, "state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a result of `state_dict`. If anything does not fit, nothing is changed."""
        own, parameters = self.state_dict(), self.parameters()
        if set(state_dict) != set(own):
            raise ArgumentError(f"a state needs {listed([*own])}, not {listed([*state_dict])}")
        if state_dict["kind"] != own["kind"]:
            raise ArgumentError(f"the state is that of {state_dict['kind']}, not {own['kind']}")
        groups = self._fitted_groups(state_dict["param_groups"])
        given = {
            index: self._fitted_state(index, state, parameters)
            for index, state in state_dict["state"].items()
        }
        # A jitted step holds references to these dicts and Variables, so change them in place.
        for group, settings in zip(self.param_groups, groups, strict=True):
            group.clear()
            group.update(settings)
        for index in own["state"].keys() - given.keys():
            del self.state[parameters[index]]
        for index, values in given.items():
            for name, variable in self._state_of(parameters[index]).items():
                variable.assign(values[name])

    def _fitted_groups(self, saved: list[Group]) -> list[Group]:
        sizes, wanted = ([len(g["params"]) for g in side] for side in (saved, self.param_groups))
        if sizes != wanted:
            raise ArgumentError(f"the state has groups of {sizes} parameters, not of {wanted}")
        groups = []
        for settings, group in zip(saved, self.param_groups, strict=True):
            if missing := [name for name in self.defaults if name not in settings]:
                raise ArgumentError(f"a group of the state lacks {listed(missing)}")
            self._check(settings)
            tuples = {name: tuple(x) for name, x in settings.items() if isinstance(x, list)}
            groups.append({**settings, **tuples, "params": group["params"]})
        return groups

    def _fitted_state(self, index: Any, state: Any, parameters: list[Variable]) -> dict[str, Any]:
        if index not in range(len(parameters)):
            raise ArgumentError(f"the state names parameter {index!r} of {len(parameters)}")
        zeros = self._zero_state(parameters[index])
        if set(state) != set(zeros):
            raise ArgumentError(
                f"the state of parameter {index} needs {listed([*zeros])}, not {listed([*state])}"
            )
        return {n: fitted(f"{n} of parameter {index}", state[n], zeros[n]) for n in zeros}
