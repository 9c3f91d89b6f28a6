"""Warning a user whose function is traced again and again."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from jitnet.eager.signatures import is_operand

_MOST_RETRACES = 8


class Retraces:
    """The values that each of a function's statics has been traced with."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._seen: dict[str, set[Hashable]] = {}

    def count(self, positional: Sequence[Hashable], named: Iterable[tuple[str, Hashable]]) -> None:
        """Notes the keys of a new trace's arguments."""
        parameters = inspect.signature(self._function).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"argument {n + 1}" for n in range(len(names), len(positional))]
        for name, key in (*zip(names, positional, strict=False), *named):
            seen = self._seen.setdefault(name, set())
            if len(seen) <= _MOST_RETRACES and not is_operand(key) and key not in seen:
                seen.add(key)
                if len(seen) > _MOST_RETRACES:
                    warnings.warn(
                        f"{self._name} was traced again {_MOST_RETRACES} times because `{name}` "
                        "changed; pass a number that changes often as a 0-d tensor",
                        RuntimeWarning,
                        stacklevel=6,
                    )
