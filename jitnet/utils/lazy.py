"""Lazy imports, so that a process that runs saved plans never loads the compiler or onnx."""

from __future__ import annotations

import gc
import importlib
import sys
from typing import Any


class LazyModule:
    """Stands for a module, which is imported when one of its attributes is first read.

    Import the module itself under `TYPE_CHECKING`, and bind this to the same name otherwise.
    """

    def __init__(self, name: str) -> None:
        self.__name = name
        self.__module: Any = None

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # tools probe every global for these
            raise AttributeError(attribute)
        if self.__module is None:
            self.__module = imported(self.__name)
        return getattr(self.__module, attribute)


def imported(name: str) -> Any:
    """Imports `name` with the garbage collector paused, since importing leaves it nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if was_enabled:
            gc.enable()


def is_imported(name: str) -> bool:
    """Whether the module `name` is in use, without importing it."""
    return name in sys.modules
