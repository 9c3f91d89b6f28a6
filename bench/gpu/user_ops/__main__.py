"""Users' ops on a GPU, beside the fastest of eager PyTorch, torch.compile and FlexAttention."""

import argparse
import statistics
import sys
from collections.abc import Sequence

from bench.gpu import timing
from bench.gpu.user_ops.cases import CASES, SETS
from bench.gpu.user_ops.workers import Limits, Outcome, outcomes
from bench.support import harness
from jitnet.backends.cores import cores

SIDES = ("forward", "gradient")


def parse() -> argparse.Namespace:
    parser = harness.parser(__doc__)
    add, positive = parser.add_argument, harness.positive
    add("names", nargs="*", metavar="NAME", help=f"ops, or the sets {', '.join(SETS)}")
    add("--jobs", type=positive, default=min(cores(), 16), help="ops that compile at once")
    add("--compile-limit", type=positive, default=300, help="seconds to compile an op")
    add("--run-limit", type=positive, default=30, help="seconds to check and time one side of it")
    options = parser.parse_args()
    if unknown := set(options.names).difference(CASES, SETS):
        parser.error(f"no such op or set: {', '.join(sorted(unknown))}")
    return options


def fastest_peer(times: dict[str, float]) -> str:
    return min((name for name in times if name != "jitnet"), key=times.__getitem__)


def speed(times: dict[str, float]) -> float:
    return times[fastest_peer(times)] / times["jitnet"]


def cells(outcome: Outcome, side: str) -> tuple[object, ...]:
    if times := outcome.times.get(side):
        return 1e3 * times["jitnet"], fastest_peer(times), speed(times)
    return "", "", "failed" if side in CASES[outcome.name].sides else ""


def mean_cells(done: Sequence[Outcome], side: str) -> tuple[object, ...]:
    counted = (x for x in done if side in x.times and not CASES[x.name].peer_loops)
    speeds = [speed(x.times[side]) for x in counted]
    return "", "", statistics.geometric_mean(speeds) if speeds else ""


def flex_cells(times: dict[str, float]) -> tuple[object, ...]:
    if "FlexAttention" not in times:
        return "", "failed"
    return 1e3 * times["FlexAttention"], times["FlexAttention"] / times["jitnet"]


def main() -> None:
    options, done = parse(), list[Outcome]()
    names = [name for given in options.names or SETS for name in SETS.get(given, [given])]
    sides = {name: CASES[name].sides for name in names}
    limits = Limits(options.compile_limit, options.run_limit)
    command = "bench.gpu.user_ops.measure", options.rounds, int(limits.compiling / 3)
    timing.print_hardware()
    columns = "forward ms", "fastest peer", "speed", "with gradient, ms", "fastest peer", "speed"
    table = harness.Table("Users' ops (speed: the peer's time over ours)", "op", *columns)
    for outcome in outcomes(sides, options.jobs, command, limits):
        label = outcome.name + " (loop)" * CASES[outcome.name].peer_loops
        table.row(label, *(cell for side in SIDES for cell in cells(outcome, side)))
        done.append(outcome)
        for line in filter(None, (*outcome.notes, outcome.failure)):
            print(f"{outcome.name}: {line}", file=sys.stderr, flush=True)
    table.row("geometric mean", *(cell for side in SIDES for cell in mean_cells(done, side)))
    print("\nThe means leave out failures, and ops whose peer is a long Python loop.")
    if masked := [outcome for outcome in done if CASES[outcome.name].flex]:
        columns = "its forward ms", "speed", "its ms with gradient", "speed"
        table = harness.Table("Beside FlexAttention alone", "op", *columns)
        for x in masked:
            table.row(x.name, *(cell for s in SIDES for cell in flex_cells(x.times.get(s, {}))))
    if failed := [outcome.name for outcome in done if outcome.failure]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
