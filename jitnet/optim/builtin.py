"""The base of jitnet's own optimizers, whose hyperparameters and state are known and checked."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from jitnet.compiler.ir.dtypes import FLOAT32, INT64, Array, is_half
from jitnet.eager.autograd.tape import no_grad, recording
from jitnet.eager.guards.observer import unobserved
from jitnet.eager.jit.watching import dynamic_scalar, watch
from jitnet.eager.ops.arrays import full
from jitnet.eager.tensors import Tensor
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError
from jitnet.lang.tracing import untraced
from jitnet.nn.state import fitted, listed
from jitnet.optim.optimizer import Group, Optimizer
from jitnet.optim.views import Entries

_OTHER_KEYS = ("params", "name", "initial_lr")
"""The keys that a group may have besides its optimizer's hyperparameters."""


class BuiltinOptimizer(Optimizer):
    """An optimizer that updates each parameter by one op, whose rates are 0-d tensors."""

    _moments: ClassVar[tuple[str, ...]]
    """The names of the running averages that are kept for a parameter, beside its "step" count."""
    _optional_moments: ClassVar[tuple[str, ...]] = ()
    """Those that only some settings need."""

    def _rates(self, group: Group) -> dict[str, float]:
        """The hyperparameters of `group` that `_update` takes, which may change between steps."""
        raise NotImplementedError

    def _update(self, parameter: Variable, group: Group, rates: dict[str, Tensor]) -> None:
        raise NotImplementedError

    def _check(self, group: Group) -> None:
        for name, rate in self._rates(group).items():
            if not isinstance(rate, numbers.Real) or not 0 <= float(rate) < math.inf:
                raise ArgumentError(f"{name} must be a number of at least 0, not {rate!r}")

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add a group: a dict with "params" and the hyperparameters that differ for them."""
        if isinstance(param_group, Mapping) and "params" in param_group:
            unknown = [key for key in param_group if key not in (*self.defaults, *_OTHER_KEYS)]
            if unknown and not self._has_users_step:
                raise ArgumentError(
                    f"{type(self).__name__} has the settings {listed([*self.defaults])}, "
                    f"not {listed(unknown)}"
                )
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient and is not frozen.

        `closure` is called first, with gradients recorded, and its result is returned.
        """
        self._check_not_scheduled()
        loss = None
        if closure is not None:
            with recording(True):
                loss = closure()
        with no_grad():
            for group in self.param_groups:
                rates: dict[str, dict[str, Tensor]] = {}
                for parameter in group["params"]:
                    if parameter.requires_grad and parameter.grad is not None:
                        if (device := parameter.device) not in rates:
                            rates[device] = self._dynamic_rates(group, device)
                        self._update(parameter, group, rates[device])
        return loss

    def _dynamic_rates(self, group: Group, device: str) -> dict[str, Tensor]:
        if type(group) is Entries:  # whose numbers are dynamic already
            rates = self._rates(group).items()
            return {name: full((), rate, "float64", device=device) for name, rate in rates}

        def rate(name: str) -> Any:
            return dynamic_scalar(lambda: self._rates(group)[name], "float64", device)

        return {name: rate(name) for name in self._rate_names(group)}

    @unobserved
    def _rate_names(self, group: Group) -> list[str]:
        return list(self._rates(group))

    def _setting(self, group: Group, read: Callable[[], Any]) -> Any:
        """`read()`, a choice that the settings of `group` make, and that a trace is guarded on."""
        return read() if type(group) is Entries else watch(read, id(group))

    def _state_of(self, parameter: Variable, optional: Sequence[str] = ()) -> list[Variable]:
        """The parameter's step count, its moments, and the `optional` ones that are named."""
        names = ("step", *self._moments, *optional)
        if not self._has_users_step:
            return self._made_state(parameter, names)
        state = self.state[parameter]
        for name in names:
            if name not in state:
                like = _zeros(name, parameter)
                state[name] = full(like.shape, 0, like.dtype, device=parameter.device)
        return [state[name] for name in names]

    @unobserved
    def _made_state(self, parameter: Variable, names: Sequence[str]) -> list[Variable]:
        """Made at first use, so that a frozen parameter costs no memory. It follows a moved one."""
        state, device = self.state.setdefault(parameter, {}), parameter.device
        for name in names:
            if name not in state:
                with untraced():
                    state[name] = Variable(_zeros(name, parameter), False, device=device)
        watch(lambda: self.state.get(parameter) is state)
        if state["step"].device != device:
            for variable in state.values():
                variable._move(device)
        return [state[name] for name in names]

    def _fitted_state(self, index: int, state: Any, parameter: Variable) -> Any:
        if self._has_users_step:
            return state
        needed = ["step", *self._moments]
        if not set(needed) <= set(state) <= {*needed, *self._optional_moments}:
            raise ArgumentError(
                f"the state of parameter {index} needs {listed(needed)}, not {listed([*state])}"
            )
        return {
            name: fitted(f"{name} of parameter {index}", x, _zeros(name, parameter))
            for name, x in state.items()
        }


def _zeros(name: str, parameter: Variable) -> Array:
    if name == "step":
        return np.zeros((), INT64)
    return np.zeros(parameter.shape, FLOAT32 if is_half(parameter.dtype) else parameter.dtype)
