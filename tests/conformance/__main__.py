"""Runs onnx's node conformance cases, and holds the outcome against `failures.toml`."""

import argparse
import functools
import re
import sys
import time
import tomllib
from pathlib import Path

import onnx

from jitnet.backends.cpu.runtime.threads import cores
from jitnet.graph import backend

from . import checking, workers
from .cases import node_cases

FAILURES = Path(__file__).with_name("failures.toml")


def parse_options():
    parser = argparse.ArgumentParser("python -m tests.conformance", description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu", help="where the cases run (default: cpu)")
    add("-k", default="", metavar="REGEX", help="only the cases with this in their name")
    add("--jobs", type=int, default=min(cores(), 16), help="processes (default: one a core)")
    add("--timeout", type=float, default=300, help="seconds for one case (default: 300)")
    add("-v", "--verbose", action="store_true", help="show listed failures too, with tracebacks")
    options = parser.parse_args()
    if options.jobs < 1 or options.timeout <= 0:
        parser.error("--jobs and --timeout must be positive")
    if not backend.supports_device(options.device):
        parser.error(f"there is no device {options.device!r} here")
    try:
        options.k = re.compile(options.k, re.IGNORECASE)
    except re.error as error:
        parser.error(f"-k takes a regular expression: {error}")
    return options


def listed_failures(device):
    """The names of the cases that are known to fail on `device`, under this release of onnx."""
    here = {"device": device.partition(":")[0], "onnx": onnx.__version__.rpartition(".")[0]}
    groups = tomllib.loads(FAILURES.read_text()).get("failure", [])
    applying = (g for g in groups if all(g.get(key, value) == value for key, value in here.items()))
    return {name for group in applying for name in group["cases"]}


def main():
    options, start = parse_options(), time.monotonic()
    cases = [case for case in node_cases() if options.k.search(case.name)]
    if not cases:
        sys.exit(f"no case has {options.k.pattern!r} in its name")
    listed, failed, surprises = listed_failures(options.device), 0, 0
    check = functools.partial(checking.failure_of, device=options.device, verbose=options.verbose)
    for case, fault in workers.each(check, cases, options.jobs, options.timeout):
        surprising = bool(fault) != (case.name in listed)
        failed, surprises = failed + bool(fault), surprises + surprising
        if fault and (surprising or options.verbose):
            print(f"{'FAILED' if surprising else 'listed'} {case.name}: {fault}", flush=True)
        elif surprising:
            print(f"PASSED {case.name}: take it out of {FAILURES.name}", flush=True)
    print(
        f"{len(cases) - failed} of {len(cases)} cases of onnx {onnx.__version__} pass on "
        f"{options.device} in {time.monotonic() - start:.0f} s; "
        f"{surprises} differ from {FAILURES.name}"
    )
    sys.exit(1 if surprises else 0)


if __name__ == "__main__":
    main()
