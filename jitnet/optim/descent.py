"""SGD, Adam and AdamW. Each update is one op, which takes hyperparameters as 0-d float64 values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import jitnet.lang as jl
from jitnet.eager.guards.observer import observing
from jitnet.eager.jit.updates import Update
from jitnet.eager.tensors import Tensor
from jitnet.eager.variables import Variable
from jitnet.errors import ArgumentError
from jitnet.kernels.utils.precision import widened
from jitnet.lang import Value
from jitnet.optim.builtin import BuiltinOptimizer
from jitnet.optim.optimizer import Group

_ADAM_RATES = ("lr", "beta1", "beta2", "eps", "weight_decay")


@Update
@jl.define
def sgd(
    variables: Sequence[Value], grad: Value, rates: dict[str, Value], nesterov: bool
) -> tuple[Value, ...]:
    """One SGD step. Returns the new weight and state, which is empty without momentum."""
    weight, *state = variables
    wide = widened(weight)
    rate = {name: jl.cast(value, wide.dtype) for name, value in rates.items()}
    direction = grad + rate["weight_decay"] * wide
    if state:
        step, velocity = state
        gain = jl.where(step == 0, 1, 1 - rate["dampening"])
        velocity = rate["momentum"] * velocity + gain * direction
        direction = direction + rate["momentum"] * velocity if nesterov else velocity
        state = [step + 1, velocity]
    return jl.cast(wide - rate["lr"] * direction, weight.dtype), *state


@Update
@jl.define
def adam(
    variables: Sequence[Value], grad: Value, rates: dict[str, Value], decoupled: bool
) -> tuple[Value, ...]:
    """One Adam step. Returns the new weight and state. `decoupled` selects AdamW's weight decay.

    A fourth part of the state selects AMSGrad, and is the greatest mean square so far.
    """
    weight, step, mean, square, *peak = variables
    wide = widened(weight)
    lr, beta1, beta2, eps, decay = (rates[name] for name in _ADAM_RATES)
    step = step + 1

    def rounded(number: Value) -> Value:
        """Cast last: in float32, `1 - 0.999` is already wrong in its fifth digit."""
        return jl.cast(number, wide.dtype)

    if decoupled:
        wide = wide * rounded(1 - lr * decay)
    else:
        grad = grad + rounded(decay) * wide
    mean = mean + rounded(1 - beta1) * (grad - mean)
    square = rounded(beta2) * square + rounded(1 - beta2) * grad * grad
    peak = [jl.maximum(greatest, square) for greatest in peak]
    scale = peak[0] if peak else square
    denominator = jl.sqrt(scale) * rounded(jl.rsqrt(1 - beta2**step)) + rounded(eps)
    moved = wide - rounded(lr / (1 - beta1**step)) * (mean / denominator)
    return jl.cast(moved, weight.dtype), step, mean, square, *peak


@observing(False)
def _apply(rule: Update, parameter: Variable, state: list[Variable], *settings: Any) -> None:
    rule([parameter, *state], parameter.grad, *settings)


class SGD(BuiltinOptimizer):
    """Stochastic gradient descent, with optional momentum and weight decay."""

    _moments = ("momentum_buffer",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        rates = {"lr": lr, "momentum": momentum, "dampening": dampening}
        super().__init__(params, rates | {"weight_decay": weight_decay, "nesterov": nesterov})

    def _rates(self, group: Group) -> dict[str, float]:
        return {name: group[name] for name in ("lr", "momentum", "dampening", "weight_decay")}

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ArgumentError("nesterov needs a momentum above 0, and no dampening")

    def _update(self, parameter: Variable, group: Group, rates: dict[str, Tensor]) -> None:
        stateful, nesterov = self._setting(
            group, lambda: (group["momentum"] != 0, group["nesterov"])
        )
        state = self._state_of(parameter) if stateful else []
        _apply(sgd, parameter, state, rates, nesterov)


class Adam(BuiltinOptimizer):
    """Adam (Kingma and Ba, 2015): steps by the gradient's running mean over its running RMS.

    With `amsgrad` (Reddi et al., 2018) it divides by the greatest such RMS so far.
    """

    _moments = ("exp_avg", "exp_avg_sq")
    _optional_moments = ("max_exp_avg_sq",)
    _later_settings: ClassVar = {"amsgrad": False}
    _decoupled = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"amsgrad": amsgrad})

    def _rates(self, group: Group) -> dict[str, float]:
        numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        return dict(zip(_ADAM_RATES, numbers, strict=True))

    def _check(self, group: Group) -> None:
        betas = group["betas"]
        if not isinstance(betas, Sequence) or len(betas) != 2 or not all(0 <= b < 1 for b in betas):
            raise ArgumentError(f"betas must be two numbers from 0 up to 1, not {betas!r}")
        super()._check(group)

    def _update(self, parameter: Variable, group: Group, rates: dict[str, Tensor]) -> None:
        amsgrad = self._setting(group, lambda: group["amsgrad"])
        state = self._state_of(parameter, self._optional_moments if amsgrad else ())
        _apply(adam, parameter, state, rates, self._decoupled)


class AdamW(Adam):
    """`Adam` with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    _decoupled = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)
