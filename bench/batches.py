"""The models at other sizes beside onnxruntime, and what ten times the batch costs."""

import statistics
from functools import partial
from pathlib import Path

import numpy as np

import jitnet as jn
from bench import memory, models
from bench.support import harness

BATCHES = (1, 16)
LONG = 512  # tokens
GROWTH = 10


def resized(path: Path, batch: int, length: int | None = None) -> harness.Arrays:
    """A model's saved inputs, repeated or cut."""
    return {
        name: np.resize(x, (batch, length) if length else (batch, *x.shape[1:]))
        for name, x in harness.inputs_of(path).items()
    }


def speeds(path: Path, inputs: harness.Arrays, rounds: int) -> list[float]:
    """onnxruntime's time over ours, for each thread count."""
    model, bound, found = jn.load(path), models.bound_of(path, inputs), []
    for threads in harness.THREADS:
        jn.set_threads(threads)
        ours, theirs = partial(model.run, inputs), partial(harness.peer(path, threads), inputs)
        harness.checked_error(path.parent.name, ours(), theirs(), bound)
        own, peer = harness.race(ours, theirs, rounds=rounds, block=0.25)
        found.append(peer / own)
    model.release()
    return found


def growth(path: Path, rounds: int) -> list[float]:
    """The time for each thread count, and then the arena, as multiples of those for one item."""
    cases = [(jn.load(path), resized(path, batch)) for batch in (1, GROWTH)]
    found = []
    for model, inputs in cases:
        expected, bound = harness.peer(path, 1)(inputs), models.bound_of(path, inputs)
        harness.checked_error(path.parent.name, model.run(inputs), expected, bound)
    for threads in harness.THREADS:
        jn.set_threads(threads)
        calls = (partial(model.run, inputs) for model, inputs in cases)
        one, many = harness.race(*calls, rounds=rounds, block=0.25)
        found.append(many / one)
    one, many = (memory.arena_of(model, inputs)[0] for model, inputs in cases)
    return [*found, many / one]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help="models (default: all)")
    parser.set_defaults(rounds=3)
    args = parser.parse_args()
    paths = harness.built(args.models, args.names or models.MODELS)
    counts = list(map(harness.thread_count, harness.THREADS))
    columns = [f"batch {batch}, {count}" for batch in BATCHES for count in counts]
    table, rows = harness.Table("Speed beside onnxruntime", "model", *columns), []
    for name, path in paths.items():
        rows.append([x for n in BATCHES for x in speeds(path, resized(path, n), args.rounds)])
        table.row(name, *rows[-1])
    table.row("**geometric mean**", *map(statistics.geometric_mean, zip(*rows, strict=True)))
    if path := paths.get("minilm"):
        found = (x for n in BATCHES for x in speeds(path, resized(path, n, LONG), args.rounds))
        table.row(f"minilm at {LONG} tokens", *found)
    columns = [*(f"time, {count}" for count in counts), "arena"]
    table = harness.Table(f"Batch {GROWTH} over batch 1", "model", *columns)
    for name, path in paths.items():
        table.row(name, *growth(path, args.rounds))
    harness.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()
