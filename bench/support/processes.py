"""Running `bench.once`, for the benchmarks that measure whole processes."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from bench.support import harness

THREADS = max(harness.THREADS)


def once(
    engine: str,
    path: Path,
    expected: harness.Arrays,
    bound: float = harness.TOLERANCE,
    **environment: str,
) -> dict[str, Any]:
    """The report of a process whose outputs were right, with its whole time as "process"."""
    time.sleep(harness.PAUSE)
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "outputs.npz")
        elapsed, report = harness.in_process(
            "bench.once", engine, path, THREADS, saved, **environment
        )
        with np.load(saved) as outputs:
            harness.checked_error(f"{path.parent.name} on {engine}", outputs, expected, bound)
    return report | {"process": elapsed}


def expected_outputs(path: Path) -> harness.Arrays:
    """onnxruntime's answer to a model's saved inputs."""
    return harness.peer(path, 1)(harness.inputs_of(path))


def warm_medians(
    path: Path,
    figure: str,
    rounds: int,
    expected: harness.Arrays | None = None,
    bound: float = harness.TOLERANCE,
) -> tuple[float, float]:
    """One figure of jitnet's and of onnxruntime's processes, once every cache is full.

    jitnet's outputs are checked against `expected`, or else against onnxruntime's.
    """
    theirs = expected_outputs(path)
    _, *pairs = (
        (once("jitnet", path, expected or theirs, bound), once("onnxruntime", path, theirs, bound))
        for _ in range(1 + rounds)
    )
    if any(ours["compiles"] for ours, _ in pairs):
        sys.exit(f"a second process compiled kernels for {path}")
    own, peer = np.median([[report[figure] for report in pair] for pair in pairs], axis=0)
    return float(own), float(peer)
