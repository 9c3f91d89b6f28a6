"""`jitnet run`: a model, once."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from jitnet.cli import archives, inputs
from jitnet.graph import load


def execute(options: argparse.Namespace) -> None:
    """Runs the model, saves its outputs if asked, and lists them."""
    if options.output:
        archives.check_writable(options.output)
    model = load(options.model, options.device)
    if options.inputs:
        feeds = inputs.from_file(model.inputs, options.inputs)
    else:
        feeds = inputs.at_random(model.inputs, dict(options.shape))
    results = model.run(feeds)
    if options.output:
        archives.write(options.output, archives.flattened(results))
    if feeds and not options.inputs:
        made = "; ".join(_described(*pair) for pair in feeds.items())
        print(f"No --inputs, so they are random (seed {inputs.SEED}): {made}", file=sys.stderr)
    for name, value in results.items():
        print(_described(name, value))


def _described(name: str, value: Any) -> str:
    label = name if name.isprintable() else repr(name)
    if value is None:
        return f"{label}: none"
    if isinstance(value, list):
        return f"{label}: a sequence of {len(value)}"
    return f"{label}: {value.dtype}{list(value.shape)}"
