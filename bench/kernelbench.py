"""KernelBench's problems under torch.compile(backend="jitnet"), beside eager PyTorch and Inductor.

FOLDER holds `level1/`, `level2/` and `level3/`, from github.com/ScalingIntelligence/KernelBench.
Each problem is compiled with no fallback, and checked on its own inputs and on signed ones.
On a GPU a short call is also timed as a CUDA graph. *Speed* is that of jitnet's plain call
beside the fastest of all those, and *if captured* lets jitnet's call be a CUDA graph too.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from bench.gpu import timing
from bench.gpu.user_ops.workers import Limits, Outcome, outcomes
from bench.support import harness
from jitnet.backends.cores import cores

SIDES = "first call", "call"
SLOW = 0.6


def parse() -> argparse.Namespace:
    parser = harness.parser(__doc__)
    add, positive = parser.add_argument, harness.positive
    add("folder", type=Path, metavar="FOLDER")
    add("names", nargs="*", metavar="PREFIX", help="only such problems, as level2 or level1/19_")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="float16 on a GPU by default")
    add("--shrink", type=float, help="G operations to shrink to, or 0 for none; 4 on the CPU")
    add("--sample", type=positive, help="problems to draw from each level")
    add("--seed", type=int, default=0, help="of the sample")
    add("--check-only", action="store_true", help="time nothing, and compile no peer")
    add("--eager-only", action="store_true", help="leave Inductor out")
    add("--freeze", action="store_true", help="take the weights as constants")
    add("--jobs", type=positive, default=min(cores(), 6), help="problems that compile at once")
    add("--compile-limit", type=positive, default=300, help="seconds to compile a problem")
    add("--run-limit", type=positive, default=60, help="seconds to check and time it")
    options = parser.parse_intermixed_args()
    on_cpu = options.device == "cpu"
    options.folder = options.folder.absolute()
    options.dtype = options.dtype or ("float32" if on_cpu else "float16")
    options.shrink = 4.0 * on_cpu if options.shrink is None else options.shrink
    if not chosen(options):
        parser.error(f"no such problems in the folders level* of {options.folder}")
    return options


def chosen(options: argparse.Namespace) -> list[str]:
    """The problems to run, as "level/name"."""
    names = []
    for level in sorted(options.folder.glob("level*")):
        found = sorted(f"{level.name}/{path.stem}" for path in level.glob("*.py"))
        found = [name for name in found if name.startswith(tuple(options.names or [""]))]
        count = min(options.sample or len(found), len(found))
        names += sorted(random.Random(options.seed).sample(found, count))
    return names


def cells(outcome: Outcome) -> tuple[object, ...]:
    """The row of a problem, which ends in its two speeds if it was timed."""
    first, times = (outcome.times.get(side, {}) for side in SIDES)
    compiling = first.get("jitnet", ""), first.get("Inductor", "")
    if not times:
        return *compiling, "", "", "failed" if outcome.failure else "correct", ""
    peer = min((name for name in times if "jitnet" not in name), key=times.__getitem__)
    own = times["jitnet"]
    captured = min(own, times.get("jitnet, graph", own))
    return *compiling, 1e3 * own, peer, times[peer] / own, times[peer] / captured


def summarize(done: list[Outcome]) -> None:
    levels = defaultdict[str, list[Outcome]](list)
    for outcome in done:
        levels[outcome.name.partition("/")[0]].append(outcome)
    columns = (
        "problems",
        "correct",
        "geometric mean",
        "slowest",
        f"under {SLOW}",
        "if captured",
    )
    table = harness.Table("By level; the speeds leave out failures", "level", *columns)
    for level, own in levels.items():
        figures: tuple[object, ...] = ("",) * 4
        if timed := [row[-2:] for row in map(cells, own) if isinstance(row[-1], float)]:
            speeds, captured = zip(*timed, strict=True)
            slow, mean = sum(x < SLOW for x in speeds), statistics.geometric_mean
            figures = mean(speeds), min(speeds), slow, mean(captured)
        table.row(level, len(own), sum(not x.failure for x in own), *figures)


def main() -> None:
    options, done = parse(), list[Outcome]()
    timing.print_hardware() if options.device == "cuda" else harness.print_hardware("torch")
    command = "bench.support.problem_worker", json.dumps(vars(options), default=str)
    limits = Limits(options.compile_limit, options.run_limit)
    columns = "first call, s", "Inductor's, s", "ms", "fastest peer", "speed", "if captured"
    title = f"KernelBench in {options.dtype} (speed: the peer's time over ours)"
    table = harness.Table(title, "problem", *columns)
    sides = dict.fromkeys(chosen(options), SIDES)
    for outcome in outcomes(sides, options.jobs, command, limits):
        table.row(outcome.name, *cells(outcome))
        done.append(outcome)
        for line in filter(None, (*outcome.notes, outcome.failure)):
            print(f"{outcome.name}: {line}", file=sys.stderr, flush=True)
    summarize(done)
    if failed := [outcome.name for outcome in done if outcome.failure]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
