"""Real ONNX models beside onnxruntime."""

import statistics
from functools import partial
from pathlib import Path

import jitnet as jn
from bench import harness

MODELS = ("resnet50", "resnet18", "mobilenet_v2", "unet", "minilm", "dinov2_small", "distilgpt2")
OUTSIDE_THE_MEAN = ("bilstm_tagger",)


def compare(table: harness.Table, name: str, path: Path, rounds: int) -> list[float]:
    """Adds a model's row, and returns its speed relative to onnxruntime for each thread count."""
    model, inputs = jn.load(path), harness.inputs_of(path)
    cells, speeds, errors = [], [], []
    for threads in harness.THREADS:
        jn.set_threads(threads)
        ours = partial(model.run, inputs)
        theirs = partial(harness.peer(path, threads), inputs)
        errors.append(harness.checked_error(name, ours(), theirs()))
        own, peer = harness.race(ours, theirs, rounds=rounds)
        speeds.append(peer / own)
        cells += [1e3 * own, 1e3 * peer, peer / own]
    model.release()
    table.row(name, f"{max(errors):.1e}", *cells)
    return speeds


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help="models (default: all)")
    args = parser.parse_args()
    paths = harness.built(args.models, args.names or MODELS + OUTSIDE_THE_MEAN)
    columns = [
        column
        for threads in harness.THREADS
        for column in (f"jitnet ms, {harness.thread_count(threads)}", "onnxruntime ms", "speed")
    ]
    table = harness.Table(
        "Models (speed: onnxruntime's time over ours)", "model", "error", *columns
    )
    inside = [name for name in paths if name not in OUTSIDE_THE_MEAN]
    if speeds := [compare(table, name, paths[name], args.rounds) for name in inside]:
        means = map(statistics.geometric_mean, zip(*speeds, strict=True))
        table.row("**geometric mean**", "", *(cell for mean in means for cell in ("", "", mean)))
    for name in paths:
        if name in OUTSIDE_THE_MEAN:
            compare(table, name, paths[name], args.rounds)
    harness.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()
