"""Sets the name, signature and docstring of a generated function."""

from __future__ import annotations

import functools
import inspect
from typing import Any, TypeVar

F = TypeVar("F")


@functools.cache
def _signature(parameters: str) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_ONLY
    return inspect.Signature([inspect.Parameter(name, kind) for name in parameters.split()])


def named(function: F, name: str, summary: str, parameters: str | None = None) -> F:
    """Label `function` for `help` and pickle. `parameters` names its `*operands`, if any."""
    changed: Any = function
    changed.__name__, changed.__qualname__, changed.__doc__ = name, name, summary
    if parameters is not None:
        changed.__signature__ = _signature(parameters)
    return function
