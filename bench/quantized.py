"""QDQ int8 models beside onnxruntime: their speed, and their memory above the imports."""

from functools import partial
from pathlib import Path

import jitnet as jn
from bench.support import harness, processes

ORIGINALS = ("resnet50", "mobilenet_v2", "minilm")


def measure_errors(paths: dict[str, Path], originals: dict[str, Path]) -> dict[str, float]:
    """Checks the outputs. Returns each file's own error: onnxruntime's distance from float32."""
    table = harness.Table(
        "Relative errors of QDQ models",
        *("model", "jitnet from onnxruntime", "jitnet from float32", "onnxruntime from float32"),
    )
    bounds = {}
    for name, path in paths.items():
        ours = jn.load(path).run(harness.inputs_of(path))
        theirs, exact = map(processes.expected_outputs, (path, originals[name]))
        bounds[name] = harness.error_of(theirs, exact)
        error = harness.checked_error(name, ours, theirs, bounds[name])
        table.row(name, error, harness.error_of(ours, exact), bounds[name])
    return bounds


def measure_speeds(
    paths: dict[str, Path], bounds: dict[str, float], threads: int, rounds: int
) -> None:
    jn.set_threads(threads)
    table = harness.Table(
        f"QDQ models on {harness.thread_count(threads)}",
        *("model", "jitnet ms", "onnxruntime ms", "speed beside onnxruntime"),
    )
    for name, path in paths.items():
        model, inputs = jn.load(path), harness.inputs_of(path)
        ours, theirs = partial(model.run, inputs), partial(harness.peer(path, threads), inputs)
        harness.checked_error(name, ours(), theirs(), bounds[name])
        own, peer = harness.race(ours, theirs, rounds=rounds)
        model.release()
        table.row(name, 1e3 * own, 1e3 * peer, peer / own)


def measure_memory(paths: dict[str, Path], bounds: dict[str, float], rounds: int) -> None:
    table = harness.Table(
        "Peak resident memory of a warm process, above its imports",
        *("model", "jitnet MB", "onnxruntime MB", "share of onnxruntime's"),
    )
    for name, path in paths.items():
        own, peer = processes.warm_medians(path, "above imports", rounds, bounds[name])
        table.row(name, own, peer, own / peer)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=["speed", "memory"], help="run one of the parts")
    args = parser.parse_args()
    originals = harness.built(args.models, ORIGINALS)
    files = harness.built(args.models, [f"{name}_qdq" for name in ORIGINALS])
    paths = dict(zip(ORIGINALS, files.values(), strict=True))
    bounds = measure_errors(paths, originals)
    if args.only != "memory":
        for threads in harness.THREADS:
            measure_speeds(paths, bounds, threads, args.rounds)
    if args.only != "speed":
        measure_memory(paths, bounds, args.rounds)
    harness.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()
