"""A session's profile, written as the Chrome trace that onnxruntime's tools read."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from jitnet.runtime.profiling import profile

_MAX_EVENTS = 1_000_000


class Profiler:
    """Collects events, with times in microseconds since it was made."""

    def __init__(self, prefix: str) -> None:
        self.start_ns, self._origin = time.time_ns(), time.perf_counter_ns()
        self._stem = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
        self._folder, self._process = os.getcwd(), os.getpid()
        self._events: list[dict[str, Any]] = []

    def _now(self) -> float:
        return (time.perf_counter_ns() - self._origin) / 1e3

    def _add(self, category: str, name: str, start: float, length: float, **args: Any) -> None:
        if len(self._events) < _MAX_EVENTS:
            where = {"cat": category, "pid": self._process, "tid": threading.get_native_id()}
            when = {"ph": "X", "ts": round(start), "dur": round(length)}
            self._events.append({"name": name, **where, **when, "args": args})

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Records the block as an event of the session."""
        start = self._now()
        try:
            yield
        finally:
            self._add("Session", name, start, self._now() - start)

    @contextmanager
    def run(self, op_types: Mapping[str, str], provider: str) -> Iterator[None]:
        """Records the block as a run, and each kernel that this thread launches in it."""
        with self.span("model_run"):
            start = self._now()
            with profile() as kernels:
                yield
        for event in kernels.chrome_trace()["traceEvents"]:
            if event["tid"] == threading.get_native_id():
                nodes = event["args"]["nodes"]
                types = dict.fromkeys(op_types[node] for node in nodes if node in op_types)
                name = f"{nodes[0] if nodes else event['name']}_kernel_time"
                args = {"op_name": "+".join(types) or event["name"], "provider": provider}
                self._add("Node", name, start + event["ts"], event["dur"], **args, **event["args"])

    def write(self) -> str:
        """Writes the trace, unless this is a forked child, and returns the file's name."""
        if os.getpid() != self._process:
            return ""
        path = os.path.join(self._folder, name := f"{self._stem}.json")
        with open(path, "w") as file:
            json.dump(self._events, file)
        return name if os.getcwd() == self._folder else path
