"""`jitnet run`: a model, once."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from jitnet.cli import archives, inputs
from jitnet.errors import BoundsError, InputError, ShapeError
from jitnet.graph import Model, load


def execute(options: argparse.Namespace) -> None:
    """Runs the model, saves its outputs if asked, and lists them."""
    if options.output:
        archives.check_writable(options.output)
    model = load(options.model, options.device)
    if options.inputs:
        results = model.run(inputs.from_file(model.inputs, options.inputs))
    else:
        results = _run_at_random(model, dict(options.shape))
    if options.output:
        archives.write(options.output, archives.flattened(results))
    for name, value in results.items():
        print(_described(name, value))


def _run_at_random(model: Model, shapes: dict[str, inputs.Shape]) -> dict[str, Any]:
    feeds = inputs.at_random(model.inputs, shapes)
    made = "; ".join(_described(*pair) for pair in feeds.items())
    notice = f"Without --inputs, the inputs are random (seed {inputs.SEED}): {made or 'none'}"
    try:
        results = model.run(feeds)
    except (ShapeError, BoundsError) as error:
        raise InputError(f"{error}. {notice}. Choose others with --shape or --inputs") from None
    print(notice, file=sys.stderr)
    return results


def _described(name: str, value: Any) -> str:
    label = name if name.isprintable() else repr(name)
    if value is None:
        return f"{label}: none"
    if isinstance(value, list):
        return f"{label}: a sequence of {len(value)}"
    return f"{label}: {value.dtype}{list(value.shape)}"
