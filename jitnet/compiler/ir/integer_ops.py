"""The primitives that sizes mostly use, on Python's integers, which is quicker than numpy."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "index_div": lambda value, divisor: divisor and value // divisor,
    "index_mod": lambda value, divisor: divisor and value % divisor,
    "nonnegative": lambda value: value >= 0,
    "and": operator.and_,
    "or": operator.or_,
    "minimum": min,
    "maximum": max,
}
