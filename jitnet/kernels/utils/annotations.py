"""The evaluated types of an op's parameters, which decide how its arguments are converted."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any


def parameter_types(op: Callable[..., Any]) -> dict[str, Any]:
    """Like `typing.get_type_hints`, but fast enough to call on every op at import."""
    hints = getattr(op, "__annotations__", {})
    module = inspect.unwrap(op).__module__
    return {name: _evaluated(hint, module) for name, hint in hints.items() if name != "return"}


@functools.cache
def _evaluated(hint: Any, module: str) -> Any:
    return eval(hint, vars(sys.modules[module])) if isinstance(hint, str) else hint
