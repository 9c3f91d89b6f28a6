"""`jitnet cache`: show or clear the on-disk cache of kernels and plans."""

from __future__ import annotations

import argparse
import contextlib
from collections import Counter

from jitnet.cli import reports
from jitnet.errors import ArgumentError
from jitnet.runtime import disk_cache


def execute(options: argparse.Namespace) -> None:
    """Count the cache's entries, and remove them if asked. Other files in its folder are kept."""
    clears, folder, sizes = options.action == "clear", disk_cache.folder(), []
    kinds = Counter[str]()
    try:
        for path in disk_cache.entries():
            with contextlib.suppress(FileNotFoundError):  # another process was quicker
                sizes.append(path.stat().st_size)
                kinds[path.suffix] += 1
                if clears:
                    path.unlink()
    except OSError as error:
        reason = error.strerror or error
        raise ArgumentError(f"cannot {options.action} {folder}: {reason}") from None
    kernels, plans = kinds[".kernel"] + kinds[".partial"], kinds[".plan"]
    if options.json:
        report = {"folder": str(folder), "kernels": kernels, "plans": plans, "bytes": sum(sizes)}
        reports.print_json(report | {"cleared": clears})
    else:
        amount = f"{kernels} kernel{'s' * (kernels != 1)}"
        amount += f" and {plans} plan{'s' * (plans != 1)}" * bool(plans)
        amount += f" ({sum(sizes) / 1e6:.1f} MB)"
        print(f"Removed {amount} from {folder}" if clears else f"{amount} in {folder}")
