"""What the benchmarks share: models, peers, checking, timing and reporting."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from jitnet.backends.cores import cores
from jitnet.backends.cpu.targets import host

Arrays = dict[str, NDArray[Any]]
Run = Callable[[Arrays], Arrays]

ROOT = Path(__file__).parents[2]
THREADS = (1, 2)
TOLERANCE = 1e-4
PAUSE = 0.3  # seconds; every engine's idle threads spin for a while, and would rob the next one


def parser(description: str) -> argparse.ArgumentParser:
    """A parser with the options that all benchmarks take."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument(
        "--models", type=Path, default=ROOT / "bench" / "models", help="where models are built"
    )
    parser.add_argument("--rounds", type=positive, default=5, help="timed blocks for each engine")
    return parser


def positive(text: str) -> int:
    """The type of an option that counts something."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def built(models: Path, names: Iterable[str]) -> dict[str, Path]:
    """The files of the named models. Another process builds them, so this one never holds torch."""
    paths = {name: models.absolute() / name / "model.onnx" for name in names}
    if missing := [name for name, path in paths.items() if not path.exists()]:
        command = [sys.executable, "-m", "bench.zoo", "--models", models.absolute(), *missing]
        if subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode:
            sys.exit(f"could not build {', '.join(missing)}")
    return paths


def inputs_of(model: Path) -> Arrays:
    """The inputs that were saved with a model."""
    with np.load(model.with_name("inputs.npz")) as archive:
        return dict(archive)


def normal(*shape: int) -> NDArray[np.float32]:
    """Seeded draws from the standard normal distribution."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def graph_model(
    nodes: Sequence[onnx.NodeProto], inputs: Arrays, constants: Arrays | None = None
) -> bytes:
    """A model of `nodes` whose inputs are like `inputs`, and whose output is the last node's."""
    graph = helper.make_graph(
        nodes,
        "bench",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def session(
    model: Path | bytes, threads: int, optimized: bool = True
) -> onnxruntime.InferenceSession:
    """onnxruntime at its best: all graph optimisations, and threads that spin."""
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = (
        levels.ORT_ENABLE_ALL if optimized else levels.ORT_DISABLE_ALL
    )
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def peer(model: Path | bytes, threads: int, optimized: bool = True) -> Run:
    """An onnxruntime session, in the form of `Model.run`."""
    loaded = session(model, threads, optimized)
    names = [output.name for output in loaded.get_outputs()]
    return lambda inputs: dict(zip(names, loaded.run(names, inputs), strict=True))


def error_of(actual: Any, expected: Any) -> float:
    """The norm of the difference over the norm, the largest if there are several outputs."""
    if isinstance(expected, Mapping):
        return float(np.max([error_of(actual[name], expected[name]) for name in expected]))
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if actual.shape != expected.shape:
        sys.exit(f"a result has the shape {actual.shape}, not {expected.shape}")
    # Not `np.linalg.norm`, which would leave BLAS's threads spinning.
    return float(np.sqrt(np.square(actual - expected).sum() / np.square(expected).sum()))


def checked_error(what: str, actual: Any, expected: Any, bound: float = TOLERANCE) -> float:
    """`error_of`. A wrong answer ends the benchmark, since its speed would mean nothing."""
    if not (error := error_of(actual, expected)) <= bound:
        sys.exit(f"{what} is wrong: its relative error is {error:.1e}, above {bound:.1e}")
    return error


def seconds(call: Callable[[], object], count: int = 1) -> float:
    """The mean time of `count` calls in a row."""
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def race(*calls: Callable[[], object], rounds: int, block: float = 0.5) -> list[float]:
    """The seconds that each call takes: the median over blocks, in which the calls take turns.

    A block lasts about `block` seconds, so a drift in the machine's speed meets all alike.
    """
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, samples, strict=True):
            time.sleep(PAUSE)
            first = seconds(call)  # wakes the threads and fills the caches
            if first > 2 * block:  # too long for either to matter
                times.append(first)
            else:
                times.append(seconds(call, max(1, round(block / (times[-1] if times else first)))))
    return [statistics.median(times) for times in samples]


def race_in_steps(*jobs: Iterator[object], steps: int, rounds: int) -> list[float]:
    """The seconds that each job takes for `steps` steps, in blocks that take turns.

    No step is repeated, so whatever an engine does on first meeting a shape is counted.
    """
    totals = [0.0] * len(jobs)
    for start, stop in itertools.pairwise(steps * n // rounds for n in range(rounds + 1)):
        for number, job in enumerate(jobs if stop > start else ()):
            time.sleep(PAUSE)
            totals[number] += seconds(job.__next__, stop - start) * (stop - start)
    return totals


def in_process(module: str, *arguments: object, **environment: str) -> tuple[float, Any]:
    """Runs a module in a new interpreter: the seconds that took, and its last line, as JSON."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True)
    elapsed = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr.decode()}")
    return elapsed, json.loads(done.stdout.splitlines()[-1])


class Table:
    """A Markdown table that is printed row by row, as the results come."""

    def __init__(self, title: str, *columns: str) -> None:
        print(f"\n### {title}\n")
        self.row(*columns)
        self.row("---", *["---:"] * (len(columns) - 1))

    def row(self, *cells: object) -> None:
        """Prints a row, with three significant digits to a float."""
        print("|", " | ".join(map(_cell, cells)), "|", flush=True)


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def print_hardware(*peers: str) -> None:
    """Says what the figures were measured on."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    packages = ", ".join(f"{name} {version(name)}" for name in ("numba", "numpy", *peers))
    print(
        f"\n{names[0] if names else platform.machine()} ({host().cpu}, "
        f"{8 * host().vector_bytes}-bit vectors), {cores()} cores, {platform.system()}; "
        f"Python {platform.python_version()}, {packages}."
    )


@contextlib.contextmanager
def empty_cache() -> Iterator[str]:
    """A new folder for the kernels of this process and its children, so each compile shows."""
    with (
        tempfile.TemporaryDirectory(prefix="jitnet-bench-") as folder,
        mock.patch.dict(os.environ, JITNET_CACHE_DIR=folder),
    ):
        yield folder


def thread_count(threads: int) -> str:
    """For a heading: "1 thread", "2 threads"."""
    return f"{threads} thread{'s' * (threads > 1)}"
