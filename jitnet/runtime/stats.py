"""Process-wide counters of compilations, cache hits, launches and traces."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass
class Stats:
    """Counts since the process began."""

    compiles: int = 0
    """Kernels that were compiled."""
    cache_hits: int = 0
    """Kernels that a new plan found in memory or on disk, and calls that found their plan."""
    launches: int = 0
    """Kernels that were run."""
    traces: int = 0
    """Functions and models that were traced."""


COUNTERS = Stats()


def stats() -> Stats:
    """A snapshot of the counters."""
    return replace(COUNTERS)
