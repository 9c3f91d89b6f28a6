"""`jitnet bench`: time a model, optionally against onnxruntime."""

from __future__ import annotations

import argparse
import functools
import importlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jitnet.backends.cpu.runtime.threads import get_threads
from jitnet.cli import checking, models, reports
from jitnet.errors import ArgumentError, ModelError
from jitnet.graph import Model
from jitnet.graph.execution import validation
from jitnet.runtime.stats import stats

_BLOCKS = 4
_PAUSE = 0.1  # seconds, in which the other engine's idle threads stop spinning
_COLUMNS = {
    "engine": ("engine", ""),
    "load_ms": ("load ms", ".1f"),
    "first_ms": ("first run ms", ".1f"),
    "median_ms": ("median ms", ".3f"),
    "fastest_ms": ("fastest ms", ".3f"),
    "p90_ms": ("90% ms", ".3f"),
    "runs": ("runs", "d"),
}


@dataclass
class _Engine:
    """A loaded model and its timings, in seconds. Construction runs the model once."""

    name: str
    loading: float
    run: Callable[[], list[Any]]
    times: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.outputs, self.first = _timed(self.run)

    def time(self, seconds: float) -> None:
        self.run()  # wakes its threads, and warms the cache with its weights
        end = time.perf_counter() + seconds
        self.times.append(_timed(self.run)[1])
        while time.perf_counter() < end:
            self.times.append(_timed(self.run)[1])

    def row(self) -> dict[str, Any]:
        seconds = self.loading, self.first, *np.quantile(self.times, [0.5, 0, 0.9]).tolist()
        figures = self.name, *(1e3 * figure for figure in seconds), len(self.times)
        return dict(zip(_COLUMNS, figures, strict=True))


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def execute(options: argparse.Namespace) -> None:
    """Time the engines in alternating blocks, so that drift in machine speed affects both."""
    runtime = _onnxruntime(options.device) if options.onnxruntime else None
    before = stats().compiles
    model, loading = _timed(lambda: models.loaded(options))
    with models.fed(model, options) as inputs:
        engines = [_Engine("jitnet", loading, lambda: list(model.run(inputs).values()))]
    if runtime:
        engines.append(_peer(runtime, model, inputs, options))
    for engine in engines * _BLOCKS:
        time.sleep(_PAUSE if runtime else 0)
        engine.time(options.seconds / _BLOCKS)
    rows = [engine.row() for engine in engines]
    report = {"device": model.device, "precision": options.precision, "threads": get_threads()}
    report |= {"compiles": stats().compiles - before, "engines": rows}
    if runtime:
        report["speedup"] = rows[1]["median_ms"] / rows[0]["median_ms"]
        report["error"] = checking.error_of(engines[0].outputs, engines[1].outputs)
    (reports.print_json if options.json else _print)(report)


def _print(report: reports.Row) -> None:
    print(reports.table(report["engines"], _COLUMNS), end="\n\n")
    settings = ("device", "precision", "threads", "compiles")
    print(", ".join(f"{name} {report[name]}" for name in settings))
    if "speedup" in report:
        print(
            f"jitnet runs at {report['speedup']:.2f} times onnxruntime's speed; "
            f"their outputs differ by {report['error']:.1e}."
        )


def _provider(device: str) -> tuple[str, dict[str, str]]:
    kind, _, ordinal = device.partition(":")
    if kind == "cuda":
        return "CUDAExecutionProvider", {"device_id": ordinal or "0"}
    return "CPUExecutionProvider", {}


def _onnxruntime(device: str) -> Any:
    """Import onnxruntime, and check that it supports `device`."""
    try:
        runtime = importlib.import_module("onnxruntime")
    except ImportError:
        raise ArgumentError("--onnxruntime needs that package: pip install onnxruntime") from None
    if (provider := _provider(device)[0]) not in runtime.get_available_providers():
        raise ArgumentError(f"this onnxruntime has no {provider}: pip install onnxruntime-gpu")
    return runtime


def _peer(
    runtime: Any, model: Model, inputs: dict[str, Any], options: argparse.Namespace
) -> _Engine:
    settings, chosen = runtime.SessionOptions(), [_provider(model.device)]
    settings.intra_op_num_threads, settings.log_severity_level = get_threads(), 4
    exact = {name: validation.to_array(model.graph.info(name), x) for name, x in inputs.items()}
    try:
        session, loading = _timed(lambda: runtime.InferenceSession(options.model, settings, chosen))
        return _Engine("onnxruntime", loading, functools.partial(session.run, None, exact))
    except Exception as error:  # its errors have no narrower base
        raise ModelError(f"onnxruntime cannot run this model: {error}") from None
