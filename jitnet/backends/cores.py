"""How much of the machine this process may use."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroups 2 and 1


def cores() -> int:
    """How many cores this process may use, by its affinity and its container's quota."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for names in _QUOTAS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or no limit
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names)
            quota, period = map(int, text.split())
            count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count
