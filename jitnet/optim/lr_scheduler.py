"""Learning-rate schedulers. Each has a closed form; the chainable ones also have a recurrence."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jitnet.eager.jit.watching import after_each_call
from jitnet.errors import ArgumentError
from jitnet.optim.optimizer import Group, Optimizer

__all__ = [
    "CosineAnnealingLR", "ExponentialLR", "LRScheduler", "LambdaLR", "LinearLR", "SequentialLR",
    "StepLR",
]  # fmt: skip


@dataclass(eq=False)
class LRScheduler:
    """Sets an optimizer's learning rates on creation and at each `step`.

    Subclasses define `rate`.
    """

    optimizer: Optimizer
    last_epoch = 0

    def __post_init__(self) -> None:
        self._move_to(0)

    def rate(self, initial: float, epoch: int) -> float:
        """The rate after `epoch` steps, of a group that started with `initial`."""
        raise NotImplementedError

    def _chained(self, present: float, initial: float, epoch: int) -> float:
        """The rate at `epoch`, given the `present` one, which only chainable schedulers use."""
        return self.rate(initial, epoch)

    def _next_rate(self, group: Group, epoch: int) -> float:
        if "initial_lr" not in group:
            group["initial_lr"] = group["lr"]
            return self.rate(group["lr"], epoch)
        return self._chained(group["lr"], group["initial_lr"], epoch)

    def _move_to(self, epoch: int) -> None:
        self._set([self._next_rate(group, epoch) for group in self.optimizer.param_groups], epoch)

    def _set(self, rates: list[float], epoch: int) -> None:
        self.optimizer._set_rates(rates)
        self._last_set, self.last_epoch = rates, epoch

    def step(self) -> None:
        """Advance to the next rate. Under `@jn.jit`, this happens at the end of each call."""
        after_each_call(lambda: self._move_to(self.last_epoch + 1))
        self.optimizer._note_scheduled()

    def get_last_lr(self) -> list[float]:
        """The current learning rate of each group."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """The scheduler's progress. The rates themselves are in the optimizer's state."""
        return {"kind": type(self).__name__, "last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a result of `state_dict`."""
        kind, epoch = type(self).__name__, state_dict.get("last_epoch")
        if state_dict.get("kind") != kind or not isinstance(epoch, int):
            raise ArgumentError(f"expected the state of {kind}, but got {state_dict}")
        self.last_epoch = epoch


class _Chainable(LRScheduler):
    """A scheduler that scales the current rate, so that other schedulers and the user may too.

    While nothing else changes the rate, it uses the closed form, which accumulates no error.
    """

    def _chained(self, present: float, initial: float, epoch: int) -> float:
        if present == (self.rate(initial, epoch - 1) if epoch else initial):
            return self.rate(initial, epoch)
        return self._recurrence(present, initial, epoch)

    def _recurrence(self, present: float, initial: float, epoch: int) -> float:
        base = initial or 1.0
        before = self.rate(base, epoch - 1) if epoch else base
        return present * (self.rate(base, epoch) / before) if before else self.rate(initial, epoch)

    def _closed_form(self) -> list[float]:
        firsts: list[Any] = [g.get("initial_lr", g["lr"]) for g in self.optimizer.param_groups]
        return [self.rate(initial, self.last_epoch) for initial in firsts]

    def state_dict(self) -> dict[str, Any]:
        chained = self.get_last_lr() != self._closed_form()
        return super().state_dict() | ({"chained": True} if chained else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # If the optimizer's rates were not loaded, do not mistake them for rates set by hand.
        if self.get_last_lr() == self._last_set and not state_dict.get("chained"):
            self._set(self._closed_form(), self.last_epoch)


def _period(name: str, steps: int) -> int:
    if not steps > 0:
        raise ArgumentError(f"{name} must be positive, not {steps}")
    return steps


@dataclass(eq=False)
class StepLR(_Chainable):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    step_size: int
    gamma: float = 0.1

    def rate(self, initial: float, epoch: int) -> float:
        return initial * self.gamma ** (epoch // _period("step_size", self.step_size))


@dataclass(eq=False)
class ExponentialLR(_Chainable):
    """Multiplies the rate by `gamma` at each step."""

    gamma: float

    def rate(self, initial: float, epoch: int) -> float:
        return initial * self.gamma**epoch


@dataclass(eq=False)
class CosineAnnealingLR(_Chainable):
    """Follows half a cosine down to `eta_min` in `T_max` steps."""

    T_max: int
    eta_min: float = 0.0

    def rate(self, initial: float, epoch: int) -> float:
        return self.eta_min + (initial - self.eta_min) * self._height(epoch)

    def _height(self, epoch: int) -> float:
        return (1 + math.cos(math.pi * epoch / _period("T_max", self.T_max))) / 2

    def _recurrence(self, present: float, initial: float, epoch: int) -> float:
        height, before = self._height(epoch), self._height(epoch - 1)
        if not epoch:
            return present
        if not before:  # the step up from the minimum
            return present + (initial - self.eta_min) * height
        return self.eta_min + (present - self.eta_min) * (height / before)


@dataclass(eq=False)
class LinearLR(_Chainable):
    """Warm-up: a factor goes linearly from `start_factor` to `end_factor` in `total_iters`."""

    start_factor: float = 1 / 3
    end_factor: float = 1.0
    total_iters: int = 5

    def rate(self, initial: float, epoch: int) -> float:
        done = min(epoch / _period("total_iters", self.total_iters), 1)
        return initial * (self.start_factor * (1 - done) + self.end_factor * done)


@dataclass(eq=False)
class LambdaLR(LRScheduler):
    """Sets the rate to the initial one times `lr_lambda(steps so far)`."""

    lr_lambda: Callable[[int], float]

    def rate(self, initial: float, epoch: int) -> float:
        return initial * self.lr_lambda(epoch)


@dataclass(eq=False)
class SequentialLR(_Chainable):
    """Runs schedulers one after another. At each of `milestones`, the next starts from step 0."""

    schedulers: Sequence[LRScheduler]
    milestones: Sequence[int]

    def rate(self, initial: float, epoch: int) -> float:
        schedule, steps = self._stage(epoch)
        return schedule.rate(initial, steps)

    def _recurrence(self, present: float, initial: float, epoch: int) -> float:
        schedule, steps = self._stage(epoch)
        return schedule._chained(present, initial, steps) if steps else schedule.rate(initial, 0)

    def _stage(self, epoch: int) -> tuple[LRScheduler, int]:
        """The schedule that is active at `epoch`, and the steps since its milestone."""
        starts = [0, *self.milestones]
        if len(starts) != len(self.schedulers) or starts != sorted(starts):
            raise ArgumentError(
                f"{len(self.schedulers)} schedules need a rising milestone between each two, "
                f"not {self.milestones}"
            )
        stage = bisect.bisect_right(starts, epoch) - 1
        return self.schedulers[stage], epoch - starts[stage]
