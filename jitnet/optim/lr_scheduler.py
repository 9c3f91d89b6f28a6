"""Learning-rate schedules. Each is a formula of a group's first rate and the steps so far."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.eager.watching import afterwards
from jitnet.errors import ArgumentError
from jitnet.identity import Identity
from jitnet.lang.tracing import ACTIVE
from jitnet.optim.optimizer import Optimizer

__all__ = [
    "CosineAnnealingLR", "ExponentialLR", "LRScheduler", "LambdaLR", "LinearLR", "SequentialLR",
    "StepLR",
]  # fmt: skip


@dataclass(eq=False)
class LRScheduler:
    """Sets the rates of an optimizer, now and at each `step`. A subclass defines `rate`."""

    optimizer: Optimizer

    def __post_init__(self) -> None:
        self._move_to(0)

    def rate(self, initial: float, epoch: int) -> float:
        """The rate after `epoch` steps, of a group that started with `initial`."""
        raise NotImplementedError

    def _move_to(self, epoch: int) -> None:
        groups = self.optimizer.param_groups
        for group in groups:
            group.setdefault("initial_lr", group["lr"])
        self.optimizer._set_rates([self.rate(group["initial_lr"], epoch) for group in groups])
        self.last_epoch = epoch

    def step(self) -> None:
        """Moves on to the next rate. Under `@jn.jit`, that happens as each call ends."""
        afterwards(lambda: self._move_to(self.last_epoch + 1))
        if trace := ACTIVE.get():  # which lets the optimizer refuse to step after this
            trace.state[Identity(self.optimizer), "scheduled"] = None

    def get_last_lr(self) -> list[float]:
        """The present rate of each group."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """How far the schedule has come. The rates are part of the optimizer's state."""
        return {"kind": type(self).__name__, "last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Goes on from what `state_dict` gave."""
        kind, epoch = type(self).__name__, state_dict.get("last_epoch")
        if state_dict.get("kind") != kind or not isinstance(epoch, int):
            raise ArgumentError(f"expected the state of {kind}, but got {state_dict}")
        self.last_epoch = epoch


def _period(name: str, steps: int) -> int:
    if not steps > 0:
        raise ArgumentError(f"{name} must be positive, not {steps}")
    return steps


@dataclass(eq=False)
class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    step_size: int
    gamma: float = 0.1

    def rate(self, initial: float, epoch: int) -> float:
        return initial * self.gamma ** (epoch // _period("step_size", self.step_size))


@dataclass(eq=False)
class ExponentialLR(LRScheduler):
    """Multiplies the rate by `gamma` at each step."""

    gamma: float

    def rate(self, initial: float, epoch: int) -> float:
        return initial * self.gamma**epoch


@dataclass(eq=False)
class CosineAnnealingLR(LRScheduler):
    """Follows half a cosine down to `eta_min` in `T_max` steps."""

    T_max: int
    eta_min: float = 0.0

    def rate(self, initial: float, epoch: int) -> float:
        height = (1 + math.cos(math.pi * epoch / _period("T_max", self.T_max))) / 2
        return self.eta_min + (initial - self.eta_min) * height


@dataclass(eq=False)
class LinearLR(LRScheduler):
    """A warm-up: a factor that goes from `start_factor` to `end_factor` in `total_iters` steps."""

    start_factor: float = 1 / 3
    end_factor: float = 1.0
    total_iters: int = 5

    def rate(self, initial: float, epoch: int) -> float:
        done = min(epoch / _period("total_iters", self.total_iters), 1)
        return initial * (self.start_factor * (1 - done) + self.end_factor * done)


@dataclass(eq=False)
class LambdaLR(LRScheduler):
    """Multiplies the first rate by `lr_lambda(steps so far)`."""

    lr_lambda: Callable[[int], float]

    def rate(self, initial: float, epoch: int) -> float:
        return initial * self.lr_lambda(epoch)


@dataclass(eq=False)
class SequentialLR(LRScheduler):
    """One schedule after another: at each of `milestones`, the next starts from its beginning."""

    schedulers: Sequence[LRScheduler]
    milestones: Sequence[int]

    def rate(self, initial: float, epoch: int) -> float:
        starts = [0, *self.milestones]
        if len(starts) != len(self.schedulers) or starts != sorted(starts):
            raise ArgumentError(
                f"{len(self.schedulers)} schedules need a rising milestone between each two, "
                f"not {self.milestones}"
            )
        stage = bisect.bisect_right(starts, epoch) - 1
        return self.schedulers[stage].rate(initial, epoch - starts[stage])
