"""`jitnet run --check`: compare a run with the oracle, and find the first mismatch."""

from __future__ import annotations

import argparse
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jitnet.cli.inputs import SEED
from jitnet.compiler.ir.dtypes import is_float
from jitnet.eager.ops.rng import seed
from jitnet.graph import Model, execution_subgraph, load
from jitnet.testing import compare
from jitnet.utils import pytree

_BY_PRECISION = {32: 1e-4, "tf32": 1e-2, 16: 1e-2, "bf16": 5e-2}
_BY_TYPE = {"float16": _BY_PRECISION[16], "bfloat16": _BY_PRECISION["bf16"]}


class Verdict(NamedTuple):
    """How a run compares with the reference. Errors are relative, by norm."""

    passed: bool
    tolerance: float
    error: float
    """The largest among the outputs."""
    first: dict[str, Any] | None = None
    """The first tensor that differs: its name, node and error, and whether only when fused."""

    def __str__(self) -> str:
        figures = f"error {self.error:.1e}, tolerance {self.tolerance:.1e}"
        if self.first is None:
            return f"The outputs agree with the reference ({figures})."
        fused = " It agrees when every tensor is stored, so the cause lies in a fused kernel."
        return (
            f"The outputs differ from the reference ({figures}).\n"
            f"The first tensor that differs is {self.first['tensor']!r}, by "
            f"{self.first['error']:.1e}, from {self.first['node'] or 'no node'}."
            f"{fused * self.first['only_fused']}"
        )


def check(
    model: Model, feeds: Mapping[str, Any], results: Mapping[str, Any], options: argparse.Namespace
) -> Verdict:
    """Check the `results` of the model's first run, which must have followed `seed(SEED)`."""
    reference, tolerance = load(options.model, "oracle"), _tolerance(model, options)
    errors = _errors(results, _seeded(reference, feeds, list(results)))
    if (largest := max(errors.values(), default=0.0)) <= tolerance:
        return Verdict(True, tolerance, largest)
    failed = {name: error for name, error in errors.items() if error > tolerance}
    nodes = execution_subgraph(model, list(feeds), list(failed)).nodes
    names = [name for node in nodes for name in node.outputs if name]
    inner = _errors(_seeded(model, feeds, names), _seeded(reference, feeds, names))
    found = {name: error for name, error in inner.items() if error > tolerance}
    name, error = next(iter((found or failed).items()))
    node = model.producer(name)
    first = {"tensor": name, "node": node and str(node), "error": error, "only_fused": not found}
    return Verdict(False, tolerance, largest, first)


def _tolerance(model: Model, options: argparse.Namespace) -> float:
    """The `--tolerance` option, or else a default for the run's lowest float precision."""
    tensors: list[Any] = [*model.graph.constants.values(), *model.graph.declared.values()]
    allowed = (_BY_TYPE.get(str(x.dtype), 0) for x in tensors)
    return float(options.tolerance or max([_BY_PRECISION[options.precision], *allowed]))


def _seeded(model: Model, feeds: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    seed(SEED)
    return model.run(feeds, names)


def _errors(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, float]:
    return {name: error_of(actual[name], wanted) for name, wanted in expected.items()}


def error_of(actual: Any, expected: Any) -> float:
    """The largest relative error between two results; infinite if non-float parts differ."""
    (got, structure), (wanted, other) = pytree.flatten(actual), pytree.flatten(expected)
    if structure != other:
        return math.inf
    return max(map(_error, map(np.asarray, got), map(np.asarray, wanted)), default=0.0)


def _error(got: Any, wanted: Any) -> float:
    if got.shape == wanted.shape and (is_float(wanted.dtype) or wanted.dtype.kind == "c"):
        return compare(got, wanted).relative
    return 0.0 if np.array_equal(got, wanted) else math.inf
