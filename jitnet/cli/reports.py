"""Formatting of a subcommand's results, as text tables or as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jitnet.utils import pytree

Row = Mapping[str, Any]

_MOST_NAMES = 3


def print_json(report: Row) -> None:
    """Print `report` as strict JSON, with null for NaN and infinities."""

    def strict(leaf: Any) -> Any:
        return None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf

    print(json.dumps(pytree.map_leaves(strict, report), indent=2))


def table(rows: Sequence[Row], columns: Mapping[str, tuple[str, str]]) -> str:
    """Format `rows` as a table. `columns` maps each key to its heading and number format."""
    cells = []
    for key, (heading, spec) in columns.items():
        texts = [heading, *(_cell(row[key], spec) for row in rows)]
        pad, width = str.rjust if spec else str.ljust, max(map(len, texts))
        cells.append([pad(text, width) for text in texts])
    return "\n".join("  ".join(line).rstrip() for line in zip(*cells, strict=True))


def _cell(value: Any, spec: str) -> str:
    if isinstance(value, list | tuple):
        more = f" and {len(value) - _MOST_NAMES} more" if len(value) > _MOST_NAMES else ""
        return ", ".join(map(printable, value[:_MOST_NAMES])) + more
    return "-" if value is None else printable(format(value, spec))


def printable(name: str) -> str:
    """Escape a name from a model if it has control characters."""
    return name if name.isprintable() else repr(name)


def described(name: str, value: Any) -> str:
    """A one-line description of an input or output."""
    if value is None:
        return f"{printable(name)}: none"
    if isinstance(value, list):
        return f"{printable(name)}: a sequence of {len(value)}"
    return f"{printable(name)}: {value.dtype}{list(value.shape)}"


def outline(value: Any) -> Any:
    """Like `described`, for JSON: the dtype and shape of an array, or of each in a sequence."""
    if isinstance(value, list):
        return {"items": list(map(outline, value))}
    if value is None or isinstance(value, dict):
        return {"keys": list(value)} if value else {}
    return {"dtype": str(value.dtype), "shape": list(value.shape)}
