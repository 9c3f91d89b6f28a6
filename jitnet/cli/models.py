"""Loading of the model and the inputs that a subcommand is given."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jitnet.backends.cpu.runtime.threads import set_threads
from jitnet.cli import files, inputs
from jitnet.cli.reports import described
from jitnet.errors import BoundsError, InputError, ShapeError
from jitnet.graph import Model, load


def loaded(options: argparse.Namespace, output: Path | None = None) -> Model:
    """Load the model on its device, and check that the command may write `output`."""
    if options.threads:
        set_threads(options.threads)
    files.check_writable(output)
    model = load(options.model, options.device, precision=options.precision)
    if output:
        files.check_not_in_use(output, model._source_files(), options.inputs)
    return model


@contextlib.contextmanager
def fed(model: Model, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the inputs. If they are random, say so on stderr, or in the block's error."""
    if options.inputs:
        yield inputs.from_file(model, options.inputs)
        return
    feeds = inputs.at_random(model.inputs, dict(options.shape))
    made = "; ".join(described(*pair) for pair in feeds.items())
    notice = f"Without --inputs, the inputs are random (seed {inputs.SEED}): {made or 'none'}"
    try:
        yield feeds
    except (ShapeError, BoundsError) as error:
        raise InputError(f"{error}. {notice}. Choose others with --shape or --inputs") from None
    print(notice, file=sys.stderr)
