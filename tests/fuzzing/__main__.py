"""Runs random programs on a device, and reports each one that crashes or disagrees."""

import argparse
import collections
import functools
import importlib
import os
import sys
import time

import pytest

importlib.import_module("tests.conftest")  # for the shared helpers, and a cache of its own

from conformance import workers  # noqa: E402
from fuzzing import trials  # noqa: E402

from jitnet.backends.cores import cores  # noqa: E402
from jitnet.runtime.devices import backend_of  # noqa: E402


def parse_options():
    parser = argparse.ArgumentParser("python -m tests.fuzzing", description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu", help="cpu, cuda, reference, avx512, neon, or such as sm_80")
    add("--count", type=int, default=10_000, help="how many programs (default: 10,000)")
    add("--seed", type=int, default=0, help="that of the first program; the others count up")
    add("--kind", choices=trials.KINDS, help="only this kind of program")
    add("--files", action="store_true", help="damaged model files, in place of programs")
    add("--jobs", type=int, default=min(cores(), 16), help="processes (default: one a core)")
    add("--seconds", type=float, default=float("inf"), help="stop after this long")
    add("--timeout", type=float, default=300, help="seconds for one program (default: 300)")
    add("--replay", metavar="KIND:SEED", help="run one program, and show it and its traceback")
    options = parser.parse_args()
    if min(options.count, options.jobs, options.seconds, options.timeout) <= 0:
        parser.error("--count, --jobs, --seconds and --timeout must be positive")
    try:
        backend_of(trials.device_named(options.device))
    except (ValueError, pytest.skip.Exception) as error:
        parser.error(str(error))
    kind, _, seed = (options.replay or "").partition(":")
    if options.replay and not (kind in trials.KINDS and seed.isdecimal()):
        parser.error(f"--replay takes such as graph:17, with a kind of {', '.join(trials.KINDS)}")
    if options.replay:
        options.kind, options.seed, options.count = kind, int(seed), 1
    return options


def main():
    options, start = parse_options(), time.monotonic()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    kinds = [options.kind] if options.kind else trials.FILES if options.files else trials.PROGRAMS
    seeds = range(options.seed, options.seed + options.count)
    tasks = [(kinds[seed % len(kinds)], seed) for seed in seeds]
    check = functools.partial(
        trials.failure_of, device=options.device, verbose=bool(options.replay)
    )
    done, failed = collections.Counter(), 0
    for (kind, seed), fault in workers.each(check, tasks, options.jobs, options.timeout):
        done[kind], failed = done[kind] + 1, failed + bool(fault)
        if fault:
            print(f"FAILED --device {options.device} --replay {kind}:{seed}  {fault}", flush=True)
        if time.monotonic() - start > options.seconds:
            break
    counts = ", ".join(f"{count} {kind}" for kind, count in sorted(done.items()))
    print(
        f"{done.total() - failed} of {done.total()} trials pass on {options.device} "
        f"in {time.monotonic() - start:.0f} s ({counts})"
    )
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
