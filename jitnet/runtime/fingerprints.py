"""The parts of a plan's key that are slow to find out, and that the disk cache therefore remembers.

Each is filed under a stamp, which is quick to take and changes whenever the value could.
"""

from __future__ import annotations

import functools
import hashlib
import marshal
from collections.abc import Callable
from typing import Any

from jitnet.backends.cpu import targets
from jitnet.backends.fingerprint import installation_stamp, package_digest
from jitnet.runtime import disk_cache

_UNSAVED: dict[str, bytes] = {}


@functools.cache
def source() -> bytes:
    """The digest of jitnet's code."""
    return bytes(_remembered(installation_stamp, package_digest))


@functools.cache
def processor() -> targets.Target:
    """This machine's CPU. Detecting it takes LLVM, which a warm start otherwise never imports."""

    def stamp() -> bytes | None:
        return (found := targets.host_stamp()) and source() + found

    return targets.Target._make(_remembered(stamp, lambda: tuple(targets.host())))


def save() -> None:
    """Writes what the cache lacked. This happens with a plan, so a warm start writes nothing."""
    for name, content in _UNSAVED.copy().items():
        disk_cache.write(name, content, "fingerprint")


def _remembered(stamp: Callable[[], bytes | None], find: Callable[[], Any]) -> Any:
    if (before := stamp()) is None:
        return find()
    name = hashlib.sha256(before).hexdigest()[:32]
    if (content := disk_cache.read(name, "fingerprint")) is not None:
        return marshal.loads(content)
    value = find()
    if stamp() == before:
        _UNSAVED[name] = marshal.dumps(value, 2)
    return value
