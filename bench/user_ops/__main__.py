"""Ops as users first write them, beside the faster of eager and compiled PyTorch.

Each op runs in a process of its own, under limits of time and memory, so that one which falls off
a cliff does not keep the others from running.
"""

import json
import signal
import statistics
import subprocess
import sys

from bench.support import harness
from bench.user_ops import first, held_out
from bench.user_ops.case import Case

SETS = {"first": first.CASES, "held-out": held_out.CASES}
SIDES = ("forward", "gradient")
FIRST_CALL_LIMIT = 30  # seconds, to compile and run once

Times = dict[str, list[float]]  # for each side that ended, jitnet's seconds and PyTorch's


def run(group: str, name: str, rounds: int) -> tuple[Times, str]:
    """An op's times, and why its process failed, if it did."""
    arguments = group.replace("-", "_"), name, str(rounds), str(FIRST_CALL_LIMIT)
    command = [sys.executable, "-m", "bench.user_ops.measure", *arguments]
    done = subprocess.run(command, cwd=harness.ROOT, capture_output=True, text=True)
    reports = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    times = {side: pair for report in reports for side, pair in report.items()}
    if done.returncode == -signal.SIGALRM:
        return times, f"its first call took over {FIRST_CALL_LIMIT} s"
    if done.returncode < 0:
        return times, f"ended by signal {-done.returncode}"
    if done.returncode:
        return times, done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    return times, ""


def cells(case: Case, side: str, times: Times) -> tuple[object, ...]:
    if side not in times:
        return "", "", "failed" if side in case.sides else ""
    own, peer = times[side]
    return 1e3 * own, 1e3 * peer, peer / own


def mean_cells(side: str, rows: list[Times]) -> tuple[object, ...]:
    speeds = [times[side][1] / times[side][0] for times in rows if side in times]
    return "", "", statistics.geometric_mean(speeds) if speeds else ""


def measure_set(group: str, cases: dict[str, Case], rounds: int) -> list[str]:
    """Prints the table of one set, and returns its failures."""
    table = harness.Table(
        f"The {group} set of users' ops on {harness.thread_count(max(harness.THREADS))} "
        "(speed: PyTorch's time over ours)",
        *("op", "jitnet ms", "PyTorch ms", "forward speed"),
        *("jitnet ms with gradient", "PyTorch ms with gradient", "speed with gradient"),
    )
    counted, failures = [], []
    for name, case in cases.items():
        times, problem = run(group, name, rounds)
        label = f"{name} (loop)" if case.peer_loops else name
        table.row(label, *(cell for side in SIDES for cell in cells(case, side, times)))
        if not case.peer_loops:
            counted.append(times)
        if problem:
            failures.append(f"{name} failed: {problem}")
    table.row("geometric mean", *(cell for side in SIDES for cell in mean_cells(side, counted)))
    return failures


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="run only these ops")
    parser.add_argument("--set", choices=SETS, help="run one of the sets")
    args = parser.parse_args()
    sets = {args.set: SETS[args.set]} if args.set else SETS
    if unknown := set(args.names).difference(*sets.values()):
        parser.error(f"no such op in the {' or '.join(sets)} set: {', '.join(sorted(unknown))}")
    failures = []
    for group, cases in sets.items():
        if chosen := {name: cases[name] for name in args.names or cases if name in cases}:
            failures += measure_set(group, chosen, args.rounds)
    print("\nThe means leave out failures, and ops whose peer is a long Python loop.")
    harness.print_hardware("torch")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
