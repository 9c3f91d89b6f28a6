"""`jitnet cache`: show or clear the on-disk kernel cache."""

from __future__ import annotations

import argparse
import contextlib

from jitnet.cli import reports
from jitnet.errors import ArgumentError
from jitnet.runtime import disk_cache


def execute(options: argparse.Namespace) -> None:
    """Count the cache's entries, and remove them if asked. Other files in its folder are kept."""
    clears, folder, sizes = options.action == "clear", disk_cache.folder(), []
    try:
        for path in disk_cache.entries():
            with contextlib.suppress(FileNotFoundError):  # another process was quicker
                sizes.append(path.stat().st_size)
                if clears:
                    path.unlink()
    except OSError as error:
        reason = error.strerror or error
        raise ArgumentError(f"cannot {options.action} {folder}: {reason}") from None
    if options.json:
        report = {"folder": str(folder), "kernels": len(sizes), "bytes": sum(sizes)}
        reports.print_json(report | {"cleared": clears})
    else:
        amount = f"{len(sizes)} kernel{'s' * (len(sizes) != 1)} ({sum(sizes) / 1e6:.1f} MB)"
        print(f"Removed {amount} from {folder}" if clears else f"{amount} in {folder}")
