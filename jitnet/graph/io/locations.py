"""Finds the file that a tensor's external data names, without leaving the model's folder."""

from __future__ import annotations

import os
from pathlib import Path

from jitnet.errors import ModelError
from jitnet.utils.atomic import is_blob


def candidates(model: Path, location: str) -> list[Path]:
    """The paths that `location` may mean: beside `model`, or beside its symlink's target."""
    folders = os.path.realpath(model.parent), os.path.dirname(os.path.realpath(model))
    return [Path(os.path.normpath(Path(folder, location.replace("\0", "")))) for folder in folders]


def locate(model: Path, location: str, name: str) -> Path:
    """Resolves the data file of the tensor `name`, refusing one outside the model's folder."""
    beside_link, beside_file = candidates(model, location)
    follows = not os.path.lexists(beside_link) and os.path.lexists(beside_file)
    named, home = beside_file if follows else beside_link, model.resolve().parent
    folder, real = home if follows else model.parent.resolve(), Path(os.path.realpath(named))
    # A Hugging Face cache links each file of a snapshot into one folder of blobs.
    inside = real.is_relative_to(folder) or real.parent == home or is_blob(real, folder)
    if os.path.isabs(location) or not named.is_relative_to(folder) or not inside:
        raise ModelError(f"the external data of {name!r} leaves the model's folder: {location!r}")
    if not os.path.isfile(real):
        raise ModelError(
            f"the external data of {name!r} is missing: there is no file {str(named)!r}"
        )
    return real
