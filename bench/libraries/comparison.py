"""Running a job in a new process, and comparing its results with onnxruntime's."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from bench.support import harness

BOUNDS = {"magika": 1e-3}
"""On a short file, onnxruntime's own scores are 2e-4 from those of the model in float64."""


def run(module, *arguments, **environment):
    """The results that a job saves, and its report, with its whole time as "process"."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "results.npz")
        elapsed, report = harness.in_process(module, *arguments, saved, **environment)
        with np.load(saved) as results:
            return dict(results), report | {"process": elapsed}


def largest_error(what, actual, expected):
    """Exits unless texts and integers are equal, and floats close."""
    errors, bound = [], BOUNDS.get(what, harness.TOLERANCE)
    for name, wanted in expected.items():
        if not wanted.size:
            sys.exit(f"{what} found no {name} under onnxruntime, so there is nothing to compare")
        if wanted.dtype.kind == "f":
            errors.append(harness.checked_error(f"{what}'s {name}", actual[name], wanted, bound))
        elif not np.array_equal(actual[name], wanted):
            sys.exit(f"{what} gives the {name} {actual[name]}, and not {wanted}")
    return max(errors)
