"""The compiler's switches and thresholds that tests and the fuzzer change, in one object.

They are read when a plan is lowered, and are no part of a cache key: set them before tracing.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Options:
    """The defaults are what users get."""

    verify: bool = False
    """Whether the IR is checked after each pass."""
    min_launches_to_hoist_checks: int = 200
    """From this many launches on, a few more do not count."""
    level_bytes: int = 1 << 26
    """The bytes of intermediates that the launches which join a dependency level may write."""


OPTIONS = Options()
