"""`jitnet profile`: the time that a model spends in each kernel."""

from __future__ import annotations

import argparse
import json
from typing import Any

from jitnet.cli import files, models, reports
from jitnet.runtime.profiling import Profile, profile

_COLUMNS = {
    "kernel": ("#", "d"),
    "ms": ("ms", ".3f"),
    "share": ("share", ".1%"),
    "launches": ("launches", "g"),
    "gflops": ("GFLOP/s", ".1f"),
    "gbps": ("GB/s", ".1f"),
    "schedule": ("schedule", ""),
    "ops": ("ops", ""),
    "nodes": ("nodes", ""),
}


def execute(options: argparse.Namespace) -> None:
    """Time each kernel over several runs after a warm-up, and list the slowest first."""
    model = models.loaded(options, options.trace)
    with models.fed(model, options) as feeds:
        model.run(feeds)
    with profile() as timed:
        for _ in range(options.runs):
            model.run(feeds)
    if options.trace:
        with files.created(options.trace) as file:
            file.write(json.dumps(timed.chrome_trace()).encode())
    rows = sorted(_rows(timed, options.runs), key=lambda row: -row["ms"])[: options.top]
    total = 1e3 * timed.seconds / options.runs
    if options.json:
        reports.print_json({"runs": options.runs, "ms": total, "kernels": rows})
    else:
        print(reports.table(rows, _COLUMNS), end="\n\n")
        count = len(timed.kernels)
        print(f"{count} kernels take {total:.3f} ms, as a mean of {options.runs} runs.")


def _rows(timed: Profile, runs: int) -> list[dict[str, Any]]:
    """Each kernel's figures for one run."""
    total = timed.seconds

    def ratio(amount: float, seconds: float) -> float | None:
        return amount / seconds if seconds else None

    return [
        {
            "kernel": number,
            "ms": 1e3 * kernel.seconds / runs,
            "share": ratio(kernel.seconds, total),
            "launches": kernel.launches / runs,
            "operations": kernel.operations // runs,
            "bytes": kernel.bytes // runs,
            "gflops": ratio(kernel.operations / 1e9, kernel.seconds),
            "gbps": ratio(kernel.bytes / 1e9, kernel.seconds),
            "schedule": kernel.schedule,
            "ops": kernel.key.partition("|")[0],
            "nodes": kernel.nodes,
            "key": kernel.key,
        }
        for number, kernel in enumerate(timed.kernels)
    ]
