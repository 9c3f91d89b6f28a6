"""`jitnet cache`: the kernels that are kept on disk."""

from __future__ import annotations

import argparse
import contextlib

from jitnet.cli import reports
from jitnet.errors import ArgumentError
from jitnet.runtime import disk_cache


def execute(options: argparse.Namespace) -> None:
    """Counts the cache's own files, and removes them if asked. Others in its folder are spared."""
    clears, sizes = options.action == "clear", []
    try:
        for path in disk_cache.entries():
            with contextlib.suppress(FileNotFoundError):  # another process was quicker
                sizes.append(path.stat().st_size)
                if clears:
                    path.unlink()
    except OSError as error:
        reason = error.strerror or error
        raise ArgumentError(f"cannot {options.action} {disk_cache.folder()}: {reason}") from None
    if options.json:
        report = {"folder": str(disk_cache.folder()), "kernels": len(sizes), "bytes": sum(sizes)}
        reports.print_json(report | {"cleared": clears})
    else:
        amount = f"{len(sizes)} kernel{'s' * (len(sizes) != 1)} ({sum(sizes) / 1e6:.1f} MB)"
        print(
            f"Removed {amount} from {disk_cache.folder()}"
            if clears
            else f"{amount} in {disk_cache.folder()}"
        )
