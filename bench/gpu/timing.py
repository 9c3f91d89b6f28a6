"""Checking and timing on a GPU. jitnet and PyTorch share the default stream."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any

import torch

from bench.support import harness

Call = Callable[[], Any]
CLOCK = 2e9  # cycles in a second, at most


def options(description: str, names: Iterable[str]) -> argparse.Namespace:
    """The command line of a benchmark of whole models."""
    parser = harness.parser(description)
    parser.add_argument("--eager-only", action="store_true", help="leave torch.compile out")
    parser.add_argument("names", nargs="*", default=list(names), help="the models to time")
    return parser.parse_args()


def peer_columns(options: argparse.Namespace) -> list[str]:
    """The titles for what `compared` gives after jitnet's time."""
    return ["eager ms", "speed-up", *["compiled ms", "speed-up"] * (not options.eager_only)]


def compared(ours: float, *peers: float) -> list[float]:
    """jitnet's milliseconds, and each peer's with jitnet's lead over it."""
    return [1e3 * ours, *(cell for peer in peers for cell in (1e3 * peer, peer / ours))]


def print_hardware() -> None:
    """Says what the figures were measured on."""
    print(f"\n{torch.cuda.get_device_name()}; torch {version('torch')}, numba {version('numba')}.")


def error_of(actual: Any, expected: torch.Tensor) -> float:
    """The norm of the difference over the norm."""
    expected = expected.double()
    return ((torch.from_dlpack(actual).double() - expected).norm() / expected.norm()).item()


def checked_error(what: str, actual: Any, expected: torch.Tensor, bound: float) -> float:
    """`error_of`. A wrong answer ends the benchmark."""
    if not (error := error_of(actual, expected)) <= bound:
        sys.exit(f"{what} is wrong: its relative error is {error:.1e}, above {bound:.0e}")
    return error


def seconds(call: Call, count: int = 1) -> float:
    """The mean time of `count` calls in a row, until the GPU has finished them."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def race(*calls: Call, rounds: int, block: float = 0.05) -> list[float]:
    """The seconds of each call by the host's clock: the median over blocks that take turns."""
    for call in calls:
        seconds(call, 5)  # by now each engine has recorded its graphs
    counts = [max(3, round(block / seconds(call, 3))) for call in calls]
    samples = [list(map(seconds, calls, counts)) for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*samples, strict=True)]


def seconds_to_launch(call: Call) -> float:
    """The host's time for one call, without waiting for the device."""
    seconds(call, 2)
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def on_device(*calls: Call, rounds: int, count: int = 20) -> list[float]:
    """Like `race`, by events, with all launches queued behind a wait so that the host hides."""

    delays = {call: 2e-4 + 2 * seconds_to_launch(call) for call in calls}

    def queued(call: Call) -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(round(count * delays[call] * CLOCK))
        start.record()
        for _ in range(count):
            call()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / count / 1e3

    samples = [list(map(queued, calls)) for _ in range(rounds + 1)][1:]
    return [statistics.median(times) for times in zip(*samples, strict=True)]
