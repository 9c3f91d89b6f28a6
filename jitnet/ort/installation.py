"""`install`: makes `jitnet.ort` the package that Python finds under the name onnxruntime."""

from __future__ import annotations

import importlib.metadata
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from jitnet.ort.environment import VERSION
from jitnet.utils.lazy import LazyModule

if TYPE_CHECKING:
    from jitnet.graph import backend
else:
    backend = LazyModule("jitnet.graph.backend")

_NAME, _OWN = "onnxruntime", "jitnet.ort"
_FILES = {
    "METADATA": f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\nSummary: {_OWN}\n",
    "top_level.txt": f"{_NAME}\n",
}
TOOLS = ("quantization", "tools", "datasets")
"""onnxruntime's subpackages that only handle model files. They are left to the real package."""


class _Distribution(importlib.metadata.Distribution):
    """The metadata that version checks read."""

    def read_text(self, filename: str) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    """Finds the distribution, and the tools of the real package if that is installed."""

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        if (getattr(context, "name", None) or _NAME).lower() == _NAME:
            yield _Distribution()

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        parent, _, name = fullname.rpartition(".")
        is_transformer_tool = parent == f"{_NAME}.transformers"
        if not is_transformer_tool and not (parent == _NAME and name in TOOLS):
            return None
        real = PathFinder.find_spec(_NAME)
        folders = list(real.submodule_search_locations or ()) if real else []
        if is_transformer_tool:  # those import one another by their bare names
            folders = [os.path.join(folder, "transformers") for folder in folders]
            sys.path += [folder for folder in folders if folder not in sys.path]
        return PathFinder.find_spec(fullname, folders)


def is_installed() -> bool:
    """Whether `import onnxruntime` gives this package."""
    return sys.modules.get(_NAME) is sys.modules[_OWN]


def install() -> None:
    """Makes `import onnxruntime` give this package, for the rest of the process.

    Call it before importing the libraries that should use it.
    """
    if is_installed():
        return
    if sys.modules.get(_NAME) is not None:
        warnings.warn(
            "onnxruntime has been imported already, and the modules that did so keep it; "
            "call jitnet.ort.install() before importing them",
            stacklevel=2,
        )
    for name in _modules_of(_NAME):
        del sys.modules[name]
    sys.modules.update({_NAME + x.removeprefix(_OWN): sys.modules[x] for x in _modules_of(_OWN)})
    sys.modules[f"{_NAME}.backend"] = backend
    sys.meta_path.insert(0, _Finder())


def _modules_of(package: str) -> list[str]:
    return [name for name in list(sys.modules) if f"{name}.".startswith(f"{package}.")]
