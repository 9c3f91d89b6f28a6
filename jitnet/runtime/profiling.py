"""Timing the kernels that run inside a `with` block."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from jitnet.compiler.dtypes import Array
from jitnet.compiler.program import Launch


@dataclass
class KernelTime:
    """The time that one step of a plan took, over all of its runs."""

    key: str
    nodes: tuple[str, ...]
    """The model's nodes that the kernel computes."""
    seconds: float = 0.0
    launches: int = 0


class Profile:
    """The kernels that ran while it was open, from any thread."""

    def __init__(self) -> None:
        self._times: dict[Launch, KernelTime] = {}

    @property
    def kernels(self) -> list[KernelTime]:
        """One record for each step, in the order in which they first ran."""
        return list(self._times.values())

    @property
    def seconds(self) -> float:
        """The time of all kernels together."""
        return sum(kernel.seconds for kernel in self.kernels)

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
def timed(launches: Sequence[Launch], key: Callable[[int], str]) -> Iterator[Array]:
    """A table for one run to fill, which then goes into the open profiles."""
    timings = np.zeros((len(launches), 2), np.int64)
    yield timings
    for number, (nanoseconds, runs) in enumerate(timings.tolist()):
        launch = launches[number]
        for times in (result._times for result in OPEN if runs):
            if launch not in times:
                nodes = tuple(origin.label for origin in launch.origins if origin.label is not None)
                times[launch] = KernelTime(key(number), nodes)
            times[launch].seconds += nanoseconds * 1e-9
            times[launch].launches += runs
