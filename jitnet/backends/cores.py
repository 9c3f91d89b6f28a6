"""Counts the cores that this process may use."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

_GROUPS, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_QUOTAS = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
"""The files that hold a quota and its period, by the controller's name in cgroups 2 and 1."""


def cores() -> int:
    """The number of usable cores, from the CPU affinity and the cgroup quotas."""
    has_affinity = hasattr(os, "sched_getaffinity")
    count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for controller, names in _QUOTAS.items():
        own = _own_group(controller)
        for folder in (_GROUPS / controller / group for group in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such file, or no limit
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


def _own_group(controller: str) -> Path:
    """The cgroup of this process, relative to the root."""
    with contextlib.suppress(OSError, ValueError):
        for entry in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, group = entry.split(":", 2)
            if controller in controllers.split(","):
                return Path(group.lstrip("/"))
    return Path()
