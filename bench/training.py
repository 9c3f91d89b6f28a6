"""A jitted AdamW step beside eager PyTorch: its time, and the memory of a whole process."""

from functools import partial
from pathlib import Path

import torch

import jitnet as jn
from bench import steps
from bench.support import harness

THREADS = max(harness.THREADS)


def measure_times(paths: dict[str, Path], rounds: int) -> None:
    table = harness.Table(
        f"A training step on {harness.thread_count(THREADS)} (speed: PyTorch's time over ours)",
        *("model", "error of the losses", "jitnet ms", "PyTorch ms", "speed"),
    )
    jn.set_threads(THREADS)
    torch.set_num_threads(THREADS)
    for name, path in paths.items():
        sides = steps.jitnet_step(path), steps.torch_step(path)
        error = harness.checked_error(name, *(steps.first_losses(*side) for side in sides))
        own, peer = harness.race(*(partial(step, *batch) for step, batch in sides), rounds=rounds)
        table.row(name, f"{error:.1e}", 1e3 * own, 1e3 * peer, peer / own)


def measure_peaks(paths: dict[str, Path]) -> None:
    """PyTorch's side imports far more, so what each adds to its imports is shown as well."""
    table = harness.Table(
        "Peak resident memory of a warm process that trains",
        *("model", "jitnet MB", "PyTorch MB", "share of PyTorch's"),
        *("jitnet MB above its imports", "PyTorch MB above its imports", "share"),
    )
    for name, path in paths.items():
        engines = ("jitnet", "jitnet", "torch")  # the first fills the kernel cache
        _, ours, theirs = (harness.in_process("bench.steps", e, path, THREADS)[1] for e in engines)
        harness.checked_error(name, ours["losses"], theirs["losses"])
        peaks = ours["peak"], theirs["peak"]
        added = [report["peak"] - report["imported"] for report in (ours, theirs)]
        table.row(name, *peaks, peaks[0] / peaks[1], *added, added[0] / added[1])


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", choices=steps.MODELS, help="run one of the models")
    parser.add_argument("--only", choices=["time", "peak"], help="run one of the parts")
    args = parser.parse_args()
    paths = harness.built(args.models, [args.model] if args.model else steps.MODELS)
    if args.only != "peak":
        measure_times(paths, args.rounds)
    if args.only != "time":
        measure_peaks(paths)
    harness.print_hardware("torch")


if __name__ == "__main__":
    main()
