"""QDQ int8 models beside onnxruntime: their speed, and their memory above the imports."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import jitnet as jn
from bench.support import harness, processes

ORIGINALS = ("resnet50", "mobilenet_v2", "minilm")


class Reference(NamedTuple):
    """The outputs of a file run node by node, and their distance from the float32 model's.

    Optimized onnxruntime is no reference: without VNNI, its sums of two products saturate.
    """

    outputs: harness.Arrays
    error: float


def measure_errors(paths: dict[str, Path], originals: dict[str, Path]) -> dict[str, Reference]:
    table = harness.Table(
        "Relative errors of QDQ models, from the file run node by node",
        *("model", "jitnet", "onnxruntime", "the float32 model"),
    )
    references = {}
    for name, path in paths.items():
        inputs = harness.inputs_of(path)
        expected = harness.peer(path, 1, optimized=False)(inputs)
        theirs, exact = map(processes.expected_outputs, (path, originals[name]))
        references[name] = reference = Reference(expected, harness.error_of(expected, exact))
        error = harness.checked_error(name, jn.load(path).run(inputs), *reference)
        table.row(name, error, harness.error_of(theirs, expected), reference.error)
    return references


def measure_speeds(
    paths: dict[str, Path], references: dict[str, Reference], threads: int, rounds: int
) -> None:
    jn.set_threads(threads)
    table = harness.Table(
        f"QDQ models on {harness.thread_count(threads)}",
        *("model", "jitnet ms", "onnxruntime ms", "speed beside onnxruntime"),
    )
    for name, path in paths.items():
        model, inputs = jn.load(path), harness.inputs_of(path)
        ours, theirs = partial(model.run, inputs), partial(harness.peer(path, threads), inputs)
        harness.checked_error(name, ours(), *references[name])
        own, peer = harness.race(ours, theirs, rounds=rounds)
        model.release()
        table.row(name, 1e3 * own, 1e3 * peer, peer / own)


def measure_memory(paths: dict[str, Path], references: dict[str, Reference], rounds: int) -> None:
    table = harness.Table(
        "Peak resident memory of a warm process, above its imports",
        *("model", "jitnet MB", "onnxruntime MB", "share of onnxruntime's"),
    )
    for name, path in paths.items():
        own, peer = processes.warm_medians(path, "above imports", rounds, *references[name])
        table.row(name, own, peer, own / peer)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=["speed", "memory"], help="run one of the parts")
    args = parser.parse_args()
    originals = harness.built(args.models, ORIGINALS)
    files = harness.built(args.models, [f"{name}_qdq" for name in ORIGINALS])
    paths = dict(zip(ORIGINALS, files.values(), strict=True))
    references = measure_errors(paths, originals)
    if args.only != "memory":
        for threads in harness.THREADS:
            measure_speeds(paths, references, threads, args.rounds)
    if args.only != "speed":
        measure_memory(paths, references, args.rounds)
    harness.print_hardware("onnxruntime")


if __name__ == "__main__":
    main()
