"""MiniLM on batch sizes and lengths that it has never seen, beside onnxruntime."""

import itertools
import random
from pathlib import Path

import numpy as np

import jitnet as jn
from bench.support import harness

BATCHES, LENGTHS = range(1, 9), range(2, 257)
WARM_UP = ((1, 2), (8, 256), (1, 256), (8, 2), (4, 64), (2, 17), (1, 40), (6, 131))
VOCABULARY = 30522


def sentences(batch: int, length: int) -> harness.Arrays:
    """Random tokens, each row padded from a random length."""
    generator = np.random.default_rng([batch, length])
    tokens = generator.integers(VOCABULARY, size=(batch, length))
    mask = np.arange(length) < generator.integers(1, length + 1, (batch, 1))
    return {
        "input_ids": tokens,
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": np.zeros_like(tokens),
    }


def warmed(run: harness.Run) -> harness.Run:
    for shape in WARM_UP:
        run(sentences(*shape))
    return run


def check(path: Path, feeds: list[harness.Arrays]) -> str:
    """Compares every output, and says how many kernels that took."""
    ours, theirs = warmed(jn.load(path).run), harness.peer(path, jn.get_threads())
    before = jn.stats()
    error = max(harness.checked_error("minilm", ours(feed), theirs(feed)) for feed in feeds)
    after = jn.stats()
    return (
        f"Compiles: {before.compiles} in the warm-up, {after.compiles - before.compiles} after it. "
        f"Traces after it: {after.traces - before.traces}. Largest error: {error:.1e}."
    )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--pairs", type=harness.positive, default=100, help="new shapes to run")
    args = parser.parse_args()
    path = harness.built(args.models, ["minilm"])["minilm"]
    unseen = [shape for shape in itertools.product(BATCHES, LENGTHS) if shape not in WARM_UP]
    feeds = [sentences(*shape) for shape in random.Random(0).sample(unseen, args.pairs)]
    with harness.empty_cache():
        summary = check(path, feeds)
        table = harness.Table(
            f"MiniLM on {len(feeds)} new (batch, length) pairs, after {len(WARM_UP)} to warm up",
            *("threads", "jitnet s", "onnxruntime s", "time over onnxruntime's"),
        )
        for threads in harness.THREADS:
            jn.set_threads(threads)
            engines = jn.load(path).run, harness.peer(path, threads)  # anew: the pairs are unseen
            jobs = [map(warmed(run), feeds) for run in engines]
            own, peer = harness.race_in_steps(*jobs, steps=len(feeds), rounds=args.rounds)
            table.row(threads, own, peer, own / peer)
    print(f"\n{summary}")
    harness.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()
