"""The profiler: times the kernels that run inside a `with` block."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jitnet.compiler.ir.dtypes import Array

if TYPE_CHECKING:
    from jitnet.compiler.ir.kernel import Launch
    from jitnet.runtime.roofline import Cost

_MAX_EVENTS = 1 << 17


@dataclass
class KernelTime:
    """The time that one step of a plan took, over all of its runs."""

    key: str
    nodes: tuple[str, ...]
    """The model's nodes that the kernel computes."""
    schedule: str
    seconds: float = 0.0
    launches: int = 0
    operations: int = 0
    """The arithmetic that its formula asks for. A multiply-add is two."""
    bytes: int = 0
    """The least that it must read and write."""


class _Event(NamedTuple):
    """One kernel in one run of its plan. Times are nanoseconds."""

    kernel: KernelTime
    thread: int
    start: int
    length: int
    launches: int


class Profile:
    """The kernels that ran while it was open, from any thread."""

    def __init__(self) -> None:
        self._times: dict[Launch, KernelTime] = {}
        self._events: list[_Event] = []
        self._opened = time.perf_counter_ns()

    @property
    def kernels(self) -> list[KernelTime]:
        """One record for each step, in the order in which they first ran."""
        return list(self._times.values())

    @property
    def seconds(self) -> float:
        """The time of all kernels together."""
        return sum(kernel.seconds for kernel in self.kernels)

    def chrome_trace(self) -> dict[str, Any]:
        """The first 131,072 kernel runs, as the JSON that Perfetto and chrome://tracing show.

        Durations are measured. A plan's kernels are laid end to end from its start, and a kernel in
        a loop has one event for all its iterations.
        """
        events = [
            {
                "name": kernel.key.partition("|")[0],
                "cat": kernel.schedule,
                "ph": "X",
                "pid": 0,
                "tid": thread,
                "ts": (start - self._opened) / 1e3,
                "dur": length / 1e3,
                "args": {"key": kernel.key, "nodes": list(kernel.nodes), "launches": launches},
            }
            for kernel, thread, start, length, launches in self._events
        ]
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def _add(self, launch: Launch, cost: Cost, start: int, length: int, runs: int) -> None:
        kernel = self._times[launch]
        kernel.seconds += length * 1e-9
        kernel.launches += runs
        kernel.operations += runs * cost.operations
        kernel.bytes += runs * cost.bytes
        if len(self._events) < _MAX_EVENTS:
            self._events.append(_Event(kernel, threading.get_native_id(), start, length, runs))

    def __str__(self) -> str:
        ranked = sorted(self.kernels, key=lambda kernel: -kernel.seconds)
        rows = (
            f"{k.seconds * 1e3:10.3f} {k.launches:8}  {k.key.rpartition('|')[0]}" for k in ranked
        )
        return "\n".join([f"{'ms':>10} {'launches':>8}  kernel", *rows])


OPEN: list[Profile] = []


@contextmanager
def profile() -> Iterator[Profile]:
    """Times every kernel that runs in the block."""
    OPEN.append(result := Profile())
    try:
        yield result
    finally:
        OPEN.remove(result)


@contextmanager
def timed(
    launches: Sequence[Launch], costs: Sequence[Cost], record: Callable[[int], KernelTime]
) -> Iterator[Array]:
    """Yields a table of timings for one run to fill, and then adds it to the open profiles.

    `record(n)` makes an empty record for launch `n`.
    """
    timings, start = np.zeros((len(launches), 2), np.int64), time.perf_counter_ns()
    yield timings
    for number, (nanoseconds, runs) in enumerate(timings.tolist()):
        for result in tuple(OPEN) if runs else ():
            if launches[number] not in result._times:
                result._times[launches[number]] = record(number)
            result._add(launches[number], costs[number], start, nanoseconds, runs)
        start += nanoseconds
