"""Runs a function under observation, and gives the guard and the assignments of its trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from jitnet.eager.base import RetraceOnDevice, RetraceWithVariables, TensorBase
from jitnet.eager.guards.codegen import Guard, compile_guard, failing_guard
from jitnet.eager.guards.effects import Effects
from jitnet.eager.guards.kinds import same_elements
from jitnet.eager.guards.locations import CapturedArray
from jitnet.eager.guards.observer import Observer
from jitnet.eager.guards.state import OutsideState
from jitnet.errors import TraceError
from jitnet.lang.shapes import GraphBreak
from jitnet.lang.tracing import Trace

T = TypeVar("T")


class RetraceWithIntegers(BaseException):
    """The function has asked for the `type` of a symbolic size, so it must be traced with none."""


class Found(NamedTuple):
    """Stands for the tensor or array at `position` among the objects that a guard finds."""

    position: int


class Observation:
    """What one trace reads from outside, and writes there."""

    def __init__(self, trace: Trace, roots: Iterable[tuple[str, Any]]) -> None:
        self._trace = trace
        self.state = trace.outside = OutsideState(roots)
        self.effects = Effects(self.state)
        self._observer = Observer(self.state, trace)

    def run(self, function: Callable[[], T]) -> T:
        """Observes `function`, and then rolls its assignments back, whether or not it raises."""
        try:
            result = self._observer.run(function)
            if self.state.needs_integers:
                raise RetraceWithIntegers
            return result
        except (
            GraphBreak,
            RetraceWithVariables,
            RetraceOnDevice,
            RetraceWithIntegers,
        ):  # each traces it once more
            if self.state.consumed is None:
                raise
            raise TraceError(
                f"`{self.state.consumed}` gives something new at each use, and this function has "
                "to be traced twice: use it outside, and pass what it gives as an argument"
            ) from None
        finally:
            self.effects.roll_back()

    def owner_of(self, captured: Any) -> Any:
        """What a run reads for a captured input: an object that the guard finds, or a fixed one."""
        if isinstance(captured, CapturedArray):
            tracked = captured.tracked
            is_live = tracked and (
                not self.effects.changes_arrays or same_elements(tracked.value, captured.copy)
            )
            return Found(self.effects.position(tracked)) if tracked and is_live else captured.copy
        tracked = self.state.find(captured) if type(captured) is TensorBase._concrete else None
        return Found(self.effects.position(tracked)) if tracked else captured

    def guard(self, replays_writes: bool = True) -> tuple[Guard, tuple[Any, ...]]:
        """Ends the observation. Gives the guard, and the objects that it finds at this call."""
        state, effects = self.state, self.effects
        if (subject := state.consumed or state.renewed) is not None:
            guard = failing_guard(subject)
        elif not self._observer.frames.is_complete or (effects.assignments and not replays_writes):
            guard = failing_guard("its state")
        else:
            guard = compile_guard(state, [*effects.objects], bool(effects.assignments))
        effects.register_skipped(guard)
        self._trace.outside = None
        state.release()
        return guard, tuple(tracked.value for tracked in effects.objects)


def resolved(owners: Sequence[Any], found: Sequence[Any]) -> list[Any]:
    """`owners` with the objects that a guard has found in their places."""
    return [found[owner.position] if type(owner) is Found else owner for owner in owners]
