"""Runs each op in a process of its own, so that one which falls off a cliff ends only itself."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bench.support import harness
from jitnet.backends.cores import cores


class Limits(NamedTuple):
    """Seconds to compile an op in all engines, and to check and time one of its sides."""

    compiling: float
    running: float


@dataclass
class Outcome:
    """What became of an op."""

    name: str
    times: dict[str, dict[str, float]] = field(default_factory=dict)  # by side, then by engine
    notes: list[str] = field(default_factory=list)
    failure: str = ""


class _Worker:
    """A process that compiles, checks and times one op."""

    def __init__(
        self, name: str, command: Sequence[object], threads: int, cleanup: contextlib.ExitStack
    ) -> None:
        self.outcome = Outcome(name)
        self._errors = cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._reports: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._process = subprocess.Popen(
            [sys.executable, "-m", str(command[0]), name, *map(str, command[1:])],
            cwd=harness.ROOT,
            env=os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": str(threads)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            start_new_session=True,
        )
        cleanup.callback(self.stop)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in self._process.stdout:
            if line.startswith("{"):
                self._reports.put(json.loads(line))
        self._reports.put(None)

    def stop(self) -> None:
        """Ends the process, with any compilers that it has started."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def next_report(self, seconds: float, late: str) -> dict[str, Any] | None:
        """The next report, or else None, with the process ended and the reason recorded."""
        try:
            if report := self._reports.get(timeout=max(seconds, 0)):
                return report
            self._errors.seek(0)
            last = self._errors.read().strip().rpartition("\n")[2]
            self.outcome.failure = last or f"exit status {self._process.wait()}"
        except queue.Empty:
            self.outcome.failure = late
        self.stop()
        return None

    def measure(self, sides: Sequence[str], limit: float) -> None:
        """Grants the GPU, and collects the times."""
        with contextlib.suppress(BrokenPipeError), self._process.stdin as grant:
            grant.write("\n")
        for side in sides:
            if not (report := self.next_report(limit, f"its {side} took over {limit:g} s")):
                break
            self.outcome.times[side] = report["times"]
            self.outcome.notes += [f"{side}: {note}" for note in report["notes"]]
        self.stop()


def outcomes(
    sides: dict[str, Sequence[str]], jobs: int, command: Sequence[object], limits: Limits
) -> Iterator[Outcome]:
    """Yields the outcome of each op in `sides`. `jobs` compile at once; each then runs alone.

    `command` is the module that measures one op, and the arguments that follow the op's name.
    """
    names = list(sides)
    for start in range(0, len(names), jobs):
        with contextlib.ExitStack() as cleanup:
            batch = names[start : start + jobs]
            threads = max(cores() // len(batch), 1)
            workers = [_Worker(x, command, threads, cleanup) for x in batch]
            deadline = time.monotonic() + limits.compiling
            late = f"compiling took over {limits.compiling:g} s"
            ready = [x.next_report(deadline - time.monotonic(), late) for x in workers]
            for worker, is_ready in zip(workers, ready, strict=True):
                if is_ready:
                    worker.measure(sides[worker.outcome.name], limits.running)
                yield worker.outcome
